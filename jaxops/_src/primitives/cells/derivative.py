"""A cell's derivative: JAX differentiates its expressions, and the result is translated back.

Only what moves gets a gradient, and only results with a cotangent pass one back. A zero in their
place would not do, as zero times an infinite slope is NaN.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.evaluation import bound, evaluate
from jaxops._src.codegen.expression import Expression
from jaxops._src.primitives.cells import translation
from jaxops._src.primitives.cells.cell import Cell, Stream, pieces_of
from jaxops._src.primitives.cells.residuals import fewest_to_save

Expressions = tuple[Expression, ...]
Flags = tuple[bool, ...]


class Moving(NamedTuple):
    """Which of a cell's arguments have tangents. Its states and products always may."""

    inputs: Flags
    parameters: Flags


class Live(NamedTuple):
    """Which of a loop's results have cotangents."""

    streams: Flags  # of `Cell.streams_out`
    states: Flags


class Forward(NamedTuple):
    """What a forward kernel computes. It has no custom calls."""

    next: Expressions
    streams: tuple[Stream, ...]  # as `Cell.streams_out`
    slopes: Expressions = ()  # the residuals, in two arrays
    links: Expressions = ()


class Backward(NamedTuple):
    """In terms of its symbols, the residuals, the parameters and the inputs by sequence."""

    d_next: Expressions  # symbols
    d_streams: tuple[Stream, ...]  # symbols, for the live streams
    d_states: Expressions
    d_products: Expressions
    d_parameters: Expressions  # of the moving ones
    d_inputs: tuple[Stream, ...]  # of the moving ones. Each unit has a term, even by sequence.


def _arguments(cell: Cell) -> Expressions:
    return *cell.states, *cell.products, *cell.parameters, *pieces_of(cell.inputs)


def _regrouped(pieces: Sequence[Expression], streams: Sequence[Stream]) -> tuple[Stream, ...]:
    rest = iter(pieces)
    return tuple(
        stream._replace(pieces=tuple(next(rest) for _ in stream.pieces)) for stream in streams
    )


def _as_forward(cell: Cell, results: Expressions) -> Forward:
    count = len(cell.states)
    return Forward(results[:count], _regrouped(results[count:], cell.streams_out))


@functools.lru_cache(maxsize=256)
def _differentiated(cell: Cell, moving: Moving, live: Live) -> tuple[Expressions, Backward]:
    """Also gives the live results as differentiation computes them, by the custom rules."""
    d_next = ex.symbols("d_next", len(cell.states), cell.real)
    d_streams = [
        Stream(stream.dtype, ex.symbols(("d_stream", i), len(stream.pieces), cell.real))
        for i, stream in enumerate(cell.streams_out)
    ]
    d_streams = list(itertools.compress(d_streams, live.streams))
    cotangents = [*itertools.compress(d_next, live.states), *pieces_of(d_streams)]
    results = [
        *itertools.compress(cell.next, live.states),
        *pieces_of(itertools.compress(cell.streams_out, live.streams)),
    ]
    inputs = list(itertools.compress(cell.inputs, moving.inputs))
    parameters = list(itertools.compress(cell.parameters, moving.parameters))
    movers = [*cell.states, *cell.products, *parameters, *pieces_of(inputs)]
    arguments = [*_arguments(cell), *cotangents]

    def both_passes(*arrays: Array) -> list[Array]:
        known = bound(arguments, arrays)
        values, pull_back = jax.vjp(
            lambda *moved: evaluate(results, known | bound(movers, moved)),
            *(known[mover] for mover in movers),
        )
        return [*values, *pull_back([known[cotangent] for cotangent in cotangents])]

    rest = iter(translation.trace(both_passes, arguments, cell.real))
    values, d_states, d_products, d_parameters = (
        tuple(next(rest) for _ in group)
        for group in (results, cell.states, cell.products, parameters)
    )
    d_inputs = _regrouped(list(rest), inputs)
    return values, Backward(d_next, tuple(d_streams), d_states, d_products, d_parameters, d_inputs)


def _whole(cell: Cell, moving: Moving) -> tuple[Expressions, Backward]:
    all_live = Live((True,) * len(cell.streams_out), (True,) * len(cell.states))
    return _differentiated(cell, moving, all_live)


def _gradients(backward: Backward) -> Expressions:
    d_inputs = pieces_of(backward.d_inputs)
    return *backward.d_states, *backward.d_products, *backward.d_parameters, *d_inputs


@functools.lru_cache(maxsize=256)
def forward(cell: Cell, moving: Moving | None) -> Forward:
    """Without `moving`, that of a loop which is not differentiated."""
    if moving is None:
        return _as_forward(cell, ex.without_rules(cell.results))
    values, backward = _whole(cell, moving)
    ordered = ex.in_order(_gradients(backward))
    linear = ex.depending_on([*backward.d_next, *pieces_of(backward.d_streams)], ordered)
    used = [
        operand for expression in ordered if expression in linear for operand in expression.operands
    ]
    read = dict.fromkeys([*used, *_gradients(backward)])
    needed = [expression for expression in read if expression not in linear]
    by_unit = pieces_of(stream for stream in cell.inputs if not stream.is_by_sequence)
    saved = fewest_to_save([*cell.states, *cell.products, *by_unit], needed)
    # A unit's part of each array must be whole vectors of 1, 2 or 4, so 3 become 4 and 5 are 4 + 1.
    slopes = len(saved) if len(saved) < 3 else (len(saved) + 1) // 4 * 4
    saved += saved[-1:] * (slopes - len(saved))
    return _as_forward(cell, values)._replace(
        slopes=tuple(saved[:slopes]), links=tuple(saved[slopes:])
    )


def with_live_states(cell: Cell, moving: Moving, live: Live) -> Live:
    """A state also has a cotangent if it reaches a live result, in any number of steps."""
    _, whole = _whole(cell, moving)
    ordered = ex.in_order(_gradients(whole))
    d_streams = pieces_of(itertools.compress(whole.d_streams, live.streams))
    while True:
        reached = ex.depending_on(
            [*itertools.compress(whole.d_next, live.states), *d_streams], ordered
        )
        states = [
            is_live or d_state in reached
            for is_live, d_state in zip(live.states, whole.d_states, strict=True)
        ]
        states[0] |= not reached.isdisjoint(whole.d_products)
        if tuple(states) == live.states:
            return live
        live = live._replace(states=tuple(states))


def backward(cell: Cell, moving: Moving, live: Live) -> Backward:
    return _differentiated(cell, moving, with_live_states(cell, moving, live))[1]


def all_moving(cell: Cell) -> Moving:
    return Moving((True,) * len(cell.inputs), (True,) * len(cell.parameters))


def check_rules(cell: Cell) -> None:
    """Raises `UntranslatableError` if a custom rule has no translation. JAX's own rules all do."""
    if ex.has_rules(cell.results):
        _whole(cell, all_moving(cell))


@functools.lru_cache(maxsize=256)
def has_sums(cell: Cell) -> bool:
    """In any pass."""
    results = cell.results
    if ex.has_rules(cell.results):
        values, whole = _whole(cell, all_moving(cell))
        results = *ex.without_rules(results), *values, *_gradients(whole)
    return any(expression.operation == "row_sum" for expression in ex.in_order(results))
