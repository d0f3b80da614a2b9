"""`segment_sum(rows[:, :, None] * weights[:, None, :], ids)`, with no array of the outer products.

Equivariant networks sum such messages: channels times spherical harmonics. With K weights, each
entry e becomes K entries, of which the k-th adds `weights[e, k] * rows[e]` to row `(ids[e], k)`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, number_in
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import is_divided
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Addressing, Entries, Side
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import chains, costs, entries, factors
from jaxops._src.programs.sums.accesses import Access, Axes, Grouped, summing_access_of
from jaxops._src.programs.sums.factors import Product

# The sort of the longer list of entries costs as much as to add up rows of about 32 elements.
_LEAST_WIDTH = 64
_LEAST_WEIGHTS = 3
_LEAST_BYTES = 2**26  # Smaller outer products stay in the L2 cache.


class OuterSum(NamedTuple):
    """Its operands are the base if it has one, the ids, the rows and the weights."""

    target: Access
    terms: Grouped
    row_axes: Axes
    weights: tuple[Axes, ...]
    divisors: tuple[int, ...]
    result: ShapedArray
    has_base: bool

    @property
    def columns(self) -> Axes:
        """The width's axes that the rows have."""
        return tuple(axis for axis in self.terms.width if axis in self.row_axes)

    @property
    def copies(self) -> Axes:
        """Those that the weights have."""
        return tuple(axis for axis in self.terms.width if axis not in self.row_axes)


class OuterSumRule:
    sites = frozenset({"scatter-add"})

    def match(self, site: Equation, graph: Graph) -> Match[OuterSum] | None:
        target = summing_access_of(site)
        base, ids, values = site.operands
        is_plain = not target.batch() and len(target.id_axes) == 1
        is_large = values.aval.size * values.aval.dtype.itemsize >= _LEAST_BYTES
        if not (is_plain and is_large) or is_divided(operand.aval for operand in site.operands):
            return None
        for product in factors.products_in(values, graph):
            plan = OuterSum(
                target,
                chains.regrouped(target.values, product.shape, product.groups),
                product.rows.axes,
                tuple(weight.axes for weight in product.weights),
                factors.places_of_divisors(product.weights),
                site.results[0].aval,
                has_base=number_in(base) != 0,
            )
            if _is_outer_product(plan, product):
                sources = [product.rows.value, *(weight.value for weight in product.weights)]
                return Match(plan, [base, ids, *sources] if plan.has_base else [ids, *sources])
        return None

    def cost(self, plan: OuterSum, settings: Settings) -> Gain:
        added = plan.terms.size(plan.row_axes) * plan.result.dtype.itemsize
        gain = Gain("as gather_reduce, with no array of the outer products", added)
        return costs.within_memory(gain, settings)

    def emit(
        self, plan: OuterSum, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = entries.caller_for("gather_reduce", settings)
        return [_add(list(operands), plan=plan, caller=caller)]


def _is_outer_product(plan: OuterSum, product: Product) -> bool:
    terms = plan.terms
    copies = terms.size(plan.copies)
    weights_suit = all(set(axes).isdisjoint(plan.columns) for axes in plan.weights)
    is_long = copies >= _LEAST_WEIGHTS and terms.size(plan.columns) >= max(_LEAST_WIDTH, copies)
    fits = copies * max(plan.target.entries, *plan.target.row_sizes) < INT32_MAX
    has_entries = set(terms.rows) <= set(plan.row_axes)
    # The base would be added to a sum that is already rounded.
    is_exact = not plan.has_base or plan.result.dtype.itemsize > 2
    is_weighted = bool(plan.weights) and not product.masks
    return is_weighted and weights_suit and is_long and fits and has_entries and is_exact


def _layout(operands: list[Array], *, plan: OuterSum, caller: Caller) -> Layout:
    return plan.result.sharding.spec, {}


@jitted(_layout)
def _add(operands: list[Array], *, plan: OuterSum, caller: Caller) -> Array:
    ids, x, *weights = operands[plan.has_base :]
    terms = plan.terms
    dtype = plan.result.dtype
    count = plan.target.entries
    copies = terms.size(plan.copies)

    def by_entry(array: Array, axes: Axes, present: Axes, absent: Axes) -> Array:
        """[entries, the size of `present`]"""
        full = entries.spread(array, axes, factors.summed_along(terms, absent).shape)
        return full.transpose(terms.rows + present + absent).reshape(count, -1)

    x = by_entry(x.astype(dtype), plan.row_axes, plan.columns, plan.copies)
    parts = [
        by_entry(weight.astype(accumulation_dtype(dtype)), axes, plan.copies, plan.columns)
        for weight, axes in zip(weights, plan.weights, strict=True)
    ]
    weight = entries.product_of(parts, plan.divisors).reshape(-1, 1)

    positions = jnp.arange(count * copies, dtype=np.int32)
    source = Side(Addressing.SORTED_INDICES, (positions // copies,))
    given = plan.target.side(entries.shown_to_checkify(plan.target, ids))
    index = jnp.repeat(given.index[0], copies), positions % copies
    target = dataclasses.replace(given, index=index)
    shape = (*plan.target.row_sizes, copies, 1, x.shape[1])
    total = rows.sum_rows(x[:, None], Entries(source, target, weight), shape, caller)

    order = plan.copies + plan.columns
    total = total.reshape(-1, *(terms.shape[axis] for axis in order))
    total = total.transpose(0, *(1 + order.index(axis) for axis in terms.width))
    total = plan.target.table.restored(total)
    return operands[0] + total if plan.has_base else total


RULE = OuterSumRule()
