"""The row primitives in plain JAX, for any platform and dtype. They take flat entries."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, extreme_value, index_dtype, invalid_value
from jaxops._src.primitives.rows.entries import Addressing, Operation
from jaxops._src.primitives.rows.flatten import (
    OUT_OF_RANGE,
    FlatEntries,
    FlatSide,
    rows_of_entries,
)
from jaxops._src.primitives.rows.meshes.ordered_bits import from_keys, to_keys
from jaxops._src.primitives.rows.scatter import add_accurately, may_be_long, scatter


def _by_row(array: Array) -> Array:
    """[examples, outer, example_rows, heads, width] as [outer, rows, heads, width]."""
    examples, outer, rows, heads, width = array.shape
    return array.swapaxes(0, 1).reshape(outer, examples * rows, heads, width)


def _by_example(array: Array, side: FlatSide) -> Array:
    examples, outer, rows, heads, width = side.shape
    return array.reshape(outer, examples, rows, heads, width).swapaxes(0, 1)


def _rows(side: FlatSide, count: int) -> Array:
    return rows_of_entries(side.side, (side.rows,), count).ravel()


def _take(array: Array, rows: Array) -> Array:
    """Along axis 1. What an absent entry reads is unspecified."""
    if array.shape[1] == 0:
        return jnp.zeros((array.shape[0], rows.size, *array.shape[2:]), array.dtype)
    return array.at[:, rows].get(mode="clip", wrap_negative_indices=False)


def _per_entry(array: Array, side: FlatSide, rows: Array) -> Array:
    """Each entry's row of `array`. XLA can fuse and partition a repeat better than a gather."""
    if side.side.addressing is Addressing.POSITION:
        return array
    if side.side.run is None:
        return _take(array, rows)
    return lax.collapse(
        lax.broadcast_in_dim(
            array, (*array.shape[:2], side.side.run, *array.shape[2:]), (0, 1, 3, 4)
        ),
        1,
        3,
    )


def _column(per_row: Array) -> Array:
    return per_row[None, :, None, None]


class _Resolved:
    """Each entry's two rows, and what follows from them."""

    def __init__(self, entries: FlatEntries) -> None:
        self.entries = entries
        self.sources = _rows(entries.source, entries.count)
        self.all_targets = _rows(entries.target, entries.count)
        self.is_present = (self.sources >= 0) & (self.all_targets >= 0)
        self.targets = jnp.where(self.is_present, self.all_targets, -1)
        self.is_gather = entries.target.side.addressing is Addressing.POSITION

    def numbers(self) -> Array:
        """Each entry's number within its example."""
        shape = (self.entries.examples, self.entries.example_entries)
        return _column(lax.broadcasted_iota(np.int32, shape, 1).ravel())

    def read(self, x: Array, side: FlatSide, rows: Array) -> Array:
        return _per_entry(_by_row(x), side, rows)

    def values(self, x: Array) -> Array:
        """What each entry contributes. Rows that are only moved keep their dtype and bits."""
        source, target, weights = self.entries.source, self.entries.target, self.entries.weights
        values, dtype = self.read(x, source, self.sources), accumulation_dtype(x.dtype)
        if weights is not None:
            values = values.astype(dtype) * weights[..., None].astype(dtype)
        if source.side.divisors is not None:
            values = values.astype(dtype) / _per_entry(
                _column(source.side.divisors), source, self.sources
            )
        for side, rows in ((source, self.sources), (target, self.targets)):
            if side.side.winners is not None:
                has_won = self.read(side.side.winners, side, rows) == self.numbers()
                values = jnp.where(has_won, values, jnp.zeros((), values.dtype))
        return values

    def reduce(
        self, method: str, values: Array, identity: np.ndarray, is_long: bool = False
    ) -> Array:
        """Into the targets. On a GPU, XLA is much faster if it knows that they are sorted."""
        target = self.entries.target
        if target.side.run is not None:
            values = jnp.where(_column(self.is_present), values, identity)
            runs = values.reshape(values.shape[0], target.rows, target.side.run, *values.shape[2:])
            return lax.reduce(runs, identity, getattr(lax, method), [2])
        into: Any = add_accurately if is_long else functools.partial(scatter, method)
        start = jnp.full((values.shape[0], target.rows, *values.shape[2:]), identity)
        if target.side.addressing is Addressing.OFFSETS:
            ordered = jnp.where(self.all_targets < 0, target.rows, self.all_targets)
        elif target.side.addressing is Addressing.SORTED_INDICES and not target.side.wrap:
            ordered = target.side.index[0].ravel()
        else:
            return into(start, self.targets, values)
        values = jnp.where(_column(self.is_present), values, identity)
        return into(start, ordered, values, is_sorted=True)

    def has_entry(self, selected: Array) -> Array:
        """For each target, whether one of the `selected` entries names it."""
        if self.is_gather:
            return _column(selected)
        if (run := self.entries.target.side.run) is not None:
            return _column(selected.reshape(self.entries.target.rows, run).any(axis=1))
        rows = jnp.where(selected, self.all_targets, -1)
        marks = jnp.zeros((1, self.entries.target.rows), np.int32)
        return _column(scatter("max", marks, rows, jnp.ones((), np.int32))[0] > 0)

    def filled(self, out: Array) -> Array:
        fill, (examples, _, rows, _, _) = self.entries.fill, self.entries.target.shape
        fill = jnp.zeros(examples, out.dtype) if fill is None else fill
        fills = jnp.broadcast_to(fill[:, None], (examples, rows)).ravel()
        return jnp.where(self.has_entry(self.is_present), out, _column(fills))

    def invalidated(self, out: Array) -> Array:
        is_invalid = self.has_entry(self.sources == OUT_OF_RANGE)
        return jnp.where(is_invalid, invalid_value(out.dtype), out)


def _add_to(base: Array, resolved: _Resolved, values: Array) -> Array:
    """Rounds each row once, at a cost that follows the smaller of the entries and the rows."""
    targets, count, rows = resolved.targets, resolved.entries.count, base.shape[1]
    is_long = may_be_long(count, base.dtype)
    add: Any = add_accurately if is_long else functools.partial(scatter, "add")
    # A sort costs about as much for each entry as an accurate sum does for 32 rows.
    spare = rows - count * (32 if base.dtype == values.dtype else 1)
    has_many_rows = isinstance(spare, int) and spare > 0 and count != 0
    has_many_rows &= not resolved.entries.has_groups
    if not has_many_rows or (base.dtype == values.dtype and not is_long):
        return add(base.astype(values.dtype), targets, values).astype(base.dtype)
    # The entries of a row are summed in the slot of its first place in sorted order.
    ordered = jnp.sort(targets)
    slots = jnp.searchsorted(ordered, targets)
    sums = add(_take(base, ordered).astype(values.dtype), slots, values)
    is_first = jnp.diff(ordered, prepend=ordered[:1] - 1) != 0
    return scatter("set", base, jnp.where(is_first, ordered, -1), sums.astype(base.dtype))


def _sum(resolved: _Resolved, values: Array, dtype: np.dtype) -> Array:
    target = resolved.entries.target
    if resolved.is_gather:
        return resolved.filled(values.astype(dtype))
    values = values.astype(accumulation_dtype(dtype))
    is_long = may_be_long(resolved.entries.count, dtype)
    out = resolved.reduce("add", values, np.zeros((), values.dtype), is_long)
    if target.side.divisors is not None:
        out /= _column(target.side.divisors)
    out = out.astype(dtype)
    return out if resolved.entries.fill is None else resolved.filled(out)


def _extremum(
    resolved: _Resolved, values: Array, is_min: bool, keep_winners: bool
) -> tuple[Array, Array | None]:
    targets, dtype = resolved.targets, values.dtype
    keys = to_keys(values, is_min)
    identity = extreme_value(keys.dtype, highest=is_min)
    best = resolved.reduce("min" if is_min else "max", keys, identity)
    out = from_keys(best, dtype)
    winners = None
    if keep_winners:
        is_best = (values == _per_entry(out, resolved.entries.target, targets)) | jnp.isnan(values)
        none = extreme_value(np.int32, highest=True)
        candidates = jnp.where(is_best, resolved.numbers(), none)
        winners = resolved.reduce("min", candidates, none)
        winners = _by_example(jnp.where(winners == none, -1, winners), resolved.entries.target)
    return resolved.filled(out), winners


def map_rows(
    x: Array,
    entries: FlatEntries,
    base: Array | None,
    *,
    operation: Operation,
    strict: bool,
    keep_winners: bool,
) -> tuple[Array, Array | None]:
    resolved = _Resolved(entries)
    values, winners = resolved.values(x), None
    if base is not None and operation is Operation.OVERWRITE:
        out = scatter("set", _by_row(base), resolved.targets, values.astype(x.dtype))
    elif base is not None:
        out = _add_to(_by_row(base), resolved, values.astype(accumulation_dtype(x.dtype)))
    elif operation is Operation.SUM:
        out = _sum(resolved, values, x.dtype)
    else:
        out, winners = _extremum(resolved, values, operation is Operation.MIN, keep_winners)
    return _by_example(resolved.invalidated(out) if strict else out, entries.target), winners


def scatter_rows(method: str, base: Array, x: Array, entries: FlatEntries) -> Array:
    """One scatter of XLA's, as plain JAX would write it."""
    resolved = _Resolved(entries)
    out = scatter(method, _by_row(base), resolved.targets, resolved.values(x))
    return _by_example(out, entries.target)


def dot_rows(x: Array, y: Array, entries: FlatEntries) -> Array:
    resolved, dtype = _Resolved(entries), accumulation_dtype(x.dtype)
    values = resolved.values(x).astype(dtype)
    others = resolved.read(y, entries.target, resolved.targets).astype(dtype)
    products = (values * others).sum(-1, dtype, keepdims=True)
    if (divisors := entries.target.side.divisors) is not None:
        products /= _per_entry(_column(divisors), entries.target, resolved.targets)
    return jnp.where(_column(resolved.is_present), products, 0)[..., 0]


def describe_duplicates(side: FlatSide, count: int, dtype: np.dtype) -> Array:
    rows = _rows(side, count)
    places = lax.iota(index_dtype(count), count)
    ordered, entries = lax.sort((rows, places), num_keys=1, is_stable=True)
    is_last = ordered != jnp.append(ordered[1:], jnp.full(1, -1, rows.dtype))
    described = is_last
    if dtype != np.bool_:
        is_first = jnp.append(jnp.ones(1, bool), is_last[:-1])
        first = lax.cummax(jnp.where(is_first, places, 0))
        last = lax.cummin(jnp.where(is_last, places, count), reverse=True)
        described = (last - first + 1).astype(dtype)
    described = jnp.where(ordered >= 0, described, jnp.zeros((), dtype))
    return jnp.zeros_like(described).at[entries].set(described, unique_indices=True)
