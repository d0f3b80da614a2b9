"""Runs a cell of several stages on the kernels, which exchange one message in each of their steps.

A step of k stages becomes k steps of a cell with one. Each of those multiplies its message by the
weights of all stages, keeps the gates of its own, and computes the next stage's message. A step is
a chain of latencies, so the spare products cost little.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives.cells.cell import FLAG_DTYPE, Cell, Stream, pieces_of
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Results
from jaxops._src.primitives.cells.rules import run_cell
from jaxops._src.primitives.recurrence.sweep import Bounds


def run_stages(operands: CellOperands, options: CellOptions, caller: Caller) -> Results[Array]:
    """As `run_cell`, for a cell of any number of stages."""
    cell = options.cell
    count = cell.stage_count
    if count == 1:
        return run_cell(operands, options, caller)
    axis = options.time_axis
    inputs = [jnp.repeat(array, count, axis) for array in operands.inputs]
    stages = lax.broadcasted_iota(np.int32, (*inputs[0].shape[:2], 1), axis) % count
    stages = count - 1 - stages if options.reverse else stages

    kernel_cell = with_one_stage(cell)
    state = [operands.state[0], *operands.state]
    state += [jnp.zeros_like(state[0])] * (len(kernel_cell.states) - len(state))
    in_turn = operands._replace(
        inputs=(*inputs, stages.astype(FLAG_DTYPE)),
        state=tuple(state),
        bounds=_stretched(operands.bounds, count, axis),
    )
    results = run_cell(in_turn, dataclasses.replace(options, cell=kernel_cell), caller)
    last_stage = 0 if options.reverse else count - 1
    streams = [lax.slice_in_dim(rows, last_stage, None, count, axis) for rows in results.streams]
    return Results(tuple(streams), results.state[1 : 1 + len(cell.states)])


def _stretched(bounds: Bounds, count: int, axis: int) -> Bounds:
    """A reset lies before the first of its step's rows, whichever way time runs."""
    lengths, resets = bounds
    if resets is not None:
        padding = [(0, count - 1, count - 1) if i == axis else (0, 0, 0) for i in range(2)]
        resets = lax.pad(resets, False, padding)
    return Bounds(None if lengths is None else lengths * count, resets)


@functools.lru_cache(maxsize=256)
def with_one_stage(cell: Cell) -> Cell:
    """Its states are the message, `cell`'s states, and what passes from one stage to a later one.

    Its last input is the number of the stage.
    """
    if cell.stage_count == 1:
        return cell
    goals = [[stage.message] for stage in cell.later_stages]
    goals.append([*cell.next, *pieces_of(cell.outputs)])
    passed = _passed_on(cell, goals)
    every_passed = [value for values in passed for value in values]
    slots = ex.symbols("passed on", len(every_passed), cell.real)
    slot_of = dict(zip(every_passed, slots, strict=True))
    number = ex.symbol("stage", cell.real)
    zero = ex.number(0, cell.real)
    symbols = [*cell.states, *cell.products, *cell.parameters, *pieces_of(cell.inputs)]

    following: Sequence[Expression] = ()
    outputs = cell.outputs
    for index in reversed(range(cell.stage_count)):
        is_now = ex.apply(lax.eq_p, (number, ex.number(index, cell.real)), np.bool_)
        # Out of turn a stage may compute NaN, which these selections keep from every derivative.
        leaves = {symbol: symbol for symbol in symbols}
        leaves |= {value: slot_of[value] for values in passed[:index] for value in values}
        leaves = {old: ex.where(is_now, new, zero) for old, new in leaves.items()}
        if not following:
            last = ex.substitute(cell.next, leaves)
            following = [last[0], *last, *[zero] * len(slots)]
            outputs = tuple(s._replace(pieces=ex.substitute(s.pieces, leaves)) for s in outputs)
            continue
        message, *computed = ex.substitute([*goals[index], *passed[index]], leaves)
        stored = slot_of | dict(zip(passed[index], computed, strict=True))
        now = [message, *cell.states, *stored.values()]
        following = [ex.where(is_now, *pair) for pair in zip(now, following, strict=True)]
    return Cell(
        dtype=cell.dtype,
        states=(ex.symbol("message", cell.real), *cell.states, *slots),
        products=cell.products,
        parameters=cell.parameters,
        inputs=(*cell.inputs, Stream(FLAG_DTYPE, (number,), is_by_sequence=True)),
        next=tuple(following),
        outputs=outputs,
    )


def _passed_on(cell: Cell, goals: Sequence[Sequence[Expression]]) -> list[list[Expression]]:
    """For each stage, the floats that it has and a later one reads.

    What follows from a product cannot be computed again. Nor can a custom call's result, since a
    custom VJP must see all of its cotangent at once.
    """
    ordered = ex.in_order([value for values in goals for value in values])
    calls = [value for value in ordered if value.operation == "call"]
    once = ex.depending_on([*cell.products, *calls], ordered)
    results = [value for value in ordered if value.operation == "result"]

    stage_of = dict[Expression, int]()
    read = list[Expression]()
    for index, (values, products) in enumerate(zip(goals, cell.products_by_stage, strict=True)):
        computed = ex.in_order(values, stage_of)
        operands = [operand for value in computed for operand in value.operands]
        read += [value for value in (*values, *operands) if value in stage_of]
        computed += [result for result in results if result.operands[0] in computed]
        for value in (*products, *computed):
            if value in once and value.dtype == cell.real:
                stage_of.setdefault(value, index)
    distinct = dict.fromkeys(read)
    return [[value for value in distinct if stage_of[value] == i] for i in range(len(goals))]
