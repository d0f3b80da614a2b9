"""A user's cell through time, as `lax.scan`."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen.evaluation import bound, evaluate
from jaxops._src.codegen.expression import Expression
from jaxops._src.codegen.rounding import round_to
from jaxops._src.primitives.cells.cell import Stream, pieces_of
from jaxops._src.primitives.cells.derivative import Backward, Forward
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Gradients, Results
from jaxops._src.primitives.recurrence.padding import aligned, resized
from jaxops._src.primitives.recurrence.step_sums import sum_outer_products
from jaxops._src.primitives.recurrence.timeline import Timeline
from jaxops._src.primitives.recurrence.xla_sweep import Carry, stacked, sweep, unstacked

Known = dict[Expression, Array]
Steps = TypeVar("Steps")


def _pieces(streams: Sequence[Stream], arrays: Sequence[Array], like: Array) -> Known:
    """Of one step's rows. Each has the shape and the dtype of `like`."""
    known = Known()
    for stream, array in zip(streams, arrays, strict=True):
        parts = jnp.split(array.astype(like.dtype), len(stream.pieces), 1)
        known |= bound(stream.pieces, (jnp.broadcast_to(part, like.shape) for part in parts))
    return known


def _joined(stream: Stream, values: Known) -> Array:
    """One step's row. A gradient by sequence is the sum of its units' terms."""
    row = lax.concatenate([values[piece] for piece in stream.pieces], 1)
    return (row.sum(1, keepdims=True) if stream.is_by_sequence else row).astype(stream.dtype)


def _in_one_direction(carry: Sequence[Array], steps: Steps) -> tuple[Carry, Steps]:
    return tuple(array[None] for array in carry), jax.tree.map(lambda a: a[:, :, None], steps)


def _rounded(array: Array, dtype: np.dtype, real: np.dtype) -> Array:
    """To `dtype`, but held as `real`."""
    is_wider = array.dtype.itemsize > dtype.itemsize
    return (round_to(array, dtype) if is_wider else array).astype(real)


def forward(
    operands: CellOperands, options: CellOptions, program: Forward, *, is_wide: bool = False
) -> Results[Array]:
    """With `is_wide` the product's operands stay wide, so that derivatives round only once."""
    cell = options.cell
    residuals = [*program.slopes, *program.links]
    results = [*program.next, *pieces_of(program.streams), *residuals]
    weights = operands.weights
    weights = _rounded(weights, cell.dtype, cell.real) if is_wide else weights.astype(cell.dtype)

    def compute(symbols: tuple[Expression, ...], arrays: list[Array]) -> list[Array]:
        return evaluate(results, bound(symbols, arrays))

    if is_wide and options.is_checkpointed:
        compute = jax.checkpoint(compute, prevent_cse=False, static_argnums=0)

    def step(
        _: int, state: Carry, now: tuple[Sequence[Array], Array | None]
    ) -> tuple[Carry, Results[Array]]:
        inputs, is_active = now
        message = _rounded(state[0], cell.dtype, cell.real) if is_wide else state[0]
        product = options.einsum("br,rk->bk", message, weights, cell.real)
        known = bound(cell.states, state) | bound(cell.parameters, operands.parameters)
        known |= bound(cell.products, jnp.split(product, cell.gates, 1))
        known |= _pieces(cell.inputs, inputs, state[0])
        if is_active is not None:  # The cell may be NaN in the padding, and so its derivatives.
            known = {key: jnp.where(is_active[:, None], array, 0) for key, array in known.items()}
        values = bound(results, compute(tuple(known), list(known.values())))
        slopes, links = (
            stacked([values[residual].astype(cell.real) for residual in group])
            for group in (program.slopes, program.links)
        )
        streams = tuple(_joined(stream, values) for stream in program.streams)
        next_state = tuple(values[expression] for expression in program.next)
        return next_state, Results(streams, (), slopes, links)

    has_lengths = operands.bounds.lengths is not None
    is_active = Timeline(operands, options).is_active() if has_lengths else None
    initial, steps = _in_one_direction(operands.state, (operands.inputs, is_active))
    final, rows = sweep(step, operands, initial, steps, options, backward=False)
    return Results(
        tuple(stream[:, :, 0] for stream in rows.streams),
        tuple(array[0] for array in final),
        *resized((rows.slopes, rows.links), 3, aligned(operands.hidden)),
    )


def differentiable(operands: CellOperands, options: CellOptions) -> list[Array]:
    """The streams and the final state, with the cell's custom rules."""
    program = Forward(options.cell.next, options.cell.streams_out)
    options = dataclasses.replace(options, may_unroll=False)
    return jax.tree.leaves(forward(operands, options, program, is_wide=True))


def backward(
    operands: CellOperands,
    saved: Results[Array],
    cotangents: Results[Array],
    options: CellOptions,
    programs: tuple[Forward, Backward],
    dw_dtype: np.dtype,
) -> Gradients:
    """`cotangents` has the live streams, and all states."""
    cell = options.cell
    residuals = [*programs[0].slopes, *programs[0].links]
    program = programs[1]
    weights = operands.weights.astype(cell.dtype)
    flags = [
        (stream, array)
        for stream, array in zip(cell.inputs, operands.inputs, strict=True)
        if stream.is_by_sequence
    ]
    reads = [*program.d_streams, *(stream for stream, _ in flags)]
    d_products = Stream(cell.dtype, program.d_products)
    writes = list(dict.fromkeys([d_products, *program.d_inputs]))  # In an LSTM they are the same.
    results = [*program.d_states, *program.d_parameters, *pieces_of(writes)]
    count = len(cell.states)

    def step(
        _: int, later: Carry, now: tuple[Sequence[Array], Sequence[Array | None]]
    ) -> tuple[Carry, list[Array]]:
        rows, (slopes, links) = now
        arrays = zip(residuals, unstacked(slopes) + unstacked(links), strict=True)
        known = bound(program.d_next, later[:count]) | bound(cell.parameters, operands.parameters)
        known |= {residual: array.astype(residual.dtype) for residual, array in arrays}
        known |= _pieces(reads, rows, later[0])
        values = bound(results, evaluate(results, known))
        written = [_joined(stream, values) for stream in writes]
        d_states = [values[d_state] for d_state in program.d_states]
        d_states[0] += options.einsum("bk,rk->br", written[0], weights, cell.real)
        d_parameters = [values[d_parameter] for d_parameter in program.d_parameters]
        totals = map(jnp.add, later[count:], d_parameters)
        return (*d_states, *totals), written

    totals = [jnp.zeros_like(cotangents.state[0]) for _ in program.d_parameters]
    initial, rows = _in_one_direction(
        [*cotangents.state, *totals], [*cotangents.streams, *(array for _, array in flags)]
    )
    steps = rows, resized((saved.slopes, saved.links), 3, operands.hidden)
    final, written = sweep(step, operands, initial, steps, options, backward=True, states=count)
    messages = Timeline(operands, options).previous(
        saved.streams[0][:, :, None], operands.state[0][None]
    )
    return Gradients(
        inputs=[written[writes.index(stream)][:, :, 0] for stream in program.d_inputs],
        parameters=[array[0] for array in final[count:]],
        state=[array[0] for array in final[:count]],
        weights=sum_outer_products("dr,dn->drn", messages, written[0], options, dw_dtype)[0],
    )
