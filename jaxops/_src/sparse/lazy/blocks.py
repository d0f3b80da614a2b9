"""A table's gradient, summed by rows one block at a time.

Shapes are static, so an array of all distinct rows would be as long as the ids, however few rows
they name. A loop over blocks stops after the last row, and needs only a block's memory.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, index_dtype
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.primitives.rows import Addressing, Entries, Side, group_ids, sum_rows
from jaxops._src.primitives.rows.terms import Term, listed

# Enough work to hide a turn of the loop, for which a GPU waits on the host.
BLOCK_ELEMENTS = 2**25

Carry = TypeVar("Carry")


class Block(NamedTuple):
    ids: Array  # sorted and distinct, and then padded with the table's row count
    sums: Array  # [ids, width], in the accumulation dtype; zeros for the padding


def _most_rows(term: Term, rows: int) -> int:
    return jax.core.max_dim(jax.core.min_dim(rows, term.ids.size), 1)


def needs_several_blocks(term: Term, rows: int) -> bool:
    """Symbolic sizes take one block."""
    elements = _most_rows(term, rows) * term.values.shape[1]
    return isinstance(elements, int) and elements > BLOCK_ELEMENTS


class _Sorted(NamedTuple):
    """A term's entries by rows, with the absent ones last."""

    ids: Array  # -1 for an absent one
    sources: Array
    weights: Array | None


def _sorted(term: Term, rows: int, is_weighted: bool, caller: Caller) -> _Sorted:
    """For a listed term."""
    _, order = group_ids(term.ids, rows, False, caller)
    assert order is not None and term.sources is not None
    entries = _Sorted(term.ids, term.sources, term.weights if is_weighted else None)
    return jax.tree.map(lambda array: _take(array, order), entries)


def _take(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _starts(ids: Array, slots: int) -> tuple[Array, Array]:
    """Where each run of equal ids starts, padded with the last one's end, and how many there are.

    For ids [4, 4, 7, -1] and 3 slots that is [0, 2, 3, 3] and 2.
    """
    dtype = index_dtype(2 * ids.size, slots + 1)
    is_present = ids >= 0
    is_first = is_present & (ids != jnp.pad(ids, (1, 0), constant_values=-1)[:-1])
    slot = jnp.where(is_first, jnp.cumsum(is_first, dtype=dtype) - 1, slots + 1)
    starts = jnp.full(slots + 1, is_present.sum(dtype=dtype))
    starts = starts.at[slot].set(lax.iota(dtype, ids.size), mode="drop")
    return starts, is_first.sum(dtype=dtype)


class Blocks:
    def __init__(self, term: Term, rows: int, caller: Caller, at_once: bool) -> None:
        """`at_once` makes one block of all rows, and so no loop."""
        is_weighted = any(part is not None for part in (term.weights, term.divisors, term.scale))
        term = listed(term, rows)
        self._caller = caller
        self._values = term.values.astype(accumulation_dtype(term.values.dtype))
        self._entries = _sorted(term, rows, is_weighted, caller)

        self._is_single = at_once or not needs_several_blocks(term, rows)
        slots = _most_rows(term, rows)
        if not self._is_single:
            self._block_rows = max(BLOCK_ELEMENTS // term.values.shape[1], 1)
            slots += 2 * self._block_rows  # The largest block may start at the last row.
        ids = self._entries.ids
        self._starts, self.distinct_rows = _starts(ids, slots)
        self._padded_ids = jnp.pad(jnp.where(ids >= 0, ids, rows), (0, 1), constant_values=rows)

    def _block(self, starts: Array, sources: Array, weights: Array | None) -> Block:
        entries = Entries(
            Side(Addressing.INDICES, (sources,)),
            Side(Addressing.OFFSETS, (starts - starts[0],)),
            None if weights is None else weights[:, None],
        )
        shape = (starts.size - 1, 1, self._values.shape[1])
        sums = sum_rows(self._values[:, None], entries, shape, self._caller)
        return Block(_take(self._padded_ids, starts[:-1]), sums[:, 0])

    @functools.cached_property
    def _only_block(self) -> Block:
        return self._block(self._starts, self._entries.sources, self._entries.weights)

    def fold(
        self, function: Callable[[Carry, Block], Carry], initial: Carry, keeps_rows: bool = True
    ) -> Carry:
        """Calls `function` on each block that has a row.

        `keeps_rows` says that it builds arrays of a block's size. If not, blocks can be larger.
        """
        if self._is_single:
            return function(initial, self._only_block)
        # One row may have all entries, so a block takes that many, from its first entry on.
        entries = self._entries.ids.size
        padded = jax.tree.map(
            lambda array: jnp.pad(array, (0, entries)),
            (self._entries.sources, self._entries.weights),
        )

        def loop(first: Array | int, size: int, count: Array, carry: Carry) -> Carry:
            def body(index: Array, carry: Carry) -> Carry:
                starts = lax.dynamic_slice_in_dim(self._starts, first + index * size, size + 1)
                sources, weights = jax.tree.map(
                    lambda array: lax.dynamic_slice_in_dim(array, starts[0], entries), padded
                )
                return function(carry, self._block(starts, sources, weights))

            return lax.fori_loop(jnp.zeros_like(count), count, body, carry)

        # Under `shard_map`, the carry must vary from the start as the blocks do.
        initial = jax.tree.map(lambda array: vary_together([array, self._values])[0], initial)
        # Padding costs half as much as rows do, so a short remainder takes a smaller block.
        large = self._block_rows if keeps_rows else 2 * self._block_rows
        small = max(large // 4, 1)
        large_count = (jnp.maximum(self.distinct_rows - small, 0) + large - 1) // large
        done = large_count * large
        small_count = (done < self.distinct_rows).astype(large_count.dtype)
        return loop(done, small, small_count, loop(0, large, large_count, initial))
