"""What a cast, a scalar factor or a move among devices does to the terms of a held gradient.

The dense gradient sums a row's terms first. So no term is rounded here, nor its range narrowed,
until that sum is taken.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Equation
from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse.gradient import from_terms
from jaxops._src.sparse.held import TableShape


def _summed(summands: Sequence[Term], table: TableShape) -> Term:
    """With one entry for each row, which holds what the dense gradient holds there."""
    like = jax.ShapeDtypeStruct(table, summands[0].values.dtype)
    ids, values = from_terms(summands, like).coalesce()
    return Term(values, ids)


def _holds_every_value(dtype: np.dtype, of: np.dtype) -> bool:
    new = jnp.finfo(dtype)
    old = jnp.finfo(of)
    return new.nmant >= old.nmant and new.maxexp >= old.maxexp and new.minexp <= old.minexp


def cast(summands: Sequence[Term], table: TableShape, dtype: np.dtype) -> list[Term]:
    if summands and not _holds_every_value(dtype, of=summands[0].values.dtype):
        summands = [_summed(summands, table)]

    def widened(numbers: Array | None) -> Array | None:
        return None if numbers is None else numbers.astype(accumulation_dtype(dtype))

    return [
        term._replace(
            values=term.values.astype(dtype),
            weights=widened(term.weights),
            divisors=widened(term.divisors),
            scale=widened(term.scale),
        )
        for term in summands
    ]


def scaled(
    equation: Equation, summands: Sequence[Term], table: TableShape, factor: Array
) -> list[Term]:
    """Two scales are never multiplied: 1e-30 * 1e-30 is 0, where (1e30 * 1e-30) * 1e-30 is not."""
    if any(term.scale is not None for term in summands):
        summands = [_summed(summands, table)]
    scale = jnp.asarray(factor, accumulation_dtype(equation.results[0].aval.dtype))
    if equation.name == "div":
        scale = 1 / scale
    return [term._replace(scale=scale) for term in summands]


def moved(equation: Equation, term: Term, rows: int) -> Term:
    """Where the gradient would be summed over devices, its terms are gathered instead."""
    if equation.name == "psum_invariant":
        term = terms.listed(term, rows)
        arrays = vary_together(jax.tree.leaves(term))
        axes = equation.params["axes"]
        stacks = [lax.all_gather(array, axes, to="invarying") for array in arrays]
        return terms.unstacked(jax.tree.unflatten(jax.tree.structure(term), stacks))
    if equation.name == "reshard":
        whole = equation.results[0].aval.sharding.update(spec=jax.P())
        return jax.sharding.reshard(term, whole)
    return term
