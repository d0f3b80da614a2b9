"""A carry in which each step sets one row and which no step reads: a `fori_loop`'s outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import INT32_MAX
from jaxops._src.core.graph import Equation, Value
from jaxops._src.programs.loops.runners.runner import Runner, Steps
from jaxops._src.programs.loops.splitting import Part

_SCATTER_PARAMETERS = {
    *("dimension_numbers", "mode", "indices_are_sorted", "unique_indices"),
    *("update_jaxpr", "update_consts", "out_sharding"),
}


class RowWrite(NamedTuple):
    update: Value
    axis: int  # of the buffer, along which the rows lie
    starts: Value  # one index, or a vector of them
    place: int  # of the row's index in that vector
    clamps: bool  # an index out of range. Else the write is dropped.


def read_row_write(part: Part) -> RowWrite | None:
    if len(part.equations) != 1 or len(part.carries) != 1 or part.emitted:
        return None
    (write,) = part.equations
    buffer, *others = write.operands
    if buffer is not part.carries[0] or buffer in others:
        return None
    if buffer.aval.size == 0 or max(buffer.aval.shape, default=0) + part.loop.time > INT32_MAX:
        return None
    readers = {"dynamic_update_slice": _of_update_slice, "scatter": _of_scatter}
    return readers[write.name](write) if write.name in readers else None


def _row_axis(buffer: Value, window: Sequence[int]) -> int | None:
    """The one axis that the window does not span, if it is one row along that."""
    axes = [axis for axis, size in enumerate(buffer.aval.shape) if size != window[axis]]
    return axes[0] if len(axes) == 1 and window[axes[0]] == 1 else None


def _of_update_slice(write: Equation) -> RowWrite | None:
    buffer, update, *starts = write.operands
    axis = _row_axis(buffer, update.aval.shape)
    if axis is None or write.params:
        return None
    return RowWrite(update, axis, starts[axis], place=0, clamps=True)


def _of_scatter(write: Equation) -> RowWrite | None:
    buffer, starts, update = write.operands
    if starts.aval.ndim != 1 or not set(write.params) <= _SCATTER_PARAMETERS:
        return None
    numbers = write.params["dimension_numbers"]
    if write.params["update_jaxpr"] is not None or numbers.operand_batching_dims:
        return None
    sizes = iter(update.aval.shape)
    axes = range(buffer.aval.ndim)
    window = [1 if axis in numbers.inserted_window_dims else next(sizes) for axis in axes]
    axis = _row_axis(buffer, window)
    indexed = numbers.scatter_dims_to_operand_dims
    clamps = write.params["mode"] == lax.GatherScatterMode.CLIP
    # Along an axis that the window spans, a start other than 0 would drop the write.
    if axis is None or axis not in indexed or (len(indexed) > 1 and not clamps):
        return None
    return RowWrite(update, axis, starts, indexed.index(axis), clamps)


class BufferRunner(Runner):
    description = "one write of all rows"

    def __init__(self, part: Part, write: RowWrite) -> None:
        super().__init__(part)
        self._write = write

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        (buffer,) = carries
        axis = self._write.axis
        shape = (steps.time, *buffer.shape[:axis], *buffer.shape[axis + 1 :])
        updates = steps.stack(self._write.update).astype(buffer.dtype).reshape(shape)
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, buffer.ndim)), (axis,), (axis,))
        rows = self._rows_of_last_writes(steps, buffer.shape[axis])
        written = lax.scatter(
            buffer, rows[:, None], updates, numbers, unique_indices=True, mode="drop"
        )
        return [written], []

    def _rows_of_last_writes(self, steps: Steps, count: int) -> Array:
        """Each step's row, or a distinct one past the end if a later step overwrites it."""
        starts = steps.stack(self._write.starts).reshape(steps.time, -1)[:, self._write.place]
        highest = min(count - 1, jnp.iinfo(starts.dtype).max)
        clamped = jnp.clip(starts, 0, highest)
        rows = clamped.astype(np.int32)
        if not self._write.clamps:
            rows = jnp.where(clamped == starts, rows, count)
        times = lax.iota(np.int32, steps.time)
        order = times[::-1] if self.part.loop.is_reversed else times
        latest = jnp.zeros(count + 1, np.int32).at[rows].max(order)
        is_last = (latest[rows] == order) & (rows != count)
        return jnp.where(is_last, rows, count + times)
