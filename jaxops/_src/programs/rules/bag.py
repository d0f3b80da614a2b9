"""`(table[ids] * weights).sum(axis)`, over axes of the ids: a bag.

As a lone gather, its gradient would need the cotangent of every looked-up row in memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Addressing, Side
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings
from jaxops._src.programs.sums import chains, costs, entries, factors, fusion
from jaxops._src.programs.sums.accesses import Grouped
from jaxops._src.programs.sums.chains import Chain
from jaxops._src.programs.sums.factors import Product, Reduction
from jaxops._src.programs.sums.shares import Shares, shares_of

# In shorter rows, the weights and the bags' bounds are as much to read as the rows themselves.
_LEAST_WIDTH = 16


class Bag(NamedTuple):
    """Its operands are the chain's, whose entries are in the order of their bags."""

    chain: Chain
    bags: Grouped  # the values' axes, with size 1 where they are summed
    divisor: float  # of a mean
    result: ShapedArray
    shares: Shares

    @property
    def gradient(self) -> costs.Work:
        return costs.gradient_of_chain(self.chain, self.result, self.shares)


class BagRule:
    sites = frozenset({"reduce_sum", "convert_element_type", "dot_general"})

    def match(self, site: Equation, graph: Graph) -> Match[Bag] | None:
        return factors.first_reading(site, graph, _match)

    def cost(self, plan: Bag, settings: Settings) -> Gain:
        """The gradient decides."""
        chain = plan.chain
        gradient = plan.gradient
        if chain.access.width < _LEAST_WIDTH and gradient.values_bytes <= fusion.MOST_ADDED_BYTES:
            raise LeftAloneError("for rows this short, only its gather is taken")
        costs.check_unshared(settings, chain.table.size)
        reason = f"as embedding_bag, for its gradient: {costs.gain_of(gradient, settings).reason}"
        added = costs.copied_bytes(chain, plan.result.dtype)
        return costs.within_memory(Gain(reason, added), settings)

    def emit(
        self, plan: Bag, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = entries.caller_for("embedding_bag", settings)
        chain = plan.chain._replace(access=costs.routed(plan.gradient, settings))
        return [_sum_bags(list(operands), plan=plan._replace(chain=chain), caller=caller)]


def _match(reduction: Reduction, product: Product) -> Match[Bag] | None:
    summed = product.axes_of(reduction.summed)
    access = chains.gathered(product.rows, product.shape)
    if access is None or not summed or not set(summed) <= set(access.values.rows):
        return None
    # The entries of a bag must be neighbours.
    order = sorted(access.values.rows, key=lambda axis: axis in summed)
    layout = access.values._replace(rows=tuple(order))
    access = chains.in_layout(access, layout)
    if access is None or (found := chains.chain_of(product, access)) is None:
        return None
    chain, operands = found
    result = reduction.result
    if reduction.is_rounded and chain.table.dtype != result.dtype:
        return None
    if not costs.is_worth_fusing(chain, result.dtype):
        return None
    shares = shares_of(chain.access, *operands[:2])
    bags = factors.summed_along(layout, summed)
    return Match(Bag(chain, bags, reduction.divisor, result, shares), operands)


@with_static_keywords
def _sum_bags(operands: list[Array], *, plan: Bag, caller: Caller) -> Array:
    chain = plan.chain
    batch = chain.access.batch()
    count = plan.bags.size(plan.bags.rows)
    length = chain.access.entries // count
    offsets = jnp.arange(count + 1, dtype=jnp.int32) * length
    offsets = offsets.reshape(*[1] * len(batch), -1)
    divisors = None
    if plan.divisor != 1:
        wide = accumulation_dtype(plan.result.dtype)
        divisors = jnp.full((*offsets.shape[:-1], count), plan.divisor, wide)
    target = Side(Addressing.OFFSETS, (offsets,), run=length, divisors=divisors)
    table, terms = entries.read_chain(chain, operands, target, plan.result.dtype)
    total = rows.sum_rows(table, terms, (*batch, count, *table.shape[-2:]), caller)
    if chain.fill != 0:
        total += entries.sum_of_fills(chain, terms, total, caller)
    return plan.bags.restored(total).reshape(plan.result.shape)


RULE = BagRule()
