"""How a row primitive's operands are divided on a mesh, and what one shard makes of them.

Entries may be divided, and so may the rows of a table. A device drops the entries whose rows
another holds, so a table is never gathered.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.sharding import Axes, Split, first_index
from jaxops._src.primitives.rows.entries import (
    Addressing,
    Entries,
    Side,
)
from jaxops._src.primitives.rows.flatten import Shape, count_entries, signed, widened


def own_ids(ids: Array, axes: Axes, rows: int, total: int) -> tuple[Array, Array]:
    """`ids` as numbers of this shard's `rows`, or else `rows`; and which are another shard's."""
    ids = widened(signed(ids), total)
    local = ids - first_index(axes, rows, ids.dtype)
    is_valid = (ids >= 0) & (ids < total)
    is_own = is_valid & (local >= 0) & (local < rows)
    return jnp.where(is_own, local, rows), is_valid & ~is_own


@dataclasses.dataclass(frozen=True)
class _SideDivision:
    split: Split
    side: Side
    shape: Shape  # of its array
    row_axes: Axes
    entry_axes: Axes

    @property
    def rows(self) -> int:
        return self.shape[-2 - self.side.row_axes]

    def array_spec(self, shape: Shape | None = None) -> jax.P:
        later = [()] * (self.side.row_axes - 1)
        split = self.split
        return split.spec(shape or self.shape, self.row_axes, *later, split.heads, split.width)

    def specs(self) -> Side:
        side, spec = self.side, self.split.spec
        of_index = self.entry_axes if side.has_ids else ()
        return dataclasses.replace(
            side,
            index=tuple(spec(index.shape, of_index) for index in side.index),  # type: ignore[misc]
            divisors=jax.tree.map(lambda one: spec(one.shape, self.row_axes), side.divisors),
            winners=jax.tree.map(lambda one: self.array_spec(one.shape), side.winners),
            order=jax.tree.map(lambda one: spec(one.shape, ()), side.order),
            starts=jax.tree.map(lambda one: spec(one.shape, ()), side.starts),
        )

    def localised(self, side: Side, entries: int) -> tuple[Side, Array | None]:
        """This shard's `side` as one device would have it, and which entries to keep."""
        rows = self.rows // self.split.devices(self.row_axes)
        if self.entry_axes or self.row_axes:  # An order is that of the whole.
            side = side.ungrouped()
        if side.winners is not None and self.entry_axes:
            first = first_index(self.entry_axes, entries, np.int32)
            side = dataclasses.replace(side, winners=side.winners - first)
        if side.run is not None:
            return side.with_index(side.index[0][..., : rows + 1]), None
        if not (side.has_ids and self.row_axes):
            return side, None
        given = widened(signed(side.index[0]), self.rows)
        wrapped = jnp.where(given < 0, given + self.rows, given) if side.wrap else given
        ids, is_absent = own_ids(wrapped, self.row_axes, rows, self.rows)
        if side.skip is not None:
            is_absent |= given == side.skip
        side = dataclasses.replace(side, addressing=Addressing.INDICES, skip=None)
        return side.with_index(ids, *side.index[1:]), ~is_absent


class Division:
    """How one call's entries and two arrays are divided."""

    def __init__(self, split: Split, entries: Entries, source: Shape, target: Shape) -> None:
        self.split, self.entries = split, entries
        count, sides = count_entries(entries, source, target), (entries.source, entries.target)
        self.entry_axes = split.dividing(split.entries, count)
        for side, shape in zip(sides, (source, target), strict=True):
            if side.run is not None:
                self.entry_axes = split.dividing(self.entry_axes, shape[-3])
            elif side.addressing in (Addressing.OFFSETS, Addressing.COUNTS):
                self.entry_axes = ()
        self.local_entries = count // split.devices(self.entry_axes)

        def divide(side: Side, shape: Shape, table_axes: Axes) -> _SideDivision:
            rows = shape[-2 - side.row_axes]
            axes = split.dividing(table_axes, rows) if side.has_ids else self.entry_axes
            return _SideDivision(split, side, shape, axes, self.entry_axes)

        self.target = divide(entries.target, target, split.rows)
        is_taken = entries.target.has_ids and self.target.row_axes
        self.source = divide(entries.source, source, () if is_taken else split.rows)

    def weight_spec(self, shape: Shape) -> jax.P:
        return self.split.spec(shape, self.entry_axes, self.split.heads)

    def specs(self) -> Entries:
        weights, keep = self.entries.weights, self.entries.keep
        return Entries(
            self.source.specs(),
            self.target.specs(),
            jax.tree.map(lambda one: self.weight_spec(one.shape), weights),
            jax.tree.map(lambda one: self.split.spec(one.shape, self.entry_axes), keep),
        )

    def localised(self, entries: Entries) -> Entries:
        source, keep_source = self.source.localised(entries.source, self.local_entries)
        target, keep_target = self.target.localised(entries.target, self.local_entries)
        keep = entries.keep
        for more in jax.tree.leaves([keep_source, keep_target]):
            keep = more if keep is None else keep & more
        return Entries(source, target, entries.weights, keep)
