"""Decides whether a table's step can run on the looked-up rows alone."""

from collections.abc import Collection
from typing import NamedTuple

from jaxops._src.core.graph import Equation, Value
from jaxops._src.sparse.lazy.axes import operand_axes, summed_axes
from jaxops._src.sparse.lazy.placement import Placement
from jaxops._src.sparse.lazy.rounding import is_half
from jaxops._src.sparse.lazy.tracing import Table, TracedUpdate

RowsOf = tuple[Value, int]  # a value, and its axis that holds the table's rows


class RowProgram(NamedTuple):
    """Computes some values' rows from the same rows of others."""

    sources: list[RowsOf]  # arguments, and what can only be computed whole
    equations: list[tuple[Equation, int]]  # in order, each with its result's axis
    results: list[RowsOf]


class Write(NamedTuple):
    position: int  # among the graph's results
    old: Value
    new: Value


class SparsePlan(NamedTuple):
    """The rows that were not looked up are never read.

    A reduction over all rows is of the gradient alone, so each of those rows adds the same to it.
    """

    reductions: dict[Equation, RowProgram]  # the programs give the equations' operands
    writes: list[Write]
    program: RowProgram  # of the writes' new values
    # What each write adds, if all are of the form `x += f(gradient, earlier writes)`.
    # XLA then computes the rows within its scatters, and stores none on the way.
    increments: list[RowProgram] | None


class DensePlan(NamedTuple):
    reason: str


def _row_program(
    traced: TracedUpdate, results: list[RowsOf], rows: int, given: Collection[Value] = ()
) -> RowProgram:
    """`given` values are sources, though they could be computed."""
    wanted: dict[Value, dict[int, None]] = {}
    for value, axis in results:
        wanted.setdefault(value, {})[axis] = None
    equations = []
    for equation in reversed(traced.graph.equations):
        result = equation.results[0] if equation.results else None
        if result not in wanted or result in given:
            continue
        for axis in list(wanted[result]):
            axes = operand_axes(equation, axis, rows)
            if axes is None:
                continue
            del wanted[result][axis]
            equations.append((equation, axis))
            for operand, operand_axis in zip(equation.operands, axes, strict=True):
                if operand_axis is not None:
                    wanted.setdefault(operand, {})[operand_axis] = None
    sources = [(value, axis) for value, axes in wanted.items() for axis in axes]
    return RowProgram(sources, equations[::-1], results)


def _reduction(
    traced: TracedUpdate, table: Table, equation: Equation, axes: dict[Value, int]
) -> RowProgram | None:
    """The program of its operands, if the equation reduces rows that follow from the gradient."""
    summed = summed_axes(equation)
    if not summed or not all(operand in axes for operand in equation.operands):
        return None
    operands = [(operand, axes[operand]) for operand in equation.operands]
    if any(axis not in among for (_, axis), among in zip(operands, summed, strict=True)):
        return None
    # A product must pair the rows of one operand with those of the other.
    if len({among.index(axis) for (_, axis), among in zip(operands, summed, strict=True)}) != 1:
        return None
    program = _row_program(traced, operands, table.rows)
    return program if program.sources == [(table.gradient, 0)] else None


def _keeps_rows_apart(equation: Equation, axes: dict[Value, int], rows: int) -> bool:
    if len(equation.results) != 1 or equation.results[0] not in axes:
        return False
    needed = operand_axes(equation, axes[equation.results[0]], rows)
    return needed is not None and all(
        axes.get(operand, axis) == axis
        for operand, axis in zip(equation.operands, needed, strict=True)
    )


def _increment(write: Write) -> Value | None:
    """The `x` of `new = old + x`. Half precision needs more than an addition: see rounding.py."""
    equation = write.new.producer
    if equation is None or equation.name != "add" or is_half(write.old.aval.dtype):
        return None
    first, second = equation.operands
    if write.old not in (first, second) or first.aval.shape != second.aval.shape:
        return None
    return second if first is write.old else first


def _increments(traced: TracedUpdate, writes: list[Write], rows: int) -> list[RowProgram] | None:
    # XLA would copy an array that one scatter reads while another may change it.
    old_rows = {write.old for write in writes}
    programs = []
    for index, write in enumerate(writes):
        increment = _increment(write)
        if increment is None:
            return None
        written = {earlier.new for earlier in writes[:index]}
        program = _row_program(traced, [(increment, 0)], rows, written)
        if any(source in old_rows for source, _ in program.sources):
            return None
        programs.append(program)
    return programs


def plan_table(traced: TracedUpdate, table: Table) -> SparsePlan | DensePlan:
    if not traced.may_run:
        return DensePlan("tx has a loop or an effect under a condition")
    axes = {}
    for value, placements in traced.placements.items():
        for placement in placements:
            if placement.table != table.name:
                continue
            if len(placements) != 1 or not placement.fills(value):
                return DensePlan("tx joins it to other parameters, or mixes its rows")
            axes[value] = placement.axis

    reductions = {}
    for equation in traced.graph.equations:
        reads_rows = any(operand in axes for operand in equation.operands)
        if not reads_rows or _keeps_rows_apart(equation, axes, table.rows):
            continue
        program = _reduction(traced, table, equation, axes)
        if program is None:
            return DensePlan(f"tx reads all its rows, or its state's, in {equation.name}")
        reductions[equation] = program

    writes = []
    plain = {Placement(table.name, table.rows)}
    for position, new in enumerate(traced.graph.results):
        old = traced.replaced.get(position)
        if new is old or (new not in axes and old not in axes):
            continue
        if old not in axes or traced.placements[old] != plain or axes.get(new, 0) != 0:
            return DensePlan("tx keeps state whose first axis is not the table's")
        writes.append(Write(position, old, new))
    writes.sort(key=lambda write: write.old is table.old)  # The table follows from its new state.

    program = _row_program(traced, [(write.new, 0) for write in writes], table.rows)
    for source, _ in program.sources:
        if source.producer is not None:
            return DensePlan(f"tx computes an array of its size in {source.producer.name}")
    return SparsePlan(reductions, writes, program, _increments(traced, writes, table.rows))
