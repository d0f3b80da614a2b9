"""A table's step where the optimizer reads all rows: dense, with the other rows put back."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Value
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives.rows import sum_rows
from jaxops._src.primitives.rows.terms import Term, listed
from jaxops._src.sparse.lazy.placement import Placement
from jaxops._src.sparse.lazy.rounding import stored_as


def dense_gradient(term: Term, gradient: Value, caller: Caller) -> Array:
    rows = gradient.aval.shape[0]
    term = listed(term, rows)
    values = term.values.astype(accumulation_dtype(term.values.dtype))
    sums = sum_rows(values[:, None], term.entries(), (rows, 1, values.shape[1]), caller)
    return sums.reshape(gradient.aval.shape).astype(gradient.aval.dtype)


def unused_rows(term: Term, rows: int) -> Array:
    """Whether each row was not looked up."""
    ids = listed(term, rows).ids
    return jnp.ones(rows, bool).at[ids].set(False, mode="drop", wrap_negative_indices=False)


def with_rows_put_back(
    new: Array, old: Array, placements: Iterable[Placement], unused: Mapping[str, Array]
) -> Array:
    new = stored_as(new, old.dtype)
    for placement in sorted(placements):
        mask = jnp.repeat(unused[placement.table], placement.run)
        mask = jnp.pad(mask, (placement.start, old.shape[placement.axis] - placement.stop))
        new = jnp.where(lax.broadcast_in_dim(mask, old.shape, [placement.axis]), old, new)
    return new
