"""How an op's work is divided on a mesh with explicit axes.

An op reads its arguments' types and notes them in a `Split`. Its body then runs with the mesh's
axes made automatic, so XLA partitions all but the primitives. Those lower to a `shard_map` that
follows the `Split`. No result depends on it: a poor one only costs communication.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Axes = tuple[str, ...]  # of the mesh, that divide one axis of an array


def mesh_of(tree: Any) -> jax.sharding.AbstractMesh:
    """The current mesh, or else that of the arrays. It may be empty."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def is_divided(avals: Iterable[Any]) -> bool:
    """Whether XLA may split a call on these among devices."""
    current, meshes = jax.sharding.get_abstract_mesh(), [aval.sharding.mesh for aval in avals]
    return any(
        size > 1 and axis not in mesh.manual_axes
        for mesh in (meshes if current.empty else [current])
        for axis, size in mesh.shape.items()
    )


def axes_of(array: Any) -> list[Axes]:
    """The explicit ones, for each axis of `array`."""
    return _listed(jax.typeof(array).sharding.spec)


def _listed(spec: jax.P) -> list[Axes]:
    return [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec.partitions]


def merged(axes: Iterable[Axes]) -> Axes:
    """Those of neighbouring array axes that are reshaped into one."""
    return tuple(itertools.chain.from_iterable(axes))


def _distinct(axes: Iterable[Axes]) -> list[Axes]:
    """A mesh axis can divide only one thing. The first that names it keeps it."""
    found: list[Axes] = []
    for requested in axes:
        found.append(tuple(axis for axis in dict.fromkeys(requested) if axis not in merged(found)))
    return found


def spec_of(*axes: Axes) -> jax.P:
    return jax.P(*(mesh_axes or None for mesh_axes in _distinct(axes)))


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that divide each of an engine's dimensions."""

    mesh: jax.sharding.AbstractMesh
    rows: Axes = ()  # of an array that ids address
    heads: Axes = ()
    width: Axes = ()
    batch: tuple[Axes, ...] = ()  # the leading axes; for the broadcast engine, all
    entries: Axes = ()  # or a recurrent layer's sequences

    def without_repeats(self) -> "Split":
        """A table's axes come first: to move ids costs less than to move it."""
        given = [self.rows, self.heads, self.width, *self.batch, self.entries]
        rows, heads, width, *batch, entries = _distinct(given)
        return Split(self.mesh, rows, heads, width, tuple(batch), entries)

    def is_complete(self) -> bool:
        """False if the mesh also has automatic axes, along which anything may be divided."""
        return self.devices(self.mesh.auto_axes) == 1

    def devices(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def dividing(self, axes: Axes, size: int) -> Axes:
        """`axes`, if they divide `size`. So an array is whole along an axis that it broadcasts."""
        is_multiple = size % self.devices(axes) == 0
        return axes if is_multiple and self.devices(axes) > 1 else ()

    def spec(self, shape: Sequence[int], *trailing: Axes) -> jax.P:
        """For an array whose last axes are divided by `trailing`, and all others as the batch."""
        axes = [*[()] * len(shape), *self.batch, *trailing]
        by_array_axis = axes[len(axes) - len(shape) :]
        return spec_of(*map(self.dividing, by_array_axis, shape))


def summed_axes(operands: Any, result: jax.P) -> Axes:
    """Those that divide the operands' specs and not the result: each shard has a part of it."""
    used = dict.fromkeys(merged(merged(_listed(spec)) for spec in jax.tree.leaves(operands)))
    return tuple(axis for axis in used if axis not in merged(_listed(result)))


def first_index(axes: Axes, size: int, dtype: Any) -> Array:
    """Inside `on_each_shard`: where this shard's `size` elements start."""
    return lax.axis_index(axes).astype(dtype) * size


def local_shape(shape: Sequence[int], spec: jax.P) -> tuple[int, ...]:
    sizes = jax.sharding.get_abstract_mesh().shape
    pairs = itertools.zip_longest(shape, _listed(spec))
    return tuple(
        size // math.prod(sizes[axis] for axis in mesh_axes or ()) for size, mesh_axes in pairs
    )


def on_each_shard(
    function: Callable[[Any], list[Array]], operands: Any, specs: Any, results: Sequence[jax.P]
) -> list[Array]:
    tree: Any
    leaves, tree = jax.tree.flatten(operands)
    specs = tree.flatten_up_to(specs)
    # An empty operand is made on each shard: XLA may crash on dividing one.
    passed = [leaf if leaf.size != 0 else None for leaf in leaves]

    def on_one_shard(*parts: Array | None) -> list[Array]:
        each = zip(parts, leaves, specs, strict=True)
        return function(
            tree.unflatten(
                jnp.zeros(local_shape(whole.shape, spec), whole.dtype) if part is None else part
                for part, whole, spec in each
            )
        )

    automatic = frozenset(jax.sharding.get_abstract_mesh().auto_axes)
    options: Any = {"in_specs": tuple(specs), "out_specs": list(results), "axis_names": automatic}
    return jax.shard_map(on_one_shard, check_vma=False, **options)(*passed)
