"""The broadcast primitives as plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core.derivatives import summed_to
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.broadcast.operands import (
    Arithmetic,
    BackwardOperands,
    Pair,
    TangentOperands,
    full_shape,
)


def _scaled(arithmetic: Arithmetic, terms: Pair, values: Pair, dtype: np.dtype) -> Pair:
    """Each term times the derivative in its operand, of a result of `dtype`."""
    wide = accumulation_dtype(dtype)
    dx, dy = jax.tree.map(lambda term: term.astype(wide), terms)
    x, y = jax.tree.map(lambda value: value.astype(dtype).astype(wide), values)
    if dx is not None and arithmetic is Arithmetic.MULTIPLY:
        dx = dx * y
    elif dx is not None and arithmetic is Arithmetic.DIVIDE:
        dx = dx / y
    if dy is not None and arithmetic is Arithmetic.SUBTRACT:
        dy = -dy
    elif dy is not None and arithmetic is Arithmetic.MULTIPLY:
        dy = dy * x
    elif dy is not None and arithmetic is Arithmetic.DIVIDE:
        dy = -(dy / y) * (x / y)  # y * y would overflow or vanish long before these do.
    return Pair(dx, dy)


def _gradient(term: Array, like: ShapeDtypeStruct) -> Array:
    total = summed_to(term, like.update(dtype=term.dtype))
    total = total if jnp.issubdtype(like.dtype, jnp.complexfloating) else total.real
    return jnp.broadcast_to(total, like.shape).astype(like.dtype)


def tangent(
    operands: TangentOperands, *, arithmetic: Arithmetic, like: ShapeDtypeStruct
) -> list[Array]:
    terms = jax.tree.leaves(_scaled(arithmetic, operands.linear, operands.residuals, like.dtype))
    return [jnp.broadcast_to(functools.reduce(jnp.add, terms), like.shape).astype(like.dtype)]


def gradients(operands: BackwardOperands, *, arithmetic: Arithmetic, wanted: Pair) -> list[Array]:
    cotangent = jnp.broadcast_to(operands.linear[0], full_shape(operands, wanted))
    terms = jax.tree.map(lambda _: cotangent, wanted)
    terms = _scaled(arithmetic, terms, operands.residuals, cotangent.dtype)
    return jax.tree.leaves(jax.tree.map(_gradient, terms, wanted))
