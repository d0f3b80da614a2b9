"""Sums on a GPU that need no sort, for the sides whose `Route` allows that."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.primitives.rows import ffi, ordering
from jaxops._src.primitives.rows.entries import Addressing, Operation, Route, Side
from jaxops._src.primitives.rows.flatten import SKIPPED, FlatEntries, rows_of_entries


def can_sum(entries: FlatEntries, operation: Operation, strict: bool) -> bool:
    source, target = entries.source.side, entries.target.side
    if target.route is Route.SORT or not custom_call.is_for_gpu():
        return False
    is_sum = operation in (Operation.SUM, Operation.ADD_TO) and not strict
    extras = entries.fill, source.divisors, source.winners, target.divisors, target.winners
    sizes = entries.count, entries.source.rows, entries.target.rows
    return (
        is_sum
        and target.addressing is Addressing.INDICES
        and all(extra is None for extra in extras)
        and all(isinstance(size, int) and size < INT32_MAX for size in sizes)
    )


def sum_rows(x: Array, entries: FlatEntries, base: Array | None, operation: Operation) -> Array:
    wide = accumulation_dtype(x.dtype)
    if entries.source.side.addressing is Addressing.OFFSETS:
        entries = _with_source_ids(entries)
    # Half precision must be rounded once, so it cannot pass through two kernels.
    if entries.target.side.route is Route.CHECKED and x.dtype == wide:
        return _sum_checked(x, entries, base, operation)
    start = jnp.zeros(entries.target.shape, wide) if base is None else base.astype(wide)
    return ffi.sum_atomically(x, entries, start).astype(x.dtype)


def _with_source_ids(entries: FlatEntries) -> FlatEntries:
    source = entries.source
    ids = rows_of_entries(source.side, (source.rows,), entries.count)
    ids = ids.reshape(entries.target.side.index[0].shape)
    side = Side(Addressing.INDICES, (ids,), skip=SKIPPED)
    return dataclasses.replace(entries, source=dataclasses.replace(source, side=side))


def _sum_checked(x: Array, entries: FlatEntries, base: Array | None, operation: Operation) -> Array:
    """Two kernels, of which only one adds anything: that for sorted ids, or else the atomics."""
    target = entries.target
    (ids,) = target.side.index
    flat = ids.ravel()
    is_sorted = jnp.all(flat[:-1] <= flat[1:])
    if target.side.wrap:
        is_sorted &= flat[0] >= 0
    sorted_ids = jnp.where(is_sorted, ids, target.rows)
    side = Side(Addressing.SORTED_INDICES, (sorted_ids,), skip=target.side.skip)
    in_order = dataclasses.replace(entries, target=dataclasses.replace(target, side=side))
    in_order = ordering.for_reduction(in_order, x.dtype, operation, False, False)
    out, _ = ffi.map_rows(x, in_order, base, operation=operation, strict=False, keep_winners=False)
    return ffi.sum_atomically(x, entries, out, is_done=is_sorted)
