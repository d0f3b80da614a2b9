"""Scatters in plain JAX along axis 1 of [outer, rows, heads, width], dropping rows out of range.

XLA adds a row's terms one by one, so the error of n like terms grows with n itself: a million 0.1s
are off by 1%. `add_accurately` keeps every chain of additions short.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import has_x64, index_dtype

# A chain of 256 in float32 is off by under 1e-5. Half precision rounds off what 2^13 leave.
_LONGEST_CHAIN, _LONGEST_FOR_HALVES = 256, 2**13
_BLOCK = 128
_LEVELS = 3  # for a symbolic count: 256 * 128^3 is 2^29
_NARROW = 4  # Up to here, float64 terms cost less than finding the long rows.


def scatter(
    method: str, array: Array, rows: Array, values: Array, is_sorted: bool = False
) -> Array:
    update = getattr(array.at[:, rows], method)
    return update(values, mode="drop", wrap_negative_indices=False, indices_are_sorted=is_sorted)


def may_be_long(count: int, dtype: np.dtype) -> bool:
    """Whether a sum of so many terms can lose bits that a result of `dtype` would show."""
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).bits > 32:
        return False
    longest = _LONGEST_CHAIN if jnp.finfo(dtype).bits == 32 else _LONGEST_FOR_HALVES
    return not isinstance(count, int) or count > longest


def add_accurately(
    base: Array, rows: Array, values: Array, is_sorted: bool = False, levels: int = _LEVELS
) -> Array:
    """In float32 or complex64. It costs a pass over an integer for each row."""
    if levels == 0 or not may_be_long(rows.size, values.dtype) or 0 in base.shape:
        return scatter("add", base, rows, values, is_sorted)
    size = math.prod((base.shape[0], *base.shape[2:]))
    if isinstance(size, int) and size <= _NARROW and has_x64() and custom_call.has_doubles():
        wide = np.result_type(values.dtype, np.float64)
        return scatter("add", base.astype(wide), rows, values.astype(wide), is_sorted).astype(
            base.dtype
        )

    slots, first_slots, owners = _spread(rows, base.shape[1])
    if is_sorted:  # On a GPU that promise is worth more than dropping entries is.
        short = jnp.where((slots < 0)[None, :, None, None], values, 0)
        out = scatter("add", base, rows, short, is_sorted=True)
    else:
        out = scatter("add", base, jnp.where(slots < 0, rows, -1), values)
    zeros = jnp.zeros((base.shape[0], owners.size, *base.shape[2:]), base.dtype)
    blocks = scatter("add", zeros, slots, values)
    return scatter("add", out, owners, add_accurately(zeros, first_slots, blocks, True, levels - 1))


def _spread(rows: Array, row_count: int) -> tuple[Array, Array, Array]:
    """Deals each long row's entries to slots of its own, about `_BLOCK` to each.

    Returns each entry's slot or -1, each slot's row's first slot, and that first slot's row or -1.
    """
    dtype, options = index_dtype(rows.size), {"wrap_negative_indices": False}
    counts = scatter("add", jnp.zeros((1, row_count), dtype), rows, jnp.ones((), dtype))[0]
    shares = jnp.where(counts > _LONGEST_CHAIN, counts // _BLOCK, 0)
    ends = jnp.cumsum(shares, dtype=dtype)
    share, end = (a.at[rows].get(mode="fill", fill_value=0, **options) for a in (shares, ends))  # type: ignore[arg-type]
    # Multiples of the golden ratio fall evenly in [0, 1), whichever entries a row has.
    phases = (lax.iota(np.uint32, rows.size) * np.uint32(0x9E3779B9) >> 8).astype(np.float32)
    turns = (phases * np.float32(2**-24) * share.astype(np.float32)).astype(dtype)
    slots = jnp.where(share > 0, end - 1 - jnp.minimum(turns, share - 1), -1)

    every = lax.iota(dtype, rows.size // _BLOCK + 1)
    starts, numbers = (
        jnp.where(shares > 0, ends - shares, -1),
        lax.iota(index_dtype(row_count), row_count),
    )
    (owners,) = scatter("max", jnp.full((1, every.size), -1, numbers.dtype), starts, numbers[None])
    return slots, lax.cummax(jnp.where(owners >= 0, every, 0)), owners
