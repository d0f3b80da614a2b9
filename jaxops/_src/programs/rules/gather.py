"""`table[ids]`, whose gradient is a scatter-add. Its value stays XLA's, which can be fused."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Entries
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, entries, fusion
from jaxops._src.programs.sums.accesses import summing_access_of
from jaxops._src.programs.sums.chains import fill_of
from jaxops._src.programs.sums.ids import as_given, before_reshapes, count_sort_users
from jaxops._src.programs.sums.shares import shares_of


class Gather(NamedTuple):
    """Its operands are the table, the ids that XLA takes, and the ids as given."""

    gradient: costs.Work
    result: ShapedArray
    fill: float
    params: tuple[tuple[str, object], ...]


def gradient_of(gather: Equation) -> costs.Work:
    access = summing_access_of(gather)
    table, ids = gather.operands
    return costs.Work(
        access,
        gather.results[0].aval.dtype,
        promises_sorted_ids=gather.params["indices_are_sorted"],
        shares=shares_of(access, table, ids),
    )


class GatherRule:
    sites = frozenset({"gather"})

    def match(self, site: Equation, graph: Graph) -> Match[Gather] | None:
        (result,) = site.results
        if not is_inexact(result.aval.dtype):
            return None
        gradient = gradient_of(site)
        target, given = as_given(gradient.target, site.operands[1])
        is_ready = fusion.has_cotangent_in_memory(result, graph) and not target.values.is_transposed
        gradient = gradient._replace(
            target=target,
            has_values_ready=is_ready,
            adds_values=not fusion.leads_to_memory(result, graph),
            has_ids_ready=fusion.is_in_memory(before_reshapes(given)),
            sort_users=count_sort_users(site, given, graph),
        )
        plan = Gather(gradient, result.aval, fill_of(site), tuple(site.params.items()))
        return Match(plan, [*site.operands, given])

    def cost(self, plan: Gather, settings: Settings) -> Gain:
        table = plan.gradient.target.table
        costs.check_unshared(settings, table.size(table.order))
        gain = costs.gain_of(plan.gradient, settings)
        reason = f"for its gradient: {gain.reason}"
        otherwise = "only its gradient would gain, and none is taken through accelerate"
        return Gain(reason, gain.added_bytes, otherwise)

    def emit(
        self, plan: Gather, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = entries.caller_for("index_select", settings)
        table, _, given = operands
        gradient = plan.gradient._replace(target=costs.routed(plan.gradient, settings))
        plan = plan._replace(gradient=gradient)
        if settings.on_tangents:  # JAX would transpose XLA's gather, and not ask for its JVP.
            return [_look_up(table, given, plan=plan, fill=plan.fill, caller=caller)]
        return [_gather(plan, caller, *operands)]


@with_static_keywords
def _look_up(table: Array, ids: Array, *, plan: Gather, fill: float, caller: Caller) -> Array:
    access = plan.gradient.target
    terms = Entries(access.side(ids), BY_POSITION)
    found = rows.sum_rows(access.as_table(table), terms, access.values_shape(), caller)
    if fill != 0:
        is_filled = access.is_out_of_range(terms.source)[..., None, None]
        found = jnp.where(is_filled, np.array(fill, found.dtype), found)
    return access.values.restored(found)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gather(plan: Gather, caller: Caller, table: Array, ids: Array, given: Array) -> Array:
    return lax.gather_p.bind(table, ids, **dict(plan.params))


@_gather.defjvp
def _gather_jvp(
    plan: Gather, caller: Caller, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    table, ids, given = primals
    tangent = _look_up(tangents[0], given, plan=plan, fill=0, caller=caller)
    return _gather(plan, caller, table, ids, given), tangent


RULE = GatherRule()
