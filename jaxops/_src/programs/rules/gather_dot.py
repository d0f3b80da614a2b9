"""`(x[s] * y[t]).sum(-1)`: a dot product for each pair of ids, and for each head.

As two lone gathers, its gradient would need both arrays of rows, and those of their cotangents.
One side may also be a broadcast, as a user's row is against each of several items.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Entries, Side
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rewrite, Settings
from jaxops._src.programs.sums import chains, costs, entries, factors
from jaxops._src.programs.sums.accesses import Axes, Grouped
from jaxops._src.programs.sums.chains import Chain, Found
from jaxops._src.programs.sums.factors import Product, Reduction
from jaxops._src.programs.sums.shares import Shares, shares_of

# In shorter rows, the ids and the products are as much to read and write as the rows themselves.
_LEAST_WIDTH = 16


class GatherDot(NamedTuple):
    """Its operands are those of the two sides, and then the weights."""

    sides: tuple[Chain, Chain]  # which have heads, but no weights
    dtype: np.dtype  # in which the kernel reads them
    products: Grouped  # the values' axes, with size 1 where they are summed
    weights: tuple[Axes, ...]  # which multiply whole products
    divisors: tuple[int, ...]
    result: ShapedArray
    shares: Shares

    def gradient_in(self, side: Chain, other: Chain) -> costs.Work:
        """A sum of the other side's rows, weighted, into this side's table."""
        weighted = other._replace(weights=(side.access.values.rows,), fill=0)
        return costs.Work(side.access, self.dtype, False, self.shares, weighted)


class GatherDotRule:
    sites = frozenset({"reduce_sum", "dot_general"})

    def match(self, site: Equation, graph: Graph) -> Match[GatherDot] | None:
        return factors.first_reading(site, graph, _match)

    def cost(self, plan: GatherDot, settings: Settings) -> Gain:
        """The gradient decides."""
        first, second = plan.sides
        if plan.shares.divides_entries and not second.has_ids:
            raise LeftAloneError(
                "its repeated rows lie on other devices, so only its gather is taken"
            )
        if first.access.width < _LEAST_WIDTH:
            raise LeftAloneError("for rows this short, only its gathers are taken")
        costs.check_unshared(settings, *(side.table.size for side in plan.sides if side.has_ids))
        gradient = plan.gradient_in(first, second)
        reason = f"as gather_dot, for its gradient: {costs.gain_of(gradient, settings).reason}"
        added = sum(_copied_bytes(side, plan.dtype) for side in plan.sides)
        return costs.within_memory(Gain(reason, added), settings)

    def emit(
        self, plan: GatherDot, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        first, second = (
            side._replace(access=costs.routed(plan.gradient_in(side, other), settings))
            for side, other in (plan.sides, plan.sides[::-1])
        )
        plan = plan._replace(sides=(first, second))
        return [_dot(list(operands), plan=plan, caller=entries.caller_for("gather_dot", settings))]


def _match(reduction: Reduction, product: Product) -> Match[GatherDot] | None:
    summed = product.axes_of(reduction.summed)
    partners = [weight for weight in product.weights if not set(weight.axes).isdisjoint(summed)]
    if len(partners) != 1 or partners[0].is_inverted or product.masks:
        return None
    if (access := chains.gathered(product.rows, product.shape)) is None:
        return None
    layout = access.values
    if set(layout.width[-len(summed) :]) != set(summed):
        return None
    first = chains.chain_of(product._replace(weights=()), access)
    second = _side(product._replace(rows=partners[0], weights=()), layout)
    if first is None or second is None:
        return None

    heads = layout.size(layout.width[: -len(summed)])
    sides = first[0]._replace(heads=heads), second[0]._replace(heads=heads)
    dtype = sides[0].table.dtype
    is_too_narrow = accumulation_dtype(dtype).itemsize < reduction.result.dtype.itemsize
    if is_too_narrow or sides[1].table.dtype != dtype:
        dtype = reduction.result.dtype
    if not all(_suits_kernel(side, dtype) for side in sides):
        return None
    weights = [weight for weight in product.weights if weight is not partners[0]]
    operands = [*first[1], *second[1], *(weight.value for weight in weights)]
    plan = GatherDot(
        sides,
        dtype,
        factors.summed_along(layout, summed),
        weights=tuple(weight.axes for weight in weights),
        divisors=factors.places_of_divisors(weights),
        result=reduction.result,
        shares=shares_of(sides[0].access, *operands[:2]),
    )
    return Match(plan, operands)


def _side(product: Product, layout: Grouped) -> Found | None:
    """Rows that are gathered, or repeated along some of the entries' axes but not all."""
    partner = product.rows
    if gathered := chains.gathered(partner, product.shape):
        access = chains.in_layout(gathered, layout)
        return access and chains.chain_of(product, access)
    access = None if set(partner.axes).isdisjoint(layout.rows) else chains.repeated(partner, layout)
    return access and chains.chain_of(product, access, has_ids=False)


def _copied_bytes(side: Chain, dtype: np.dtype) -> int:
    return side.table.size * dtype.itemsize if side.fill != 0 else costs.copied_bytes(side, dtype)


def _suits_kernel(side: Chain, dtype: np.dtype) -> bool:
    """A copy of the table must be small beside the gathered rows."""
    values = side.access.values
    can_fill = side.fill == 0 or len(side.access.id_axes) == 1
    return can_fill and _copied_bytes(side, dtype) <= values.size(values.order) * dtype.itemsize


def _read(side: Chain, operands: Sequence[Array], dtype: np.dtype) -> tuple[Array, Side]:
    """A fill becomes a last row of the table, so that it also reaches the other's gradient."""
    table, source = entries.read_rows(side, operands, dtype)
    if side.fill == 0:
        return table, source
    count = table.shape[-3]
    fill = jnp.full((*table.shape[:-3], 1, *table.shape[-2:]), side.fill, dtype)
    (ids,) = source.index
    ids = jnp.where(side.access.is_out_of_range(source), count, ids % count)
    return jnp.concatenate([table, fill], -3), dataclasses.replace(source, index=(ids,), wrap=False)


@with_static_keywords
def _dot(operands: list[Array], *, plan: GatherDot, caller: Caller) -> Array:
    first, second = plan.sides
    x, source = _read(first, operands, plan.dtype)
    y, target = _read(second, operands[2:], plan.dtype)
    products = plan.products.restored(rows.dot_rows(x, y, Entries(source, target), caller))
    pairs = zip(operands[3 + second.has_ids :], plan.weights, strict=True)
    weights = [
        entries.spread(weight.astype(products.dtype), axes, products.shape)
        for weight, axes in pairs
    ]
    weighted = entries.product_of([*weights, products], plan.divisors)
    return weighted.astype(plan.result.dtype).reshape(plan.result.shape)


RULE = GatherDotRule()
