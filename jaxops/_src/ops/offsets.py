"""The offsets of bags, as the row engine takes them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import check_countable, index_dtype


def offset_dtype(count: int) -> np.dtype:
    check_countable("embedding_bag", "indices", count)
    return index_dtype(count)


def bounds_of(offsets: Array, count: int, include_last: bool) -> Array:
    """[..., bags + 1] offsets, whose last is -1 if the given ones are invalid."""
    if offsets.ndim > 1:
        return jax.vmap(lambda one: bounds_of(one, count, include_last))(offsets)
    dtype = offset_dtype(count)
    bounds, end = offsets.astype(dtype), jnp.full(1, count, dtype)
    # A value that the cast changed is out of range: it is negative now, or differs when cast back.
    is_exact = bounds.astype(offsets.dtype) == offsets
    is_ordered = bounds <= jnp.append(bounds, end)[1:]
    check_countable("embedding_bag", "offsets", offsets.size)
    starts_at_zero = (jnp.arange(offsets.size, dtype=index_dtype(offsets.size)) > 0) | (bounds == 0)
    is_valid = _all(is_exact & is_ordered & starts_at_zero) & (offsets.size != 0)
    if include_last:
        bounds, end = bounds[:-1], bounds[-1:]
    return jnp.append(bounds, jnp.where(is_valid, end, -1))


def _all(flags: Array, pieces: int = 16) -> Array:
    """In two steps, the second so short that XLA can fuse it into the thread that needs it. Left
    to itself it spends two more launches on the whole, or fuses the whole into that one thread."""
    padded = jnp.pad(flags, (0, -flags.size % pieces), constant_values=True)
    return lax.optimization_barrier(padded.reshape(pieces, padded.size // pieces).all(axis=1)).all()


def is_before_end(ids: Array, offsets: Array) -> Array:
    """False for the padding past a last offset."""
    return lax.broadcasted_iota(offsets.dtype, ids.shape, ids.ndim - 1) < offsets[..., -1:]
