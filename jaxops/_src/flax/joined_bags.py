"""Looks up a collection's bags, with one launch for each width and mode.

The tables of one width lie end to end in one array, so the bags of all their features can be
joined end to end too. `bags` is a list with each feature's, or one `CheckedBags` whose ids are
[..., features, length].
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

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
Name = int | str
Stored = dict[str, Array]  # by `Table.key`
Shards = tuple[int, ...]  # the size of a leading axis that devices can divide, or ()
Group = TypeVar("Group", bound=Hashable)


class Table(NamedTuple):
    name: Name
    rows: int
    width: int
    start: int  # its first row, among the tables of its width
    padding: int | None = None  # counted from its own first row
    feature_names: tuple[Name, ...] = ()  # If there are none, its one feature has its name.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    @property
    def key(self) -> str:
        """The name of the array that it lies in."""
        return str(self.width)


class Feature(NamedTuple):
    """One input of a collection."""

    name: Name
    table: Table
    mode: str


Features = tuple[Feature, ...]


class CheckedBags(NamedTuple):
    ids: Array
    offsets: Array | None
    weights: Array | None


AllBags = CheckedBags | list[CheckedBags]


def look_up(
    features: Features, stored: Stored, bags: AllBags, caller: Caller
) -> Array | list[Array]:
    return _look_up(stored, bags, features=features, shards=_shards(bags), caller=caller)


def used_rows(features: Features, bags: AllBags) -> Stored:
    """For each width, the stored rows that `bags` name, and -1 for the other ids."""
    return _used_rows(bags, features=features, shards=_shards(bags))


def _positions_by(
    group_of: Callable[[Feature], Group], features: Features
) -> dict[Group, list[int]]:
    positions: dict[Group, list[int]] = {}
    for position, feature in enumerate(features):
        positions.setdefault(group_of(feature), []).append(position)
    return positions


def _launches(features: Features) -> dict[tuple[str, str], list[int]]:
    """The positions of the features of each stored array and mode."""
    return _positions_by(lambda feature: (feature.table.key, feature.mode), features)


def _stored_ids(ids: Array, tables: Sequence[Table]) -> Array:
    """`ids` are [..., tables, length]. One that is out of range must not reach another table."""
    dtype = index_dtype(max(table.start + table.rows for table in tables))
    columns = np.array([(table.rows, table.start) for table in tables], dtype).T
    rows, starts = (jnp.broadcast_to(column[:, None], ids.shape) for column in columns)
    narrow = ids.astype(dtype)
    is_valid = (narrow.astype(ids.dtype) == ids) & (narrow >= 0) & (narrow < rows)
    return jnp.where(is_valid, narrow + starts, -1)


def _skipped_row(tables: Sequence[Table]) -> int | None:
    """A launch skips only one stored row, so the first padding row stands in for all of them."""
    rows = (table.start + table.padding for table in tables if table.padding is not None)
    return min(rows, default=None)


def _redirect_padding(stored_ids: Array, tables: Sequence[Table], skipped: int | None) -> Array:
    """`stored_ids` are [..., tables, length]. Each table's padding row becomes `skipped`."""
    if skipped is None:
        return stored_ids
    rows = [skipped if table.padding is None else table.start + table.padding for table in tables]
    column = np.array(rows, stored_ids.dtype)[:, None]
    is_padding = stored_ids == jnp.broadcast_to(column, stored_ids.shape)
    return jnp.where(is_padding, skipped, stored_ids)


def _shards(bags: AllBags) -> Shards:
    """A leading axis, if any, along which all features' bags can be joined and still be divided."""
    if not isinstance(bags, list):
        return ()
    packed = {ids.shape[:-1] for ids, offsets, _ in bags if offsets is not None}
    firsts = {ids.shape[:-1][:1] for ids, offsets, _ in bags if offsets is None}
    if not any(packed):
        mesh = mesh_of(bags)
        is_on_mesh = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes + mesh.explicit_axes)
        return firsts.pop() if is_on_mesh and not packed and len(firsts) == 1 else ()
    shards = max(packed)
    if len(packed) > 1 or any(not first or first[0] % shards[0] for first in firsts):
        raise ValueError(
            f"{OP}: if one table's Bags is packed in {shards[0]} shards, all must be, and the "
            f"first axis of other ids must be a multiple of that. The ids have shapes "
            f"{[ids.shape for ids, *_ in bags]}."
        )
    return shards


class _Piece(NamedTuple):
    """One feature's bags, and a spare one that takes the ids past its last offset, as invalid."""

    ids: Array  # [*shards, count], of stored rows
    starts: Array | np.ndarray  # [*shards, bags + 1]
    weights: Array | None
    is_valid: Array | None  # whether its offsets are, if it has any
    bag_shape: tuple[int, ...]

    def result(self, reduced: Array) -> Array:
        """Drops the spare bag."""
        out = lax.slice_in_dim(reduced, 0, reduced.shape[-2] - 1, axis=-2)
        if self.is_valid is not None:
            out = jnp.where(self.is_valid[..., None], out, math.nan)
        return out.reshape(*self.bag_shape, reduced.shape[-1])


def _piece(table: Table, bags: CheckedBags, shards: Shards, skipped: int | None) -> _Piece:
    shard_count = math.prod(shards)
    count = bags.ids.size // shard_count if bags.ids.size else 0
    ids = _stored_ids(bags.ids.reshape(*shards, 1, count), [table])
    ids = _redirect_padding(ids, [table], skipped)[..., 0, :]
    weights = None if bags.weights is None else bags.weights.reshape(ids.shape)
    if bags.offsets is None:
        bag_shape = bags.ids.shape[:-1]
        bag_count = math.prod(bag_shape) // max(shard_count, 1)
        steps = np.arange(bag_count + 1) * bags.ids.shape[-1]
        return _Piece(ids, np.broadcast_to(steps, (*shards, steps.size)), weights, None, bag_shape)
    bounds = bounds_of(bags.offsets, count, True)
    is_valid = bounds[..., -1:] >= 0
    starts = jnp.where(is_valid, bounds, 0)
    ids = jnp.where(is_before_end(bags.ids, bounds), ids, -1)
    return _Piece(ids, starts, weights, is_valid, (bags.offsets.size - shard_count,))


def _joined_weights(pieces: list[_Piece], dtype: np.dtype) -> Array | None:
    if all(piece.weights is None for piece in pieces):
        return None
    weights = [
        jnp.ones(piece.ids.shape) if piece.weights is None else piece.weights for piece in pieces
    ]
    return jnp.concatenate([array.astype(dtype) for array in weights], -1)


def _reduce_pieces(
    rows: Array, pieces: list[_Piece], mode: str, skipped: int | None, caller: Caller
) -> list[Array]:
    *firsts, count = itertools.accumulate((piece.ids.shape[-1] for piece in pieces), initial=0)
    starts = [
        jnp.asarray(piece.starts, offset_dtype(count)) + first
        for piece, first in zip(pieces, firsts, strict=True)
    ]
    weights = _joined_weights(pieces, accumulation_dtype(rows.dtype))
    ids = jnp.concatenate([piece.ids for piece in pieces], -1)
    offsets = jnp.concatenate(starts, -1)
    reduced = lookups.unchecked_bags(rows, ids, offsets, weights, mode, skipped, caller)
    reduced = reduced.reshape(*offsets.shape, rows.shape[1])
    parts = lax.split(reduced, [piece.starts.shape[-1] for piece in pieces], ids.ndim - 1)
    return [piece.result(part) for piece, part in zip(pieces, parts, strict=True)]


def _look_up_list(
    stored: Stored, bags: list[CheckedBags], features: Features, shards: Shards, caller: Caller
) -> list[Array]:
    results: dict[int, Array] = {}
    for (key, mode), positions in _launches(features).items():
        skipped = _skipped_row([features[i].table for i in positions])
        pieces = [_piece(features[i].table, bags[i], shards, skipped) for i in positions]
        reduced = _reduce_pieces(stored[key], pieces, mode, skipped, caller)
        results.update(zip(positions, reduced, strict=True))
    return [results[position] for position in range(len(features))]


def _take_features(array: Array, positions: Sequence[int]) -> Array:
    """Along the axis of features in [..., features, length or width]."""
    if list(positions) == list(range(array.shape[-2])):
        return array
    return jnp.take(array, np.array(positions), axis=-2, unique_indices=True)


def _look_up_array(stored: Stored, bags: CheckedBags, features: Features, caller: Caller) -> Array:
    results = []
    order = []
    for (key, mode), positions in _launches(features).items():
        tables = [features[i].table for i in positions]
        skipped = _skipped_row(tables)
        ids = _stored_ids(_take_features(bags.ids, positions), tables)
        ids = _redirect_padding(ids, tables, skipped)
        weights = None if bags.weights is None else _take_features(bags.weights, positions)
        reduced = lookups.unchecked_bags(stored[key], ids, None, weights, mode, skipped, caller)
        results.append(reduced)
        order += positions
    return _take_features(jnp.concatenate(results, -2), np.argsort(order).tolist())


def _ids_layout(bags: AllBags, *, shards: Shards, **_: object) -> Layout:
    axes = axes_of(bags[0].ids)[: len(shards)] if isinstance(bags, list) else axes_of(bags.ids)
    return spec_of(*axes), {}


@jitted(_ids_layout)
def _used_rows(bags: AllBags, *, features: Features, shards: Shards) -> Stored:
    tables = [feature.table for feature in features]
    if not isinstance(bags, list):
        return {tables[0].key: _stored_ids(bags.ids, tables)}
    ids = {
        key: [_piece(tables[i], bags[i], shards, skipped=None).ids for i in positions]
        for key, positions in _positions_by(lambda feature: feature.table.key, features).items()
    }
    return {key: jnp.concatenate(pieces, -1) for key, pieces in ids.items()}


def _layout(
    stored: Stored, bags: AllBags, *, features: Features, shards: Shards, **_: object
) -> Layout:
    if not isinstance(bags, list):
        return lookups.bags_layout(stored[features[0].table.key], *bags)
    specs = [
        lookups.bags_layout(stored[feature.table.key], *feature_bags)[0]
        for feature, feature_bags in zip(features, bags, strict=True)
    ]
    rows, width = (merged(axes) for axes in zip(*map(axes_of, stored.values()), strict=True))
    batch = tuple(axes_of(bags[0].ids)[: len(shards)])
    return specs, {"rows": rows, "width": width, "batch": batch}


@jitted(_layout)
def _look_up(
    stored: Stored, bags: AllBags, *, features: Features, shards: Shards, caller: Caller
) -> Array | list[Array]:
    if isinstance(bags, list):
        return _look_up_list(stored, bags, features, shards, caller)
    return _look_up_array(stored, bags, features, caller)
