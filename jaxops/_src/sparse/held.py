"""A table's gradient on its way through the backward pass, as parts that are not yet added up."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.graph import Equation, Value
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.terms import Term

TableShape = tuple[int, ...]  # (rows, width)


def matrix_shape(shape: tuple[int, ...]) -> TableShape:
    """A table of any rank is `[rows, width]` to its gradient. A scalar is no table."""
    return (shape[0], math.prod(shape[1:])) if shape else shape


class Dense(NamedTuple):
    """A part of the gradient that is no lookup's."""

    array: Array
    cause: Equation | None


Part = Term | Dense


@dataclasses.dataclass(frozen=True)
class Held:
    """An array with the elements of a table's gradient, in their order, as the sum of `parts`."""

    table: TableShape
    parts: tuple[Part, ...]
    array: Array | None = None  # only if the plan found an equation that reads it


Operand = Array | Held


def array_of(operand: Operand) -> Array:
    if not isinstance(operand, Held):
        return operand
    assert operand.array is not None
    return operand.array


def parts_of(operand: Operand, value: Value, table: TableShape) -> tuple[Part, ...]:
    """`value` is the operand's place in the graph."""
    if isinstance(operand, Held) and operand.table == table:
        return operand.parts
    return (Dense(jnp.reshape(array_of(operand), table), value.producer),)


def as_term(part: Part) -> Term:
    return terms.term_of_dense(part.array) if isinstance(part, Dense) else part
