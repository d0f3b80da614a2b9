"""`base.at[ids].max(values)` and `.min`. Where the values are gathered, no array holds them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph, number_in
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives.rows import BY_POSITION, Entries, ties
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, entries, fusion, segment_costs
from jaxops._src.programs.sums.accesses import Access, summing_access_of
from jaxops._src.programs.sums.ids import as_given
from jaxops._src.programs.sums.lookups import Lookup, find_lookup, read_lookup
from jaxops._src.programs.sums.shares import Shares, shares_of
from jaxops._src.programs.sums.shifts import is_only_a_shift


class Extremum(NamedTuple):
    """Its operands are the base if it has one, the ids, and the values or their lookup's."""

    target: Access
    result: ShapedArray
    is_min: bool
    has_base: bool  # that is not known to be the infinity that loses
    is_shift: bool  # of a softmax, so that it needs no derivative
    shares: Shares
    lookup: Lookup | None = None
    # Without a lookup:
    has_values_ready: bool = False  # in memory, as the kernel reads them
    adds_values: bool = False  # as an array, where XLA holds none as large

    @property
    def op(self) -> str:
        if self.is_shift:
            return "segment_softmax"
        return "gather_reduce" if self.lookup else "segment_min" if self.is_min else "segment_max"

    @property
    def work(self) -> costs.Work:
        is_ready = self.has_values_ready or self.lookup is not None
        dtype = self.result.dtype
        return costs.Work(self.target, dtype, False, self.shares, has_values_ready=is_ready)


class ExtremumRule:
    sites = frozenset({"scatter-max", "scatter-min"})

    def match(self, site: Equation, graph: Graph) -> Match[Extremum] | None:
        (result,) = site.results
        if not is_inexact(result.aval.dtype):
            return None
        base, ids, values = site.operands
        target, ids = as_given(summing_access_of(site), ids)
        is_min = site.name == "scatter-min"
        plan = Extremum(
            target,
            result.aval,
            is_min,
            has_base=number_in(base) != (math.inf if is_min else -math.inf),
            is_shift=is_only_a_shift(result, graph),
            shares=shares_of(target, result, ids),
        )
        sources = [values]
        found = find_lookup(values, target.values)
        if found and _is_worth_fusing(found[0], plan):
            lookup, sources = found
            plan = plan._replace(lookup=lookup)
        else:
            is_ready = fusion.is_in_memory(values) and not target.values.is_transposed
            adds_values = not (is_ready or fusion.comes_from_temporary(values))
            plan = plan._replace(has_values_ready=is_ready, adds_values=adds_values)
        return Match(plan, [base, ids, *sources] if plan.has_base else [ids, *sources])

    def cost(self, plan: Extremum, settings: Settings) -> Gain:
        if plan.lookup and not plan.is_shift:
            costs.check_unshared(settings, plan.lookup.table.size)
        is_for_gradient = not (plan.is_shift or _gains_without_gradient(plan, settings))
        times = segment_costs.extremum_times(plan.work, with_gradient=is_for_gradient)
        reason = segment_costs.why_better(plan.work, times, settings, has_sums=not plan.is_shift)
        purpose = ", for its gradient" if is_for_gradient else ""
        gain = Gain(f"as {plan.op}{purpose}: {reason}", _added_bytes(plan, settings))
        return costs.within_memory(gain, settings)

    def emit(
        self, plan: Extremum, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        if plan.is_shift:
            operands = lax.stop_gradient(operands)
        base = operands[0] if plan.has_base else None
        ids, *sources = operands[1:] if plan.has_base else operands
        caller = entries.caller_for(plan.op, settings)
        is_small = not _gains_without_gradient(plan, settings)
        return [_reduce(base, ids, sources, plan=plan, is_small=is_small, caller=caller)]


def _is_worth_fusing(lookup: Lookup, plan: Extremum) -> bool:
    """The gradient visits every row of the table, however few are looked up."""
    table_bytes = lookup.table.size * plan.result.dtype.itemsize
    return table_bytes <= plan.work.values_bytes or plan.work.values_bytes > fusion.MOST_ADDED_BYTES


def _added_bytes(plan: Extremum, settings: Settings) -> int:
    work = plan.work
    # XLA updates a base in place. The kernel's result is compared with it afterwards.
    added = plan.result.size * work.dtype.itemsize if plan.has_base else 0
    # A half-precision gradient has 4 bytes for each count of ties, and for each cotangent.
    is_widened = work.dtype.itemsize == 2 and not plan.is_shift
    if is_widened and work.result_bytes > work.values_bytes:
        added += 8 * plan.result.size
    if plan.lookup is None:  # On a CPU, XLA writes out the values of every scatter.
        return added + work.most_values_bytes * (plan.adds_values and settings.platform != "cpu")
    table_gradient = 4 * plan.lookup.table.size if is_widened else 0
    return added + max(plan.lookup.copied_bytes(work.dtype), table_gradient)


def _gains_without_gradient(plan: Extremum, settings: Settings) -> bool:
    if not segment_costs.is_by_estimate(plan.work, settings):
        return True
    return segment_costs.extremum_times(plan.work, with_gradient=False).gains


@with_static_keywords
def _reduce(
    base: Array | None,
    ids: Array,
    sources: list[Array],
    *,
    plan: Extremum,
    is_small: bool,
    caller: Caller,
) -> Array:
    target = plan.target
    if plan.lookup:
        x, source = read_lookup(plan.lookup, sources, target.values, plan.result.dtype)
    else:
        x, source = target.as_values(sources[0]), BY_POSITION
    terms = Entries(source, target.side(entries.shown_to_checkify(target, ids)))
    base = None if base is None else target.as_table(base)
    out = ties.shared_extremum_rows(
        x, terms, base, target.table_shape(), caller, is_min=plan.is_min, is_small=is_small
    )
    return target.table.restored(out)


RULE = ExtremumRule()
