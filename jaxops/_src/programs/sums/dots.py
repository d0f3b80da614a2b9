"""A `dot_general` as an einsum, whose subscripts are numbers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Value
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums.accesses import FLOATS, is_held_by

# One for each axis. Label i < result.ndim is axis i of the result, and the others are contracted.
Labels = tuple[int, ...]
Precision = tuple[lax.Precision, lax.Precision] | None

_PARAMETERS = {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"}


class Operand(NamedTuple):
    value: Value
    labels: Labels


def is_plain(dot: Equation, one_hot: Value | None = None) -> bool:
    """Whether it only multiplies and adds floats. An algorithm may also round its operands.

    An operand that is `one_hot` may have any dtype, since all hold 0 and 1.
    """
    if not _PARAMETERS.issuperset(dot.params) or why_pinned(dot):
        return False
    result = dot.results[0].aval
    if result.dtype not in FLOATS:
        return False
    has_sizes = all(has_known_size(value.aval) for value in (*dot.operands, *dot.results))
    floats = [operand for operand in dot.operands if operand is not one_hot] or dot.operands
    is_widening = all(is_held_by(operand.aval.dtype, result.dtype) for operand in floats)
    has_algorithm = not isinstance(dot.params["precision"], tuple | None)
    return has_sizes and is_widening and not has_algorithm


def working_dtype(dot: Equation) -> np.dtype:
    """That of its operands, which JAX converts to the result's if they differ."""
    left, right = (operand.aval.dtype for operand in dot.operands)
    return np.dtype(left if left == right else dot.results[0].aval.dtype)


def has_known_size(aval: ShapedArray) -> bool:
    """Neither symbolic nor empty."""
    return isinstance(aval.size, int) and aval.size != 0


def operands_of(dot: Equation) -> tuple[Operand, Operand]:
    """For `ij,jk->ik` the labels are (0, 2) and (2, 1)."""
    contracted, batch = dot.params["dimension_numbers"]
    rank = dot.results[0].aval.ndim
    free_labels = iter(range(len(batch[0]), rank))
    operands = []
    for side, value in enumerate(dot.operands):
        shared = {axis: label for label, axis in enumerate(batch[side])}
        shared |= {axis: label for label, axis in enumerate(contracted[side], rank)}
        axes = range(value.aval.ndim)
        labels = [shared[axis] if axis in shared else next(free_labels) for axis in axes]
        operands.append(Operand(value, tuple(labels)))
    return operands[0], operands[1]


def sizes_of(dot: Equation) -> tuple[int, ...]:
    """Of each label."""
    sizes = {
        label: size
        for value, labels in operands_of(dot)
        for label, size in zip(labels, value.aval.shape, strict=True)
    }
    return tuple(sizes[label] for label in range(len(sizes)))


def both_orders(dot: Equation) -> list[tuple[Operand, Operand]]:
    left, right = operands_of(dot)
    return [(left, right), (right, left)]


def contract(
    left: tuple[Array, Labels],
    right: tuple[Array, Labels],
    result: Labels,
    precision: Precision,
    dtype: np.dtype,
) -> Array:
    return jnp.einsum(*left, *right, result, precision=precision, preferred_element_type=dtype)


def rearranged(array: Array, labels: Labels, wanted: Labels) -> Array:
    return array.transpose([labels.index(label) for label in wanted])
