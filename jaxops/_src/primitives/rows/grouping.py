"""The primitive behind `jaxops.group`: the stable order of ids, and where each row starts in it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import index_dtype
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.batching import over_leading_axes
from jaxops._src.primitives.rows import ffi
from jaxops._src.primitives.rows.flatten import signed, widened


def group_ids(ids: Array, rows: int, is_sorted: bool, caller: Caller) -> tuple[Array, Array | None]:
    """The `starts` and `order` of a `Side`. Ids out of range stay where they are if all are sorted,
    and otherwise come last."""
    starts, *order = _group(ids, caller=caller, rows=rows, is_sorted=is_sorted)
    return starts, order[0] if order else None


def _bins(ids: Array, rows: int, is_sorted: bool) -> Array:
    """Row r is bin r + 1, with a bin for padding on either side."""
    ids = widened(ids, rows + 2)
    bins = jnp.clip(ids, -1, rows) if is_sorted else jnp.where((ids < 0) | (ids > rows), rows, ids)
    return (bins + 1).astype(index_dtype(rows + 2))


def _in_xla(ids: Array, rows: int, is_sorted: bool) -> list[Array]:
    bins, dtype = _bins(ids, rows, is_sorted), index_dtype(ids.size)
    starts = jnp.cumsum(jnp.zeros(rows + 2, dtype).at[bins].add(1), dtype=dtype)[:-1]
    if is_sorted:
        return [starts]
    return [starts, lax.sort((bins, lax.iota(dtype, ids.size)), num_keys=1, is_stable=True)[1]]


def _in_kernels(ids: Array, rows: int, is_sorted: bool) -> list[Array]:
    if is_sorted:
        return [ffi.find_starts(ids, rows)]
    sorted_rows, order = ffi.sort_ids(ids, rows, wrap=False)
    return [ffi.find_starts(sorted_rows, rows), order]


def _batch_in_kernels(ids: Array, rows: int, is_sorted: bool) -> list[Array]:
    """[examples, entries] as one list, in which each example has bins of its own."""
    (examples, entries), bins = ids.shape, rows + 2
    numbers = lax.broadcasted_iota(index_dtype(examples * bins, ids.size), (examples, 1), 0)
    keys = _bins(ids, rows, is_sorted).astype(numbers.dtype) + numbers * bins
    starts, *order = _in_kernels(keys.ravel(), examples * bins, is_sorted)
    found = [starts[:-1].reshape(examples, bins)[:, 1:], *(one.reshape(ids.shape) for one in order)]
    return [one.astype(numbers.dtype) - numbers * entries for one in found]


class _Group(Primitive):
    name = "jaxops_group"

    def results(self, ids: Array, *, rows: int, is_sorted: bool) -> list[jax.ShapeDtypeStruct]:
        shapes = [(*ids.shape[:-1], rows + 1), *[ids.shape] * (not is_sorted)]
        return [jax.ShapeDtypeStruct(shape, index_dtype(ids.shape[-1])) for shape in shapes]

    def compute(self, ids: Array, *, native: bool, **params: Any) -> list[Array]:
        ids, examples = signed(ids), math.prod(ids.shape[:-1])
        if not native or ids.size == 0:
            found = over_leading_axes(functools.partial(_in_xla, **params), ids, ids.ndim - 1)
        elif examples == 1:
            found = _in_kernels(ids.ravel(), **params)
        else:
            found = _batch_in_kernels(ids.reshape(examples, ids.shape[-1]), **params)
        pairs = zip(found, self.results(ids, **params), strict=True)
        return [array.reshape(like.shape).astype(like.dtype) for array, like in pairs]

    def always_gathers(self, operands: Array, **params: Any) -> bool:
        return True

    def on_shards(self, ids: Array, split: Split, **params: Any) -> OnShards:
        """Only examples can be sorted apart."""
        spec, count = split.spec(ids.shape, ()), 2 - params["is_sorted"]
        return OnShards(functools.partial(self, **params), spec, [spec] * count)

    def batch(self, ids: Array, size: int, **params: Any) -> list[Array]:
        return self(ids, **params)


_group = _Group()
