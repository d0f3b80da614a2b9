"""Ids with their stable order."""

from typing import NamedTuple

import jax
import numpy as np

from jaxops._src.core.dtypes import index_dtype

_Array = jax.Array | np.ndarray


class Groups(NamedTuple):
    """What `jaxops.group` returns. An id outside `[0, num_groups)` is padding.

    Group `g` holds the entries `order[offsets[g]:offsets[g + 1]]`, in rising order.
    """

    ids: _Array  # [E], as given
    counts: _Array  # [num_groups]
    offsets: _Array  # [num_groups + 1]
    order: _Array | None  # [E], or None if the ids were declared sorted

    @property
    def num_groups(self) -> int:
        return self.counts.shape[-1]


jax.export.register_namedtuple_serialization(Groups, serialized_name="jaxops.Groups")


def _keys(ids: np.ndarray, groups: int) -> np.ndarray:
    """Padding comes last."""
    return np.where((ids >= 0) & (ids < groups), ids.astype(np.int64), groups)


def order_on_host(ids: np.ndarray, groups: int) -> np.ndarray:
    keys, bits = _keys(ids, groups), ids.size.bit_length()
    if groups.bit_length() + bits > 63:
        return np.argsort(keys, kind="stable").astype(index_dtype(ids.size))
    # With its position in its low bits no key repeats, and NumPy's vectorised sort will do.
    packed = np.sort(keys << bits | np.arange(ids.size))
    return (packed & ((1 << bits) - 1)).astype(index_dtype(ids.size))


def offsets_on_host(ids: np.ndarray, groups: int, first: int = 0) -> np.ndarray:
    counts = np.bincount(_keys(ids, groups), minlength=groups + 1)[:groups]
    return np.cumsum(np.append(first, counts)).astype(index_dtype(ids.size))
