"""Converts a table to another dtype for a lookup, in memory that follows the ids."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import NATIVE_DTYPES, index_dtype, is_inexact
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side
from jaxops._src.primitives.rows.flatten import SKIPPED, rows_of_entries, signed


def promoted_rows(table: Array, side: Side, dtype: np.dtype, caller: Caller) -> tuple[Array, Side]:
    """An array of `dtype` and a side that read what `side` reads from `table`.

    `table` is [*batch, rows, heads, width]. If it has more rows than `side` has ids, the result has
    a row for each id. An id that was skipped or out of range still is.
    """
    if table.dtype == dtype or not side.has_ids:
        return table.astype(dtype), side
    (ids,) = side.index
    size = table.shape[-3]
    if isinstance(size, int) and isinstance(ids.size, int) and size <= ids.size:
        return table.astype(dtype), side

    count = ids.shape[-1]
    named = rows_of_entries(side.with_index(signed(ids)), (size,), count)
    places = lax.broadcasted_iota(index_dtype(count), ids.shape, ids.ndim - 1)
    skip = None if side.skip is None else -2
    absent = -1 if skip is None else jnp.where(named == SKIPPED, skip, -1)
    by_place = Side(Addressing.INDICES, (jnp.where(named >= 0, places, absent),), skip=skip)
    return _read_as(table, side, dtype, caller), by_place


def _read_as(table: Array, side: Side, dtype: np.dtype, caller: Caller) -> Array:
    """A row for each id."""
    shape = (*side.index[0].shape, *table.shape[-2:])

    def read(table: Array, side: Side) -> Array:
        # The kernels that the caller may have asked for still get the converted rows.
        has_kernel = table.dtype in NATIVE_DTYPES
        reader = caller if has_kernel else dataclasses.replace(caller, implementation="xla")
        return rows.sum_rows(table, Entries(side, BY_POSITION), shape, reader)

    def read_and_convert(table: Array, side: Side) -> Array:
        return read(table, side).astype(dtype)

    if not is_inexact(table.dtype):
        return read_and_convert(table, side)
    differentiable = jax.custom_jvp(read_and_convert)

    @differentiable.defjvp
    def _(primals: tuple[Array, Side], tangents: tuple[Array, Side]) -> tuple[Array, Array]:
        # Converted first, so that the gradient sums a row's terms before it rounds them.
        return differentiable(*primals), read(tangents[0].astype(dtype), primals[1])

    return differentiable(table, side)
