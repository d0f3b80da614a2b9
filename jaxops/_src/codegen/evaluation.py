"""Evaluates expressions in JAX, with their custom derivatives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import CustomFunction, Expression, PrimitiveCall
from jaxops._src.codegen.rounding import round_to

Arrays = Sequence[Array]


def evaluate(results: Sequence[Expression], known: Mapping[Expression, Array]) -> list[Array]:
    """The `known` arrays all have one shape, whose last axis is a row."""
    like = next(iter(known.values()))
    arrays = dict(known)
    calls = dict[Expression, Arrays]()
    for expression in ex.in_order(results, known):
        if expression.operation == "result":
            arrays[expression] = calls[expression.operands[0]][cast(int, expression.detail)]
            continue
        operands = [arrays[operand] for operand in expression.operands]
        if isinstance(function := expression.detail, CustomFunction):
            call = _call_vjp if function.is_vjp else _call_jvp
            calls[expression] = call(function, operands)
        else:
            arrays[expression] = _apply(expression, operands, like)
    return [arrays[result] for result in results]


def bound(expressions: Iterable[Expression], arrays: Iterable[Array]) -> dict[Expression, Array]:
    return dict(zip(expressions, arrays, strict=True))


def _apply(expression: Expression, operands: Arrays, like: Array) -> Array:
    match expression.operation:
        case "number":
            return jnp.full_like(like, ex.value_of(expression), expression.dtype)
        case "convert":
            return operands[0].astype(expression.dtype)
        case "round_to":
            return round_to(operands[0], cast(np.dtype, expression.detail))
        case "row_sum":
            return jnp.broadcast_to(operands[0].sum(-1, keepdims=True), operands[0].shape)
    assert isinstance(expression.detail, PrimitiveCall), f"{expression.detail} has no value"
    primitive, params = expression.detail
    return primitive.bind(*operands, **dict(params))


def _floats(arrays: Arrays, expressions: Sequence[Expression]) -> list[Array]:
    pairs = zip(arrays, expressions, strict=True)
    return [array for array, expression in pairs if expression.dtype.kind == "f"]


def _call_jvp(function: CustomFunction, operands: Arrays) -> Arrays:
    @jax.custom_jvp
    def call(*arguments: Array) -> Arrays:
        return evaluate(function.results, bound(function.arguments, arguments))

    @call.defjvp
    def push_forward(arguments: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        rule = function.rule()
        known = bound(function.arguments, arguments)
        known |= bound(rule.linear, _floats(tangents, function.arguments))
        both = evaluate([*rule.results, *rule.derivatives], known)
        results = both[: len(rule.results)]
        derivatives = iter(both[len(rule.results) :])
        no_tangent = cast(Array, np.zeros(arguments[0].shape, jax.dtypes.float0))
        return results, [
            next(derivatives) if result.dtype.kind == "f" else no_tangent for result in results
        ]

    return call(*operands)


def _call_vjp(function: CustomFunction, operands: Arrays) -> Arrays:
    @jax.custom_vjp
    def call(*arguments: Array) -> Arrays:
        return evaluate(function.results, bound(function.arguments, arguments))

    def forward(*arguments: Array) -> tuple[Arrays, Arrays]:
        return evaluate(function.rule().results, bound(function.arguments, arguments)), arguments

    def pull_back(arguments: Arrays, cotangents: Arrays) -> tuple[Array | None, ...]:
        rule = function.rule()
        known = bound(function.arguments, arguments)
        known |= bound(rule.linear, _floats(cotangents, function.results))
        derivatives = iter(evaluate(rule.derivatives, known))
        return tuple(
            next(derivatives) if argument.dtype.kind == "f" else None for argument in arguments
        )

    call.defvjp(forward, pull_back)
    return call(*operands)
