"""What keeps code that works on a pytree's leaves from taking a `RowGradient`'s ids for numbers.

One leaf, the guard, is an empty array of random keys. JAX refuses arithmetic on it, but two kinds
of misuse get past that:

- A map may pick the floats, and skip the guard.
- In a `shard_map`, `psum` and its kin take keys, as long as nothing reads the result.

Both leave marks in the leaves that the gradient is put together from, which `Origin` checks.
"""

import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def error(what: str) -> TypeError:
    return TypeError(
        f"a RowGradient holds ids, so it cannot {what}. To update a table, use an optimizer of "
        "jaxops.sparse, or for a whole model jaxops.sparse.lazy or "
        "jaxops.sparse.combine. To accumulate or clip, use "
        "a + b, scalar * a, sum() and norm(), in jax.tree.map with "
        "is_leaf=lambda g: isinstance(g, RowGradient). to_dense() gives an array."
    )


Guard = Array | tuple[Array, Array]


def new_guard() -> Guard:
    """In a `shard_map` the keys come with booleans, which `psum` turns into integers.

    Elsewhere they would serve nothing, and an export that takes a gradient expects just the keys.
    """
    keys = jax.random.wrap_key_data(jnp.zeros((0, 2), np.uint32), impl="threefry2x32")
    if jax.sharding.get_abstract_mesh().manual_axes:
        return keys, jnp.zeros(0, bool)
    return keys


class Sample(NamedTuple):
    """One leaf of each kind. A tree of shapes or shardings holds other things than arrays."""

    keys: object
    ids: object
    floats: object
    booleans: object = None


class Origin:
    """The auxiliary data of a flattened `RowGradient`.

    All are equal, so they play no part in JAX's caches. They hold no array or tracer alive.
    """

    def __init__(self, sample: Sample | None = None) -> None:
        self._references: list[weakref.ref[object]] = []
        self._keys_type: jax.core.ShapedArray | None = None
        if sample is None:
            return
        leaves = sample.keys, sample.ids, sample.floats
        if all(isinstance(leaf, Array) for leaf in leaves):
            self._references = [weakref.ref(leaf) for leaf in leaves]
        if isinstance(sample.keys, jax.core.Tracer):
            self._keys_type = jax.typeof(sample.keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "()"

    def __reduce__(self) -> tuple[type["Origin"], tuple[()]]:
        return Origin, ()

    def check(self, new: Sample) -> None:
        """Raises if only misuse can have made these leaves from the original ones."""
        if not isinstance(new.floats, Array):
            return
        if new.keys is None:
            raise error("have its floats filtered out of it")
        if self._changed_only_floats(new):
            raise error("take arithmetic on its leaves from jax.tree.map")
        was_summed = isinstance(new.booleans, Array) and new.booleans.dtype != np.bool_
        if was_summed or self._stopped_varying(new.keys):
            raise error("be reduced over devices, but only gathered: lax.all_gather(g, axis).sum()")

    def _changed_only_floats(self, new: Sample) -> bool:
        if not self._references:
            return False
        keys, ids, floats = (reference() for reference in self._references)
        return new.keys is keys and new.ids is ids and new.floats is not floats

    def _stopped_varying(self, keys: object) -> bool:
        """Inside a `shard_map`, as after any reduction. A gather would also have added an axis."""
        if self._keys_type is None or not isinstance(keys, jax.core.Tracer):
            return False
        new_type = jax.typeof(keys)
        if new_type.shape != self._keys_type.shape:
            return False
        lost_axes = self._keys_type.mat.varying - new_type.mat.varying
        return not lost_axes.isdisjoint(new_type.sharding.mesh.manual_axes)
