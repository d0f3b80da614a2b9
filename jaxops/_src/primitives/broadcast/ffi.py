"""The gradients as a custom call. The other end is src/ffi/broadcast.h."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import NATIVE_DTYPES, accumulation_dtype, is_inexact
from jaxops._src.primitives.broadcast.operands import Arithmetic, BackwardOperands, Pair, full_shape

MAX_AXES = 32


def _fits(dtype: np.dtype, cotangent: np.dtype) -> bool:
    """Weak types and integers are what the kernel cannot read or write as they are."""
    is_native_float = dtype in NATIVE_DTYPES and is_inexact(dtype)
    return dtype == cotangent or (is_native_float and dtype.itemsize < cotangent.itemsize)


def _workspace_bytes(shape: tuple[int, ...], wanted: Pair, wide: np.dtype) -> Any:
    """Room for partial sums. One gradient needs at most one for 64 terms, and a little more to add
    them up; two must share a tile. Small calls get enough to fill a GPU.

    An exported program keeps this size, so later kernels have to make do with it.
    """
    summed = sum(gradient.shape != shape for gradient in jax.tree.leaves(wanted))
    terms = math.prod(shape)
    partial_sums = terms // (16 if summed == 2 else 56) + jax.core.min_dim(terms // 2, 1 << 20)
    return partial_sums * wide.itemsize + 16384 if summed else 0


def gradients(operands: BackwardOperands, *, arithmetic: Arithmetic, wanted: Pair) -> list[Array]:
    cotangent = operands.linear[0]
    dtype, wide = cotangent.dtype, accumulation_dtype(cotangent.dtype)

    def operand(value: Array) -> Array:
        return value if _fits(value.dtype, dtype) else value.astype(dtype)

    def result(gradient: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return gradient if _fits(gradient.dtype, dtype) else gradient.update(dtype=wide)

    size = _workspace_bytes(full_shape(operands, wanted), wanted, wide)
    *both, _ = custom_call.ffi_call(
        "jaxops_broadcast_gradients",
        [cotangent, *jax.tree.map(operand, operands.residuals)],
        [*jax.tree.map(result, wanted), ShapeDtypeStruct((size,), np.uint8)],
        arithmetic=np.int32(arithmetic),
    )
    pairs = zip(both, wanted, strict=True)
    return [gradient.astype(like.dtype) for gradient, like in pairs if like is not None]
