"""The derivatives of broadcast arithmetic, as two linear primitives that transpose to each other.

All arrays have the result's rank, and a size of 1 where they are broadcast. Both primitives work
in float32 or wider and round once.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from jaxops._src.dtypes import accumulation_dtype
from jaxops._src.primitive import Caller, Primitive, push_forward


class Arithmetic(enum.IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3


class Pair(NamedTuple):
    """Something of each operand, or None where it is zero or not needed."""

    x: Any
    y: Any


class _Operands(NamedTuple):
    linear: Any  # the Pair of tangents, or the cotangent
    values: Pair


def tangent_of(
    arithmetic: Arithmetic, values: Pair, tangents: Pair, result: Array, caller: Caller
) -> Array:
    """Keeps only the values that the given tangents need, so a gradient saves no others."""
    has_dx, has_dy = tangents.x is not None, tangents.y is not None
    needs_x = has_dy and arithmetic in (Arithmetic.MULTIPLY, Arithmetic.DIVIDE)
    needs_y = arithmetic is Arithmetic.DIVIDE or (has_dx and arithmetic is Arithmetic.MULTIPLY)
    operands = _Operands(
        tangents, Pair(values.x if needs_x else None, values.y if needs_y else None)
    )
    return _tangent(operands, caller=caller, arithmetic=arithmetic, like=_like(result))[0]


def _like(operand: Any) -> ShapeDtypeStruct:
    operand = operand.aval if ad.is_undefined_primal(operand) else operand
    return ShapeDtypeStruct(operand.shape, operand.dtype)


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


def _summed_to(term: Array, like: ShapeDtypeStruct) -> Array:
    total = term.sum([axis for axis, size in enumerate(like.shape) if size == 1], keepdims=True)
    total = total if jnp.issubdtype(like.dtype, jnp.complexfloating) else total.real
    return jnp.broadcast_to(total, like.shape).astype(like.dtype)


class _Linear(Primitive):
    """`like` holds the results' shapes and dtypes. `plain` computes them as plain JAX."""

    plain: Callable[..., list[Array]]

    def results(self, operands: _Operands, *, like: Any, **params: Any) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(like)

    def compute(self, operands: _Operands, *, native: bool, **params: Any) -> list[Array]:
        return self.plain(operands, **params)

    def batch(self, operands: _Operands, size: int, *, like: Any, **params: Any) -> list[Array]:
        like = jax.tree.map(lambda one: ShapeDtypeStruct((size, *one.shape), one.dtype), like)
        return self(operands, like=like, **params)

    def jvp(
        self, operands: _Operands, tangents: _Operands, *, caller: Caller, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        plain = functools.partial(self.plain, **params)
        return self(operands, caller=caller, **params), push_forward(plain, operands, tangents)


class _Tangent(_Linear):
    name = "jaxops_broadcast_tangent"

    def plain(
        self, operands: _Operands, *, arithmetic: Arithmetic, like: ShapeDtypeStruct
    ) -> list[Array]:
        terms = jax.tree.leaves(_scaled(arithmetic, operands.linear, operands.values, like.dtype))
        return [jnp.broadcast_to(functools.reduce(jnp.add, terms), like.shape).astype(like.dtype)]

    def transpose(
        self, operands: _Operands, cotangent: Array, *, like: ShapeDtypeStruct, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        wanted = [term if ad.is_undefined_primal(term) else None for term in operands.linear]
        shapes = Pair(*(None if term is None else _like(term) for term in wanted))
        gradients = _gradients(operands._replace(linear=cotangent), like=shapes, **params)
        return zip((term for term in wanted if term is not None), gradients, strict=True)


class _Gradients(_Linear):
    name = "jaxops_broadcast_gradients"

    def why_no_kernel(self, operands: Any, **params: Any) -> str:
        return "there are no native kernels for the gradients of broadcast arithmetic"

    def plain(self, operands: _Operands, *, arithmetic: Arithmetic, like: Pair) -> list[Array]:
        cotangent, values = operands
        # A gradient that is shared by a vmap's examples gets a term from each.
        shape = jnp.broadcast_shapes(*(one.shape for one in jax.tree.leaves((operands, like))))
        terms = jax.tree.map(lambda _: jnp.broadcast_to(cotangent, shape), like)
        terms = _scaled(arithmetic, terms, values, cotangent.dtype)
        return jax.tree.leaves(jax.tree.map(_summed_to, terms, like))

    def transpose(
        self, operands: _Operands, *tangents: Array, like: Pair, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        cotangent = _like(operands.linear)
        shape = jnp.broadcast_shapes(
            *(a.shape for a in jax.tree.leaves((operands.values, tangents, cotangent)))
        )
        pair = jax.tree.unflatten(jax.tree.structure(like), tangents)
        whole = ShapeDtypeStruct(shape, cotangent.dtype)
        (tangent,) = _tangent(operands._replace(linear=pair), like=whole, **params)
        yield operands.linear, _summed_to(tangent, cotangent)


_tangent, _gradients = _Tangent(), _Gradients()
