"""Which sums the row engine does better than XLA, and on which route. Times are in microseconds."""

from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from jaxops._src.primitives.rows import Route, atomics
from jaxops._src.programs.rule import OUT_OF_REACH, Gain, LeftAloneError, Settings
from jaxops._src.programs.sums import estimate, fusion
from jaxops._src.programs.sums.accesses import Access
from jaxops._src.programs.sums.chains import Chain
from jaxops._src.programs.sums.estimate import RATES, Rates, Sizes
from jaxops._src.programs.sums.shares import Shares

_MARGIN = 1.1
# A sum that about keeps up with XLA's on even ids is taken for what it gains on padded ones.
_MOST_LOSS_FACTOR, _MOST_LOSS_TIME = 1.11, 1
_LEAST_GAIN_FACTOR, _LEAST_GAIN_TIME = 2, 30
_PER_WRITTEN_BYTE = 0.6e-6  # of an array that XLA would not build, and a kernel reads again
_WAYS = {
    Route.SORT: "with its sort",
    Route.ATOMICS: "without a sort",
    Route.CHECKED: "for sorted ids",
}
_MOST_FILLED_HEADS = 16
# For rows of at least so many elements, the size of the values from which a CPU kernel is faster.
# On two cores of an AMD EPYC. Most of a chain's gain is the array of rows that XLA builds.
_LEAST_ON_CPU = {128: 2**23, 256: 2**20}
_LEAST_FOR_CHAIN_ON_CPU = {32: 2**22, 64: 2**20}


class Work(NamedTuple):
    """A sum, as far as its cost goes: a scatter-add, or the one that is a gather's gradient.

    On a mesh, its sizes are one device's.
    """

    target: Access
    dtype: np.dtype
    promises_sorted_ids: bool
    shares: Shares
    chain: Chain | None = None  # that the kernel reads, in place of an array of values
    # Without a chain:
    has_values_ready: bool = False  # in memory, as the kernel reads them
    adds_values: bool = False  # as an array, where XLA holds none as large
    has_ids_ready: bool = True
    sort_users: int = 1  # the sites that would share its sort

    @property
    def entries(self) -> int:
        values = self.target.values
        return values.size(values.examples + values.rows) // self.shares.ids

    @property
    def values_bytes(self) -> int:
        values = self.target.values
        return values.size(values.order) * self.dtype.itemsize // self.shares.values

    @property
    def result_bytes(self) -> int:
        table = self.target.table
        return table.size(table.order) * self.dtype.itemsize // self.shares.table

    @property
    def most_values_bytes(self) -> int:
        """For the promise on memory, which must hold even if Auto axes divide nothing."""
        return self.values_bytes * (self.shares.values if self.shares.is_assumed else 1)

    @property
    def wide_parts_bytes(self) -> int:
        """Devices add up a half-precision sum in float32, from a wide copy of what they read."""
        if self.dtype.itemsize > 2 or not self.shares.divides_entries:
            return 0
        read = self.chain.table.size * self.dtype.itemsize if self.chain else self.values_bytes
        return 2 * (self.result_bytes + read)

    @property
    def sizes(self) -> Sizes:
        table, shares = self.target.table, self.shares
        return Sizes(
            self.entries,
            rows=max(table.size(table.examples + table.rows) // shares.examples // shares.rows, 1),
            width=self.target.width // shares.width,
            slices=table.size(table.outer) // shares.outer,
            itemsize=self.dtype.itemsize,
            gathered_bytes=self.chain.table.size * self.dtype.itemsize if self.chain else 0,
        )


def gradient_of_chain(chain: Chain, result: ShapedArray, shares: Shares) -> Work:
    """In its table: a sum of the result's cotangents, each read as the chain reads a row."""
    cotangents = chain._replace(table=result, fill=0)
    return Work(chain.access, chain.table.dtype, False, shares, cotangents)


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


def _time_for_extras(work: Work) -> float:
    """What any of our routes costs beyond the estimate, which is for arrays that lie ready."""
    written = 0 if work.has_ids_ready else 4 * work.entries * len(work.target.id_axes)
    if work.target.table.is_transposed:
        written += work.result_bytes
    if (chain := work.chain) is None:
        return _PER_WRITTEN_BYTE * (written + (0 if work.has_values_ready else work.values_bytes))
    time = _PER_WRITTEN_BYTE * (written + copied_bytes(chain, work.dtype))
    if chain.fill != 0:  # a second, narrow sum
        time += 8 + 3e-5 * work.entries
    return time


def _rates_of_atomics(work: Work, rates: Rates) -> estimate.Amounts:
    if estimate.holds_all_rows(work.sizes):
        return rates.held_atomics
    return rates.sorted_atomics if work.promises_sorted_ids else rates.atomics


def _time_on(route: Route, work: Work, rates: Rates) -> float:
    amounts = estimate.amounts_of(work.sizes)
    time = _time_for_extras(work)
    if route is Route.CHECKED:
        return time + estimate.microseconds(amounts, rates.checked)
    if route is Route.ATOMICS:
        if work.dtype.itemsize == 2:  # It is summed in float32, and rounded in another pass.
            time += _PER_WRITTEN_BYTE * 1.5 * work.result_bytes
        return time + estimate.microseconds(amounts, _rates_of_atomics(work, rates))
    # Weights are read through the sort's order, a sector of 8 numbers at a time.
    if work.chain and (work.chain.weights or work.chain.masks):
        time += 1e-5 * work.entries * max(work.chain.heads / 8, 1)
    sort = estimate.microseconds(estimate.sort_amounts_of(work.sizes), rates.sort)
    return time + estimate.microseconds(amounts, rates.after_sort) + sort / work.sort_users


def _time_in_xla(work: Work, rates: Rates) -> float:
    xla = rates.xla_sorted if work.promises_sorted_ids else rates.xla
    return estimate.microseconds(estimate.amounts_of(work.sizes), xla)


def times_on_gpu(work: Work) -> tuple[float, float]:
    """XLA's, and ours with a sort."""
    return _time_in_xla(work, RATES), _time_on(Route.SORT, work, RATES)


def _routes_for(work: Work, settings: Settings) -> list[Route]:
    must_repeat = settings.reproducible or settings.xla_is_deterministic
    if must_repeat or settings.platform != "cuda" or len(work.target.batch()) > 1:
        return [Route.SORT]
    if not atomics.has_room(work.result_bytes // work.dtype.itemsize, work.dtype):
        return [Route.SORT]
    can_check = work.promises_sorted_ids and work.dtype.itemsize > 2
    return list(Route) if can_check else [Route.SORT, Route.ATOMICS]


def route_of(work: Work, settings: Settings, rates: Rates = RATES) -> Route:
    return min(_routes_for(work, settings), key=lambda route: _time_on(route, work, rates))


def routed(work: Work, settings: Settings) -> Access:
    """Its target, with the quickest route."""
    return work.target._replace(route=route_of(work, settings))


def why_faster_on_gpu(work: Work, settings: Settings, rates: Rates = RATES) -> str:
    """Ids are not known while tracing. So it may lose a little on even ones, to gain on others."""
    route = route_of(work, settings, rates)
    xla, ours = _time_in_xla(work, rates), _time_on(route, work, rates)
    times = f"an estimated {ours:.0f} us {_WAYS[route]}, and {xla:.0f} in XLA"
    if xla >= _MARGIN * ours:
        return times
    padded = estimate.microseconds(estimate.amounts_of(work.sizes), rates.xla_padded)
    keeps_up = ours <= _MOST_LOSS_FACTOR * xla + _MOST_LOSS_TIME
    gains_on_padding = padded >= _LEAST_GAIN_FACTOR * ours + _LEAST_GAIN_TIME
    if keeps_up and gains_on_padding:
        padding = f", or {padded:.0f} if half of the ids are the same"
        # XLA's scatter for sorted ids slows down on long runs too, by less than `padded` says.
        return times if work.promises_sorted_ids else times + padding
    raise LeftAloneError(f"the sum would take {times}")


def _why_faster_on_cpu(work: Work) -> str:
    least = _LEAST_FOR_CHAIN_ON_CPU if work.chain else _LEAST_ON_CPU
    size = work.values_bytes // work.dtype.itemsize
    is_large = any(work.target.width >= width and size >= least[width] for width in least)
    if work.target.table.is_transposed:
        raise LeftAloneError("on a CPU, XLA is as fast where the table would have to be transposed")
    if not is_large:
        raise LeftAloneError("on a CPU, XLA is as fast for so few or such short rows")
    return "it is faster for so many long rows"


def check_mesh(work: Work) -> None:
    if not work.shares.has_kernels:
        raise LeftAloneError(OUT_OF_REACH)


def _why_better(work: Work, settings: Settings) -> str:
    if work.dtype.itemsize == 2:
        return "XLA would round each partial sum to half precision"
    if settings.reproducible:
        return "reproducible is set"
    check_mesh(work)
    return (
        _why_faster_on_cpu(work)
        if settings.platform == "cpu"
        else why_faster_on_gpu(work, settings)
    )


def gain_of(work: Work, settings: Settings) -> Gain:
    reason = _why_better(work, settings)
    if work.chain:
        added = copied_bytes(work.chain, work.dtype)
    else:  # On a CPU, XLA writes out the values of every scatter.
        added = work.most_values_bytes if work.adds_values and settings.platform != "cpu" else 0
    return within_memory(Gain(reason, added + work.wide_parts_bytes), settings)


def check_unshared(settings: Settings, *sizes: int) -> None:
    """Of the tables that a kernel would write: a sum's result, or a looked-up table's gradient."""
    if not (settings.reproducible or settings.shared_sizes.isdisjoint(sizes)):
        raise LeftAloneError(
            "the kernel would need a second copy of a large table or of its gradient, which XLA "
            "adds to in place; reproducible=True takes it all the same"
        )


def within_memory(gain: Gain, settings: Settings) -> Gain:
    if gain.added_bytes > fusion.MOST_ADDED_BYTES and not settings.reproducible:
        raise LeftAloneError(
            f"the kernel would need an array of {gain.added_bytes / 1e6:,.0f} MB that XLA never "
            "builds; reproducible=True takes it all the same"
        )
    return gain
