"""Adds hidden units up to the kernels' alignment, and takes them away again.

The XLA form needs none. But so that either form can read what the other saved, saved derivatives
always have them.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.primitives.recurrence.layer import Layer, Saved, State
from jaxops._src.primitives.recurrence.sweep import UNIT_ALIGNMENT

Tree = TypeVar("Tree")


def aligned(hidden: int) -> int:
    return hidden + -hidden % UNIT_ALIGNMENT


def resized(tree: Tree, axis: int, size: int) -> Tree:
    """Cuts each array along `axis`, or pads it with zeros."""

    def resize(array: jax.Array) -> jax.Array:
        if size <= array.shape[axis]:
            return lax.slice_in_dim(array, 0, size, axis=axis)
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, size - array.shape[axis])
        return jnp.pad(array, widths)

    return jax.tree.map(resize, tree)


def resized_gates(array: jax.Array, hidden: int, size: int) -> jax.Array:
    """[..., gates * hidden] to [..., gates * size]."""
    if size == hidden:
        return array
    by_gate = array.reshape(*array.shape[:-1], array.shape[-1] // hidden, hidden)
    return lax.collapse(resized(by_gate, array.ndim, size), array.ndim - 1)


class Units:
    """Gives the arrays of `layer` this many hidden units. A projected h keeps its size."""

    def __init__(self, layer: Layer, hidden: int) -> None:
        self.hidden = hidden
        self.recurring = hidden if layer.w_hr is None else layer.w_hr.shape[-1]

    def y(self, y: jax.Array) -> jax.Array:
        return resized(y, 3, self.recurring)

    def state(self, state: State) -> State:
        return resized(state[0], 2, self.recurring), *resized(state[1:], 2, self.hidden)

    def saved(self, saved: Saved) -> Saved:
        return Saved(self.y(saved.y), *resized(saved[1:], 3, self.hidden))

    def layer(self, layer: Layer) -> Layer:
        x = layer.x
        if layer.w_ih is None:
            x = resized_gates(x, layer.hidden, self.hidden)
        return layer._replace(
            x=x,
            w_ih=resized(layer.w_ih, 2, self.hidden),
            w_hh=resized(resized(layer.w_hh, 2, self.hidden), 1, self.recurring),
            bias=resized(layer.bias, 1, self.hidden),
            w_hr=resized(layer.w_hr, 1, self.hidden),
            state=self.state(layer.state),
        )
