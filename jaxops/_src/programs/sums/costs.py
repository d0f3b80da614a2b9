"""Which sums the row engine does better than XLA.

The estimates are in microseconds, and follow sums of 2^12 to 2^22 float32 rows of 1 to 1,024
elements on an H100. Ids are not known while tracing, so XLA is given the benefit of a skew.
"""

from typing import NamedTuple

import numpy as np

from jaxops._src.programs.rule import Gain, LeftAloneError, Settings
from jaxops._src.programs.sums import fusion
from jaxops._src.programs.sums.accesses import Access
from jaxops._src.programs.sums.chains import Chain

_CACHED_MB = 24  # A larger array no longer stays in the L2 cache.
_MARGIN = 1.1
_MOST_FILLED_HEADS = 16
# For rows of at least so many elements, the size of the values from which a CPU kernel is faster.
# On two cores of an AMD EPYC. Most of a chain's gain is the array of rows that XLA builds.
_LEAST_ON_CPU = {128: 2**23, 256: 2**20}
_LEAST_FOR_CHAIN_ON_CPU = {32: 2**22, 64: 2**20}


class Work(NamedTuple):
    """A sum, as far as its cost goes: a scatter-add, or the one that is a gather's gradient."""

    target: Access
    dtype: np.dtype
    promises_sorted_ids: bool
    is_on_mesh: bool
    chain: Chain | None = None  # that the kernel reads, in place of an array of values
    # Without a chain:
    has_values_ready: bool = False  # in memory, as the kernel reads them
    adds_values: bool = False  # as an array, where XLA holds none as large

    @property
    def entries(self) -> int:
        return self.target.entries * self.target.values.size(self.target.values.examples)

    @property
    def values_bytes(self) -> int:
        return self.target.values.size(self.target.values.order) * self.dtype.itemsize


def copied_bytes(chain: Chain, dtype: np.dtype) -> int:
    """Of its table, if the kernel cannot read that as it lies."""
    is_copied = chain.access.table.is_transposed or chain.table.dtype != dtype
    return chain.table.size * dtype.itemsize if is_copied else 0


def is_worth_fusing(chain: Chain, dtype: np.dtype, *, is_negated: bool = False) -> bool:
    values = chain.access.values
    is_copied = is_negated or copied_bytes(chain, dtype)
    if is_copied and chain.table.size > values.size(values.order):
        return False
    # The fills are a second sum, with a column for each head.
    return chain.fill == 0 or chain.heads <= _MOST_FILLED_HEADS


def _time_to_read_chain(work: Work, chain: Chain) -> float:
    table_mb = chain.table.size * work.dtype.itemsize / 1e6
    time = work.values_bytes / 1e6 * (0.27 if table_mb > _CACHED_MB else 0.12)
    time += 0.7 * copied_bytes(chain, work.dtype) / 1e6
    # Weights and fills are read at random, a sector of 8 numbers at a time.
    if chain.weights or chain.masks:
        time += 2.5e-5 * work.entries * max(chain.heads / 8, 1)
    if chain.fill != 0:
        time += 8 + 3e-5 * work.entries
    return time


def times_on_gpu(work: Work) -> tuple[float, float]:
    """XLA's and ours."""
    table = work.target.table
    table_mb = table.size(table.order) * work.dtype.itemsize / 1e6
    values_mb = work.values_bytes / 1e6

    atomics = 0.8 if table_mb > _CACHED_MB else 0.35 if work.chain else 0.55
    xla = 0.5 * table_mb + atomics * values_mb

    sort = min(12 + work.entries / 1500, 50) + 5e-5 * work.entries
    write = table_mb * (1.05 if table.is_transposed else 0.35)
    if work.chain:
        read = _time_to_read_chain(work, work.chain)
    else:
        read = values_mb * (0.35 if work.has_values_ready else 0.8)
    return xla, sort + read + write


def _why_faster_on_cpu(work: Work) -> str:
    least = _LEAST_FOR_CHAIN_ON_CPU if work.chain else _LEAST_ON_CPU
    size = work.values_bytes // work.dtype.itemsize
    is_large = any(work.target.width >= width and size >= least[width] for width in least)
    if work.target.table.is_transposed:
        raise LeftAloneError("on a CPU, XLA is as fast where the table would have to be transposed")
    if not is_large:
        raise LeftAloneError("on a CPU, XLA is as fast for so few or such short rows")
    return "it is faster for so many long rows"


def _why_faster_on_gpu(work: Work) -> str:
    if work.promises_sorted_ids:
        raise LeftAloneError("XLA is as fast for sorted ids")
    xla, ours = times_on_gpu(work)
    estimate = f"an estimated {ours:.0f} us with its sort, and {max(xla, 3):.0f} in XLA"
    if xla < _MARGIN * ours:
        raise LeftAloneError(f"the sum would take {estimate}")
    return estimate


def _why_better(work: Work, settings: Settings) -> str:
    if work.dtype.itemsize == 2:
        return "XLA would round each partial sum to half precision"
    if settings.reproducible:
        return "reproducible is set"
    if work.is_on_mesh:
        raise LeftAloneError("on a mesh, its cost is known only inside shard_map")
    return _why_faster_on_cpu(work) if settings.platform == "cpu" else _why_faster_on_gpu(work)


def gain_of(work: Work, settings: Settings) -> Gain:
    reason = _why_better(work, settings)
    if work.chain:
        added = copied_bytes(work.chain, work.dtype)
    else:  # On a CPU, XLA writes out the values of every scatter.
        added = work.values_bytes if work.adds_values and settings.platform != "cpu" else 0
    return within_memory(Gain(reason, added), settings)


def within_memory(gain: Gain, settings: Settings) -> Gain:
    if gain.added_bytes > fusion.MOST_ADDED_BYTES and not settings.reproducible:
        raise LeftAloneError(
            f"the kernel would need an array of {gain.added_bytes / 1e6:,.0f} MB that XLA never "
            "builds; reproducible=True takes it all the same"
        )
    return gain
