"""`base.at[ids].add(values)` and `.subtract`. Where the values are a chain, no array holds them."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, number_in
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Entries
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, entries, fusion
from jaxops._src.programs.sums.accesses import summing_access_of
from jaxops._src.programs.sums.chains import find_chain, find_repeated_rows
from jaxops._src.programs.sums.ids import as_given, before_reshapes, count_sort_users
from jaxops._src.programs.sums.shares import shares_of


class ScatterAdd(NamedTuple):
    """Its operands are the base if it has one, the ids, and the values or their chain's."""

    work: costs.Work
    result: ShapedArray
    has_base: bool  # that is not known to be zeros
    subtracts: bool

    @property
    def op(self) -> str:
        if self.work.chain:
            return "gather_reduce"
        return "index_add" if self.has_base else "segment_sum"


class ScatterAddRule:
    sites = frozenset({"scatter-add", "scatter-sub"})

    def match(self, site: Equation, graph: Graph) -> Match[ScatterAdd]:
        base, ids, values = site.operands
        target, ids = as_given(summing_access_of(site), ids)
        subtracts = site.name == "scatter-sub"
        is_in_memory = fusion.is_in_memory(values) or fusion.is_written_out(values, graph)
        is_ready = is_in_memory and not (subtracts or target.values.is_transposed)
        work = costs.Work(
            target,
            base.aval.dtype,
            promises_sorted_ids=site.params["indices_are_sorted"],
            shares=shares_of(target, site.results[0], ids),
            has_values_ready=is_ready,
            adds_values=not is_ready and not fusion.comes_from_temporary(values),
            has_ids_ready=fusion.is_in_memory(before_reshapes(ids)),
            sort_users=count_sort_users(site, ids, graph),
        )

        sources = [values]
        found = find_chain(values, target.values, graph)
        is_too_large = work.adds_values and work.most_values_bytes > fusion.MOST_ADDED_BYTES
        # A kernel would gather rows that it reads by position from all devices.
        if not found and is_too_large and not work.shares.divides_entries:
            found = find_repeated_rows(values, target.values)
        if found and costs.is_worth_fusing(found[0], work.dtype, is_negated=subtracts):
            chain, sources = found
            work = work._replace(chain=chain)

        has_base = number_in(base) != 0
        plan = ScatterAdd(work, site.results[0].aval, has_base, subtracts)
        return Match(plan, [base, ids, *sources] if has_base else [ids, *sources])

    def cost(self, plan: ScatterAdd, settings: Settings) -> Gain:
        if not plan.has_base:
            costs.check_unshared(settings, plan.result.size)
        if plan.work.chain:
            costs.check_unshared(settings, plan.work.chain.table.size)
        gain = costs.gain_of(plan.work, settings)
        added = gain.added_bytes
        if plan.subtracts and (chain := plan.work.chain):  # The kernel reads a negated table.
            added = max(added, chain.table.size * plan.work.dtype.itemsize)
        return costs.within_memory(Gain(f"as {plan.op}: {gain.reason}", added), settings)

    def emit(
        self, plan: ScatterAdd, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        base = operands[0] if plan.has_base else None
        ids, *sources = operands[1:] if plan.has_base else operands
        plan = plan._replace(work=_with_routes(plan, settings))
        return [_add(base, ids, sources, plan=plan, caller=entries.caller_for(plan.op, settings))]


def _with_routes(plan: ScatterAdd, settings: Settings) -> costs.Work:
    work = plan.work
    if chain := work.chain:
        gradient = costs.gradient_of_chain(chain, plan.result, work.shares)
        gradient = gradient._replace(dtype=work.dtype, sort_users=work.sort_users)
        chain = chain._replace(access=costs.routed(gradient, settings))
    return work._replace(target=costs.routed(work, settings), chain=chain)


@with_static_keywords
def _add(
    base: Array | None, ids: Array, sources: list[Array], *, plan: ScatterAdd, caller: Caller
) -> Array:
    target = plan.work.target
    chain = plan.work.chain
    if not plan.subtracts:  # checkify has no check for a subtraction.
        ids = entries.shown_to_checkify(target, ids)
    if chain:
        x, terms = entries.read_chain(chain, sources, target.side(ids), plan.result.dtype)
    else:
        x = target.as_values(sources[0])
        terms = Entries(BY_POSITION, target.side(ids))
    if plan.subtracts:
        x = -x

    heads = chain.heads if chain else 1
    if base is None:
        total = rows.sum_rows(x, terms, target.table_shape(heads), caller)
    else:
        total = rows.add_rows(target.as_table(base, heads), x, terms, caller)
    if chain and chain.fill != 0:
        fills = entries.sum_of_fills(chain, terms, total, caller)
        total = total - fills if plan.subtracts else total + fills
    return target.table.restored(total)


RULE = ScatterAddRule()
