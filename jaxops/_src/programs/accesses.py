"""XLA's gathers and scatters as the row engine sees them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import INT32_MAX
from jaxops._src.core.flat import Step
from jaxops._src.primitives.rows import Addressing, Side
from jaxops._src.programs.sites import LeftAloneError

Mode = lax.GatherScatterMode


class Grouped(NamedTuple):
    """An array's axes, in the four groups of the engine's `[examples, outer, *rows, 1, width]`."""

    shape: tuple[int, ...]
    examples: tuple[int, ...]  # which have ids of their own
    outer: tuple[int, ...]  # which share their ids
    rows: tuple[int, ...]  # of the values, these are the entries
    width: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.examples, *self.outer, *self.rows, *self.width)

    @property
    def is_transposed(self) -> bool:
        order = [axis for axis in self.order if self.shape[axis] != 1]
        return order != sorted(order)

    def size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def restored(self, array: Array) -> Array:
        grouped = array.reshape([self.shape[axis] for axis in self.order])
        return grouped.transpose(np.argsort(self.order).tolist())


class Access(NamedTuple):
    table: Grouped
    values: Grouped
    id_order: tuple[int, ...]  # the ids' axes: examples, entries, coordinates
    coordinates: tuple[int, ...]  # the one for each of `row_sizes`
    mode: Any

    @property
    def entries(self) -> int:
        return self.values.size(self.values.rows)

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """A coordinate may also name where a whole axis starts, and then only 0 is in range."""
        sizes = [self.table.shape[axis] for axis in self.table.rows]
        return *sizes, *[1] * (len(self.coordinates) - len(sizes))

    def batch(self, *, shared: bool = False) -> tuple[int, ...]:
        """The engine's batch axes, without those that the access lacks."""
        examples, outer = (self.table.size(axes) for axes in self.table[1:3])
        return (examples,) * (examples != 1) + (1 if shared else outer,) * (outer != 1)

    def table_shape(self, heads: int = 1) -> tuple[int, ...]:
        return *self.batch(), *self.row_sizes, heads, self.table.size(self.table.width) // heads

    def values_shape(self) -> tuple[int, ...]:
        return *self.batch(), self.entries, 1, self.table.size(self.table.width)

    def as_table(self, array: Array, heads: int = 1) -> Array:
        return array.transpose(self.table.order).reshape(self.table_shape(heads))

    def as_values(self, array: Array) -> Array:
        return array.transpose(self.values.order).reshape(self.values_shape())

    def side(self, ids: Array) -> Side:
        """A promise of sorted ids is not passed on, since XLA forgives a false one."""
        ids = ids.transpose(self.id_order).reshape(
            *self.batch(shared=True), self.entries, ids.shape[-1]
        )
        ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
        index = tuple(lax.index_in_dim(ids, k, -1, keepdims=False) for k in self.coordinates)
        if self.mode is Mode.CLIP:
            pairs = zip(index, self.row_sizes, strict=True)
            index = tuple(jnp.clip(own, 0, size - 1) for own, size in pairs)
        return Side(Addressing.INDICES, index, clamps=self.mode is Mode.PROMISE_IN_BOUNDS)


def access_of(step: Step) -> Access:
    """Of a gather or a scatter."""
    numbers, (table, ids) = step.params["dimension_numbers"], (a.aval for a in step.operands[:2])
    if step.name == "gather":
        values, windows, indexed = (
            step.results[0].aval,
            numbers.offset_dims,
            numbers.start_index_map,
        )
        hidden, of_ids = numbers.collapsed_slice_dims, numbers.start_indices_batching_dims
    else:
        values, windows = step.operands[2].aval, numbers.update_window_dims
        indexed, hidden = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        of_ids = numbers.scatter_indices_batching_dims
    if 0 in (table.size, values.size) or not indexed:
        raise LeftAloneError("it has no entries")
    if step.params["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise LeftAloneError(f"its mode is {step.params['mode']}")

    examples = tuple(numbers.operand_batching_dims)
    shown = [axis for axis in range(table.ndim) if axis not in (*hidden, *examples)]
    in_values = dict(zip(shown, windows, strict=True))
    sizes = {axis: values.shape[place] for axis, place in in_values.items()}
    named, indexed = indexed, [axis for axis in indexed if sizes.get(axis, 1) == 1]
    for axis in set(range(table.ndim)) - {*examples, *indexed}:
        if sizes.get(axis, 1) != table.shape[axis] or not indexed:
            raise LeftAloneError("it takes a window, not whole rows")
    rest = [axis for axis in range(table.ndim) if axis not in (*examples, *indexed)]
    outer = tuple(axis for axis in rest if axis < min(indexed))
    grouped = Grouped(
        table.shape, examples, outer, tuple(sorted(indexed)), tuple(rest[len(outer) :])
    )
    by_ids = [axis for axis in range(values.ndim) if axis not in windows]
    entries = [axis for axis in range(ids.ndim - 1) if axis not in of_ids]
    of_values = Grouped(
        values.shape,
        tuple(by_ids[axis] for axis in of_ids),
        tuple(in_values[axis] for axis in outer if axis in in_values),
        tuple(by_ids[axis] for axis in entries),
        tuple(in_values[axis] for axis in shown if axis not in outer),
    )
    counts = grouped.size(examples + grouped.rows), ids.size
    if any(isinstance(size, int) and size >= INT32_MAX for size in counts):
        raise LeftAloneError("it has 2^31 rows or ids")
    coordinates = tuple(map(named.index, dict.fromkeys([*grouped.rows, *named])))
    return Access(
        grouped, of_values, (*of_ids, *entries, ids.ndim - 1), coordinates, step.params["mode"]
    )
