"""Floats as integers of the same order. A maximum of floats across devices may lose a NaN."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, extreme_value, is_inexact


def _mirror_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ extreme_value(bits.dtype, highest=True), bits)


def to_keys(values: Array, is_min: bool) -> Array:
    """NaN becomes the key that beats all others."""
    values = values.astype(accumulation_dtype(values.dtype))
    if not is_inexact(values.dtype):
        return values
    bits = lax.bitcast_convert_type(values, np.dtype(f"int{8 * values.dtype.itemsize}"))
    best = extreme_value(bits.dtype, highest=not is_min)
    return jnp.where(jnp.isnan(values), best, _mirror_negatives(bits))


def from_keys(keys: Array, dtype: np.dtype) -> Array:
    if is_inexact(dtype):
        keys = lax.bitcast_convert_type(_mirror_negatives(keys), accumulation_dtype(dtype))
    return keys.astype(dtype)
