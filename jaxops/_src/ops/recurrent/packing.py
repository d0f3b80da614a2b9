"""Lays out one layer's weights and state as the recurrence engine takes them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.dtypes import accumulation_dtype
from jaxops._src.primitives.recurrence import UNIT_ALIGNMENT, Cell, Layer, State
from jaxops._src.recurrent_params import RNNWeights


def _padded(array: Array, axis: int, mode: str = "constant") -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % UNIT_ALIGNMENT)
    return jnp.pad(array, widths, mode) if widths[axis][1] else array


def _by_unit(array: Array, gates: int, mode: str = "constant") -> Array:
    """[..., gates * hidden] to [..., padded hidden, gates]."""
    planes = array.reshape(*array.shape[:-1], gates, array.shape[-1] // gates)
    return _padded(planes, -1, mode).mT


def _bias(weights: RNNWeights, cell: Cell, wide: np.dtype) -> Array:
    zeros = jnp.zeros(weights.w_hh.shape[1], wide)
    b_ih, b_hh = (
        _by_unit(zeros if bias is None else bias.astype(wide), cell.gates)
        for bias in (weights.b_ih, weights.b_hh)
    )
    if cell is Cell.GRU:
        return jnp.concatenate([(b_ih + b_hh)[:, :2], b_ih[:, 2:], b_hh[:, 2:]], 1)
    return b_ih + b_hh


def pack_layer(
    x: Array, directions: Sequence[RNNWeights], state: State, lengths: Array | None, cell: Cell
) -> Layer:
    """Added units feed nothing. They copy the last w_ih, as an infinite x times 0 is NaN."""

    def stacked(field: str, axis: int = 0) -> Array:
        return jnp.stack([getattr(weights, field).astype(x.dtype) for weights in directions], axis)

    w_ih, w_hh = (
        _by_unit(stacked("w_ih", 1), cell.gates, "edge"),
        _by_unit(stacked("w_hh"), cell.gates),
    )
    bias = jnp.stack([_bias(weights, cell, accumulation_dtype(x.dtype)) for weights in directions])
    if directions[0].w_hr is None:
        state = tuple(_padded(array, 2) for array in state)
        return Layer(x, w_ih, _padded(w_hh, 1), bias, None, state, lengths)
    state = (state[0], _padded(state[1], 2))
    return Layer(x, w_ih, w_hh, bias, _padded(stacked("w_hr"), 1), state, lengths)
