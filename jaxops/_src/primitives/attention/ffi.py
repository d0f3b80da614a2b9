"""The fused kernels as custom calls. The other end is src/ffi/attention.h."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.attention.composed import Inputs
from jaxops._src.primitives.rows import Entries, ffi, ordering

# On a GPU, a warp holds a head of so many bytes, and a row's elements are counted in 32 bits.
_WIDEST_HEAD, _MOST_HEADS = 512, 2**23 - 1


def fits(inputs: Inputs, entries: Entries) -> bool:
    (ids,), (query, key, value, _) = entries.source.index, inputs.with_keys()
    counts = [ids.size, math.prod(query.shape[:-2]), math.prod(key.shape[:-2])]
    if 0 in (*counts, value.size) or any(isinstance(n, int) and n >= INT32_MAX for n in counts):
        return False
    sizes = [array.shape[-1] * value.dtype.itemsize for array in (key, value)]
    heads = value.shape[-2]
    if not all(isinstance(size, int) for size in (*sizes, heads)):
        return False
    return custom_call.is_for_cpu() or (max(sizes) <= _WIDEST_HEAD and heads <= _MOST_HEADS)


def _flat(array: Array, own_axes: int = 2) -> Array:
    """With the examples laid end to end."""
    return array.reshape(math.prod(array.shape[:-own_axes]), *array.shape[-own_axes:])


def _call(
    target: str,
    inputs: Inputs,
    entries: Entries,
    more: list[Array],
    results: list[Any],
    scale: float,
) -> list[Any]:
    query, key, value, bias = inputs.with_keys()
    flat = ordering.for_walk(entries, value, inputs.out_shape)
    # A piece of the entries leaves a partial row. Lanes pad a head to less than twice its width.
    heads, width = value.shape[-2], max(key.shape[-1], value.shape[-1])
    partial_bytes = heads * 4 * (width + 4) * accumulation_dtype(value.dtype).itemsize
    operands = [
        *(*map(_flat, (query, key, value)), bias if bias is None else _flat(bias, 1)),
        *(*flat.source.side.index, *flat.target.side.index, flat.target.side.order, *more),
    ]
    results = [*results, ffi.workspace(ffi.tile_bytes(flat.count, partial_bytes))]
    return custom_call.ffi_call(target, operands, results, scale=np.float64(scale))[:-1]


def forward(inputs: Inputs, entries: Entries, scale: float, dtype: np.dtype) -> list[Array]:
    """The result, in the values' dtype or their accumulation dtype, and the normalizers."""
    *leading, heads, width = inputs.out_shape
    results = [
        ShapeDtypeStruct((math.prod(leading), heads, width), dtype),
        ShapeDtypeStruct((math.prod(leading), heads, 2), accumulation_dtype(dtype)),
    ]
    found = _call("jaxops_attention_forward", inputs, entries, [], results, scale)
    return [array.reshape(*leading, *array.shape[1:]) for array in found]


def backward(
    inputs: Inputs,
    entries: Entries,
    saved: list[Array],
    cotangent: Array,
    scale: float,
    caller: Caller,
) -> list[Array]:
    """A gradient for each array of `inputs`."""
    query, key, value, bias = inputs.with_keys()
    shape, has_keys = (*entries.source.index[0].shape, value.shape[-2]), key.size != 0
    per_entry = ShapeDtypeStruct(
        (math.prod(shape[:-1]), shape[-1]), accumulation_dtype(value.dtype)
    )
    results = [
        ShapeDtypeStruct(_flat(query).shape, query.dtype) if has_keys else None,
        *(per_entry, per_entry if has_keys else None, None if bias is None else per_entry),
    ]
    more = [_flat(array) for array in (*saved, cotangent)]
    of_query, weights, of_products, of_bias = _call(
        "jaxops_attention_backward", inputs, entries, more, results, scale
    )

    def by_source(x: Array, weights: Array, like: Array) -> Array:
        reversed_entries = entries.transposed()._replace(weights=weights.reshape(shape))
        return rows.sum_rows(x, reversed_entries, like.shape, caller)

    gradients = [
        by_source(cotangent, weights, value),
        *([] if bias is None else [of_bias.reshape(shape)]),
    ]
    if has_keys:
        return [of_query.reshape(query.shape), by_source(query, of_products, key), *gradients]
    return [*map(jnp.zeros_like, jax.tree.leaves([inputs.query, inputs.key])), *gradients]
