"""PyTorch's conventions for a table's gradient, which are not the lookup's true derivative.

Each is stated as a tangent that is linear in the table's, so that its transpose is the gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import merged
from jaxops._src.ops import reduction
from jaxops._src.ops.offsets import is_before_end
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Entries, Side


def _pooled(entries: Entries, caller: Caller) -> tuple[Side, Array, Caller]:
    """The ids of all shards of a `Bags` as one list, which of them are used, and its caller."""
    (ids,) = entries.source.index
    is_used = (
        is_before_end(ids, *entries.target.index)
        if entries.target.index
        else jnp.ones(ids.shape, bool)
    )
    if caller.split and ids.ndim > 1:
        caller = caller.resplit(batch=(), entries=merged(caller.split.batch))
    return entries.source.with_index(ids.ravel()), is_used.ravel(), caller


def _over_frequency(entries: Entries, table: Array, caller: Caller) -> Entries:
    """Divides each entry's weight by the number of times that its row is looked up."""
    source, is_used, caller = _pooled(entries, caller)
    counts = rows.count_duplicates(source, table.shape[:1], caller, is_used)
    weights = 1 if entries.weights is None else entries.weights
    divisors = jnp.maximum(counts, 1).astype(accumulation_dtype(table.dtype))
    return entries._replace(weights=weights / divisors.reshape(*entries.source.index[0].shape, 1))


def _slow_down(table: Array, entries: Entries, caller: Caller) -> Array:
    """The table, with each row's tangent divided by its frequency. That costs a pass over the
    table, so only the mixed derivative in the table and the weights is taken this way."""
    identity = jax.custom_jvp(lambda table, _: table)

    @identity.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (table, entries), dtype = primals, accumulation_dtype(tangents[0].dtype)
        source, is_used, pooling = _pooled(entries, caller)
        counts = reduction.count_per_target(is_used, source, table.shape[0], pooling)
        divisors = jnp.maximum(counts, 1).astype(dtype)[:, None, None]
        return identity(*primals), (tangents[0].astype(dtype) / divisors).astype(table.dtype)

    return identity(table, entries._replace(weights=None))


def look_up(
    lookup: Callable[[Array, Entries], Array],
    table: Array,
    entries: Entries,
    caller: Caller,
    *,
    by_frequency: bool,
    frozen_row: int | None = None,
) -> Array:
    """`lookup(table, entries)`, with `scale_grad_by_freq` and a row that gets no gradient."""
    if not is_inexact(table.dtype) or not (by_frequency or frozen_row is not None):
        return lookup(table, entries)
    stated = jax.custom_jvp(lookup)

    def derivative(function: Callable[[Array], Array], x: Array, tangent: Array) -> Array:
        return jax.jvp(function, [x], [tangent])[1]

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (table, entries), (d_table, d_entries) = primals, tangents
        out, terms = stated(table, entries), []
        if not isinstance(d_table, SymbolicZero):
            moved = entries
            if frozen_row is not None:
                moved = moved._replace(source=dataclasses.replace(moved.source, skip=frozen_row))
            moved = _over_frequency(moved, table, caller) if by_frequency else moved
            terms.append(derivative(lambda table: lookup(table, moved), table, d_table))
        if not isinstance(d_entries.weights, SymbolicZero | None):
            slow = _slow_down(table, entries, caller)
            weighted = lambda weights: lookup(slow, entries._replace(weights=weights))  # noqa: E731
            terms.append(derivative(weighted, entries.weights, d_entries.weights))
        return out, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)

    stated.defjvp(rule, symbolic_zeros=True)
    return stated(table, entries)
