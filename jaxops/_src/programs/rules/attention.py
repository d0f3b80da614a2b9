"""`segment_sum(softmax(logits, targets)[..., None] * value[sources], targets)`.

The softmax's division may also come after the sum.
If the logits are products of `query[targets]` and `key[sources]`, the kernel computes them too.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import attention
from jaxops._src.primitives.rows import Entries, Side
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, entries, segment_costs
from jaxops._src.programs.sums.accesses import Access, Shape, is_held_by
from jaxops._src.programs.sums.ids import as_given
from jaxops._src.programs.sums.logits import Products, find_products
from jaxops._src.programs.sums.lookups import Lookup, gather_behind, lookup_of, read_lookup
from jaxops._src.programs.sums.namings import naming_of
from jaxops._src.programs.sums.shares import Shares, shares_of
from jaxops._src.programs.sums.softmaxes import both_orders
from jaxops._src.programs.sums.weighted_means import WeightedMean, find_weighted_mean

# A lane of the kernel reads 16 bytes of one head.
_LEAST_HEAD_WIDTH = 4


class Keys(NamedTuple):
    query: Access
    key: Lookup  # by the ids of the values
    scale: float


class Attention(NamedTuple):
    """Its operands are those of `_Operands` that it has."""

    target: Access
    result: ShapedArray
    value: Lookup
    heads: int
    gives_zeros: bool  # for a target whose logits are all -inf, and else NaN
    empty_is_nan: bool  # for a target without entries, and else 0
    has_upper_guard: bool  # against a maximum of +inf
    has_base: bool  # that is not known to be zeros
    shares: Shares
    keys: Keys | None
    bias_shape: Shape | None  # to which the bias broadcasts. Without keys, it is the logits.


class _Operands(NamedTuple):
    targets: Array
    value: Array
    sources: Array
    base: Array | None
    query: Array | None
    key: Array | None
    bias: Array | None


class AttentionRule:
    sites = frozenset({"scatter-add", "div"})

    def match(self, site: Equation, graph: Graph) -> Match[Attention] | None:
        if "scatter-max" not in graph.names or (mean := find_weighted_mean(site)) is None:
            return None
        base, targets, messages = mean.scatter.operands
        softmax, width = mean.softmax, mean.target.width
        heads = softmax.logits.aval.size * width // messages.aval.size
        if width < heads * _LEAST_HEAD_WIDTH or not _is_private(softmax.maxima, site, graph):
            return None

        target, targets = as_given(mean.target, targets)
        value, of_value = lookup_of(*mean.rows)
        plan = Attention(
            target,
            site.results[0].aval,
            value,
            heads,
            softmax.gives_zeros,
            mean.empty_is_nan,
            softmax.has_upper_guard,
            has_base=number_in(base) != 0,
            shares=shares_of(target, mean.scatter.results[0], targets),
            keys=None,
            bias_shape=softmax.logits.aval.shape,
        )
        of_logits = [softmax.logits]
        products = find_products(softmax.logits)
        if products and _is_private(products.sums, site, graph):
            plan, of_logits = _with_keys(plan, products, mean) or (plan, of_logits)
        return Match(plan, [targets, *of_value, *[base] * plan.has_base, *of_logits])

    def cost(self, plan: Attention, settings: Settings) -> Gain:
        dtype = plan.result.dtype
        work = costs.Work(plan.target, dtype, False, plan.shares, has_values_ready=True)
        times = segment_costs.attention_times(work, plan.heads, has_keys=plan.keys is not None)
        reason = segment_costs.why_better(work, times, settings)
        lookups = [plan.value, plan.keys.key] if plan.keys else [plan.value]
        costs.check_unshared(settings, *(lookup.table.size for lookup in lookups))
        added = sum(lookup.copied_bytes(dtype) for lookup in lookups)
        return costs.within_memory(Gain(f"as gather_attention: {reason}", added), settings)

    def emit(
        self, plan: Attention, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        has_keys = plan.keys is not None
        given = [True] * 3 + [plan.has_base, has_keys, has_keys, plan.bias_shape is not None]
        rest = iter(operands)
        named = _Operands._make(next(rest) if is_given else None for is_given in given)
        return [_attend(named, plan=plan, caller=entries.caller_for("gather_attention", settings))]


def _is_private(value: Value, site: Equation, graph: Graph) -> bool:
    """Whether all that is made of it is needed only by `site`."""
    results = set(graph.results)
    pending = [value]
    seen = {value, *site.results}
    while pending:
        current = pending.pop()
        users = graph.users[current]
        if current in results or any(user.traced.effects for user in users):
            return False
        made = {result for user in users for result in user.results}
        pending += made - seen
        seen |= made
    return True


def _with_keys(
    plan: Attention, products: Products, mean: WeightedMean
) -> tuple[Attention, list[Value]] | None:
    """The plan that computes the logits too, and the operands for them."""
    reader = mean.reader
    for factors in both_orders(products.factors):
        query, key = (gather_behind(factor, reader.layout) for factor in factors)
        if not query or not key or naming_of(*key) != naming_of(*mean.rows):
            continue
        tables = [gather.operands[0] for gather, _ in (query, key)]
        would_narrow = not all(is_held_by(one.aval.dtype, plan.result.dtype) for one in tables)
        if would_narrow or not naming_of(*query).reads_rows_of(reader.naming):
            continue
        keys = Keys(query[1], lookup_of(*key)[0], products.scale)
        if products.bias is None:
            return plan._replace(keys=keys, bias_shape=None), tables
        return plan._replace(keys=keys, bias_shape=products.shape), [*tables, products.bias]
    return None


@with_static_keywords
def _attend(operands: _Operands, *, plan: Attention, caller: Caller) -> Array:
    target = plan.target
    dtype = plan.result.dtype
    batch = target.batch()

    def read(lookup: Lookup, table: Array) -> tuple[Array, Side]:
        return read_lookup(lookup, [table, operands.sources], target.values, dtype, plan.heads)

    value, source = read(plan.value, operands.value)
    query = key = bias = None
    if plan.keys and operands.query is not None and operands.key is not None:
        query = plan.keys.query.as_table(operands.query.astype(dtype), plan.heads)
        key, _ = read(plan.keys.key, operands.key)
    if plan.bias_shape and operands.bias is not None:
        bias = jnp.broadcast_to(operands.bias.astype(accumulation_dtype(dtype)), plan.bias_shape)
        bias = bias.reshape(*batch, target.entries, plan.heads)
    inputs = attention.Inputs(
        query,
        key,
        value,
        bias,
        target.row_sizes[0],
        masked_is_nan=not plan.gives_zeros,
        infinity_takes_all=plan.has_upper_guard,
    )

    side = target.side(entries.shown_to_checkify(target, operands.targets))
    edges = Entries(source, dataclasses.replace(side, clamps=False))
    edges = jax.tree.map(lambda ids: jnp.broadcast_to(ids, (*batch, target.entries)), edges)
    out = attention.attend(inputs, edges, plan.keys.scale if plan.keys else 1.0, caller)
    if plan.empty_is_nan:
        has_entries = attention.has_entries(edges.target, out.shape, caller)
        # As a quotient its tangent is NaN too, and the kernel gets no infinite cotangent.
        out = jnp.where(has_entries, out, 0) / has_entries.astype(dtype)
    out = target.table.restored(out).reshape(plan.result.shape)
    return out if operands.base is None else operands.base + out


RULE = AttentionRule()
