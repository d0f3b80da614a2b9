"""Rows that are gathered for a maximum or for attention, where one out of range is not absent."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Value, broadcast_source, number_in, varying_axes
from jaxops._src.primitives.rows import Side
from jaxops._src.primitives.rows.flatten import signed
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums import entries
from jaxops._src.programs.sums.accesses import Access, Axes, Grouped, Mode, is_held_by
from jaxops._src.programs.sums.chains import fill_of
from jaxops._src.programs.sums.ids import as_given, before_reshapes
from jaxops._src.programs.sums.namings import row_access_of

Gathered = tuple[Equation, Access]


class Padding(NamedTuple):
    """`where(mask, rows, number)`, with a mask for each entry."""

    axes: Axes  # of the values, for each of the mask's
    keeps: bool  # the mask's value for an entry that has its row
    number: float


class Lookup(NamedTuple):
    """Its operands are the table, the ids, and the mask if it has padding."""

    access: Access
    table: ShapedArray
    fill: float
    padding: Padding | None = None

    @property
    def has_extra_rows(self) -> bool:
        return self.access.mode is Mode.FILL_OR_DROP or self.padding is not None

    def copied_bytes(self, dtype: np.dtype) -> int:
        """Of its table, if the kernel cannot read that as it lies."""
        is_copied = self.has_extra_rows or self.access.table.is_transposed
        return self.table.size * dtype.itemsize if is_copied or self.table.dtype != dtype else 0


def leading_axes(values: Grouped) -> Grouped | None:
    """The axes before the width, if all are in the engine's order. A reshape may keep those."""
    if values.order != tuple(range(len(values.shape))):
        return None
    count = len(values.shape) - len(values.width)
    return values._replace(shape=values.shape[:count], width=())


def have_same_entries(first: Grouped, second: Grouped) -> bool:
    """For arrays that are reshapes of one another, or that differ in their widths."""
    leading = leading_axes(first)
    return first == second or (leading is not None and leading == leading_axes(second))


def before_widening(value: Value) -> Value:
    """And before reshapes. It has the same numbers, in the same order."""
    value = before_reshapes(value)
    while (cast := value.producer) and cast.name == "convert_element_type":
        if not is_held_by(cast.operands[0].aval.dtype, value.aval.dtype) or why_pinned(cast):
            break
        value = before_reshapes(cast.operands[0])
    return value


def gather_behind(value: Value, layout: Grouped) -> Gathered | None:
    """The gather whose rows `value` holds, if its entries are those of `layout`."""
    gather = before_widening(value).producer
    if gather is None or gather.name != "gather" or (access := row_access_of(gather)) is None:
        return None
    return (gather, access) if have_same_entries(access.values, layout) else None


def lookup_of(gather: Equation, access: Access) -> tuple[Lookup, list[Value]]:
    """With its operands."""
    table, ids = gather.operands
    access, ids = as_given(access, ids)
    return Lookup(access, table.aval, fill_of(gather)), [table, ids]


def find_lookup(values: Value, layout: Grouped) -> tuple[Lookup, list[Value]] | None:
    """With its operands."""
    choice = values.producer
    if choice is None or choice.name != "select_n" or why_pinned(choice):
        found = gather_behind(values, layout)
        return found and lookup_of(*found)

    mask, *cases = choice.operands
    is_by_entry = varying_axes(mask) <= {*layout.examples, *layout.rows}
    if mask.aval.dtype != bool or len(cases) != 2 or not is_by_entry:
        return None
    for keeps in (False, True):
        number = number_in(cases[not keeps])
        if isinstance(number, float) and (found := gather_behind(cases[keeps], layout)):
            lookup, operands = lookup_of(*found)
            mask, axes = broadcast_source(mask)
            return lookup._replace(padding=Padding(axes, keeps, number)), [*operands, mask]
    return None


def _is_padding(padding: Padding, mask: Array, values: Grouped, shape: Sequence[int]) -> Array:
    """For each entry, in `shape`."""
    by_entry = (*values.examples, *values.rows)
    sizes = [size if axis in by_entry else 1 for axis, size in enumerate(values.shape)]
    spread = lax.broadcast_in_dim(mask, sizes, padding.axes).transpose(values.order)
    return spread.reshape(shape) != padding.keeps


def read_lookup(
    lookup: Lookup, operands: Sequence[Array], layout: Grouped, dtype: np.dtype, heads: int = 1
) -> tuple[Array, Side]:
    """The table in `dtype`, and a side on which every entry reads one of its rows.

    Padding and fills get rows of their own: `[*table, padding, last]`. Ids past the table are
    clamped to `last`, which is the fill or else the table's own last row.
    """
    table, ids = operands[:2]
    access = lookup.access
    table = access.as_table(table.astype(dtype), heads)
    side = access.side(entries.shown_to_checkify(access, ids))
    if not lookup.has_extra_rows:
        return table, side

    (size,) = access.row_sizes
    ids = signed(side.index[0])
    if side.wrap:
        ids = jnp.where(ids < 0, ids + size, ids)
    last = table[..., -1:, :, :]
    if access.mode is Mode.FILL_OR_DROP:
        last = jnp.full_like(last, lookup.fill)
        ids = jnp.where(ids < 0, size, ids)
    ids = jnp.where(ids >= size, size + 2, ids)
    padding = jnp.zeros_like(last)
    if lookup.padding:
        padding = jnp.full_like(last, lookup.padding.number)
        ids = jnp.where(_is_padding(lookup.padding, operands[2], layout, ids.shape), size, ids)
    side = dataclasses.replace(side, index=(ids,), wrap=False, clamps=True)
    return jnp.concatenate([table, padding, last], axis=-3), side
