"""What keeps code that works on a pytree's leaves from taking a `RowGradient`'s ids for numbers.

One leaf, the guard, is an empty array of random keys. JAX refuses arithmetic on it, but two kinds
of misuse get past that:

- A collective, such as `psum`, refuses keys only when it is lowered, and JAX first drops results
  that nothing uses. So whatever reads the ids also reads the guard: see `guarded`.
- A map may pick the floats, and skip the guard. So the pytree's structure remembers which leaves
  it was taken from, and checks those that come back: see `Origin`.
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
        "jaxops.sparse, or for a whole model jaxops.sparse.combine. To accumulate or clip, use "
        "a + b, scalar * a, sum() and norm(), in jax.tree.map with "
        "is_leaf=lambda g: isinstance(g, RowGradient). to_dense() gives an array."
    )


def new_guard() -> Array:
    return jax.random.wrap_key_data(jnp.zeros((0, 2), np.uint32), impl="threefry2x32")


def guarded(ids: Array, guard: Array) -> Array:
    """The same ids, which now depend on the guard. XLA removes the empty sum."""
    return ids + jax.random.key_data(guard).sum(dtype=ids.dtype)


class Sample(NamedTuple):
    """One leaf of each kind. A tree of shapes or shardings holds other things than arrays."""

    guard: object
    ids: object
    floats: object


class Origin:
    """The auxiliary data of a flattened `RowGradient`.

    All are equal, so they play no part in JAX's caches. They hold no array or tracer alive.
    """

    def __init__(self, sample: Sample | None = None) -> None:
        self._references: list[weakref.ref[object]] = []
        self._guard_type: jax.core.ShapedArray | None = None
        if sample is not None and all(isinstance(leaf, Array) for leaf in sample):
            self._references = [weakref.ref(leaf) for leaf in sample]
            if isinstance(sample.guard, jax.core.Tracer):
                self._guard_type = jax.typeof(sample.guard)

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
        if new.guard is None:
            raise error("have its floats filtered out of it")
        if not self._references:
            return
        old = Sample(*(reference() for reference in self._references))
        if new.guard is old.guard and new.ids is old.ids and new.floats is not old.floats:
            raise error("take arithmetic on its leaves from jax.tree.map")
        if self._was_reduced_to(new.guard):
            raise error("be reduced over devices, but only gathered: lax.all_gather(g, axis).sum()")

    def _was_reduced_to(self, guard: object) -> bool:
        """Inside a `shard_map`, a reduction stops a value from varying and adds no axis to it."""
        if self._guard_type is None or not isinstance(guard, jax.core.Tracer):
            return False
        new_type = jax.typeof(guard)
        if new_type.shape != self._guard_type.shape:
            return False
        lost_axes = self._guard_type.mat.varying - new_type.mat.varying
        return not lost_axes.isdisjoint(new_type.sharding.mesh.manual_axes)
