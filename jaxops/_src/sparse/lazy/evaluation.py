"""Runs a traced update, in which some tables have a `SparsePlan`."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core.graph import Value, bind
from jaxops._src.core.primitive import Caller, push_forward
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse.lazy.blocks import Blocks, needs_several_blocks
from jaxops._src.sparse.lazy.plan import SparsePlan
from jaxops._src.sparse.lazy.sparse_step import SparseStep
from jaxops._src.sparse.lazy.tracing import TracedUpdate


class _Operands(NamedTuple):
    arrays: list[Array]  # the graph's arguments, and the traced values that `tx` closes over
    terms: dict[str, Term]


def evaluate(
    traced: TracedUpdate,
    plans: Mapping[str, SparsePlan],
    callers: Mapping[str, Caller],
    arguments: Mapping[Value, Array],
    terms: Mapping[str, Term],
) -> list[Array]:
    """The graph's results. `terms` stand for the gradients of the tables in `plans`."""
    graph = traced.graph
    tables = [table for table in traced.tables if table.name in plans]
    given = dict(arguments)
    for table in tables:
        del given[table.gradient]
    read = [operand for equation in graph.equations for operand in equation.operands]
    for value in [*read, *graph.results]:
        if isinstance(value.constant, jax.core.Tracer):
            given[value] = value.constant
    operands = _Operands(list(given.values()), dict(terms))
    inputs = list(given)

    def run(operands: _Operands, at_once: bool = False) -> list[Array]:
        values = dict(zip(inputs, operands.arrays, strict=True))
        return _run(traced, plans, callers, values, operands.terms, at_once)

    def run_with_tangents(
        primals: tuple[_Operands], tangents: tuple[_Operands]
    ) -> tuple[list[Array], list[Array]]:
        moving = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, *tangents)
        # A loop of unknown length has no transpose.
        at_once = functools.partial(run, at_once=True)
        return run(*primals), push_forward(at_once, *primals, moving)

    if not any(needs_several_blocks(terms[table.name], table.rows) for table in tables):
        return run(operands)
    in_blocks = jax.custom_jvp(lambda operands: run(operands))
    in_blocks.defjvp(run_with_tangents, symbolic_zeros=True)
    return in_blocks(operands)


def _run(
    traced: TracedUpdate,
    plans: Mapping[str, SparsePlan],
    callers: Mapping[str, Caller],
    values: dict[Value, Array],
    terms: Mapping[str, Term],
    at_once: bool,
) -> list[Array]:
    """Values that hold the rows of a table in `plans` are never computed whole."""

    def whole(value: Value) -> Array:
        return cast(Array, values.get(value, value.constant))

    steps = []
    for table in traced.tables:
        if table.name in plans:
            caller = callers[table.name]
            # Every device sums all rows, since it cannot know which of them are its own.
            blocks = Blocks(terms[table.name], table.rows, caller.resplit(rows=()), at_once)
            steps.append(SparseStep(table, plans[table.name], blocks, caller, whole))
    reducers = {equation: step for step in steps for equation in step.plan.reductions}
    by_rows = {
        value
        for value, placements in traced.placements.items()
        if any(placement.table in plans for placement in placements)
    }
    for equation in traced.graph.equations:
        if equation in reducers:
            values[equation.results[0]] = reducers[equation].reduce(equation)
        elif by_rows.isdisjoint(equation.operands):
            results = bind(equation, [whole(operand) for operand in equation.operands])
            values.update(zip(equation.results, results, strict=True))
    written = {place: array for step in steps for place, array in step.write().items()}
    return [written.get(place, whole(value)) for place, value in enumerate(traced.graph.results)]
