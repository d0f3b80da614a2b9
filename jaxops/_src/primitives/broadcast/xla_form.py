"""The broadcast primitives as plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.broadcast.operands import Arithmetic, Operands, Pair, full_shape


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


def summed_to(term: Array, like: ShapeDtypeStruct) -> Array:
    total = term.sum([axis for axis, size in enumerate(like.shape) if size == 1], keepdims=True)
    total = total if jnp.issubdtype(like.dtype, jnp.complexfloating) else total.real
    return jnp.broadcast_to(total, like.shape).astype(like.dtype)


def tangent(operands: Operands, *, arithmetic: Arithmetic, like: ShapeDtypeStruct) -> list[Array]:
    terms = jax.tree.leaves(_scaled(arithmetic, operands.linear, operands.values, like.dtype))
    return [jnp.broadcast_to(functools.reduce(jnp.add, terms), like.shape).astype(like.dtype)]


def gradients(operands: Operands, *, arithmetic: Arithmetic, like: Pair) -> list[Array]:
    cotangent = jnp.broadcast_to(operands.linear, full_shape(operands, like))
    terms = jax.tree.map(lambda _: cotangent, like)
    terms = _scaled(arithmetic, terms, operands.values, cotangent.dtype)
    return jax.tree.leaves(jax.tree.map(summed_to, terms, like))
