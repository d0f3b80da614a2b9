"""Runs some steps of a recurrence: the work before it, an engine, and the work after it."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen.evaluation import bound, evaluate
from jaxops._src.codegen.expression import Expression, has_rules
from jaxops._src.core.graph import Value
from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.cells.cell import Stream
from jaxops._src.primitives.cells.layout import Layout
from jaxops._src.primitives.cells.operands import CellOperands
from jaxops._src.programs.loops import hoisting
from jaxops._src.programs.loops.engines import Engine
from jaxops._src.programs.loops.recurrence import Recurrence
from jaxops._src.programs.loops.retiming import Feed, When

Known = dict[Expression, Array]


def run_steps(
    recurrence: Recurrence,
    engine: Engine,
    time: int,
    constants: Sequence[Array],
    carries: Sequence[Array],
    slices: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    """As the scan's own, but that the carries come and go in the cell's wide dtype."""
    loop = recurrence.loop
    fixed = hoisting.constant_arrays(loop, constants)
    stacks = dict(zip(loop.slices, slices, strict=True))
    hoisted = recurrence.before.results
    stacks |= zip(hoisted, hoisting.over_time(loop.step, hoisted, fixed, stacks, time), strict=True)

    results = engine(_operands(recurrence, time, fixed, carries, stacks))

    for value, labels, stream in recurrence.emitted:
        from_rows = functools.partial(
            recurrence.layout.from_rows, labels=labels, shape=value.aval.shape
        )
        stacks[value] = jax.vmap(from_rows)(results.streams[stream]).astype(value.aval.dtype)
    outputs = hoisting.over_time(loop.step, loop.outputs, fixed, stacks, time)
    return _last_carries(recurrence, results.state), outputs


def _operands(
    recurrence: Recurrence,
    time: int,
    fixed: hoisting.Arrays,
    carries: Sequence[Array],
    stacks: hoisting.Arrays,
) -> CellOperands:
    layout = recurrence.layout
    cell = recurrence.cell
    inputs = [
        jax.vmap(functools.partial(layout.to_rows, labels=labels))(stacks[value])
        for value, labels, _ in recurrence.inputs
    ]

    at_start = Known()
    for value, labels, symbols in recurrence.parameters:
        at_start |= _pieces(symbols, layout.to_rows(_constant(value, fixed), labels), layout)
    for (labels, symbols), array in zip(recurrence.carries, carries, strict=True):
        at_start |= _pieces(symbols, layout.to_rows(array, labels), layout)
    first_step = -1 if recurrence.loop.is_reversed else 0
    for hoisted, rows in zip(recurrence.inputs, inputs, strict=True):
        at_start |= _pieces(hoisted.symbols, rows[first_step], layout)
    at_start = bound(at_start, vary_together(list(at_start.values())))

    feeds = zip(recurrence.retimed.feeds, cell.inputs, strict=True)
    return CellOperands(
        inputs=tuple(_fed(feed, stream, inputs, recurrence, time) for feed, stream in feeds),
        weights=_weights(recurrence, fixed),
        parameters=tuple(at_start[parameter] for parameter in cell.parameters),
        state=tuple(_first_state(recurrence.retimed.first, at_start)),
    )


def _last_carries(recurrence: Recurrence, state: Sequence[Array]) -> list[Array]:
    pieces = (state[place] for place in recurrence.retimed.places)
    carries = []
    for (labels, symbols), carry in zip(recurrence.carries, recurrence.loop.carries, strict=True):
        rows = lax.concatenate([next(pieces) for _ in symbols], 1)
        carries.append(recurrence.layout.from_rows(rows, labels, carry.aval.shape))
    return carries


def _first_state(first: Sequence[Expression], known: Known) -> list[Array]:
    def compute(arrays: Iterable[Array]) -> list[Array]:
        return evaluate(first, bound(known, arrays))

    arrays = list(known.values())
    return hoisting.as_in_scan(compute, arrays) if has_rules(first) else compute(arrays)


def _constant(value: Value, fixed: hoisting.Arrays) -> Array:
    return jnp.asarray(fixed.get(value, value.constant))


def _pieces(symbols: Sequence[Expression], rows: Array, layout: Layout) -> Known:
    """Each is [sequences, hidden]."""
    shape = (layout.sequences, len(symbols) * layout.hidden)
    whole = jnp.broadcast_to(rows.astype(symbols[0].dtype), shape)
    return bound(symbols, jnp.split(whole, len(symbols), 1))


def _fed(
    feed: Feed, stream: Stream, inputs: Sequence[Array], recurrence: Recurrence, time: int
) -> Array:
    is_reversed = recurrence.loop.is_reversed
    if feed.input is None:
        times = lax.broadcasted_iota(np.int32, (time, recurrence.layout.sequences, 1), 0)
        return (times != (0 if is_reversed else time - 1)).astype(stream.dtype)
    rows = inputs[feed.input].astype(stream.dtype)
    if feed.when is When.NOW:
        return rows
    if is_reversed:
        return lax.concatenate([lax.stop_gradient(rows[:1]), rows[:-1]], 0)
    return lax.concatenate([rows[1:], lax.stop_gradient(rows[-1:])], 0)


def _weights(recurrence: Recurrence, fixed: hoisting.Arrays) -> Array:
    """[hidden, gates * hidden], as wide as the widest block is held."""
    blocks = [
        jnp.moveaxis(_constant(product.weights, fixed), product.row_axis, 0)
        for product in recurrence.products
    ]
    dtypes = [recurrence.cell.dtype, *(block.dtype for block in blocks)]
    dtype = max(dtypes, key=lambda candidate: candidate.itemsize)
    return lax.concatenate([block.astype(dtype) for block in blocks], 1)
