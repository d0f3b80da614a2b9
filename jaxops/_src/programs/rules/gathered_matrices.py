"""`(table[ids] * vectors[:, None, :]).sum(-1)`: a gathered matrix times each entry's own vector.

The gradient of a sum of outer products is two of these, and their gradients are such sums again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import is_divided
from jaxops._src.ops.jit import with_static_keywords
from jaxops._src.primitives import rows
from jaxops._src.programs.rule import Gain, Match, Rewrite, Settings
from jaxops._src.programs.sums import chains, costs, entries, factors
from jaxops._src.programs.sums.accesses import Axes
from jaxops._src.programs.sums.factors import Product, Reduction
from jaxops._src.programs.sums.outer_products import Matrices, Vector, vector_of


class GatheredMatrices(NamedTuple):
    """Its operands are the table, the ids, and the vector's factors."""

    matrices: Matrices
    summed: Axes
    vector: Vector
    result: ShapedArray

    @property
    def op(self) -> str:
        return "gather_dot" if self.summed == self.matrices.long else "gather_reduce"


class GatheredMatricesRule:
    sites = frozenset({"reduce_sum", "dot_general"})

    def match(self, site: Equation, graph: Graph) -> Match[GatheredMatrices] | None:
        return factors.first_reading(site, graph, _match)

    def cost(self, plan: GatheredMatrices, settings: Settings) -> Gain:
        reason = f"as {plan.op}, with no array of the gathered matrices"
        return costs.within_memory(Gain(reason, plan.matrices.added_bytes), settings)

    def emit(
        self,
        plan: GatheredMatrices,
        operands: Sequence[Array],
        settings: Settings,
        rewrite: Rewrite,
    ) -> list[Array]:
        caller = entries.caller_for(plan.op, settings)
        return [_multiply(list(operands), plan=plan, caller=caller)]


def _match(reduction: Reduction, product: Product) -> Match[GatheredMatrices] | None:
    gather = product.rows.value.producer
    access = chains.gathered(product.rows, product.shape)
    if gather is None or access is None or chains.fill_of(gather) != 0 or product.masks:
        return None
    values = access.values
    given = product.axes_of(reduction.summed)
    summed = tuple(axis for axis in values.width if axis in given)
    kept = tuple(axis for axis in values.width if axis not in given)
    varying = {axis for weight in product.weights for axis in weight.axes}
    if len(summed) != len(given) or varying != {*values.rows, *summed}:
        return None
    sums_long = values.size(summed) > values.size(kept)
    # The long vector is read in the table's dtype, to which a product would be rounded.
    if sums_long and (len(product.weights) != 1 or product.weights[0].is_inverted):
        return None
    is_on_mesh = is_divided(operand.aval for operand in gather.operands)
    matrices = Matrices(access, summed if sums_long else kept, reduction.result.dtype, is_on_mesh)
    if not matrices.suit_kernels:
        return None
    plan = GatheredMatrices(matrices, summed, vector_of(product.weights), reduction.result)
    return Match(plan, [*gather.operands, *(weight.value for weight in product.weights)])


@with_static_keywords
def _multiply(operands: list[Array], *, plan: GatheredMatrices, caller: Caller) -> Array:
    matrices = plan.matrices
    table, ids, *vector = operands
    table = matrices.as_table(table)
    if plan.summed == matrices.long:
        long = matrices.long_vectors(plan.vector.factors[0], vector[0])
        found = matrices.restored_short(
            rows.dot_rows(long, table, matrices.into_table(ids), caller)
        )
    else:
        terms = matrices.into_table(ids, matrices.short_vectors(plan.vector, vector))
        found = rows.sum_rows(table, terms.transposed(), matrices.long_shape, caller)
    found = factors.summed_along(matrices.access.values, plan.summed).restored(found)
    return found.astype(plan.result.dtype).reshape(plan.result.shape)


RULE = GatheredMatricesRule()
