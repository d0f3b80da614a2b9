"""The sums over all steps and sequences that give the gradients of weights and biases."""

import functools
import math

import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._src.primitives.recurrence.ffi import allows_tf32
from jaxops._src.primitives.recurrence.sweep import SweepOptions


def _is_exact(array: Array, options: SweepOptions) -> bool:
    """Whether nothing is rounded to fewer bits than sums have, so that their errors show."""
    return array.dtype.itemsize > 4 or (
        array.dtype.itemsize == 4 and not allows_tf32(options.precision)
    )


def sum_steps(gates: Array, wide: DTypeLike, options: SweepOptions) -> Array:
    if options.is_partitioned or not _is_exact(gates, options):
        return gates.sum((0, 1), wide)
    # In two levels, which the barrier keeps XLA from merging.
    return lax.optimization_barrier(gates.sum(options.time_axis, wide)).sum(0)


def sum_outer_products(
    formula: str, a: Array, b: Array, options: SweepOptions, dtype: np.dtype
) -> Array:
    """Sums an outer product over time and batch, which `formula` leaves out, to `dtype`.

    With exact products, the rounding of that long sum is most of the error, so it is blocked. The
    partial sums take at most an eighth of the memory of `b`, or 2^16 elements.
    """
    product = options.product_with(a)
    if options.is_partitioned:
        return product("tb" + formula.replace(",", ",tb"), a, b)
    steps = a.shape[0] * a.shape[1]
    blocks = 1
    size = a.shape[-1] * math.prod(b.shape[2:])
    if _is_exact(b, options) and isinstance(steps * size, int) and size != 0:
        most = min(max(steps // (8 * a.shape[-1]), min(steps // 64, 2**16 // size)), 32)
        blocks = max((count for count in range(1, most + 1) if steps % count == 0), default=1)
    a, b = (array.reshape(blocks, steps // blocks, *array.shape[2:]) for array in (a, b))
    if blocks == 1:
        whole = functools.partial(product, "s" + formula.replace(",", ",s"))
        if dtype == b.dtype:
            return whole(a[0], b[0])
        return lax.platform_dependent(
            a[0],
            b[0],
            cpu=lambda a, b: whole(a, b.astype(dtype)),  # It lacks this product for bfloat16.
            default=lambda a, b: whole(a, b, dtype),
        )
    return options.einsum("ks" + formula.replace(",", ",ks").replace(">", ">k"), a, b).sum(0)
