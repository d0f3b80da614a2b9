"""Runs some steps of a recurrence: the work before it, an engine, and the work after it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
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
    loop, layout, cell = recurrence.loop, recurrence.layout, recurrence.cell
    fixed = hoisting.constant_arrays(loop, constants)
    stacks = dict(zip(loop.slices, slices, strict=True))
    hoisted = recurrence.before.results
    stacks |= zip(hoisted, hoisting.over_time(loop.step, hoisted, fixed, stacks, time), strict=True)
    inputs = [
        jax.vmap(layout.to_rows, (0, None))(stacks[one.value], one.labels)
        for one in recurrence.inputs
    ]

    known = Known()
    for value, labels, symbols in recurrence.parameters:
        known |= _pieces(symbols, layout.to_rows(_constant(value, fixed), labels), layout)
    for (labels, symbols), array in zip(recurrence.carries, carries, strict=True):
        known |= _pieces(symbols, layout.to_rows(array, labels), layout)
    for one, rows in zip(recurrence.inputs, inputs, strict=True):
        known |= _pieces(one.symbols, rows[-1 if loop.is_reversed else 0], layout)
    known = bound(known, vary_together(list(known.values())))

    feeds = zip(recurrence.retimed.feeds, cell.inputs, strict=True)
    operands = CellOperands(
        inputs=tuple(_fed(feed, stream, inputs, recurrence, time) for feed, stream in feeds),
        weights=_weights(recurrence, fixed),
        parameters=tuple(known[parameter] for parameter in cell.parameters),
        state=tuple(_first_state(recurrence.retimed.first, known)),
    )
    results = engine(operands)

    final = iter(results.state[place] for place in recurrence.retimed.places)
    new_carries = [
        layout.from_rows(
            lax.concatenate([next(final) for _ in symbols], 1), labels, carry.aval.shape
        )
        for (labels, symbols), carry in zip(recurrence.carries, loop.carries, strict=True)
    ]
    for value, labels, stream in recurrence.emitted:
        from_rows = functools.partial(layout.from_rows, labels=labels, shape=value.aval.shape)
        stacks[value] = jax.vmap(from_rows)(results.streams[stream]).astype(value.aval.dtype)
    return new_carries, hoisting.over_time(loop.step, loop.outputs, fixed, stacks, time)


def _first_state(first: Sequence[Expression], known: Known) -> list[Array]:
    if not has_rules(first):
        return evaluate(first, known)
    return hoisting.as_in_scan(
        lambda arrays: evaluate(first, bound(known, arrays)), [*known.values()]
    )


def _constant(value: Value, fixed: hoisting.Arrays) -> Array:
    return jnp.asarray(fixed.get(value, value.constant))


def _pieces(symbols: Sequence[Expression], rows: Array, layout: Layout) -> Known:
    whole = (layout.sequences, len(symbols) * layout.hidden)
    return bound(
        symbols, jnp.split(jnp.broadcast_to(rows.astype(symbols[0].dtype), whole), len(symbols), 1)
    )


def _fed(
    feed: Feed, stream: Stream, inputs: Sequence[Array], recurrence: Recurrence, time: int
) -> Array:
    if feed.input is None:
        rows = jnp.ones((time, recurrence.layout.sequences, 1), stream.dtype)
    else:
        rows = inputs[feed.input].astype(stream.dtype)
    if feed.when is When.NOW:
        return rows
    shift = 1 if recurrence.loop.is_reversed else -1
    return lax.pad(rows, jnp.zeros((), rows.dtype), [(shift, -shift, 0), (0, 0, 0), (0, 0, 0)])


def _weights(recurrence: Recurrence, fixed: hoisting.Arrays) -> Array:
    """[hidden, gates * hidden], as wide as the widest block is held."""
    blocks = [
        jnp.moveaxis(_constant(product.weights, fixed), product.row_axis, 0)
        for product in recurrence.products
    ]
    dtype = max(
        [recurrence.cell.dtype, *(block.dtype for block in blocks)], key=lambda one: one.itemsize
    )
    return lax.concatenate([block.astype(dtype) for block in blocks], 1)
