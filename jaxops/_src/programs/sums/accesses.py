"""XLA's gathers and scatters as the row engine sees them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import INT32_MAX
from jaxops._src.core.graph import Equation
from jaxops._src.primitives.rows import Addressing, Route, Side
from jaxops._src.programs.rule import LeftAloneError, refuse_unknown_parameters

Mode = lax.GatherScatterMode
Axes = tuple[int, ...]
Shape = tuple[int, ...]

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, np.float32, np.float64)))
_PARAMETERS = {
    *("dimension_numbers", "mode", "indices_are_sorted", "unique_indices", "out_sharding"),
    *("slice_sizes", "fill_value"),  # of a gather
    *("update_jaxpr", "update_consts"),  # of a scatter
}


def is_held_by(dtype: np.dtype, wider: np.dtype) -> bool:
    """Whether a cast keeps every number."""
    return dtype == wider or (
        dtype in FLOATS and wider in FLOATS and dtype.itemsize < wider.itemsize
    )


class Grouped(NamedTuple):
    """An array's axes, in the four groups of the engine's `[examples, outer, *rows, 1, width]`."""

    shape: Shape
    examples: Axes  # which have ids of their own
    outer: Axes  # which share their ids
    rows: Axes  # of the values, these are the entries
    width: Axes

    @property
    def order(self) -> Axes:
        return (*self.examples, *self.outer, *self.rows, *self.width)

    @property
    def is_transposed(self) -> bool:
        order = [axis for axis in self.order if self.shape[axis] != 1]
        return order != sorted(order)

    def size(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def restored(self, array: Array) -> Array:
        """From the engine's layout."""
        grouped = array.reshape([self.shape[axis] for axis in self.order])
        return grouped.transpose(np.argsort(self.order).tolist())


class Access(NamedTuple):
    """`values = table[ids]` or `table[ids] += values`. Each id is an entry."""

    table: Grouped
    values: Grouped
    id_order: Axes  # the ids' axes: examples, entries, coordinates
    id_axes: Axes  # the table's axis that each coordinate of an id names
    mode: Mode
    wraps: bool = False  # a negative id counts from the end, before the mode applies
    route: Route = Route.SORT  # of the sums into the table

    @property
    def id_shape(self) -> Shape:
        sizes = [self.values.shape[axis] for axis in self.values.examples + self.values.rows]
        in_order = [*sizes, len(self.id_axes)]
        return tuple(in_order[place] for place in np.argsort(self.id_order))

    @property
    def entries(self) -> int:
        """Of each example."""
        return self.values.size(self.values.rows)

    @property
    def width(self) -> int:
        return self.table.size(self.table.width)

    @property
    def row_sizes(self) -> Shape:
        """A coordinate may also name where a whole axis starts, and then only 0 is in range."""
        sizes = [self.table.shape[axis] for axis in self.table.rows]
        return *sizes, *[1] * (len(self.id_axes) - len(sizes))

    def batch(self, *, shared: bool = False) -> Shape:
        """The engine's batch axes that the access has. `shared` makes the outer one 1."""
        examples = self.table.size(self.table.examples)
        outer = self.table.size(self.table.outer)
        sizes = [examples] if examples != 1 else []
        if outer != 1:
            sizes.append(1 if shared else outer)
        return tuple(sizes)

    def table_shape(self, heads: int = 1) -> Shape:
        return *self.batch(), *self.row_sizes, heads, self.width // heads

    def values_shape(self) -> Shape:
        return *self.batch(), self.entries, 1, self.width

    def as_table(self, array: Array, heads: int = 1) -> Array:
        return array.transpose(self.table.order).reshape(self.table_shape(heads))

    def as_values(self, array: Array) -> Array:
        return array.transpose(self.values.order).reshape(self.values_shape())

    def side(self, ids: Array) -> Side:
        """A promise of sorted ids is not passed on, since XLA forgives a false one."""
        ids = ids.reshape(self.id_shape).transpose(self.id_order)
        ids = ids.reshape(*self.batch(shared=True), self.entries, len(self.id_axes))
        if ids.dtype.itemsize < 4:
            ids = ids.astype(np.int32)
        rows_first = dict.fromkeys([*self.table.rows, *self.id_axes])
        places = [self.id_axes.index(axis) for axis in rows_first]
        index = tuple(lax.index_in_dim(ids, place, -1, keepdims=False) for place in places)
        if self.mode is Mode.CLIP:
            pairs = zip(index, self.row_sizes, strict=True)
            index = tuple(jnp.clip(ids, self._least_id(size), size - 1) for ids, size in pairs)
        clamps = self.mode is Mode.PROMISE_IN_BOUNDS
        return Side(Addressing.INDICES, index, self.wraps, clamps=clamps, route=self.route)

    def _least_id(self, size: int) -> int:
        return -size if self.wraps else 0

    def is_out_of_range(self, side: Side) -> Array:
        """[*batch, entries]"""
        pairs = zip(side.index, self.row_sizes, strict=True)
        outside = [(ids < self._least_id(size)) | (ids >= size) for ids, size in pairs]
        return jnp.stack(outside).any(0)


class _Dimensions(NamedTuple):
    """The dimension numbers, in words that suit a gather and a scatter."""

    values_shape: Shape
    windows: Axes  # of the values: those that come from the table and not from the ids
    id_axes: Axes
    collapsed: Axes  # of the table: those that the values lack
    examples_in_ids: Axes


def _dimensions_of(equation: Equation) -> _Dimensions:
    numbers = equation.params["dimension_numbers"]
    if equation.name == "gather":
        return _Dimensions(
            equation.results[0].aval.shape,
            numbers.offset_dims,
            numbers.start_index_map,
            numbers.collapsed_slice_dims,
            numbers.start_indices_batching_dims,
        )
    return _Dimensions(
        equation.operands[2].aval.shape,
        numbers.update_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.inserted_window_dims,
        numbers.scatter_indices_batching_dims,
    )


def _entry_axes(equation: Equation) -> Axes:
    """Those of the ids."""
    examples = _dimensions_of(equation).examples_in_ids
    return tuple(axis for axis in range(equation.operands[1].aval.ndim - 1) if axis not in examples)


def why_nothing_collides(equation: Equation) -> str | None:
    """Why no element of a gather's or scatter's table can meet two entries, if none can."""
    table, ids = (operand.aval for operand in equation.operands[:2])
    dimensions = _dimensions_of(equation)
    if 0 in (*table.shape, *dimensions.values_shape):
        return "it is empty"
    has_one_entry = all(ids.shape[axis] == 1 for axis in _entry_axes(equation))
    if has_one_entry and not dimensions.id_axes:
        return "it addresses a slice and has no ids, so XLA has nothing to add up"
    if has_one_entry or equation.params["unique_indices"]:
        return "no two of its ids name the same place, so XLA has nothing to add up"
    return None


def access_of(equation: Equation) -> Access:
    """Of a gather or a scatter of whole rows."""
    refuse_unknown_parameters(equation, _PARAMETERS)
    table, ids = (operand.aval for operand in equation.operands[:2])
    values_shape, windows, id_axes, collapsed, examples_in_ids = _dimensions_of(equation)
    mode = equation.params["mode"]
    if 0 in (*table.shape, *values_shape):
        raise LeftAloneError("it is empty")
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise LeftAloneError(f"its mode is {mode}")

    examples = tuple(equation.params["dimension_numbers"].operand_batching_dims)
    in_window = [axis for axis in range(table.ndim) if axis not in (*collapsed, *examples)]
    place_in_values = dict(zip(in_window, windows, strict=True))
    window = {axis: values_shape[place] for axis, place in place_in_values.items()}
    rows = tuple(sorted(axis for axis in id_axes if window.get(axis, 1) == 1))
    whole_axes = [axis for axis in range(table.ndim) if axis not in (*examples, *rows)]
    if not rows or any(window.get(axis, 1) != table.shape[axis] for axis in whole_axes):
        raise LeftAloneError("it addresses windows, not whole rows; slice the table first")
    outer = tuple(axis for axis in whole_axes if axis < rows[0])
    width = tuple(whole_axes[len(outer) :])
    table_axes = Grouped(table.shape, examples, outer, rows, width)

    counts = table_axes.size(examples + rows), ids.size
    if any(isinstance(count, int) and count >= INT32_MAX for count in counts):
        raise LeftAloneError("its examples together have 2^31 or more rows or ids")

    from_ids = [axis for axis in range(len(values_shape)) if axis not in windows]
    entries = _entry_axes(equation)
    value_axes = Grouped(
        values_shape,
        examples=tuple(from_ids[axis] for axis in examples_in_ids),
        outer=tuple(place_in_values[axis] for axis in outer if axis in in_window),
        rows=tuple(from_ids[axis] for axis in entries),
        width=tuple(place_in_values[axis] for axis in in_window if axis not in outer),
    )
    id_order = (*examples_in_ids, *entries, ids.ndim - 1)
    return Access(table_axes, value_axes, id_order, tuple(id_axes), mode)


def summing_access_of(equation: Equation) -> Access:
    """Of a scatter, or of a gather's gradient, that adds up floats as the kernels can."""
    dtype = equation.operands[0].aval.dtype
    if reason := why_nothing_collides(equation):
        raise LeftAloneError(reason)
    if dtype not in FLOATS:
        raise LeftAloneError(f"its dtype is {dtype}")
    if not all(isinstance(value.aval.size, int) for value in equation.operands):
        raise LeftAloneError("its sizes are symbolic")
    return access_of(equation)
