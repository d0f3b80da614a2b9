"""A part with products of fixed weights, on the persistent kernels."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen.evaluation import bound, evaluate
from jaxops._src.codegen.expression import Expression, has_rules
from jaxops._src.core.graph import Equation, Value
from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.cells.cell import Stream
from jaxops._src.primitives.cells.layout import Layout
from jaxops._src.primitives.cells.operands import CellOperands, Results
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.programs.loops import hoisting
from jaxops._src.programs.loops.engines import Engine
from jaxops._src.programs.loops.recurrence import Recurrence
from jaxops._src.programs.loops.retiming import Feed, When
from jaxops._src.programs.loops.runners.runner import PartBytes, Runner, Steps

Known = dict[Expression, Array]


class CellRunner(Runner):
    def __init__(self, recurrence: Recurrence, engine: Engine) -> None:
        super().__init__(recurrence.part)
        self.recurrence = recurrence
        self.engine = engine
        self.description = engine.description

    @property
    def needs(self) -> list[Value]:
        return list(dict.fromkeys(hoisted.value for hoisted in self.recurrence.inputs))

    @property
    def behind_first_message(self) -> set[Equation]:
        """Its equations, but for those that the first step also runs before the loop."""
        operands = self.recurrence.products[0].equation.operands
        return set(self.part.equations) - set(self.part.loop.step.between([], operands).equations)

    @property
    def step_bytes(self) -> PartBytes:
        layout, cell = self.recurrence.layout, self.recurrence.cell
        hidden = aligned(layout.hidden)
        layouts = 2 if self.engine.copies_streams or hidden != layout.hidden else 1
        piece = layout.sequences * hidden * layouts
        # Each stage has a row of its own, besides the step's.
        rows = cell.stage_count + 1 if cell.later_stages else 1

        def of_streams(streams: Iterable[Stream]) -> int:
            by_unit = [stream for stream in streams if not stream.is_by_sequence]
            return sum(len(stream.pieces) * stream.dtype.itemsize for stream in by_unit)

        inputs = of_streams(cell.inputs) * piece
        outputs = of_streams(cell.streams_out) * piece
        d_products = cell.gates * cell.dtype.itemsize * piece
        backward = cell.stage_count * (inputs + d_products)
        return PartBytes(rows * inputs, rows * outputs, backward)

    def carried(self, carry: Array) -> Array:
        return carry.astype(self.recurrence.cell.real)

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        recurrence = self.recurrence
        operands = _operands(recurrence, steps, carries)
        results = self._for_each_model(operands) if recurrence.models > 1 else self.engine(operands)
        stacks = []
        for value, labels, stream in recurrence.emitted:
            from_rows = functools.partial(
                recurrence.layout.from_rows, labels=labels, shape=value.aval.shape
            )
            stacks.append(jax.vmap(from_rows)(results.streams[stream]).astype(value.aval.dtype))
        return _last_carries(recurrence, results.state), stacks

    def _for_each_model(self, operands: CellOperands) -> Results[Array]:
        layout = self.recurrence.layout
        labels = self.recurrence.model_labels
        inputs, parameters, state = jax.tree.map(
            functools.partial(layout.by_model, labels=labels),
            (operands.inputs, operands.parameters, operands.state),
        )
        results = jax.vmap(self.engine)(CellOperands(inputs, operands.weights, parameters, state))
        return jax.tree.map(functools.partial(layout.from_models, labels=labels), results)


def _operands(recurrence: Recurrence, steps: Steps, carries: Sequence[Array]) -> CellOperands:
    layout = recurrence.layout
    cell = recurrence.cell
    inputs = [
        jax.vmap(functools.partial(layout.to_rows, labels=labels))(steps.stacks[value])
        for value, labels, _ in recurrence.inputs
    ]

    at_start = Known()
    for value, labels, symbols in recurrence.parameters:
        at_start |= _pieces(symbols, layout.to_rows(steps.constant(value), labels), layout)
    for (labels, symbols), array in zip(recurrence.carries, carries, strict=True):
        at_start |= _pieces(symbols, layout.to_rows(array, labels), layout)
    first_step = -1 if recurrence.part.loop.is_reversed else 0
    for hoisted, rows in zip(recurrence.inputs, inputs, strict=True):
        at_start |= _pieces(hoisted.symbols, rows[first_step], layout)
    at_start = bound(at_start, vary_together(list(at_start.values())))

    feeds = zip(recurrence.retimed.feeds, cell.inputs, strict=True)
    return CellOperands(
        inputs=tuple(_fed(feed, stream, inputs, recurrence, steps.time) for feed, stream in feeds),
        weights=_weights(recurrence, steps),
        parameters=tuple(at_start[parameter] for parameter in cell.parameters),
        state=tuple(_first_state(recurrence.retimed.first, at_start)),
    )


def _last_carries(recurrence: Recurrence, state: Sequence[Array]) -> list[Array]:
    pieces = (state[place] for place in recurrence.retimed.places)
    carries = []
    for (labels, symbols), carry in zip(recurrence.carries, recurrence.part.carries, strict=True):
        rows = lax.concatenate([next(pieces) for _ in symbols], 1)
        carries.append(recurrence.layout.from_rows(rows, labels, carry.aval.shape))
    return carries


def _first_state(first: Sequence[Expression], known: Known) -> list[Array]:
    def compute(arrays: Iterable[Array]) -> list[Array]:
        return evaluate(first, bound(known, arrays))

    arrays = list(known.values())
    return hoisting.as_in_scan(compute, arrays) if has_rules(first) else compute(arrays)


def _pieces(symbols: Sequence[Expression], rows: Array, layout: Layout) -> Known:
    """Each is [sequences, hidden]."""
    shape = (layout.sequences, len(symbols) * layout.hidden)
    whole = jnp.broadcast_to(rows.astype(symbols[0].dtype), shape)
    return bound(symbols, jnp.split(whole, len(symbols), 1))


def _fed(
    feed: Feed, stream: Stream, inputs: Sequence[Array], recurrence: Recurrence, time: int
) -> Array:
    is_reversed = recurrence.part.loop.is_reversed
    if feed.input is None:
        times = lax.broadcasted_iota(np.int32, (time, recurrence.layout.sequences, 1), 0)
        return (times != (0 if is_reversed else time - 1)).astype(stream.dtype)
    rows = inputs[feed.input].astype(stream.dtype)
    if feed.when is When.NOW:
        return rows
    if is_reversed:
        return lax.concatenate([lax.stop_gradient(rows[:1]), rows[:-1]], 0)
    return lax.concatenate([rows[1:], lax.stop_gradient(rows[-1:])], 0)


def _weights(recurrence: Recurrence, steps: Steps) -> Array:
    """[hidden, gates * hidden], as wide as the widest block is held. Models add a first axis."""
    layout = recurrence.layout
    labels = recurrence.model_labels
    models = [layout.sequence_shape[label] for label in labels]
    blocks = [
        product.block(steps.constant(product.weights), layout.hidden, labels)
        for product in recurrence.products
    ]
    dtypes = [recurrence.cell.dtype, *(block.dtype for block in blocks)]
    dtype = max(dtypes, key=lambda candidate: candidate.itemsize)
    blocks = [
        jnp.broadcast_to(block.astype(dtype), (*models, *block.shape[-2:])) for block in blocks
    ]
    weights = jnp.concatenate(blocks, -1)
    return lax.collapse(weights, 0, len(labels)) if labels else weights
