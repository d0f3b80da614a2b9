"""Which entries name the same row, at a cost that follows the entries and not the rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import INT32_MAX, index_dtype
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.core.sharding import Axes, OnShards, Split, first_index
from jaxops._src.primitives.batching import over_leading_axes
from jaxops._src.primitives.rows import ffi, ordering, xla_form
from jaxops._src.primitives.rows.entries import BY_POSITION, Addressing, Entries, Side
from jaxops._src.primitives.rows.flatten import (
    Batch,
    Shape,
    broadcast_batch,
    flatten,
    rows_of_entries,
    signed,
)
from jaxops._src.primitives.rows.meshes.explicit import are_few


def is_last_duplicate(side: Side, rows: Shape, caller: Caller) -> Array:
    """[*batch, entries]: whether an entry is present and no later one names its row."""
    if side.starts is not None and 0 not in side.index[0].shape:
        count = side.index[0].shape[-1]
        ids = rows_of_entries(side.with_index(signed(side.index[0])), rows, count)
        take = functools.partial(jnp.take_along_axis, axis=-1, mode="clip")
        last = take(signed(side.starts), ids + 1) - 1
        last = last if side.order is None else take(signed(side.order), last)
        return (ids >= 0) & (last == lax.broadcasted_iota(last.dtype, last.shape, last.ndim - 1))
    entries = Entries(side, BY_POSITION)
    return _duplicates(entries, caller=caller, rows=rows, dtype=np.dtype(bool))[0]


def count_duplicates(side: Side, rows: Shape, caller: Caller, keep: Array | None = None) -> Array:
    """[*batch, entries]: how many entries name this entry's row, or 0 if it is absent."""
    if isinstance(count := side.index[0].shape[-1], int) and count > INT32_MAX:
        raise ValueError(
            f"{caller.op}: scale_grad_by_freq counts at most {INT32_MAX} indices, got {count}"
        )
    entries = Entries(side, BY_POSITION, keep=keep)
    return _duplicates(entries, caller=caller, rows=rows, dtype=np.dtype(np.int32))[0]


def _result_shape(entries: Entries) -> Shape:
    return broadcast_batch(entries.source.index[0].ndim, entries)


def _by_row(entries: Entries, *, rows: Shape, dtype: np.dtype, axes: Axes = ()) -> list[Array]:
    """For one example, through an array with a number for each row. XLA can divide its entries.

    `axes` divide them, if this is one shard.
    """
    (count,), side = _result_shape(entries), entries.source
    ids = rows_of_entries(side.with_index(*map(signed, side.index)), rows, count)
    ids = ids if entries.keep is None else jnp.where(entries.keep, ids, -1)
    options: dict[str, Any] = {"wrap_negative_indices": False}
    numbers = jnp.arange(count, dtype=index_dtype(count * lax.axis_size(axes)))
    if axes:
        numbers += first_index(axes, count, numbers.dtype)
    by_row = jnp.zeros(math.prod(rows), numbers.dtype).at[ids]
    found = by_row.max(numbers, **options) if dtype == np.bool_ else by_row.add(1, **options)
    found = (lax.pmax if dtype == np.bool_ else lax.psum)(found, axes)
    by_entry = found.at[ids].get(mode="fill", fill_value=-1, **options)
    return [by_entry == numbers if dtype == np.bool_ else jnp.maximum(by_entry, 0).astype(dtype)]


class _Duplicates(Primitive):
    name = "jaxops_duplicate_rows"

    def results(self, entries: Entries, *, dtype: np.dtype, **_: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(_result_shape(entries), dtype)]

    def compute(
        self, entries: Entries, *, native: bool, rows: Shape, dtype: np.dtype
    ) -> list[Array]:
        shape = _result_shape(entries)
        if 0 in (*shape, *rows):
            return [jnp.zeros(shape, dtype)]
        # Examples do not share rows here, even if they share an array.
        shapes = (*shape[:-1], *rows, 1, 1), (*shape, 1, 1)
        flat = flatten(entries, *shapes, Batch(entries, *shapes))
        form, source = ffi if native else xla_form, flat.source
        if native and source.side.wrap:  # Other ops may have sorted these ids too.
            ids, order, _ = ordering.sorted_rows(source, flat.count)
            side = Side(Addressing.SORTED_INDICES, (ids,), order=order)
            source = dataclasses.replace(source, side=side)
        return [form.describe_duplicates(source, flat.count, dtype).reshape(shape)]

    def always_gathers(self, operands: Entries, **params: Any) -> bool:
        return True

    def on_shards(
        self, entries: Entries, split: Split, *, caller: Caller, **params: Any
    ) -> OnShards:
        """Only examples can be sorted apart. Divided entries meet in an array of the rows."""
        shape = _result_shape(entries)
        axes = split.dividing(split.entries, shape[-1])
        run: Callable[[Entries], list[Array]]
        rows = math.prod(params["rows"])
        is_sorted = rows == 0 or (split.rows and are_few(shape[-1], rows))
        if axes and not (is_sorted or entries.source.is_grouped):
            one_example = functools.partial(_by_row, axes=axes, **params)
            run = functools.partial(over_leading_axes, one_example, count=len(shape) - 1)
        else:
            axes = ()
            run = functools.partial(self, caller=caller, **params)
        specs = jax.tree.map(lambda array: split.spec(array.shape, axes), entries)
        return OnShards(run, specs, [split.spec(shape, axes)])

    def compute_partitioned(self, entries: Entries, **params: Any) -> list[Array]:
        shape, rows = _result_shape(entries), math.prod(params["rows"])
        is_sorted = rows == 0 or are_few(shape[-1], rows)
        one = functools.partial(self.compute, native=False) if is_sorted else _by_row
        return over_leading_axes(functools.partial(one, **params), entries, len(shape) - 1)

    def batch(self, entries: Entries, size: int, **params: Any) -> list[Array]:
        return self(entries, **params)


_duplicates = _Duplicates()
