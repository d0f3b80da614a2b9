"""Lets a loop kernel take and give an array as it lies on the other side of a transposition."""

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.graph import Value

Order = tuple[int, ...] | None  # an array's axes as memory has them


def type_in_memory(value: Value, order: Order) -> ShapedArray:
    aval = value.aval
    return aval if order is None else aval.update(shape=tuple(aval.shape[axis] for axis in order))


def to_memory(array: Array, order: Order) -> Array:
    """XLA cancels this with the program's own transposition."""
    return array if order is None else lax.transpose(array, order)


def from_memory(array: Array, order: Order) -> Array:
    return array if order is None else lax.transpose(array, np.argsort(order).tolist())
