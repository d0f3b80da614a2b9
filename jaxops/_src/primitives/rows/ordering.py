"""Brings a reduction's targets into order for the kernels.

The sort is a custom call of its own that depends on the ids alone. XLA merges equal calls, so a
program sorts an array once, however many ops and derivatives use it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import custom_call
from jaxops._src.primitives.rows import ffi
from jaxops._src.primitives.rows.entries import Addressing, Entries, Operation, Side
from jaxops._src.primitives.rows.flatten import (
    SKIPPED,
    Batch,
    FlatEntries,
    FlatSide,
    Shape,
    flatten,
    rows_of_entries,
)

# As in src/rows/cuda/walk_plan.cc: calls of so many 16-byte loads take one launch, given offsets.
_SMALL_CALL, _LEAST_LANES = 2**21, 8
# Past this many, 4-byte values outgrow the GPU's cache, and are slow to read through an order.
_MOST_CACHED_VALUES = 2**24
_NARROW_SUM, _SCATTERED_SUM = 4, 32  # the longest rows


def _is_at_most(size: int, limit: int) -> bool:
    return isinstance(spare := limit - size, int) and spare >= 0


def has_few_rows(rows: int, entries: int) -> bool:
    """Whether offsets for all rows cost about what the entries do."""
    return _is_at_most(rows, 4 * entries)


def _take(array: Array, order: Array, axis: int = 0) -> Array:
    return array.at[(*[slice(None)] * axis, order)].get(mode="clip")


def sorted_rows(flat: FlatSide, count: int) -> tuple[Array, Array | None, bool]:
    """The row at each place, the order if there is one, and whether its marked entries count."""
    side, (ids,) = flat.side, flat.side.index
    if side.order is not None:
        rows = _take(rows_of_entries(side, (flat.rows,), count).ravel(), side.order)
        return jnp.where(rows < 0, flat.rows, rows), side.order, False
    if side.addressing is Addressing.SORTED_INDICES and not side.wrap:
        return ids.ravel(), None, False
    return *ffi.sort_ids(ids.ravel(), flat.rows, wrap=True), side.wrap


def in_order(entries: FlatEntries, *, by_offsets: bool) -> FlatEntries:
    """The targets as offsets or sorted ids, and an `order`. Their `wrap` is then the order's."""
    target, side = entries.target, entries.target.side
    if not side.has_ids:
        return entries
    if by_offsets and side.starts is not None:
        index, order, wraps = side.starts, side.order, False
    else:
        rows, order, wraps = sorted_rows(target, entries.count)
        index = (
            ffi.find_starts(rows, target.rows) if by_offsets else rows.reshape(side.index[0].shape)
        )
    addressing = Addressing.OFFSETS if by_offsets else Addressing.SORTED_INDICES
    side = Side(
        addressing, (index,), wraps, divisors=side.divisors, winners=side.winners, order=order
    )
    return dataclasses.replace(entries, target=dataclasses.replace(target, side=side))


def for_walk(entries: Entries, x: Array, shape: Shape) -> FlatEntries:
    """For kernels that take targets by offsets, and in which neither side wraps."""
    entries = entries.reading(x)
    flat = flatten(entries, x.shape, shape, Batch(entries, x.shape, shape), for_order=True)
    flat = in_order(flat, by_offsets=True)
    source, target = flat.source.side, flat.target.side
    if source.wrap:
        rows = rows_of_entries(source, (flat.source.rows,), flat.count)
        source = dataclasses.replace(source, index=(rows,), wrap=False)
    if target.wrap and target.order is not None:
        order = jnp.where(target.order < 0, target.order + flat.count, target.order)
        target = dataclasses.replace(target, order=order, wrap=False)
    return dataclasses.replace(
        flat,
        source=dataclasses.replace(flat.source, side=source),
        target=dataclasses.replace(flat.target, side=target),
    )


def _listed(entries: FlatEntries) -> FlatEntries:
    """With the sources and weights themselves in order. Calls share these gathers too."""
    source, target = entries.source, entries.target
    order = target.side.order
    assert order is not None
    rows = _take(rows_of_entries(source.side, (source.rows,), entries.count).ravel(), order)
    rows = rows if target.side.wrap else jnp.where(order < 0, SKIPPED, rows)
    ids = rows.reshape(source.side.index[0].shape) if source.side.has_ids else rows[None]
    listed = Side(Addressing.INDICES, (ids,), skip=SKIPPED, divisors=source.side.divisors)
    plain = dataclasses.replace(target.side, order=None, wrap=False)
    return dataclasses.replace(
        entries,
        source=dataclasses.replace(source, side=listed),
        target=dataclasses.replace(target, side=plain),
        weights=None if entries.weights is None else _take(entries.weights, order, 1),
    )


def _needs_no_order_on_cpu(entries: FlatEntries, dtype: np.dtype, operation: Operation) -> bool:
    """As in narrow.h and scatter.h of src/rows/cpu, whose sums keep a total for each row."""
    source, target = entries.source.side, entries.target
    heads, width = target.shape[-2:]
    is_sum = operation in (Operation.SUM, Operation.ADD_TO)
    is_plain = all(one is None for one in (entries.fill, source.winners, target.side.winners))
    if not (
        custom_call.is_for_cpu() and is_sum and is_plain and _is_at_most(target.rows, entries.count)
    ):
        return False
    is_narrow = (
        source.addressing is Addressing.POSITION
        and entries.weights is None
        and source.divisors is None
        and dtype != np.float64
        and _is_at_most(heads * width, _NARROW_SUM)
    )
    return is_narrow or (
        target.side.addressing is Addressing.INDICES
        and not target.side.is_grouped
        and (entries.weights is None or heads == 1)
        and dtype == np.float32
        and _is_at_most(heads * width, _SCATTERED_SUM)
    )


def _sorts_for_itself(entries: FlatEntries, dtype: np.dtype, has_bags: bool) -> bool:
    """The kernel's own sort carries what it would otherwise look up at random: each entry's bag, or
    its value. Sorted ids that wrap it only merges."""
    source, target = entries.source.side, entries.target.side
    size = math.prod(entries.target.shape[-2:])
    is_bare = source.addressing is Addressing.POSITION and entries.weights is None
    if target.is_grouped:
        return False
    is_merged = target.addressing is Addressing.SORTED_INDICES and target.wrap
    are_many = _is_at_most(_MOST_CACHED_VALUES + 1, entries.count)
    carries_values = is_bare and are_many and size * dtype.itemsize == 4
    is_lookup = has_bags or target.skip not in (None, SKIPPED)
    return is_merged or carries_values or is_lookup


def for_reduction(
    entries: FlatEntries, dtype: np.dtype, operation: Operation, keep_winners: bool, has_bags: bool
) -> FlatEntries:
    """`has_bags` says that the sources were offsets, before a batch of them became ids."""
    source, target, count = entries.source.side, entries.target, entries.count
    if not target.side.has_ids:
        return entries
    if _needs_no_order_on_cpu(entries, dtype, operation) or _sorts_for_itself(
        entries, dtype, has_bags
    ):
        unordered = dataclasses.replace(target, side=target.side.ungrouped())
        return dataclasses.replace(entries, target=unordered)
    _, outer, _, heads, width = target.shape
    row_bytes = jax.core.max_dim(outer * heads * width * dtype.itemsize, 16 * _LEAST_LANES)
    is_on_gpu, is_dense = not custom_call.is_for_cpu(), has_few_rows(target.rows, count)
    is_small = _is_at_most(count * row_bytes, 16 * _SMALL_CALL)
    has_heads = entries.weights is not None and heads != 1
    if target.side.starts is not None:
        by_offsets = is_dense or operation is not Operation.ADD_TO
    else:
        by_offsets = has_heads or (is_on_gpu and is_small and is_dense)
    entries = in_order(entries, by_offsets=by_offsets)
    has_winners = keep_winners or source.winners is not None or target.side.winners is not None
    # With several outer slices, the kernels would decode the order again for each.
    is_repeated = source.addressing is Addressing.POSITION and outer != 1
    is_indirect = entries.target.side.order is not None and (source.has_ids or is_repeated)
    if is_on_gpu and is_indirect and not (is_small or has_heads or has_winners):
        return _listed(entries)
    return entries
