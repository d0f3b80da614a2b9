"""Reductions and products. The order of their terms follows from the shapes and the team's size.

The threads that will hold an element of the result each take a run of its terms, and then join
their parts by shuffles. Each ends with the same bits, since it only swaps the operands of others.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.reading.axis_labels import REDUCTIONS, product_labels
from jaxops._src.primitives.loop.writing import arrays, elementwise, indices, numbers
from jaxops._src.primitives.loop.writing.arrays import Array, Held
from jaxops._src.primitives.loop.writing.context import Context, Writer
from jaxops._src.primitives.loop.writing.elementwise import Function
from jaxops._src.primitives.loop.writing.indices import ByLane, Index, Position
from jaxops._src.primitives.loop.writing.scalars import (
    EXCHANGE,
    MOST_STATEMENTS,
    Code,
    Scalar,
    TooLargeError,
)

_WARP = 32
# Up to so many terms are quicker in one thread than by shuffles.
_MOST_SERIAL = 4
# A chain of so many multiply-adds takes about as long as starting the next ones.
_CHAIN = 8

# (the result's position, the term's number, whether there is such a term) for each term of a run
_Run = Callable[[Position, Sequence[tuple[Index, Scalar]]], Scalar]


def pairwise(combine: Function, terms: Sequence[Scalar]) -> Scalar:
    middle = len(terms) // 2
    if not middle:
        return terms[0]
    return combine(pairwise(combine, terms[:middle]), pairwise(combine, terms[middle:]))


def _part_count(terms: int, sharers: int) -> int:
    """A power of two, or whole warps. Warps join through shared memory, so those must pay."""
    if terms <= _MOST_SERIAL:
        return 1
    if terms > 2 * _WARP and sharers >= 2 * _WARP:
        return _WARP * min(sharers // _WARP, math.ceil(terms / _WARP))
    return min(sharers, _WARP, 1 << (terms - 1).bit_length())


def _reduced(
    context: Context, equation: Equation, terms: int, run: _Run, combine: Function
) -> Held:
    code = context.code
    result = equation.results[0]
    shape = context.examples.shape_of(result)
    size = math.prod(shape)
    if size * terms > MOST_STATEMENTS * code.team_size:
        raise TooLargeError
    layout = arrays.layout_of(size, code.team_size)
    sharers = arrays.sharers(size, code.team_size)
    parts = _part_count(terms, sharers)
    part = indices.lanes(code) % sharers % parts
    length = math.ceil(terms / parts)
    places = [part * length + i for i in range(length)]
    mine = [(indices.clamped(i, terms), indices.is_within(code, i, terms)) for i in places]

    totals = [run(indices.position_of(index, shape), mine) for index in layout]
    for level in range(min(parts, _WARP).bit_length() - 1):
        text = f"Lanes::Across({{0}}, {1 << level})"
        totals = [combine(one, code.make(text, [one], one.type, EXCHANGE)) for one in totals]
    if parts > _WARP:
        totals = _across_warps(code, totals, layout, part // _WARP, combine)
    return Held(code, shape, layout, [context.rounded(total, result) for total in totals])


def _across_warps(
    code: Code, totals: Sequence[Scalar], layout: arrays.Layout, warp: Index, combine: Function
) -> list[Scalar]:
    assert isinstance(warp, ByLane)
    warps = int(warp.numbers.max()) + 1
    of_parts = [indices.by_lane(indices.numbers_of(i) * warps + warp.numbers) for i in layout]
    size = 1 + max(int(np.max(indices.numbers_of(index))) for index in of_parts)
    parts = Held(code, (size,), of_parts, totals)
    return [
        pairwise(combine, [parts.element(index * warps + other) for other in range(warps)])
        for index in layout
    ]


def _identity(name: str, dtype: np.dtype) -> object:
    if name in ("max", "min") and dtype != np.bool_:
        info = None if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo(dtype)
        least, most = (info.min, info.max) if info else (-np.inf, np.inf)
        return least if name == "max" else most
    return {"mul": 1, "min": 1, "and": -1}.get(name, 0)


def _reduction(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    (array,) = operands
    dtype = equation.results[0].aval.dtype
    name = equation.name.removeprefix("reduce_")
    name = {"sum": "add", "prod": "mul"}.get(name, name)
    combine = elementwise.binary(code, name, dtype)
    identity = numbers.literal(code, _identity(name, dtype), dtype)
    axes = sorted(equation.params["axes"])
    sizes = [array.shape[axis] for axis in axes]

    def term(position: Position, number: Index) -> Scalar:
        source = list(position)
        for axis, index in zip(axes, indices.position_of(number, sizes), strict=True):
            source.insert(axis, index)
        return array.at(tuple(source))

    def run(position: Position, mine: Sequence[tuple[Index, Scalar]]) -> Scalar:
        terms = [code.select(exists, term(position, number), identity) for number, exists in mine]
        return pairwise(combine, terms)

    if math.prod(sizes) == 1:
        return context.result(equation, lambda position: term(position, 0), operands)
    return _reduced(context, equation, math.prod(sizes), run, combine)


def _factor(code: Code, array: Array, uses: int) -> Array:
    """`uses` says in how many terms each element is."""
    if uses == 1 or array.is_constant or code.team_size == 1:
        return array
    if array.work == 0 and array.held is None:  # a view of a held array
        return array
    return arrays.hold(code, array).for_many_reads


def _product(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    result = equation.results[0]
    dtype = result.aval.dtype
    labels = product_labels(equation)
    summed = {
        label: size
        for label, size in zip(labels.operands[0], operands[0].shape, strict=True)
        if label not in labels.result
    }
    terms = math.prod(summed.values())
    count = terms * math.prod(context.examples.shape_of(result))
    factors = [_factor(code, operand, count // operand.size) for operand in operands]
    multiply = elementwise.product(context, equation)
    multiply_add = elementwise.multiply_add(code, dtype)
    add = elementwise.binary(code, "add", dtype)
    zero = numbers.literal(code, 0, dtype)

    def pair(position: Position, number: Index, exists: Scalar) -> list[Scalar]:
        known = dict(zip(labels.result, position, strict=True))
        known.update(zip(summed, indices.position_of(number, list(summed.values())), strict=True))
        scalars = (
            factor.at(tuple(known[label] for label in axes))
            for factor, axes in zip(factors, labels.operands, strict=True)
        )
        return [code.select(exists, numbers.converted(code, one, dtype), zero) for one in scalars]

    def chain(pairs: Sequence[Sequence[Scalar]]) -> Scalar:
        first = multiply(*pairs[0])
        return functools.reduce(lambda total, two: multiply_add(*two, total), pairs[1:], first)

    def run(position: Position, mine: Sequence[tuple[Index, Scalar]]) -> Scalar:
        pairs = [pair(position, *one) for one in mine]
        return pairwise(add, [chain(pairs[i : i + _CHAIN]) for i in range(0, len(pairs), _CHAIN)])

    def only_term(position: Position) -> Scalar:
        return context.rounded(multiply(*pair(position, 0, code.flag(True))), result)

    if terms == 1:
        return context.result(equation, only_term, factors, work=1)
    return _reduced(context, equation, terms, run, add)


WRITERS: dict[str, Writer] = {"dot_general": _product, **dict.fromkeys(REDUCTIONS, _reduction)}
