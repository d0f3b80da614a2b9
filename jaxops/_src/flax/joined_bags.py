"""Looks up a collection's bags. The tables of one width lie end to end, and so do their bags.

`inputs` is one array of [..., tables, length], or a list of each table's ids, offsets and weights.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, index_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, mesh_of, spec_of
from jaxops._src.ops import lookups
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.offsets import bounds_of, is_before_end, offset_dtype

OP = "EmbeddingBagCollection"
Stored = dict[str, Any]  # by width, as a string


class Table(NamedTuple):
    name: int | str
    rows: int
    width: int
    start: int  # its first row, among the tables of its width


Tables = tuple[Table, ...]


def by_width(tables: Tables) -> dict[str, list[Table]]:
    widths = dict.fromkeys(table.width for table in tables)
    return {str(w): [table for table in tables if table.width == w] for w in widths}


def look_up(tables: Tables, stored: Stored, inputs: Any, mode: str, caller: Caller) -> Any:
    return _look_up(stored, inputs, tables=tables, mode=mode, shards=_shards(inputs), caller=caller)


def used_rows(tables: Tables, inputs: Any) -> Stored:
    """For each width, the stored rows that `inputs` name, and -1 for the other ids."""
    return _used_rows(inputs, tables=tables, shards=_shards(inputs))


def _stored_ids(ids: Array, group: list[Table]) -> Array:
    """`ids` are [..., tables, length]. One that is out of range must not reach another table."""
    dtype = index_dtype(group[-1].start + group[-1].rows)
    columns = np.array([(table.rows, table.start) for table in group], dtype).T
    rows, starts = (jnp.broadcast_to(column[:, None], ids.shape) for column in columns)
    narrow = ids.astype(dtype)
    is_valid = (narrow.astype(ids.dtype) == ids) & (narrow >= 0) & (narrow < rows)
    return jnp.where(is_valid, narrow + starts, -1)


def _shards(inputs: Any) -> tuple[int, ...]:
    """A leading axis, if any, along which all tables' bags can be joined and still be divided."""
    if not isinstance(inputs, list):
        return ()
    packed = {ids.shape[:-1] for ids, offsets, _ in inputs if offsets is not None}
    firsts = {ids.shape[:-1][:1] for ids, offsets, _ in inputs if offsets is None}
    if not any(packed):
        mesh = mesh_of(inputs)
        is_on_mesh = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes + mesh.explicit_axes)
        return firsts.pop() if is_on_mesh and not packed and len(firsts) == 1 else ()
    shards = max(packed)
    if len(packed) > 1 or any(not first or first[0] % shards[0] for first in firsts):
        raise ValueError(
            f"{OP}: if one table's Bags is packed in {shards[0]} shards, all must be, and the "
            f"first axis of other ids must be a multiple of that. The ids have shapes "
            f"{[ids.shape for ids, *_ in inputs]}."
        )
    return shards


class _Piece:
    """One table's bags, and after them one more that takes its padding, as invalid ids."""

    def __init__(
        self, table: Table, shards: tuple[int, ...], ids: Array, offsets: Array | None, weights: Any
    ) -> None:
        self.count = ids.size // math.prod(shards) if ids.size else 0
        self.weights, self.is_valid = weights, None
        self.ids = _stored_ids(ids.reshape(*shards, 1, self.count), [table])[..., 0, :]
        if offsets is None:
            self.shape = ids.shape[:-1]
            bags = math.prod(self.shape) // max(math.prod(shards), 1)
            self.starts: Any = np.broadcast_to(
                np.arange(bags + 1) * ids.shape[-1], (*shards, bags + 1)
            )
            return
        bounds = bounds_of(offsets, self.count, True)
        self.shape, self.is_valid = (offsets.size - math.prod(shards),), bounds[..., -1:] >= 0
        self.starts = jnp.where(self.is_valid, bounds, 0)
        self.ids = jnp.where(is_before_end(ids, bounds), self.ids, -1)

    def result(self, bags: Array) -> Array:
        out = lax.slice_in_dim(bags, 0, bags.shape[-2] - 1, axis=-2)
        out = out if self.is_valid is None else jnp.where(self.is_valid[..., None], out, math.nan)
        return out.reshape(*self.shape, bags.shape[-1])


def _pieces(inputs: list[Any], tables: Tables, shards: tuple[int, ...]) -> dict[str, list[_Piece]]:
    given = dict(zip(tables, inputs, strict=True))
    return {
        key: [_Piece(table, shards, *given[table]) for table in group]
        for key, group in by_width(tables).items()
    }


def _look_up_group(table: Array, pieces: list[_Piece], mode: str, caller: Caller) -> list[Array]:
    *firsts, count = itertools.accumulate((piece.count for piece in pieces), initial=0)
    dtype, weights = offset_dtype(count), None
    starts = [jnp.asarray(p.starts, dtype) + first for p, first in zip(pieces, firsts, strict=True)]
    if any(piece.weights is not None for piece in pieces):
        each = [jnp.ones(p.ids.shape) if p.weights is None else p.weights for p in pieces]
        weights = jnp.concatenate([own.astype(accumulation_dtype(table.dtype)) for own in each], -1)
    ids, offsets = jnp.concatenate([piece.ids for piece in pieces], -1), jnp.concatenate(starts, -1)
    out = lookups.unchecked_bags(table, ids, offsets, weights, mode, caller)
    parts = lax.split(
        out.reshape(*offsets.shape, table.shape[1]), [own.shape[-1] for own in starts], ids.ndim - 1
    )
    return [piece.result(part) for piece, part in zip(pieces, parts, strict=True)]


def _ids_layout(inputs: Any, *, shards: tuple[int, ...], **_: Any) -> Layout:
    axes = axes_of(inputs[0][0])[: len(shards)] if isinstance(inputs, list) else axes_of(inputs)
    return spec_of(*axes), {}


@jitted(_ids_layout)
def _used_rows(inputs: Any, *, tables: Tables, shards: tuple[int, ...]) -> Stored:
    if not isinstance(inputs, list):
        return {key: _stored_ids(inputs, group) for key, group in by_width(tables).items()}
    pieces = _pieces(inputs, tables, shards)
    return {key: jnp.concatenate([piece.ids for piece in own], -1) for key, own in pieces.items()}


def _layout(
    stored: Stored, inputs: Any, *, tables: Tables, shards: tuple[int, ...], **_: Any
) -> Layout:
    if not isinstance(inputs, list):
        return lookups.bags_layout(*stored.values(), inputs, None)  # type: ignore[call-arg]
    pairs = zip(tables, inputs, strict=True)
    specs = [lookups.bags_layout(stored[str(table.width)], *own)[0] for table, own in pairs]
    rows, width = (merged(axes) for axes in zip(*map(axes_of, stored.values()), strict=True))
    return specs, {
        "rows": rows,
        "width": width,
        "batch": tuple(axes_of(inputs[0][0])[: len(shards)]),
    }


@jitted(_layout)
def _look_up(
    stored: Stored,
    inputs: Any,
    *,
    tables: Tables,
    mode: str,
    shards: tuple[int, ...],
    caller: Caller,
) -> Any:
    if not isinstance(inputs, list):
        ((key, group),) = by_width(tables).items()
        return lookups.unchecked_bags(
            stored[key], _stored_ids(inputs, group), None, None, mode, caller
        )
    results: dict[Table, Array] = {}
    for key, pieces in _pieces(inputs, tables, shards).items():
        bags = _look_up_group(stored[key], pieces, mode, caller)
        results |= dict(zip(by_width(tables)[key], bags, strict=True))
    return [results[table] for table in tables]
