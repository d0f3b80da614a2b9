"""The operands of the scan primitives. All arrays have one rank."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import index_dtype


class Terms(NamedTuple):
    """Also their tangents, gradients or shapes, with None for those that are zero or not wanted."""

    a: Any  # broadcasts to b. It has b's dtype, or is wide if it has one step.
    b: Any
    initial: Any  # wide, and one step of b; or None for zeros


class Point(NamedTuple):
    """What derivatives need of a scan. Only one in `a` needs the last two."""

    a: Array
    h: Array | None
    initial: Array | None


class Time(NamedTuple):
    axis: int  # negative, so that `vmap` does not move it
    reverse: bool

    def backwards(self) -> "Time":
        return self._replace(reverse=not self.reverse)

    def step_shape(self, shape: tuple[int, ...], steps: int = 1) -> tuple[int, ...]:
        return (*shape[: self.axis], steps, *shape[self.axis :][1:])

    def is_constant(self, array: Any) -> bool:
        return array.shape[self.axis] == 1

    def first(self, array: Array) -> Array:
        start = array.shape[self.axis] - 1 if self.reverse else 0
        return lax.slice_in_dim(array, start, start + 1, axis=self.axis)

    def previous(self, array: Array, initial: Array | None) -> Array:
        """What comes before each step: `initial`, or zeros, before the first."""
        # XLA fuses these with what reads them, where it would copy for a concatenation.
        shift, axis = -1 if self.reverse else 1, array.ndim + self.axis
        padding = [(shift, -shift, 0) if own == axis else (0, 0, 0) for own in range(array.ndim)]
        shifted = lax.pad(array, jnp.zeros((), array.dtype), padding)
        if initial is None:
            return shifted
        times = lax.broadcasted_iota(index_dtype(array.shape[axis]), array.shape, axis)
        return jnp.where(times == (array.shape[axis] - 1 if self.reverse else 0), initial, shifted)
