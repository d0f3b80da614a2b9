"""Adds hidden units up to the kernels' alignment, and takes them away again.

The XLA form needs none. But so that either form can read what the other saved, saved derivatives
always have them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.primitives.recurrence.layer import UNIT_ALIGNMENT, Layer, Saved, State


def aligned(hidden: int) -> int:
    return hidden + -hidden % UNIT_ALIGNMENT


def _resized(tree: Any, axis: int, size: int) -> Any:
    def resize(array: jax.Array) -> jax.Array:
        if size <= array.shape[axis]:
            return lax.slice_in_dim(array, 0, size, axis=axis)
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, size - array.shape[axis])
        return jnp.pad(array, widths)

    return jax.tree.map(resize, tree)


class Units:
    """Gives the arrays of `layer` this many hidden units. A projected h keeps its size."""

    def __init__(self, layer: Layer, hidden: int) -> None:
        self.hidden = hidden
        self.recurring = hidden if layer.w_hr is None else layer.w_hr.shape[-1]

    def y(self, y: jax.Array) -> jax.Array:
        return _resized(y, 3, self.recurring)

    def state(self, state: State) -> State:
        return _resized(state[0], 2, self.recurring), *_resized(state[1:], 2, self.hidden)

    def saved(self, saved: Saved) -> Saved:
        return Saved(self.y(saved.y), *_resized(saved[1:], 3, self.hidden))

    def layer(self, layer: Layer) -> Layer:
        x = layer.x
        if layer.w_ih is None and self.hidden != layer.hidden:
            by_gate = x.reshape(*x.shape[:2], layer.w_hh.shape[-1], layer.hidden)
            x = lax.collapse(_resized(by_gate, 3, self.hidden), 2)
        return layer._replace(
            x=x,
            w_ih=_resized(layer.w_ih, 2, self.hidden),
            w_hh=_resized(_resized(layer.w_hh, 2, self.hidden), 1, self.recurring),
            bias=_resized(layer.bias, 1, self.hidden),
            w_hr=_resized(layer.w_hr, 1, self.hidden),
            state=self.state(layer.state),
        )
