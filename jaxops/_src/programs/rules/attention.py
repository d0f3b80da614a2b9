"""`segment_sum(softmax(logits, targets)[..., None] * value[sources], targets)`.

If the logits are products of `query[targets]` and `key[sources]`, the kernel computes them too.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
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
from jaxops._src.programs.sums.accesses import FLOATS, Access, Shape, is_held_by
from jaxops._src.programs.sums.ids import as_given
from jaxops._src.programs.sums.logits import Products, find_products
from jaxops._src.programs.sums.lookups import (
    Gathered,
    Lookup,
    before_widening,
    gather_behind,
    leading_axes,
    lookup_of,
    read_lookup,
)
from jaxops._src.programs.sums.namings import naming_of, row_access_of
from jaxops._src.programs.sums.shares import Shares, shares_of
from jaxops._src.programs.sums.softmaxes import Softmax, SoftmaxReader, both_orders, operands_of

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
    sites = frozenset({"scatter-add"})

    def match(self, site: Equation, graph: Graph) -> Match[Attention] | None:
        base, targets, messages = site.operands
        target = row_access_of(site) if "scatter-max" in graph.names else None
        if target is None or messages.aval.dtype not in FLOATS or not leading_axes(target.values):
            return None
        reader = SoftmaxReader(naming_of(site, target), target.values)
        if (found := _read_messages(messages, reader)) is None:
            return None
        softmax, gathered = found
        heads = softmax.logits.aval.size * target.width // messages.aval.size
        if target.width < heads * _LEAST_HEAD_WIDTH or not _is_private(softmax.maxima, site, graph):
            return None

        target, targets = as_given(target, targets)
        value, of_value = lookup_of(*gathered)
        plan = Attention(
            target,
            site.results[0].aval,
            value,
            heads,
            softmax.gives_zeros,
            has_base=number_in(base) != 0,
            shares=shares_of(target, site.results[0], targets),
            keys=None,
            bias_shape=softmax.logits.aval.shape,
        )
        of_logits = [softmax.logits]
        products = find_products(softmax.logits)
        if products and _is_private(products.sums, site, graph):
            plan, of_logits = _with_keys(plan, products, gathered, reader) or (plan, of_logits)
        return Match(plan, [targets, *of_value, *[base] * plan.has_base, *of_logits])

    def cost(self, plan: Attention, settings: Settings) -> Gain:
        dtype = plan.result.dtype
        work = costs.Work(plan.target, dtype, False, plan.shares, has_values_ready=True)
        times = segment_costs.attention_times(work, plan.heads, has_keys=plan.keys is not None)
        reason = segment_costs.why_better(work, times, settings)
        lookups = [plan.value, plan.keys.key] if plan.keys else [plan.value]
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


def _repeats_in_place(small: Shape, axes: Sequence[int], large: Shape) -> bool:
    """Whether a broadcast only repeats each element next to itself."""
    varying = [axis for axis, size in zip(axes, small, strict=True) if size != 1]
    count = max(varying, default=-1) + 1
    return varying == sorted(varying) and math.prod(large[:count]) == math.prod(small)


def _before_repeats(value: Value) -> Value:
    value = before_widening(value)
    while (broadcast := value.producer) and broadcast.name == "broadcast_in_dim":
        source = broadcast.operands[0]
        axes = broadcast.params["broadcast_dimensions"]
        if not _repeats_in_place(source.aval.shape, axes, value.aval.shape):
            break
        value = before_widening(source)
    return value


def _weighted_rows(messages: Value) -> Iterator[tuple[Value, Value]]:
    """Each way to read them as weights and rows, where a weight serves neighbouring elements."""
    product = before_widening(messages)
    factors = operands_of(product, "mul")
    if product.producer and (pair := operands_of(product, "dot_general")):
        leading = tuple(range(min(factor.aval.ndim for factor in pair)))
        if product.producer.params["dimension_numbers"] == (((), ()), (leading, leading)):
            factors = pair
    for weights, rows in both_orders(factors):
        shape = weights.aval.shape
        is_in_place = _repeats_in_place(shape, range(len(shape)), product.aval.shape)
        if is_in_place and rows.aval.size == product.aval.size:
            yield _before_repeats(weights), rows


def _read_messages(messages: Value, reader: SoftmaxReader) -> tuple[Softmax, Gathered] | None:
    for weights, rows in _weighted_rows(messages):
        if (gathered := gather_behind(rows, reader.layout)) and (softmax := reader.read(weights)):
            return softmax, gathered
    return None


def _with_keys(
    plan: Attention, products: Products, value: Gathered, reader: SoftmaxReader
) -> tuple[Attention, list[Value]] | None:
    """The plan that computes the logits too, and the operands for them."""
    for factors in both_orders(products.factors):
        query, key = (gather_behind(factor, reader.layout) for factor in factors)
        if not query or not key or naming_of(*key) != naming_of(*value):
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
    inputs = attention.Inputs(query, key, value, bias, target.row_sizes[0], not plan.gives_zeros)

    side = target.side(entries.shown_to_checkify(target, operands.targets))
    edges = Entries(source, dataclasses.replace(side, clamps=False))
    edges = jax.tree.map(lambda ids: jnp.broadcast_to(ids, (*batch, target.entries)), edges)
    out = attention.attend(inputs, edges, plan.keys.scale if plan.keys else 1.0, caller)
    out = target.table.restored(out)
    return out if operands.base is None else operands.base + out


RULE = AttentionRule()
