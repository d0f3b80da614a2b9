"""What the broadcast primitives are given."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.core.derivatives import Cotangents, Linearized


class Arithmetic(enum.IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3


class Pair(NamedTuple):
    """Something of each operand, or None where it is zero or not needed."""

    x: Any
    y: Any


# The residuals are the operands' values.
TangentOperands = Linearized[Pair, Pair]
BackwardOperands = Linearized[Pair, Cotangents]


def needed_values(arithmetic: Arithmetic, values: Pair, moving: Pair) -> Pair:
    """Those that the derivatives in the `moving` operands read, so that no others are saved."""
    has_dx, has_dy = moving.x is not None, moving.y is not None
    needs_x = has_dy and arithmetic in (Arithmetic.MULTIPLY, Arithmetic.DIVIDE)
    needs_y = arithmetic is Arithmetic.DIVIDE or (has_dx and arithmetic is Arithmetic.MULTIPLY)
    return Pair(values.x if needs_x else None, values.y if needs_y else None)


def full_shape(*trees: Any) -> tuple[int, ...]:
    """Under `vmap`, even the cotangent may be broadcast."""
    return jnp.broadcast_shapes(*(array.shape for array in jax.tree.leaves(trees)))
