"""`segment_sum(rows[:, :, None] * weights[:, None, :], ids)`, with no array of the outer products.

Equivariant networks sum such messages: channels times spherical harmonics.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, number_in
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import is_divided
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import chains, costs, entries, factors, outer_products
from jaxops._src.programs.sums.accesses import Access, Axes, summing_access_of
from jaxops._src.programs.sums.factors import Product
from jaxops._src.programs.sums.outer_products import Matrices, Vector, vector_of


class OuterSum(NamedTuple):
    """Its operands are the base if it has one, the ids, the long vectors and the weights."""

    matrices: Matrices
    row_axes: Axes
    weights: Vector
    result: ShapedArray
    has_base: bool


class OuterSumRule:
    sites = frozenset({"scatter-add"})

    def match(self, site: Equation, graph: Graph) -> Match[OuterSum] | None:
        base, ids, values = site.operands
        size = values.aval.size * values.aval.dtype.itemsize
        if isinstance(size, int) and size < outer_products.LEAST_BYTES:
            return None
        target = summing_access_of(site)
        result = site.results[0].aval
        has_base = number_in(base) != 0
        # A base of half precision would be added to a sum that is already rounded.
        if has_base and result.dtype.itemsize == 2:
            return None
        for product in factors.products_in(values, graph):
            if matrices := _matrices(target, product, result):
                weights = vector_of(product.weights)
                plan = OuterSum(matrices, product.rows.axes, weights, result, has_base)
                sources = [factor.value for factor in (product.rows, *product.weights)]
                return Match(plan, [base, ids, *sources] if has_base else [ids, *sources])
        return None

    def cost(self, plan: OuterSum, settings: Settings) -> Gain:
        reason = "as gather_reduce, with no array of the outer products"
        return costs.within_memory(Gain(reason, plan.matrices.added_bytes), settings)

    def emit(
        self, plan: OuterSum, operands: Sequence[Array], settings: Settings, rewrite: Rewrite
    ) -> list[Array]:
        caller = entries.caller_for("gather_reduce", settings)
        return [_add(list(operands), plan=plan, caller=caller)]


def _matrices(target: Access, product: Product, result: ShapedArray) -> Matrices | None:
    if not product.weights or product.masks:
        return None
    terms = chains.regrouped(target.values, product.shape, product.groups)
    long = tuple(axis for axis in terms.width if axis in product.rows.axes)
    access = target._replace(values=terms, id_order=tuple(range(len(terms.rows) + 1)))
    matrices = Matrices(access, long, result.dtype, is_divided([product.rows.value.aval, result]))
    are_short = all(set(weight.axes).isdisjoint(long) for weight in product.weights)
    return matrices if are_short and matrices.suit_kernels else None


@with_static_keywords
def _add(operands: list[Array], *, plan: OuterSum, caller: Caller) -> Array:
    matrices = plan.matrices
    ids, x, *weights = operands[plan.has_base :]
    terms = matrices.into_table(ids, matrices.short_vectors(plan.weights, weights))
    total = rows.sum_rows(matrices.long_vectors(plan.row_axes, x), terms, matrices.shape, caller)
    return operands[0] + matrices.restored(total) if plan.has_base else matrices.restored(total)


RULE = OuterSumRule()
