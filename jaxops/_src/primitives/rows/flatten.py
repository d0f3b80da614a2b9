"""Folds batch axes and coordinates away, leaving the flat problem of src/rows/contract.h.

Both the XLA form and the native kernels start from it. The trailing batch axes along which only
the data differ become `outer`. The others become `examples`, whose entries and rows are numbered
one example after another; a shared array keeps its one example, so it is never copied.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import index_dtype
from jaxops._src.primitives.rows import orders
from jaxops._src.primitives.rows.entries import Addressing, Entries, Side

Shape = tuple[int, ...]
Scan = Callable[[Array, int], Array]
SKIPPED, OUT_OF_RANGE = -1, -2


@dataclasses.dataclass(frozen=True)
class FlatSide:
    side: Side  # with ids [examples, entries] or offsets [rows + 1], and divisors [rows]
    shape: Shape  # of its array: [examples, outer, example_rows, heads, width]

    @property
    def rows(self) -> int:
        return self.shape[0] * self.shape[2]


@dataclasses.dataclass(frozen=True)
class FlatEntries:
    source: FlatSide
    target: FlatSide
    weights: Array | None  # [1 or outer, examples * entries, heads]
    fill: Array | None  # [target examples]
    examples: int
    example_entries: int
    has_groups: (
        bool  # for targets. Those cost a number for each row anyway, and nothing may sort them.
    )

    @property
    def count(self) -> int:
        return self.examples * self.example_entries


def batch_of(side: Side, shape: Shape) -> Shape:
    return shape[: -2 - side.row_axes]


def count_entries(entries: Entries, source_shape: Shape, target_shape: Shape) -> int:
    for side in (entries.source, entries.target):
        if side.has_ids:
            return side.index[0].shape[-1]
    return (source_shape if entries.source.addressing is Addressing.POSITION else target_shape)[-3]


def broadcast_batch(rank: int, *operands: Any) -> Shape:
    return lax.broadcast_shapes(*(leaf.shape[:rank] for leaf in jax.tree.leaves(operands)))


def signed(index: Array) -> Array:
    """As int32 or int64. What the widest signed type cannot hold is out of range either way."""
    dtype = jax.dtypes.canonicalize_dtype(
        np.int32 if np.can_cast(index.dtype, np.int32) else np.int64
    )
    if not np.can_cast(index.dtype, dtype):
        index = jnp.minimum(index, np.iinfo(dtype).max)
    return index.astype(dtype)


def widened(index: Array, size: int) -> Array:
    return index.astype(np.promote_types(index.dtype, index_dtype(size)))


def sum_counts(counts: Array, entries: int) -> Array:
    """[..., rows + 1] offsets that stop at `entries`, and end in -1 if a count is negative."""
    dtype = index_dtype(entries)
    unsigned = np.dtype(f"u{dtype}")
    # Clipped counts first pass `entries` before an unsigned sum wraps, and cummax holds them there.
    clipped = jnp.clip(widened(counts, entries), 0, entries).astype(unsigned)
    ends = jnp.minimum(jnp.cumsum(clipped, -1, unsigned), jnp.asarray(entries, unsigned))
    ends = lax.cummax(ends.astype(dtype), counts.ndim - 1)
    ends = jnp.where((counts >= 0).all(axis=-1, keepdims=True), ends, -1)
    padding = [(0, 0)] * (counts.ndim - 1) + [(1, 0)]
    return jnp.pad(ends, padding)


def _positions(shape: Shape, dtype: np.dtype) -> Array:
    return lax.broadcasted_iota(dtype, shape, len(shape) - 1)


def rows_of_entries(side: Side, rows: Shape, entries: int) -> Array:
    """Each entry's row within its example, or SKIPPED or OUT_OF_RANGE."""
    if side.addressing is Addressing.POSITION:
        return _positions((entries,), index_dtype(entries))
    if side.run is not None:
        return _positions((entries,), index_dtype(entries)) // jax.core.max_dim(side.run, 1)
    if side.addressing is Addressing.OFFSETS:
        ends = side.index[0][..., 1:]

        def expand(ends: Array) -> Array:
            steps = jnp.zeros(entries, index_dtype(*rows))
            return jnp.cumsum(steps.at[ends].add(1, mode="drop"), dtype=steps.dtype)

        flat = jax.vmap(expand)(ends.reshape(math.prod(ends.shape[:-1]), *rows))
        return jnp.where(flat < rows[0], flat, SKIPPED).reshape(*ends.shape[:-1], entries)
    dtype = index_dtype(math.prod(rows))
    row, in_range = jnp.zeros((), dtype), jnp.ones((), bool)
    for coordinate, size in zip(side.index, rows, strict=True):
        coordinate = widened(coordinate, size)
        if side.wrap:
            coordinate = jnp.where(coordinate < 0, coordinate + size, coordinate)
        in_range &= (coordinate >= 0) & (coordinate < size)
        row = row * size + coordinate.astype(dtype)
    row = jnp.where(in_range, row, OUT_OF_RANGE)
    # Only a side of one coordinate skips an id.
    return row if side.skip is None else jnp.where(coordinate == side.skip, SKIPPED, row)


def by_ids(flat: FlatSide, entries: FlatEntries) -> FlatSide:
    """The same side, with each entry's row as its id. A negative one is absent."""
    ids = rows_of_entries(flat.side, (flat.rows,), entries.count)
    ids = ids.reshape(entries.examples, entries.example_entries)
    side = dataclasses.replace(
        flat.side, addressing=Addressing.INDICES, index=(ids,), wrap=False, skip=SKIPPED, run=None
    )
    return FlatSide(side, flat.shape)


def is_in_range(side: Side, rows: int) -> Array:
    """For each of the ids of one coordinate."""
    (ids,) = side.index
    return rows_of_entries(side.with_index(signed(ids)), (rows,), ids.shape[-1]) >= 0


class Batch:
    """A call's batch axes, split into those of its examples and the outer ones."""

    def __init__(
        self, entries: Entries, source_shape: Shape, target_shape: Shape, fill: Array | None = None
    ) -> None:
        source, target = (
            batch_of(entries.source, source_shape),
            batch_of(entries.target, target_shape),
        )
        self.rank = len(source)
        self.shape = lax.broadcast_shapes(source, target, broadcast_batch(self.rank, entries))
        sides = (entries.source, entries.target)
        addressing = broadcast_batch(
            self.rank,
            [dataclasses.replace(side, winners=None) for side in sides],
            entries.keep,
            fill,
        )
        self.split = self.rank
        for axis in reversed(range(self.rank)):
            if addressing[axis] != 1 or not source[axis] == target[axis] == self.shape[axis]:
                break
            self.split = axis
        self.example_shape = self.shape[: self.split]
        self.examples = math.prod(self.example_shape)
        self.outer = math.prod(self.shape[self.split :])

    def drop_outer(self, operand: Array) -> Array:
        return operand.reshape(operand.shape[: self.split] + operand.shape[self.rank :])

    def spread(self, operand: Array, example_shape: Shape, *trailing: int) -> Array:
        """An operand without outer axes, as [examples, *trailing]."""
        full = jnp.broadcast_to(operand, (*example_shape, *trailing))
        return full.reshape(math.prod(example_shape), *trailing)

    def flatten_weights(self, weights: Array) -> Array:
        outer_shape = weights.shape[self.split : self.rank]
        if math.prod(outer_shape) != 1:
            outer_shape = self.shape[self.split :]
        entries, heads = weights.shape[-2:]
        outer = math.prod(outer_shape)
        weights = self.spread(weights, self.example_shape, *outer_shape, entries, heads)
        weights = weights.reshape(self.examples, outer, entries, heads).swapaxes(0, 1)
        return weights.reshape(outer, self.examples * entries, heads)

    def unflatten_weights(self, weights: Array, entries: int) -> Array:
        heads = weights.shape[-1]
        weights = weights.reshape(self.outer, self.examples, entries, heads).swapaxes(0, 1)
        return weights.reshape(*self.shape, entries, heads)


class _SideFlattener:
    """Numbers one side's rows across examples, keeping the cheapest addressing that still works."""

    def __init__(
        self, side: Side, shape: Shape, batch: Batch, entries: int, scan: Scan | None
    ) -> None:
        self.batch, self.entries, self.shape = batch, entries, shape
        self.row_shape = shape[batch.rank : -2]
        self.rows = math.prod(self.row_shape)
        self.example_shape = shape[: batch.split]
        self.examples = math.prod(self.example_shape)
        self.is_shared = self.example_shape != batch.example_shape
        index = tuple(signed(batch.drop_outer(array)) for array in side.index)
        order, starts = jax.tree.map(
            lambda array: signed(batch.drop_outer(array)), (side.order, side.starts)
        )
        self.side = dataclasses.replace(side, index=index, order=order, starts=starts)
        self.is_valid = None  # [*examples], unless there are no offsets or the kernels will tell
        if side.addressing in (Addressing.OFFSETS, Addressing.COUNTS):
            scan = scan if batch.examples == 1 else None
            (offsets,) = index
            if side.addressing is Addressing.COUNTS:
                offsets = (scan or sum_counts)(offsets, entries)
            if scan is None:
                self.is_valid = offsets[..., -1] >= 0
                offsets = jnp.where(self.is_valid[..., None], offsets, 0)
            self.side = dataclasses.replace(side, addressing=Addressing.OFFSETS, index=(offsets,))

    def _starts(self, step: int) -> Array:
        """[*example_shape, 1]: 0, step, 2 * step, ..."""
        starts = _positions((self.examples,), index_dtype(self.examples * step, step)) * step
        return starts.reshape(*self.example_shape, 1)

    def _spread(self, index: Array) -> Array:
        return self.batch.spread(index, self.batch.example_shape, index.shape[-1])

    def as_given(self) -> FlatSide:
        """For one coordinate, if there is one example or the side is addressed by position."""
        shape = (1, self.entries) if self.side.has_ids else (self.rows + 1,)
        index = [array.reshape(shape) for array in self.side.index]
        order, starts = jax.tree.map(jnp.ravel, (self.side.order, self.side.starts))
        return self._finish(index=tuple(index), order=order, starts=starts)

    def as_ids(self, keep: Array | None) -> FlatSide:
        rows = rows_of_entries(self.side, self.row_shape, self.entries)
        rows = self._spread(rows).astype(index_dtype(self.examples * self.rows, self.rows))
        ids = jnp.where(rows >= 0, rows + self._spread(self._starts(self.rows)), rows)
        if keep is not None:
            ids = jnp.where(self._spread(keep), ids, SKIPPED)
        changes = {"wrap": False, "skip": SKIPPED, "run": None}
        return self._finish(addressing=Addressing.INDICES, index=(ids,), **changes)

    def as_sortable_ids(self) -> FlatSide:
        """Negative ids stay negative, so ops that wrap and ops that do not share one sort."""
        total = self.examples * self.rows
        ids = widened(self._spread(self.side.index[0]), total)
        starts = self._spread(self._starts(self.rows)).astype(ids.dtype)
        flat = ids + jnp.where(ids < 0, starts + (self.rows - total), starts)
        flat = jnp.where((ids >= -self.rows) & (ids < self.rows), flat, total)
        return self._finish(addressing=Addressing.INDICES, index=(flat,))

    def as_grouped(self) -> FlatSide:
        """By offsets and an order, from those of each example."""
        side, batch = self.side, self.batch
        assert side.starts is not None
        dtype = index_dtype(batch.examples * self.entries, self.entries)
        order = _positions((self.entries,), dtype) if side.order is None else side.order
        order, starts = (self._spread(array).astype(dtype) for array in (order, side.starts))
        if self.is_shared:
            rows = self._spread(rows_of_entries(side, self.row_shape, self.entries))
            order, starts = orders.merged(
                order, starts, rows, batch.example_shape, self.example_shape
            )
        else:
            order, starts = orders.joined(order, starts)
        return self._finish(addressing=Addressing.OFFSETS, index=(starts,), wrap=False, order=order)

    def as_ordered(self) -> tuple[FlatSide, Array]:
        """For offsets and sorted ids, which stay in order if absent entries join a row nearby.

        Also returns which entries are present: the other side has to drop the rest.
        """
        (index,) = self.side.index
        if self.side.addressing is Addressing.OFFSETS:
            dtype = index_dtype(self.examples * self.entries, self.entries)
            index = index.astype(dtype)
            starts = self._spread(index[..., :-1] + self._starts(self.entries)).ravel()
            flat = jnp.append(starts, jnp.full(1, self.examples * self.entries, dtype))
            is_present = _positions((*index.shape[:-1], self.entries), dtype) < index[..., -1:]
            return self._finish(index=(flat,)), is_present
        index, starts = widened(index, self.rows), self._starts(self.rows)
        flat = self._spread(jnp.clip(index, 0, self.rows - 1).astype(starts.dtype) + starts)
        return self._finish(index=(flat,)), (index >= 0) & (index < self.rows)

    def _finish(self, **changes: Any) -> FlatSide:
        shape = (self.examples, self.batch.outer, self.rows, *self.shape[-2:])
        changes = {"order": None, "starts": None} | changes
        if self.side.divisors is not None:
            divisors = self.batch.drop_outer(self.side.divisors)
            changes["divisors"] = self.batch.spread(divisors, self.example_shape, self.rows).ravel()
        if self.side.winners is not None:
            changes["winners"] = jnp.broadcast_to(self.side.winners, self.shape).reshape(shape)
        return FlatSide(dataclasses.replace(self.side, **changes), shape)

    def flatten(self, keep: Array | None) -> FlatSide:
        is_position = self.side.addressing is Addressing.POSITION and not self.is_shared
        is_simple = self.batch.examples == 1 and self.side.row_axes == 1
        is_simple &= isinstance(
            self.side.skip, int | None
        )  # A symbolic one cannot be an attribute.
        return self.as_given() if keep is None and (is_position or is_simple) else self.as_ids(keep)


def flatten(
    entries: Entries,
    source_shape: Shape,
    target_shape: Shape,
    batch: Batch,
    *,
    fill: Array | None = None,
    invalid: np.ndarray | None = None,
    scan: Scan | None = None,
    for_order: bool = False,
) -> FlatEntries:
    """`invalid`, if given, becomes the fill of examples whose offsets are invalid.

    Kernels pass their own `sum_counts` as `scan`. Where there is one example, they then get its
    offsets as they are, and deal with invalid ones themselves. `for_order` is for kernels that
    take the entries in the order of their targets.
    """
    count = count_entries(entries, source_shape, target_shape)
    source = _SideFlattener(entries.source, source_shape, batch, count, scan)
    target = _SideFlattener(entries.target, target_shape, batch, count, scan)
    keep = None if entries.keep is None else batch.drop_outer(entries.keep)

    is_ordered = target.side.addressing in (Addressing.OFFSETS, Addressing.SORTED_INDICES)
    can_stay_ordered = not (target.is_shared or target.side.wrap or target.side.row_axes > 1)
    is_plain = target.side.has_ids and target.side.row_axes == 1 and target.side.skip is None
    if batch.examples != 1 and for_order and target.side.starts is not None:
        flat_source, flat_target = source.flatten(keep), target.as_grouped()
    elif batch.examples != 1 and is_ordered and can_stay_ordered and target.rows != 0:
        flat_target, is_present = target.as_ordered()
        flat_source = source.flatten(is_present if keep is None else is_present & keep)
    elif batch.examples != 1 and for_order and is_plain and keep is None:
        flat_source, flat_target = source.flatten(None), target.as_sortable_ids()
    elif source.side.has_ids or (for_order and target.side.is_grouped):
        flat_source, flat_target = source.flatten(keep), target.flatten(None)
    else:
        flat_source, flat_target = source.flatten(None), target.flatten(keep)

    weights = None if entries.weights is None else batch.flatten_weights(entries.weights)
    fill = None if fill is None else batch.drop_outer(fill)
    for is_valid in (source.is_valid, target.is_valid):
        if is_valid is not None and invalid is not None:
            fill = jnp.where(is_valid, np.zeros_like(invalid) if fill is None else fill, invalid)
    if fill is not None:
        fill = batch.spread(fill, target.example_shape)
    return FlatEntries(
        flat_source,
        flat_target,
        weights,
        fill,
        batch.examples,
        count,
        entries.target.starts is not None,
    )
