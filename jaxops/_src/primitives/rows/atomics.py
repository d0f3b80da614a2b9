"""Sums on a GPU that need no sort, for the sides whose `Route` allows that."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.primitives.rows import ffi, ordering
from jaxops._src.primitives.rows.entries import Addressing, Operation, Route, Side
from jaxops._src.primitives.rows.flatten import FlatEntries, FlatSide, by_ids, rows_of_entries

_MOST_WIDE_BYTES = 2**27


def has_room(size: int, dtype: np.dtype) -> bool:
    """For a result of so many elements. One of half precision needs a float32 twin."""
    return dtype.itemsize > 2 or 4 * size <= _MOST_WIDE_BYTES


def can_sum(entries: FlatEntries, dtype: np.dtype, operation: Operation, strict: bool) -> bool:
    source, target = entries.source.side, entries.target.side
    if target.route is Route.SORT or not custom_call.is_for_gpu():
        return False
    is_sum = operation in (Operation.SUM, Operation.ADD_TO) and not strict
    extras = entries.fill, source.winners, target.divisors, target.winners
    _, outer, _, heads, width = entries.target.shape
    sizes = entries.count, entries.source.rows, entries.target.rows, outer * heads * width
    return (
        is_sum
        and target.addressing is Addressing.INDICES
        and all(extra is None for extra in extras)
        and all(isinstance(size, int) and size < INT32_MAX for size in sizes)
        and 1 in (entries.examples, outer)
        and has_room(math.prod(entries.target.shape), dtype)
    )


def sum_rows(x: Array, entries: FlatEntries, base: Array | None, operation: Operation) -> Array:
    wide = accumulation_dtype(x.dtype)
    if entries.source.side.divisors is not None:
        entries = _with_divisors_in_weights(entries)
    source, target = (_with_plain_ids(side, entries) for side in (entries.source, entries.target))
    entries = dataclasses.replace(entries, source=source, target=target)
    # Half precision must be rounded once, so it cannot pass through two kernels.
    if entries.target.side.route is Route.CHECKED and x.dtype == wide:
        return _sum_checked(x, entries, base, operation)
    start = jnp.zeros(entries.target.shape, wide) if base is None else base.astype(wide)
    return ffi.sum_atomically(x, entries, start).astype(x.dtype)


def _with_divisors_in_weights(entries: FlatEntries) -> FlatEntries:
    source = entries.source
    assert source.side.divisors is not None
    rows = rows_of_entries(source.side, (source.rows,), entries.count).ravel()
    divisors = source.side.divisors.at[rows].get(mode="clip")[None, :, None]
    if (weights := entries.weights) is None:
        weights = jnp.ones((1, entries.count, source.shape[-2]), divisors.dtype)
    undivided = FlatSide(dataclasses.replace(source.side, divisors=None), source.shape)
    weights = weights.astype(divisors.dtype) / divisors
    return dataclasses.replace(entries, source=undivided, weights=weights)


def _with_plain_ids(flat: FlatSide, entries: FlatEntries) -> FlatSide:
    """By position, or by int32 ids that are absent only if they are out of range."""
    side = flat.side
    if side.addressing is Addressing.POSITION:
        return flat
    skips_a_row = side.skip is not None and (side.wrap or side.skip >= 0)
    if side.has_ids and side.index[0].dtype == np.int32 and not skips_a_row:
        return flat
    listed = by_ids(flat, entries).side
    return FlatSide(listed.with_index(listed.index[0].astype(np.int32)), flat.shape)


def _sum_checked(x: Array, entries: FlatEntries, base: Array | None, operation: Operation) -> Array:
    """Two kernels, of which only one adds anything: that for sorted ids, or else the atomics."""
    target = entries.target
    (ids,) = target.side.index
    flat = ids.ravel()
    is_sorted = jnp.all(flat[:-1] <= flat[1:])
    if target.side.wrap:
        is_sorted &= flat[0] >= 0
    sorted_ids = jnp.where(is_sorted, ids, target.rows)
    side = Side(Addressing.SORTED_INDICES, (sorted_ids,))
    in_order = dataclasses.replace(entries, target=dataclasses.replace(target, side=side))
    in_order = ordering.for_reduction(in_order, x.dtype, operation, False, False)
    out, _ = ffi.map_rows(x, in_order, base, operation=operation, strict=False, keep_winners=False)
    return ffi.sum_atomically(x, entries, out, is_done=is_sorted)
