"""`(table[ids] * weights).sum(axis)`, over axes of the ids: a bag.

As a lone gather, its gradient would need the cotangent of every looked-up row in memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import is_divided
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Addressing, Side
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings
from jaxops._src.programs.sums import costs, entries, fusion
from jaxops._src.programs.sums.accesses import FLOATS, Access, Axes, Grouped
from jaxops._src.programs.sums.chains import Chain, find_chain

# In shorter rows, the weights and the bags' bounds are as much to read as the rows themselves.
_LEAST_WIDTH = 16


class Bag(NamedTuple):
    """Its operands are the chain's, whose entries are in the order of their bags."""

    chain: Chain
    bags: Grouped  # the result's axes
    result: ShapedArray
    is_on_mesh: bool


class BagRule:
    # `jnp.sum` of half precision widens, sums and rounds. Then the site is the rounding.
    sites = frozenset({"reduce_sum", "convert_element_type"})

    def match(self, site: Equation, graph: Graph) -> Match[Bag] | None:
        total = site if site.name == "reduce_sum" else site.operands[0].producer
        result = site.results[0].aval
        if total is None or total.name != "reduce_sum" or result.dtype not in FLOATS:
            return None
        if why_pinned(total) or not {"axes", "out_sharding"}.issuperset(total.params):
            return None
        if (found := find_chain(total.operands[0])) is None:
            return None
        chain, operands = found
        axes = tuple(total.params["axes"])
        if not axes or not set(axes) <= set(chain.access.values.rows):
            return None
        if site is not total and (chain.table.dtype != result.dtype or result.dtype.itemsize != 2):
            return None
        if not costs.is_worth_fusing(chain, result.dtype):
            return None
        chain = chain._replace(access=_with_entries_last(chain.access, axes))
        is_on_mesh = is_divided(operand.aval for operand in operands)
        plan = Bag(chain, _without_axes(chain.access.values, axes), result, is_on_mesh)
        return Match(plan, operands)

    def cost(self, plan: Bag, settings: Settings) -> Gain:
        """The gradient decides: a sum of the bags' cotangents, each read as a chain's row is."""
        chain = plan.chain
        cotangents = chain._replace(table=plan.result, fill=0)
        gradient = costs.Work(chain.access, chain.table.dtype, False, plan.is_on_mesh, cotangents)
        if plan.is_on_mesh:
            raise LeftAloneError("on a mesh, only its gather is taken")
        if chain.access.width < _LEAST_WIDTH and gradient.values_bytes <= fusion.MOST_ADDED_BYTES:
            raise LeftAloneError("for rows this short, only its gather is taken")
        reason = f"as embedding_bag, for its gradient: {costs.gain_of(gradient, settings).reason}"
        added = costs.copied_bytes(chain, plan.result.dtype)
        return costs.within_memory(Gain(reason, added), settings)

    def emit(
        self, plan: Bag, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = entries.caller_for("embedding_bag", settings)
        return [_sum_bags(list(operands), plan=plan, caller=caller)]


def _with_entries_last(access: Access, summed: Axes) -> Access:
    """With the entries ordered so that those of a bag are neighbours."""
    values = access.values
    examples = len(values.examples)
    in_ids = dict(zip(values.rows, access.id_order[examples:-1], strict=True))
    order = tuple(sorted(values.rows, key=lambda axis: axis in summed))
    id_order = (*access.id_order[:examples], *map(in_ids.__getitem__, order), access.id_order[-1])
    return access._replace(values=values._replace(rows=order), id_order=id_order)


def _without_axes(values: Grouped, summed: Axes) -> Grouped:
    kept = [axis for axis in range(len(values.shape)) if axis not in summed]

    def renumbered(axes: Axes) -> Axes:
        return tuple(kept.index(axis) for axis in axes if axis in kept)

    shape = tuple(values.shape[axis] for axis in kept)
    groups = values.examples, values.outer, values.rows, values.width
    return Grouped(shape, *map(renumbered, groups))


def _layout(operands: list[Array], *, plan: Bag, caller: Caller) -> Layout:
    return plan.result.sharding.spec, {}


@jitted(_layout)
def _sum_bags(operands: list[Array], *, plan: Bag, caller: Caller) -> Array:
    chain = plan.chain
    batch = chain.access.batch()
    count = plan.bags.size(plan.bags.rows)
    length = chain.access.entries // count
    offsets = jnp.arange(count + 1, dtype=jnp.int32) * length
    target = Side(Addressing.OFFSETS, (offsets.reshape(*[1] * len(batch), -1),), run=length)
    table, terms = entries.read_chain(chain, operands, target, plan.result.dtype)
    total = rows.sum_rows(table, terms, (*batch, count, *table.shape[-2:]), caller)
    if chain.fill != 0:
        total += entries.sum_of_fills(chain, terms, total, caller)
    return plan.bags.restored(total)


RULE = BagRule()
