"""A table's gradient before it is summed: the operands of the map that would write it out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype, check_countable, index_dtype
from jaxops._src.primitives.rows.entries import Addressing, Entries, Side
from jaxops._src.primitives.rows.flatten import (
    broadcast_batch,
    rows_of_entries,
    signed,
)


class Term(NamedTuple):
    """Entry e adds `scale * weights[e] * values[s] / divisors[s]` to row `ids[e]`.

    Its source s is `sources[e]`, the bag that `offsets` put it in, or e. It is absent if its id is
    out of range or it is past the last offset. What is None counts as 1.
    """

    values: Array  # [sources, width], in the table's dtype
    ids: Array
    sources: Array | None = None  # in range, for entries that are present
    offsets: Array | None = None
    weights: Array | None = None  # these three are in the accumulation dtype
    divisors: Array | None = None
    scale: Array | None = None

    @property
    def is_listed(self) -> bool:
        """Whether it has the fields that `listed` gives, and no others."""
        has_others = any(field is not None for field in (self.offsets, self.divisors, self.scale))
        return self.sources is not None and self.weights is not None and not has_others

    def entries(self) -> Entries:
        """Without the scale."""
        source = Side(divisors=self.divisors)
        if self.sources is not None:
            source = Side(Addressing.INDICES, (self.sources,), divisors=self.divisors)
        elif self.offsets is not None:
            source = Side(Addressing.OFFSETS, (self.offsets,), divisors=self.divisors)
        weights = None if self.weights is None else self.weights[:, None]
        return Entries(source, Side(Addressing.INDICES, (self.ids,)), weights)


jax.export.register_namedtuple_serialization(Term, serialized_name="jaxops.sparse.Term")


def _ids(side: Side, rows: int) -> Array:
    (ids,) = side.index
    if side.skip is None and not side.wrap:
        return signed(ids)
    return rows_of_entries(side.with_index(signed(ids)), (rows,), ids.size)


def _listed(values: Array, entries: Entries, rows: int) -> Term:
    """With sources and weights of its own for each entry, and -1 for an absent one's id."""
    source, (size, _, width) = entries.source, values.shape
    ids, values = _ids(entries.target, rows), values.reshape(size, width)
    wide, count = accumulation_dtype(values.dtype), ids.size
    if size == 0:
        values = jnp.zeros((1, width), values.dtype)
    sources = rows_of_entries(source.with_index(*map(signed, source.index)), (size,), count)
    is_present = (sources >= 0) & (ids >= 0) & (ids < rows)
    if source.addressing is Addressing.OFFSETS:
        is_present &= source.index[0][-1] >= 0
    if entries.keep is not None:
        is_present &= entries.keep
    ids = jnp.where(is_present, ids, -1).astype(index_dtype(rows))
    sources = jnp.where(is_present, sources, 0).astype(index_dtype(size))
    weights = jnp.ones(count, wide) if entries.weights is None else entries.weights[:, 0]
    if source.divisors is not None and size != 0:
        weights /= source.divisors[sources]
    if source.winners is not None and size != 0:
        bags = sources
        sources = jnp.arange(count, dtype=np.int32)
        has_won = source.winners[bags, 0] == sources[:, None]
        values = jnp.where(has_won, values[bags], jnp.zeros((), values.dtype))
    return Term(values, ids, sources, weights=weights)


def listed(term: Term, rows: int) -> Term:
    """The same term with `sources` and `weights`, and nothing else that is optional."""
    result = _listed(term.values[:, None], term.entries(), rows)
    assert result.weights is not None
    return result if term.scale is None else result._replace(weights=result.weights * term.scale)


def unstacked(stack: Term) -> Term:
    """One term for the sum of listed terms that are stacked along a first axis."""
    assert stack.sources is not None and stack.weights is not None
    count, size, width = stack.values.shape
    check_countable("RowGradient", "cotangent rows", count * size)
    dtype = index_dtype(count * size)
    sources = stack.sources.astype(dtype) + jnp.arange(count, dtype=dtype)[:, None] * size
    values = stack.values.reshape(count * size, width)
    return Term(values, stack.ids.ravel(), sources.ravel(), weights=stack.weights.ravel())


def joined(terms: Sequence[Term], rows: int) -> Term:
    """One term for the sum of several."""
    if len(terms) == 1:
        return terms[0]
    dtype = index_dtype(sum(term.values.shape[0] + 1 for term in terms))
    pieces, start = [], 0
    for term in (listed(term, rows) for term in terms):
        assert term.sources is not None
        pieces.append(term._replace(sources=term.sources.astype(dtype) + start))
        start += term.values.shape[0]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *pieces)


def term_of_map(x: Array, entries: Entries, rows: int) -> Term:
    """For a sum by ids into [rows, 1, width] that adds up all its batch axes."""
    source, rank = entries.source, x.ndim - 3
    is_plain = not source.has_ids and source.winners is None and entries.keep is None
    if rank == 0 and is_plain:
        offsets = signed(source.index[0]) if source.index else None
        weights = None if entries.weights is None else entries.weights[:, 0]
        return Term(x[:, 0], _ids(entries.target, rows), None, offsets, weights, source.divisors)
    batch = broadcast_batch(rank, x, entries)

    def by_example(array: Array) -> Array:
        shape = array.shape[rank:]
        return jnp.broadcast_to(array, (*batch, *shape)).reshape(math.prod(batch), *shape)

    examples = jax.tree.map(by_example, (x, entries))
    return unstacked(jax.vmap(lambda x, entries: _listed(x, entries, rows))(*examples))


def term_of_dense(gradient: Array) -> Term:
    """Rows of zeros are absent, so that a step leaves them alone."""
    rows = jnp.arange(gradient.shape[0], dtype=index_dtype(gradient.shape[0]))
    return Term(gradient, jnp.where((gradient != 0).any(axis=1), rows, -1))
