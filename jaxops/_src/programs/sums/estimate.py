"""How long a sum by ids takes on a GPU, in XLA and on each of our routes.

A time is the sum of some amounts of work, each at its rate in microseconds. Ids are taken to be
evenly spread, since our routes hardly depend on that. `benchmarks/fit_sums.py` fits the rates.
These are an H200's, and on its grid they choose as well for an H100 as that card's own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

_CACHED_BYTES = 24e6  # A larger array no longer stays in the L2 cache.
_SECTOR_BYTES = 32  # the least that the cache moves
_QUEUE_BYTES = 1024  # Atomic additions to neighbouring addresses wait in one queue.
_MOST_SORTED_IN_ONE_LAUNCH = 2**16  # as in src/rows/cuda/small_sorts.cuh
# As in atomic_sum.cu and hot_rows.cuh there:
_BLOCKS, _TILE_WIDTH, _HELD_FLOATS, _LEAST_REPLICAS, _LEAST_SLOTS = 660, 128, 8192, 8, 32


class Sizes(NamedTuple):
    """Of all examples together."""

    entries: int
    rows: int
    width: int
    slices: int = 1  # that share the ids, each with rows of its own
    itemsize: int = 4
    gathered_bytes: int = 0  # of the table that the values come from, if they come from one


class Amounts(NamedTuple):
    """In millions, apart from the first."""

    calls: float = 0
    entries: float = 0
    result_bytes: float = 0
    streamed_bytes: float = 0  # of the values, if they lie in the order of the entries
    gathered_sectors: float = 0
    missed_sectors: float = 0  # those of the gathered ones that are not in the cache
    added_sectors: float = 0
    distant_sectors: float = 0  # those of the added ones that are not in the cache
    queued_sectors: float = 0  # those that wait in the same queue


class SortAmounts(NamedTuple):
    calls: float = 0
    large_calls: float = 0  # which take several launches
    passed_entries: float = 0  # in millions, over all passes of 8 bits


class Rates(NamedTuple):
    xla: Amounts
    xla_padded: Amounts  # where half of the ids are the same
    xla_sorted: Amounts  # with a true promise of sorted ids
    atomics: Amounts
    held_atomics: Amounts  # where a block `holds_all_rows`
    sorted_atomics: Amounts  # on sorted ids
    checked: Amounts  # with sorted ids
    after_sort: Amounts
    sort: SortAmounts


RATES = Rates(
    xla=Amounts(4.06, 8.98, 0.305, 0.377, 7.73, 5.09, 0.859, 13.8, 294),
    xla_padded=Amounts(3.35, 912, 0.342, 1.42, 40.1, 5.62, 0, 13.3, 114),
    xla_sorted=Amounts(6.09, 36.8, 0.359, 0.318, 2.46, 4.13, 0, 0, 152),
    atomics=Amounts(4.94, 8.83, 0.297, 0.406, 8.67, 5.03, 0.809, 14, 325),
    held_atomics=Amounts(6.22, 0, 119, 0.211, 3.88, 0, 3.01, 0, 0),
    sorted_atomics=Amounts(6.2, 2.2, 0.328, 0.297, 8.05, 0.839, 1.53, 7.78, 0),
    checked=Amounts(21.2, 10.6, 0.277, 0.212, 1.83, 2.91, 0, 0.333, 0.112),
    after_sort=Amounts(11.75, 10.3, 0.328, 0.2, 1.79, 2.61, 0, 0.0739, 0),
    sort=SortAmounts(11.75, 17.3, 12.3),
)


def _missed_share(array_bytes: float) -> float:
    return max(1 - _CACHED_BYTES / max(array_bytes, 1), 0)


def amounts_of(sizes: Sizes) -> Amounts:
    entries = sizes.entries * sizes.slices / 1e6
    row_bytes = sizes.width * sizes.itemsize
    wide_row_bytes = sizes.width * max(sizes.itemsize, 4)
    result_bytes = sizes.slices * sizes.rows * wide_row_bytes
    gathered = entries * math.ceil(row_bytes / _SECTOR_BYTES) if sizes.gathered_bytes else 0
    added = entries * math.ceil(wide_row_bytes / _SECTOR_BYTES)
    return Amounts(
        calls=1,
        entries=entries,
        result_bytes=result_bytes / 1e6,
        streamed_bytes=0 if sizes.gathered_bytes else entries * row_bytes,
        gathered_sectors=gathered,
        missed_sectors=gathered * _missed_share(sizes.gathered_bytes),
        added_sectors=added,
        distant_sectors=added * _missed_share(result_bytes),
        queued_sectors=added / max(result_bytes / _QUEUE_BYTES, 1),
    )


def holds_all_rows(sizes: Sizes) -> bool:
    """Whether a block of the sum without a sort can keep each row in shared memory."""
    slot_floats = min(_LEAST_REPLICAS * sizes.width, _TILE_WIDTH)
    fits = 2 ** (sizes.rows - 1).bit_length() * slot_floats <= _HELD_FLOATS
    block_entries = sizes.entries * sizes.slices * math.ceil(sizes.width / _TILE_WIDTH) / _BLOCKS
    return sizes.rows <= _LEAST_SLOTS or (fits and 4 * sizes.rows <= block_entries)


def sort_amounts_of(sizes: Sizes) -> SortAmounts:
    passes = math.ceil(sizes.rows.bit_length() / 8)
    is_large = sizes.entries > _MOST_SORTED_IN_ONE_LAUNCH
    return SortAmounts(1, is_large, passes * sizes.entries / 1e6)


def microseconds(amounts: Sequence[float], rates: Sequence[float]) -> float:
    return sum(amount * rate for amount, rate in zip(amounts, rates, strict=True))
