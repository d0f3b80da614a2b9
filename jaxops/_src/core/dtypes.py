"""What the ops need to know about element types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

NATIVE_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
NATIVE_DTYPES = (*NATIVE_FLOATS, np.dtype(np.int32), np.dtype(np.int64))
INT32_MAX = 2**31 - 1


def has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def check_countable(op: str, what: str, count: Any) -> None:
    """For what is numbered outside a lowering, where 64-bit types need the user's consent."""
    if isinstance(count, int) and count >= INT32_MAX and not has_x64():
        raise ValueError(f"{op}: {INT32_MAX} or more {what} need jax_enable_x64, got {count}")


def index_dtype(*sizes: Any) -> np.dtype:
    """The narrowest dtype that can count to all of `sizes`, which may be symbolic."""
    fits = all(isinstance(size, int) and size < INT32_MAX for size in sizes)
    return jax.dtypes.canonicalize_dtype(np.int32 if fits else np.int64)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def accumulation_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which `dtype` is summed and multiplied."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.dtype(np.int32)
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def sum_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of a sum of `dtype`, as in `jnp.sum`."""
    if is_inexact(dtype):
        return np.dtype(dtype)
    is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    return jax.dtypes.canonicalize_dtype(np.uint64 if is_unsigned else np.int64)


def inexact_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of a mean of `dtype`, as in `jnp.mean`."""
    dtype = np.dtype(dtype)
    if is_inexact(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def extreme_value(dtype: DTypeLike, *, highest: bool) -> np.ndarray:
    value: Any
    if np.dtype(dtype) == np.bool_:
        value = highest
    elif is_inexact(dtype):
        value = np.inf if highest else -np.inf
        if not np.isinf(np.array(value).astype(dtype)):  # some 8-bit floats have no infinity
            value = jnp.finfo(dtype).max if highest else jnp.finfo(dtype).min
    else:
        value = jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min
    return np.array(value, dtype)


def invalid_value(dtype: DTypeLike) -> np.ndarray:
    """What invalid input yields: the fill of `jnp.take`."""
    if is_inexact(dtype):
        return np.array(np.nan, dtype)
    return extreme_value(dtype, highest=not jnp.issubdtype(dtype, jnp.signedinteger))
