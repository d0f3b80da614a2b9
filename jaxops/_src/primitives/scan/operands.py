"""The operands of the scan primitives. All arrays have one rank."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core.dtypes import accumulation_dtype, index_dtype


class Terms(NamedTuple):
    """Also their tangents, gradients or shapes, with None for those that are zero or not wanted."""

    a: Any  # broadcasts to b. It has b's dtype, or is wide if it has one step.
    b: Any
    initial: Any  # wide, and one step of b; or None for zeros
    # True where `a` is zero because of a reset, and so has no derivative. It broadcasts to `a`.
    cuts: Any = None


class Point(NamedTuple):
    """What derivatives need of a scan. Only one in `a` needs `h` and `initial`."""

    a: Array
    h: Array | None
    initial: Array | None
    cuts: Array | None


class Time(NamedTuple):
    axis: int  # negative, so that `vmap` does not move it
    reverse: bool
    gives_last: bool = False  # whether a second result is the last state, wide

    def backwards(self) -> "Time":
        return Time(self.axis, not self.reverse)

    def step_shape(self, shape: tuple[int, ...], steps: int = 1) -> tuple[int, ...]:
        return (*shape[: self.axis], steps, *shape[self.axis :][1:])

    def state_like(self, steps: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(self.step_shape(steps.shape), accumulation_dtype(steps.dtype))

    def is_constant(self, array: Any) -> bool:
        return array.shape[self.axis] == 1

    def first(self, array: Array) -> Array:
        start = array.shape[self.axis] - 1 if self.reverse else 0
        return lax.slice_in_dim(array, start, start + 1, axis=self.axis)

    def last(self, array: Array) -> Array:
        return self.backwards().first(array)

    def previous(self, array: Array, initial: Array | None) -> Array:
        """What comes before each step: `initial`, or zeros, before the first."""
        # XLA fuses these with what reads them, where it would copy for a concatenation.
        shift, axis = -1 if self.reverse else 1, array.ndim + self.axis
        padding = [(shift, -shift, 0) if i == axis else (0, 0, 0) for i in range(array.ndim)]
        shifted = lax.pad(array, jnp.zeros((), array.dtype), padding)
        if initial is None:
            return shifted
        times = lax.broadcasted_iota(index_dtype(array.shape[axis]), array.shape, axis)
        return jnp.where(times == (array.shape[axis] - 1 if self.reverse else 0), initial, shifted)
