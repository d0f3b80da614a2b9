"""Two linear primitives that transpose to each other. `gradients` has a kernel."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import ad, partial_eval

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, push_forward
from jaxops._src.core.sharding import Split, local_shape, on_each_shard, summed_axes
from jaxops._src.primitives.broadcast import choice, ffi, xla_form
from jaxops._src.primitives.broadcast.operands import (
    Arithmetic,
    Operands,
    Pair,
    full_shape,
    needed_values,
)


def tangent_of(
    arithmetic: Arithmetic, values: Pair, tangents: Pair, result: Array, caller: Caller
) -> Array:
    operands = Operands(tangents, needed_values(arithmetic, values, tangents))
    return _tangent(operands, caller=caller, arithmetic=arithmetic, like=_like(result))[0]


def _like(operand: Any) -> ShapeDtypeStruct:
    operand = operand.aval if ad.is_undefined_primal(operand) else operand
    return ShapeDtypeStruct(operand.shape, operand.dtype)


class _Linear(Primitive):
    """`like` holds the results' shapes and dtypes. `plain` computes them as plain JAX."""

    plain: Callable[..., list[Array]]

    def results(self, operands: Operands, *, like: Any, **params: Any) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(like)

    def compute(self, operands: Operands, *, native: bool, **params: Any) -> list[Array]:
        return self.plain(operands, **params)

    def batch(self, operands: Operands, size: int, *, like: Any, **params: Any) -> list[Array]:
        like = jax.tree.map(lambda one: ShapeDtypeStruct((size, *one.shape), one.dtype), like)
        return self(operands, like=like, **params)

    def jvp(
        self, operands: Operands, tangents: Operands, *, caller: Caller, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        plain = functools.partial(self.plain, **params)
        return self(operands, caller=caller, **params), push_forward(plain, operands, tangents)


class _Tangent(_Linear):
    name = "jaxops_broadcast_tangent"
    why_plain = "its tangent is plain arithmetic"
    plain = staticmethod(xla_form.tangent)

    def transpose(
        self,
        operands: Operands,
        cotangent: Array,
        *,
        caller: Caller,
        arithmetic: Arithmetic,
        like: ShapeDtypeStruct,
    ) -> Iterator[tuple[Any, Array]]:
        has_slope_1 = (arithmetic <= Arithmetic.SUBTRACT, arithmetic is Arithmetic.ADD)
        wanted = [term if ad.is_undefined_primal(term) else None for term in operands.linear]
        for i, term in enumerate(wanted):
            if term is not None and has_slope_1[i] and _like(term) == like:
                yield term, cotangent
                wanted[i] = None
        if terms := [term for term in wanted if term is not None]:
            shapes = Pair(*(None if term is None else _like(term) for term in wanted))
            operands = Operands(cotangent, needed_values(arithmetic, operands.values, shapes))
            gradients = _gradients(operands, caller=caller, arithmetic=arithmetic, like=shapes)
            yield from zip(terms, gradients, strict=True)


class _Gradients(_Linear):
    name = "jaxops_broadcast_gradients"
    plain = staticmethod(xla_form.gradients)

    def dtype(self, operands: Operands) -> np.dtype:
        return operands.linear.dtype

    def why_no_kernel(self, operands: Operands, **params: Any) -> str | None:
        return choice.why_no_kernel(operands, params["like"])

    def why_slower(self, operands: Operands, platform: str, **params: Any) -> str | None:
        return choice.why_slower(operands, params["like"], platform)

    def compute(self, operands: Operands, *, native: bool, **params: Any) -> list[Array]:
        return (ffi if native else xla_form).gradients(operands, **params)

    def on_shards(
        self, operands: Operands, split: Split, *, like: Pair, **params: Any
    ) -> list[Array]:
        specs, results = jax.tree.map(lambda array: split.spec(array.shape), (operands, like))

        def part(whole: ShapeDtypeStruct, spec: jax.P) -> ShapeDtypeStruct:
            dtype = accumulation_dtype(whole.dtype) if summed_axes(specs, spec) else whole.dtype
            return ShapeDtypeStruct(local_shape(whole.shape, spec), dtype)

        def compute(operands: Operands) -> list[Array]:
            parts = self(operands, like=jax.tree.map(part, like, results), **params)
            return [
                lax.psum(own, summed_axes(specs, spec)).astype(whole.dtype)
                for own, whole, spec in zip(
                    parts, jax.tree.leaves(like), jax.tree.leaves(results), strict=True
                )
            ]

        return on_each_shard(compute, operands, specs, jax.tree.leaves(results))

    def transpose(
        self, operands: Operands, *tangents: Array, like: Pair, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        cotangent = _like(operands.linear)
        whole = ShapeDtypeStruct(full_shape(operands.values, tangents, cotangent), cotangent.dtype)
        pair = jax.tree.unflatten(jax.tree.structure(like), tangents)
        (tangent,) = _tangent(operands._replace(linear=pair), like=whole, **params)
        yield operands.linear, xla_form.summed_to(tangent, cotangent)


def _drop_unused_gradient(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """XLA cannot prune a custom call. JAX's versions differ in `rest`."""
    equation = rest[-1]
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    params = equation.params
    like = Pair(*(one if keep else None for one, keep in zip(params["like"], used, strict=True)))
    cotangent, values = params["tree"].unflatten(range(len(equation.invars)))
    operands = Operands(cotangent, needed_values(params["arithmetic"], values, like))
    kept, tree = jax.tree.flatten(operands)
    return [i in kept for i in range(len(equation.invars))], equation.replace(
        invars=[equation.invars[i] for i in kept],
        outvars=list(itertools.compress(equation.outvars, used)),
        params={**params, "like": like, "tree": tree},
    )


_tangent, _gradients = _Tangent(), _Gradients()
partial_eval.dce_rules[_gradients.primitive] = _drop_unused_gradient
