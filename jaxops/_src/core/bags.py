"""Ragged bags in arrays of a static size."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxops._src.core import validate
from jaxops._src.core.validate import Checkable, Input

_OP = "pack_bags"


class Bags(NamedTuple):
    """Bag `b` holds `indices[offsets[b]:offsets[b + 1]]`. Later indices are padding.

    Packed in shards, each array has a first axis of shards, and each shard is such a list of bags.
    """

    indices: Checkable
    offsets: Checkable
    weights: Checkable | None = None


jax.export.register_namedtuple_serialization(Bags, serialized_name="jaxops.Bags")


def _bucket(count: int) -> int:
    """The next of 64, 96, 128, 192, 256, ...: at most a third of a large bucket is padding."""
    power = max(64, 1 << (count - 1).bit_length())
    return power * 3 // 4 if 64 < count <= power * 3 // 4 else power


def _lists(name: str, lists: Iterable[Input]) -> list[tuple[str, Input]]:
    if not isinstance(lists, Iterable):
        raise TypeError(f"{_OP}: {name} must be a list of lists, got {lists!r:.60}")
    return [(f"{name}[{position}]", item) for position, item in enumerate(lists)]


def _on_host(name: str, array: Checkable) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{_OP}: {name} is traced. Pack bags outside jit and pass in the Bags.")
    validate.check_rank(_OP, name, array, ["ids"])
    return np.asarray(array)


def _concatenate(pieces: list[np.ndarray], capacity: int, dtype: np.dtype) -> np.ndarray:
    pieces = [piece for piece in pieces if piece.size]
    padding = np.zeros(capacity - sum(piece.size for piece in pieces), dtype)
    return np.concatenate([*pieces, padding], dtype=dtype, casting="unsafe")


def _checked_weights(weights: Iterable[Input], ids: list[np.ndarray]) -> list[np.ndarray]:
    named = _lists("weights", weights)
    if len(named) != len(ids):
        raise ValueError(
            f"{_OP}: weights must have a list for each of {len(ids)} bags, got {len(named)}"
        )
    pieces = [_on_host(name, validate.as_array(_OP, name, item)) for name, item in named]
    for (name, _), piece, bag in zip(named, pieces, ids, strict=True):
        validate.check_shape(_OP, name, piece, bag.shape, "like its bag")
    return pieces


def _checked_shards(shards: int | None, bags: int) -> int:
    count = 1 if shards is None else validate.static_size(_OP, "shards", shards)
    if count == 0 or bags % count:
        raise ValueError(
            f"{_OP}: shards must be positive and divide the {bags} bags, got {count}. "
            "Add empty bags to fill the last shard."
        )
    return count


def pack_bags(
    bags: Iterable[Input],
    weights: Iterable[Input] | None = None,
    *,
    capacity: int | None = None,
    shards: int | None = None,
) -> Bags:
    """Packs lists of ids, on the host, for `embedding_bag`.

    Args:
        bags: A list of ids for each bag.
        weights: A list of per-sample weights for each bag.
        capacity: The length that `indices` is padded to. By default it is the next of a few
            bucket sizes (64, 96, 128, 192, ...), so that `jit` compiles a few times only.
        shards: Packs this many equal runs of bags apart, each with that capacity, along a new
            first axis that devices can divide. `embedding_bag` gives the same `[bags, width]`.

    Returns:
        `Bags` of NumPy arrays.
    """
    ids = [
        _on_host(name, validate.as_indices(_OP, name, bag)) for name, bag in _lists("bags", bags)
    ]
    for position, bag in enumerate(ids):
        if bag.dtype == np.uint64:
            validate.check_fits(_OP, f"bags[{position}]", bag, np.dtype(np.int64))
    parts = _checked_shards(shards, len(ids))
    per_shard = len(ids) // parts
    sizes = np.array([bag.size for bag in ids], np.int64).reshape(parts, per_shard)
    offsets = np.pad(sizes.cumsum(axis=1), [(0, 0), (1, 0)])
    count = int(offsets.max())
    length = _bucket(count) if capacity is None else validate.static_size(_OP, "capacity", capacity)
    if count > length:
        which = "the bags" if shards is None else f"the bags of shard {offsets[:, -1].argmax()}"
        raise ValueError(f"{_OP}: {which} hold {count} ids, more than the capacity of {length}")

    def pack(pieces: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
        groups = [pieces[i * per_shard : (i + 1) * per_shard] for i in range(parts)]
        by_shard = [_concatenate(group, length, dtype) for group in groups]
        return by_shard[0] if shards is None else np.stack(by_shard)

    # One dtype whatever the lists held, since another would make jit compile again.
    packed = Bags(
        validate.as_indices(_OP, "bags", pack(ids, np.dtype(np.int64))),
        validate.as_indices(_OP, "offsets", offsets[0] if shards is None else offsets),
    )
    if weights is None:
        return packed
    pieces = _checked_weights(weights, ids)
    dtype = np.result_type(np.float32, *{piece.dtype for piece in pieces if piece.size})
    return packed._replace(weights=pack(pieces, jax.dtypes.canonicalize_dtype(dtype)))
