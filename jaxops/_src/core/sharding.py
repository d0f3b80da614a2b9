"""How an op's work is divided on a mesh.

On explicit axes, an op reads its arguments' types and notes them in a `Split`. Its body then runs
with the mesh's axes made automatic, so XLA partitions all but the primitives. Those lower to a
`shard_map` that follows the `Split`. No result depends on it: a poor one only costs communication.
On Auto axes, auto_axes.py finds the `Split`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Axes = tuple[str, ...]  # of the mesh, that divide one axis of an array

NO_MESH = jax.sharding.AbstractMesh((), ())


def mesh_of(tree: Any) -> jax.sharding.AbstractMesh:
    """The current mesh, or else that of the arrays. It may be empty."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def device_count(avals: Iterable[Any]) -> int:
    """Among how many devices XLA may split a call on these."""
    current, meshes = jax.sharding.get_abstract_mesh(), [aval.sharding.mesh for aval in avals]
    counts = (
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in (meshes if current.empty else [current])
    )
    return max(counts, default=1)


def is_divided(avals: Iterable[Any]) -> bool:
    return device_count(avals) > 1


def share_of(batch: int, avals: Iterable[Any]) -> int:
    """How much of a batch a device has, if the mesh divides it as finely as it can."""
    return batch // math.gcd(batch, device_count(avals))


def axes_of(array: Any) -> list[Axes]:
    """The explicit ones, for each axis of `array`."""
    return listed(jax.typeof(array).sharding.spec)


def listed(spec: jax.P, rank: int = 0) -> list[Axes]:
    """For at least `rank` axes."""
    given = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec.partitions]
    return given + [()] * (rank - len(given))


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

    def local_shape(self, shape: Sequence[int], spec: jax.P) -> tuple[int, ...]:
        pairs = zip(shape, listed(spec, len(shape)), strict=True)
        return tuple(size // self.devices(axes) for size, axes in pairs)


class OnShards(NamedTuple):
    """A call as each device runs it."""

    function: Callable[[Any], list[Array]]  # of one shard's operands; it may use collectives
    specs: Any  # a pytree like the operands
    results: Sequence[jax.P]

    def operand_specs(self, operands: Any) -> list[jax.P]:
        """One for each leaf."""
        structure: Any = jax.tree.structure(operands)
        return structure.flatten_up_to(self.specs)


def summed_axes(operands: Any, result: jax.P) -> Axes:
    """Those that divide the operands' specs and not the result: each shard has a part of it."""
    used = dict.fromkeys(merged(merged(listed(spec)) for spec in jax.tree.leaves(operands)))
    return tuple(axis for axis in used if axis not in merged(listed(result)))


def first_index(axes: Axes, size: int, dtype: Any) -> Array:
    """On a shard: where this shard's `size` elements start."""
    return lax.axis_index(axes).astype(dtype) * size


def on_each_shard(plan: OnShards, operands: Any, split: Split) -> list[Array]:
    tree: Any
    leaves, tree = jax.tree.flatten(operands)
    specs = plan.operand_specs(operands)
    # An empty operand is made on each shard: XLA may crash on dividing one.
    passed = [leaf if leaf.size != 0 else None for leaf in leaves]

    def on_one_shard(*parts: Array | None) -> list[Array]:
        each = zip(parts, leaves, specs, strict=True)
        return plan.function(
            tree.unflatten(
                jnp.zeros(split.local_shape(whole.shape, spec), whole.dtype)
                if part is None
                else part
                for part, whole, spec in each
            )
        )

    automatic = frozenset(jax.sharding.get_abstract_mesh().auto_axes)
    options: Any = {
        "in_specs": tuple(specs),
        "out_specs": list(plan.results),
        "axis_names": automatic,
    }
    return jax.shard_map(on_one_shard, check_vma=False, **options)(*passed)
