"""Which entries name the same row, at a cost that follows the entries and not the rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.primitive import Caller, Primitive
from jaxops._src.primitives.rows import ffi, xla_form
from jaxops._src.primitives.rows.entries import BY_POSITION, Entries, Side
from jaxops._src.primitives.rows.flatten import Batch, Shape, broadcast_batch, flatten


def is_last_duplicate(side: Side, rows: Shape, caller: Caller) -> Array:
    """[*batch, entries]: whether an entry is present and no later one names its row."""
    entries = Entries(side, BY_POSITION)
    return _duplicates(entries, caller=caller, rows=rows, dtype=np.dtype(bool))[0]


def count_duplicates(side: Side, rows: Shape, caller: Caller, keep: Array | None = None) -> Array:
    """[*batch, entries]: how many entries name this entry's row, or 0 if it is absent."""
    entries = Entries(side, BY_POSITION, keep=keep)
    return _duplicates(entries, caller=caller, rows=rows, dtype=np.dtype(np.int32))[0]


def _result_shape(entries: Entries) -> Shape:
    return broadcast_batch(entries.source.index[0].ndim, entries)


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
        form = ffi if native else xla_form
        return [form.describe_duplicates(flat.source, flat.count, dtype).reshape(shape)]

    def batch(self, entries: Entries, size: int, **params: Any) -> list[Array]:
        return self(entries, **params)


_duplicates = _Duplicates()
