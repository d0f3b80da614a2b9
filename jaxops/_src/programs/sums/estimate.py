"""How long a sum by ids takes on an H100, in XLA and on each of our routes.

A time is the sum of some amounts of work, each at its rate in microseconds. Ids are taken to be
evenly spread, since our routes hardly depend on that. `benchmarks/fit_sums.py` fits the rates.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

_CACHED_BYTES = 24e6  # A larger array no longer stays in the L2 cache.
_SECTOR_BYTES = 32  # the least that the cache moves
_QUEUE_BYTES = 1024  # Atomic additions to neighbouring addresses wait in one queue.
_MOST_SORTED_IN_ONE_LAUNCH = 2**16  # as in src/rows/cuda/small_sorts.cuh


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
    checked: Amounts  # with sorted ids
    after_sort: Amounts
    sort: SortAmounts


RATES = Rates(
    xla=Amounts(4.16, 10.4, 0.315, 0.39, 7.53, 5.09, 2.01, 25.2, 287),
    xla_padded=Amounts(3.49, 916, 0.351, 1.44, 40.4, 5.38, 0, 18.2, 113),
    xla_sorted=Amounts(6.26, 36.4, 0.376, 0.439, 2.67, 7.61, 0, 0, 151),
    atomics=Amounts(5.58, 4.77, 0.293, 0.385, 7.86, 4.31, 3.27, 26.4, 0),
    checked=Amounts(21.4, 11.4, 0.365, 0.308, 1.89, 3.98, 0, 0.611, 0),
    after_sort=Amounts(11.9, 12.7, 0.423, 0.298, 1.85, 3.71, 0, 0.0184, 0),
    sort=SortAmounts(11.9, 16.3, 13.9),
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


def sort_amounts_of(sizes: Sizes) -> SortAmounts:
    passes = math.ceil(sizes.rows.bit_length() / 8)
    is_large = sizes.entries > _MOST_SORTED_IN_ONE_LAUNCH
    return SortAmounts(1, is_large, passes * sizes.entries / 1e6)


def microseconds(amounts: Sequence[float], rates: Sequence[float]) -> float:
    return sum(amount * rate for amount, rate in zip(amounts, rates, strict=True))
