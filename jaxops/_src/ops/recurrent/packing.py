"""Lays out one layer's weights and state as the recurrence engine takes them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.recurrent_params import RNNWeights
from jaxops._src.primitives.recurrence import Bounds, Cell, Layer, State


def _by_unit(array: Array, gates: int) -> Array:
    """[..., gates * hidden] to [..., hidden, gates]."""
    return array.reshape(*array.shape[:-1], gates, array.shape[-1] // gates).mT


def _bias(weights: RNNWeights, cell: Cell, wide: np.dtype) -> Array:
    zeros = jnp.zeros(weights.w_hh.shape[1], wide)
    b_ih, b_hh = (zeros if b is None else b.astype(wide) for b in (weights.b_ih, weights.b_hh))
    if cell is not Cell.GRU:
        return b_ih + b_hh
    start = len(zeros) // 3 * 2  # of the candidate
    return jnp.concatenate([b_ih[:start] + b_hh[:start], b_ih[start:], b_hh[start:]])


def pack_layer(
    x: Array, directions: Sequence[RNNWeights], state: State, bounds: Bounds, cell: Cell
) -> Layer:
    def stacked(field: str, axis: int = 0) -> Array:
        return jnp.stack([getattr(weights, field).astype(x.dtype) for weights in directions], axis)

    w_ih, w_hh = _by_unit(stacked("w_ih", 1), cell.gates), _by_unit(stacked("w_hh"), cell.gates)
    bias = jnp.stack([_bias(weights, cell, accumulation_dtype(x.dtype)) for weights in directions])
    bias = _by_unit(bias, cell.gates + (cell is Cell.GRU))
    w_hr = None if directions[0].w_hr is None else stacked("w_hr")
    return Layer(x, w_ih, w_hh, bias, w_hr, state, bounds)
