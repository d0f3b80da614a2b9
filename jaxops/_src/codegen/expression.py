"""A scalar program, as a graph of expressions. Equal expressions are one object.

The program runs for each element of a row. Only `row_sum` looks at the row's other elements.
"""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.typing import DTypeLike


class UntranslatableError(Exception):
    """Its message names what is in the way, such as "the operation sort"."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Expression:
    """Make one with the functions below, so that `is` and `==` compare whole programs."""

    operation: str  # the name of a JAX primitive, or of one of the functions below
    operands: tuple["Expression", ...]
    dtype: np.dtype
    detail: Hashable


class PrimitiveCall(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...]


class CustomRule(NamedTuple):
    """In terms of a custom function's `arguments`, and of `linear`."""

    results: tuple[Expression, ...]  # which the rule may compute in another way than the function
    # For a JVP, the float arguments' tangents; for a VJP, the float results' cotangents.
    linear: tuple[Expression, ...]
    derivatives: tuple[Expression, ...]  # the float results' tangents, or arguments' cotangents


@dataclasses.dataclass(frozen=True, eq=False)
class CustomFunction:
    """A function with a derivative rule of its own. The rule is lazy, since it may call it."""

    is_vjp: bool
    arguments: tuple[Expression, ...]
    results: tuple[Expression, ...]
    rule: Callable[[], CustomRule]


_KNOWN = weakref.WeakValueDictionary[Hashable, Expression]()


def _make(
    operation: str, operands: Iterable[Expression], dtype: DTypeLike, detail: Hashable = None
) -> Expression:
    fields = operation, tuple(operands), np.dtype(dtype), detail
    return _KNOWN.setdefault(fields, Expression(*fields))


def symbol(name: Hashable, dtype: DTypeLike) -> Expression:
    return _make("symbol", (), dtype, name)


def symbols(name: Hashable, count: int, dtype: DTypeLike) -> tuple[Expression, ...]:
    return tuple(symbol((name, index), dtype) for index in range(count))


def number(value: float, dtype: DTypeLike) -> Expression:
    # As bytes, NaN equals itself and -0.0 differs from 0.0.
    with np.errstate(over="ignore"):
        return _make("number", (), dtype, np.asarray(value).astype(dtype).tobytes())


def value_of(constant: Expression) -> float:
    return np.frombuffer(cast(bytes, constant.detail), constant.dtype).item()


def apply(
    primitive: Primitive,
    operands: Sequence[Expression],
    dtype: DTypeLike,
    params: Mapping[str, Hashable] | None = None,
) -> Expression:
    call = PrimitiveCall(primitive, tuple((params or {}).items()))
    return _make(primitive.name, operands, dtype, call)


def named(operation: str, operands: Sequence[Expression], dtype: DTypeLike) -> Expression:
    """An operation of the table that has no parameters. It can be printed, and not evaluated."""
    return _make(operation, operands, dtype)


def add(first: Expression, second: Expression) -> Expression:
    return apply(lax.add_p, (first, second), first.dtype)


def multiply(first: Expression, second: Expression) -> Expression:
    return apply(lax.mul_p, (first, second), first.dtype, {"out_dtype": None})


def where(flag: Expression, if_true: Expression, if_false: Expression) -> Expression:
    return apply(lax.select_n_p, (flag, if_false, if_true), if_true.dtype)


def stop_gradient(operand: Expression) -> Expression:
    return apply(primitives.stop_gradient_p, (operand,), operand.dtype)


def convert(operand: Expression, dtype: DTypeLike) -> Expression:
    if operand.dtype == dtype:
        return operand
    if operand.operation == "number" and np.dtype(dtype).kind == "f":
        return number(value_of(operand), dtype)
    return _make("convert", (operand,), dtype)


def round_to(operand: Expression, narrow: DTypeLike) -> Expression:
    """The nearest value of `narrow`, still in the operand's dtype."""
    return _make("round_to", (operand,), operand.dtype, np.dtype(narrow))


def unrounded(value: Expression, dtype: DTypeLike) -> Expression:
    """Without a last rounding to the dtype that it is about to be stored in."""
    return value.operands[0] if value.operation == "round_to" and value.detail == dtype else value


def row_sum(operand: Expression) -> Expression:
    return _make("row_sum", (operand,), operand.dtype)


def call(function: CustomFunction, operands: Sequence[Expression]) -> list[Expression]:
    """Each result picks from one expression, so that a rule sees all its cotangents at once."""
    whole = _make("call", operands, np.void, function)
    return [_make("result", (whole,), result.dtype, i) for i, result in enumerate(function.results)]


def in_order(results: Iterable[Expression], given: Collection[Expression] = ()) -> list[Expression]:
    """All that lies between `given` and `results`, each after its operands.

    The order depends on the program alone, so that its source does too.
    """
    ordered = dict[Expression, None]()
    stack = list(results)[::-1]
    while stack:
        last = stack[-1]
        if last in ordered or last in given:
            stack.pop()
            continue
        missing = [
            operand for operand in last.operands if operand not in ordered and operand not in given
        ]
        if missing:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def depending_on(sources: Iterable[Expression], ordered: Iterable[Expression]) -> set[Expression]:
    """`sources`, and those of `ordered` that they reach."""
    reached = set(sources)
    for expression in ordered:
        if not reached.isdisjoint(expression.operands):
            reached.add(expression)
    return reached


def substitute(
    results: Sequence[Expression], replacements: Mapping[Expression, Expression]
) -> tuple[Expression, ...]:
    new = dict(replacements)
    for old in in_order(results, replacements):
        new[old] = _make(old.operation, map(new.__getitem__, old.operands), old.dtype, old.detail)
    return tuple(new[result] for result in results)


def has_rules(results: Iterable[Expression]) -> bool:
    return any(expression.operation == "call" for expression in in_order(results))


def without_rules(results: Sequence[Expression]) -> tuple[Expression, ...]:
    """With each custom function's body in place of its call."""
    new = dict[Expression, Expression]()
    bodies = dict[Expression, tuple[Expression, ...]]()
    for old in in_order(results):
        if old.operation == "result":
            new[old] = bodies[old.operands[0]][cast(int, old.detail)]
            continue
        operands = [new[operand] for operand in old.operands]
        if isinstance(function := old.detail, CustomFunction):
            arguments = dict(zip(function.arguments, operands, strict=True))
            bodies[old] = substitute(without_rules(function.results), arguments)
        else:
            new[old] = _make(old.operation, operands, old.dtype, old.detail)
    return tuple(new[result] for result in results)
