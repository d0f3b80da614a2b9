"""A user's cell through time, as custom calls. The other end is src/ffi/user_cells.h.

Inside `as_one_model`, every array has a first axis of models.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core import custom_call
from jaxops._src.primitives.cells import choice, derivative, source
from jaxops._src.primitives.cells.cell import Stream
from jaxops._src.primitives.cells.derivative import Backward, Forward
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Gradients, Results
from jaxops._src.primitives.recurrence.ffi import as_one_model, loop_attributes, room_to_align
from jaxops._src.primitives.recurrence.layer import by_gate
from jaxops._src.primitives.recurrence.padding import aligned, resized, resized_gates
from jaxops._src.primitives.recurrence.step_sums import sum_outer_products
from jaxops._src.primitives.recurrence.sweep import UNIT_ALIGNMENT, Path, has_few_steps
from jaxops._src.primitives.recurrence.timeline import Timeline

# For src/recurrence/cuda/grid_sums.cuh: 64 bytes for every 16 threads, of up to 512 blocks.
_SUM_BOX_BYTES = 2**19

Item = TypeVar("Item")
Planes = tuple[Array, ...]  # of states or parameters: [1, b, padded hidden] each


class _Padding:
    """Between the caller's arrays and the kernels', whose hidden size is a multiple of 8."""

    def __init__(self, operands: CellOperands, options: CellOptions) -> None:
        self.hidden = operands.hidden
        self.padded = aligned(self.hidden)
        self.options = dataclasses.replace(options, padded_units=self.padded - self.hidden)

    def stream(self, array: Array, is_by_sequence: bool = False) -> Array:
        if is_by_sequence:  # as BySequence in src/recurrence/cuda/streams.cuh
            return jnp.broadcast_to(array, (*array.shape[:2], self.padded // UNIT_ALIGNMENT))
        return resized_gates(array, self.hidden, self.padded)

    def planes(self, arrays: Sequence[Array]) -> Planes:
        return tuple(resized(array, 1, self.padded)[None] for array in arrays)

    def weights(self, weights: Array) -> Array:
        """[1, r, h, g]: a unit's gates lie side by side."""
        cell = self.options.cell
        by_unit = weights.astype(cell.dtype).reshape(1, self.hidden, cell.gates, self.hidden).mT
        return resized(resized(by_unit, 1, self.padded), 2, self.padded)

    def from_stream(self, array: Array) -> Array:
        return resized_gates(array, self.padded, self.hidden)

    def from_planes(self, planes: Sequence[Array]) -> list[Array]:
        return [resized(plane[0], 1, self.hidden) for plane in planes]


def _call(
    target: str,
    text: str,
    operands: Sequence[Array | None],
    results: Sequence[Array | ShapeDtypeStruct | None],
    options: CellOptions,
    sums_on_grid: bool,
) -> list[Array]:
    # The grid path needs aligned arrays, so XLA must not pass parts of larger ones.
    apart = lax.optimization_barrier if sums_on_grid else lambda arrays: arrays
    arrays = custom_call.ffi_call(
        target,
        apart(operands),
        results,
        options=loop_attributes(options),
        source=text,
        source_format=np.int32(source.FORMAT),
        gates=np.int32(options.cell.gates),
        has_sums=derivative.has_sums(options.cell),
    )
    return apart(arrays)


def _sums_on_grid(options: CellOptions, hidden: int) -> bool:
    is_on_grid = options.path is Path.GRID or hidden > choice.most_units_in_cluster(options.cell)
    return is_on_grid and derivative.has_sums(options.cell)


def _workspace(room: ShapeDtypeStruct | None, sums_on_grid: bool) -> ShapeDtypeStruct | None:
    if not sums_on_grid:
        return room
    return ShapeDtypeStruct((_SUM_BOX_BYTES + (room.size if room else 0),), np.uint8)


def _stacked(planes: Planes) -> Array | None:
    return jnp.stack(planes) if planes else None


def _first(arrays: Sequence[Item]) -> Item | None:
    return arrays[0] if arrays else None


def _shape(stream: Stream, rows: Sequence[int], hidden: int, real: np.dtype) -> ShapeDtypeStruct:
    """Of an array that a kernel writes. A gradient by sequence has a wide term for each unit."""
    dtype = real if stream.is_by_sequence else stream.dtype
    return ShapeDtypeStruct((*rows, len(stream.pieces) * hidden), dtype)


def forward(operands: CellOperands, options: CellOptions, program: Forward) -> Results[Array]:
    cell = options.cell
    count = len(cell.states)
    padding = _Padding(operands, options)
    sums_on_grid = _sums_on_grid(options, padding.padded)

    def call(
        weights: Array,
        reads: list[Array],
        planes: Planes,
        lengths: Array | None,
        cuts: Array | None,
    ) -> tuple[object, Planes]:
        rows = reads[0].shape[:3]
        units = (*rows, 1, padding.padded)
        first_message = planes[0].astype(cell.dtype)
        initial = _stacked(planes[:count])
        parameters = _stacked(planes[count:])
        residuals = [
            ShapeDtypeStruct((*units, len(group)), cell.real) if group else None
            for group in (program.slopes, program.links)
        ]
        room = _workspace(room_to_align(weights, first_message, cell.gates), sums_on_grid)
        writes = [_shape(stream, rows, padding.padded, cell.real) for stream in cell.outputs]
        messages, slopes, links, final, _, *outputs = _call(
            "jaxops_cell_forward",
            source.forward_source(cell, program),
            [reads[0], weights, parameters, lengths, first_message, initial, cuts, *reads[1:]],
            [ShapeDtypeStruct(units, cell.dtype), *residuals, initial, room, *writes],
            padding.options,
            sums_on_grid,
        )
        return ([messages[:, :, :, 0], *outputs], slopes, links), jnp.unstack(final)

    pairs = zip(operands.inputs, cell.inputs, strict=True)
    (streams, slopes, links), final = as_one_model(
        call,
        options,
        jnp.moveaxis(padding.weights(operands.weights), 1, 3),
        [padding.stream(array, stream.is_by_sequence) for array, stream in pairs],
        padding.planes([*operands.state, *operands.parameters]),
        operands.bounds.lengths,
        Timeline(operands, options).packed_cuts(),
    )
    streams = tuple(map(padding.from_stream, streams))
    return Results(streams, tuple(padding.from_planes(final)), slopes, links)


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
    program = programs[1]
    count = len(cell.states)
    carried = count + len(program.d_parameters)
    padding = _Padding(operands, options)
    sums_on_grid = _sums_on_grid(options, padding.padded)

    def call(
        weights: Array,
        steps: tuple[Array, list[Array], Array, Array],
        planes: Planes,
        lengths: Array | None,
        cuts: Array | None,
    ) -> tuple[object, Planes]:
        messages, reads, slopes, links = steps
        rows = messages.shape[:3]
        later = _stacked(planes[:carried])
        parameters = _stacked(planes[carried:])
        writes = [_shape(stream, rows, padding.padded, cell.real) for stream in program.d_inputs]
        room = _workspace(room_to_align(weights, None, cell.gates), sums_on_grid)
        by_unit = ShapeDtypeStruct((*rows, 1, padding.padded, cell.gates), cell.dtype)
        first_written, d_products, earlier, _, *written = _call(
            "jaxops_cell_backward",
            source.backward_source(cell, *programs),
            [_first(reads), slopes, links, weights, parameters, lengths, later, cuts, *reads[1:]],
            [_first(writes), by_unit, later, room, *writes[1:]],
            padding.options,
            sums_on_grid,
        )
        return (d_products, [first_written, *written][: len(writes)]), jnp.unstack(earlier)

    weights = padding.weights(operands.weights)
    messages = padding.stream(saved.streams[0])
    if not has_few_steps(messages):
        # Else XLA folds their transpose into the products, and transposes the gates instead.
        weights = lax.optimization_barrier(weights)
    pairs = zip(operands.inputs, cell.inputs, strict=True)
    reads = [padding.stream(array) for array in cotangents.streams]
    reads += [padding.stream(array, True) for array, stream in pairs if stream.is_by_sequence]
    totals = [jnp.zeros_like(cotangents.state[0]) for _ in program.d_parameters]
    (d_products, written), earlier = as_one_model(
        call,
        options,
        weights,
        (messages, reads, saved.slopes, saved.links),
        padding.planes([*cotangents.state, *totals, *operands.parameters]),
        operands.bounds.lengths,
        Timeline(operands, options, backward=True).packed_cuts(),
    )

    # The kernel stops before the first step's product, which gives the first message's cotangent.
    timeline = Timeline(operands, options)
    first = d_products.at[timeline.first_steps()].get(mode="promise_in_bounds")
    d_message = options.einsum("dbhg,drhg->dbr", first, weights, cell.real)
    d_carried = padding.from_planes([earlier[0] + d_message, *earlier[1:]])
    received = timeline.previous(messages[:, :, None], padding.planes(operands.state[:1])[0])
    d_weights = sum_outer_products("dr,dhg->drhg", received, d_products, options, dw_dtype)[0]
    d_inputs = [
        array.sum(2, keepdims=True) if stream.is_by_sequence else array
        for array, stream in zip(map(padding.from_stream, written), program.d_inputs, strict=True)
    ]
    return Gradients(
        inputs=d_inputs,
        parameters=d_carried[count:],
        state=d_carried[:count],
        weights=by_gate(d_weights[: padding.hidden, : padding.hidden]),
    )
