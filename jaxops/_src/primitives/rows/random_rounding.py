"""Rounds a table's new values up or down at random, with the bits of src/rows/random_rounding.h."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_COLUMN_STRIDE, _FIRST, _SECOND = map(np.uint32, (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))


def noise_origin(step: Array, dtype: np.dtype) -> Array | None:
    """The step, and the first row and column of a shard. None for a table that needs no noise."""
    return None if dtype.itemsize >= 4 else jnp.pad(step.astype(np.uint32)[None], (0, 2))


def _stir(bits: Array, factor: np.uint32) -> Array:
    return (bits ^ bits >> 16) * factor


def _mix(bits: Array) -> Array:
    return _stir(_stir(_stir(bits + _COLUMN_STRIDE, _FIRST), _SECOND), np.uint32(1))


def checksum(values: Array) -> Array:
    """A hash of a float32 matrix, which is the same in any order of summation."""
    places = noise_for(
        jnp.zeros(3, np.uint32), lax.iota(np.uint32, values.shape[0]), values.shape[1]
    )
    return _mix(values.view(np.uint32) ^ places).sum(dtype=np.uint32)


def noise_for(origin: Array, rows: Array, width: int) -> Array:
    """[rows, width], of which the top bits are the best."""
    step, first_row, first_column = origin
    keys = _mix(_mix(step) + first_row + rows.astype(np.uint32))
    columns = first_column + lax.iota(np.uint32, width)
    return _stir(keys[:, None] + columns[None] * _COLUMN_STRIDE, _FIRST)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def rounded_at_random(values: Array, noise: Array, dtype: np.dtype) -> Array:
    """Float32 `values` as `dtype`. To derivatives it is a cast."""
    info, size = jnp.finfo(dtype), jnp.abs(values)
    dropped, least_normal = 23 - info.nmant, np.float32(info.smallest_normal)
    # Next to the least normal number, the last place is that of the subnormal ones.
    has_own_subnormals = least_normal > np.finfo(np.float32).smallest_normal
    shift = jnp.where(has_own_subnormals & (size < least_normal), least_normal, np.float32(0))
    bits = ((size + shift).view(np.uint32) + (noise >> 32 - dropped)) >> dropped << dropped
    rounded = jnp.copysign(bits.view(np.float32) - shift, values)
    return jnp.where(size < np.float32(info.max), rounded, values).astype(dtype)


@rounded_at_random.defjvp
def _(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return rounded_at_random(primals[0], primals[1], dtype), tangents[0].astype(dtype)
