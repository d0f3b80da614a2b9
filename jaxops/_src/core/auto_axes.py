"""Kernels on Auto mesh axes, where XLA decides only while it compiles how arrays are divided.

A call lowers to

    custom_partitioning(operands, fallback(operands))

where `fallback` is a form that XLA partitions by itself. XLA calls back with the layout that it
chose. We read a `Split` off it, and answer with the code that explicit axes would run on a shard.
XLA then drops the fallback, which nothing reads. If the kernels cannot use the layout, we answer
with the fallback's results.

The fallback also tells calls apart in the key of JAX's persistent cache, which sees no callback.
"""

import dataclasses
import functools
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxops._src.core.sharding import NO_MESH, Axes, OnShards, Split, is_divided, listed, merged
from jaxops._src.core.version import __version__

# For each axis of an array, the mesh axes that divide it.
Layout = list[Axes]

_FIELDS = ("rows", "heads", "width", "entries")
_STABLE_KEY = "jax_remove_custom_partitioning_ptr_from_cache_key"


class _Names(Split):
    """Each of an engine's dimensions has a mesh axis of its own name, so specs name dimensions."""

    def dividing(self, axes: Axes, size: int) -> Axes:
        return () if size == 1 else axes


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that could run on shards."""

    operands: Any  # a pytree of shapes
    results: Sequence[ShapeDtypeStruct]
    on_shards: Callable[[Split], OnShards]
    # XLA's own form would gather whatever `on_shards` does.
    always_gathers: bool = False
    # Whether shards of this size are better off than with the fallback.
    gains: Callable[[Split], bool] = lambda _: True

    @functools.cached_property
    def arrays(self) -> list[ShapeDtypeStruct]:
        return [*jax.tree.leaves(self.operands), *self.results]

    @functools.cached_property
    def batch_names(self) -> tuple[str, ...]:
        return tuple(f"batch{i}" for i in range(max(array.ndim for array in self.arrays)))

    @functools.cached_property
    def dimensions(self) -> list[Layout]:
        """For each axis of each array, the name of its dimension, or none if it must stay whole."""
        names = (*_FIELDS, *self.batch_names)
        mesh = AbstractMesh((1,) * len(names), names)
        return self.layouts(self.split(mesh, {name: (name,) for name in names}, _Names))

    def split(self, mesh: AbstractMesh, axes: dict[str, Axes], kind: type[Split] = Split) -> Split:
        """`axes` has the mesh axes of some dimensions, by their names."""
        batch = tuple(axes.get(name, ()) for name in self.batch_names)
        return kind(mesh, batch=batch, **{name: axes.get(name, ()) for name in _FIELDS})

    def layouts(self, split: Split) -> list[Layout]:
        plan = self.on_shards(split)
        specs = [*plan.operand_specs(self.operands), *plan.results]
        return [listed(spec, array.ndim) for spec, array in zip(specs, self.arrays, strict=True)]

    def assumed_split(self, devices: int) -> Split:
        """That of data parallelism: all devices share the first batch axis that they divide."""
        mesh = AbstractMesh((devices,), ("devices",))
        for name in (*self.batch_names, "entries"):
            split = self.split(mesh, {name: ("devices",)})
            if any(map(merged, self.layouts(split))):
                return split
        return Split(mesh)


def _is_allowed() -> bool:
    """JAX's older partitioner does not read our rule for how shardings spread. And hosts that share
    a binary would each wait for it under another key."""
    is_shared = jax.config.values.get("jax_share_binary_between_hosts") and not _has_stable_key()
    return jax.config.values.get("jax_use_shardy_partitioner", True) and not is_shared


def _has_stable_key() -> bool:
    """By default, the key of a compiled program has the address of its callback."""
    return jax.config.values.get(_STABLE_KEY, True)


@functools.cache
def _note_cache_misses() -> None:
    logging.getLogger("jaxops").warning(
        "jaxops: JAX's persistent cache finds programs with kernels on Auto mesh axes only if %s "
        "is set.",
        _STABLE_KEY,
    )


def is_out_of_reach(avals: Sequence[ShapedArray]) -> bool:
    """Whether a call on these is on Auto axes, and yet cannot learn its layout."""
    is_in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return is_divided(avals) and (is_in_shard_map or not _is_allowed())


def devices_for(ctx: mlir.LoweringRuleContext) -> list[jax.Device]:
    """As many as the program has, or none if XLA cannot call back.

    JAX names the program's devices only to its own primitives. A layout numbers them by their place
    in that list, so any list of its length serves.
    """
    module = ctx.module_context
    context = module.axis_context
    is_for_export = module.lowering_parameters.for_export
    if isinstance(context, mlir.SPMDAxisContext) or is_for_export or not _is_allowed():
        return []
    devices = module.backend.devices() if module.backend else jax.devices()
    return devices[: context.num_devices] if len(devices) >= context.num_devices else []


def with_devices(
    ctx: mlir.LoweringRuleContext, devices: Sequence[jax.Device]
) -> mlir.LoweringRuleContext:
    """The context in which `run` can be lowered."""
    context = ctx.module_context.axis_context
    assert not isinstance(context, mlir.SPMDAxisContext)
    named = dataclasses.replace(context, device_assignment=tuple(devices))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=named))


def run(
    call: Call, operands: Any, fallback: list[Array], devices: Sequence[jax.Device]
) -> list[Array]:
    """`call` on each shard, or `fallback` if XLA divides the arrays in a way that it cannot use."""
    if any(array.size == 0 for array in call.arrays):  # XLA may crash on dividing one.
        return fallback
    if jax.config.values.get("jax_compilation_cache_dir") and not _has_stable_key():
        _note_cache_misses()

    def keep_fallback(leaves: list[Array], fallback: list[Array], release: Array) -> list[Array]:
        return fallback

    def partition(
        _: Mesh, arguments: tuple[Any, ...], results: list[ShapeDtypeStruct]
    ) -> tuple[Mesh, Callable[..., list[Array]], list[Sharding], tuple[Any, ...]]:
        given, _, release = jax.tree.map(lambda array: array.sharding, arguments)
        found = _read_layouts([*arguments[0], *results], devices)
        split = found and _split_for(call, found.mesh.abstract_mesh, found.layouts)
        if not (found and split and call.gains(split)):
            kept = [result.sharding for result in results]
            return Mesh(np.array(devices), "devices"), keep_fallback, kept, (given, kept, release)
        plan = call.on_shards(split)

        def on_one_shard(leaves: list[Array], *_: object) -> list[Array]:
            shard = jax.tree.unflatten(jax.tree.structure(call.operands), leaves)
            with jax.enable_x64(True), jax.sharding.use_abstract_mesh(NO_MESH):
                return list(plan.function(shard))

        specs = plan.operand_specs(call.operands), list(plan.results)
        of_operands, of_results = jax.tree.map(functools.partial(NamedSharding, found.mesh), specs)
        return found.mesh, on_one_shard, of_results, (of_operands, of_results, release)

    divided = custom_partitioning(keep_fallback)
    divided.def_partition(partition, decode_shardings=False, sharding_rule=_sharding_rule(call))
    # For the persistent cache, since another release may answer with other code.
    release = np.uint32(zlib.crc32(__version__.encode()))
    return divided(jax.tree.leaves(operands), list(fallback), release)


def _sharding_rule(call: Call) -> SdyShardingRule:
    """Axes with one name are divided alike, and each result as the fallback's."""
    others = (f"other{i}" for i in itertools.count())
    mappings = [
        ArrayMapping(*(names[0] if names else next(others) for names in layout))
        for layout in call.dimensions
    ]
    return SdyShardingRule((*mappings, ArrayMapping()), tuple(mappings[-len(call.results) :]))


def _split_for(call: Call, mesh: AbstractMesh, given: Sequence[Layout]) -> Split | None:
    """The one that moves least: a larger array has the first say on what a mesh axis divides.

    None if some devices would repeat work that XLA can share out, or the largest array would move.
    """
    sizes = [array.size * array.dtype.itemsize for array in call.arrays]
    axes: dict[str, Axes] = {}
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        for names, mesh_axes in zip(call.dimensions[i], given[i], strict=True):
            if names and mesh_axes and set(mesh_axes).isdisjoint(merged(axes.values())):
                axes.setdefault(names[0], mesh_axes)
    split = call.split(mesh, axes)
    taken = call.layouts(split)
    count = len(sizes) - len(call.results)
    if call.always_gathers:  # Only a table that it gives must stay divided.
        of_results = (itertools.chain(*one[count:]) for one in (call.dimensions, taken, given))
        axes_of_results = zip(*of_results, strict=True)
        is_kept = all(_refines([new], [old]) for name, new, old in axes_of_results if name)
        return split if is_kept else None

    is_shared_out = _used(given[:count]) <= _used(taken)
    staying = itertools.compress(sizes, map(_refines, taken, given))
    return split if is_shared_out and max(staying, default=0) == max(sizes) else None


def _used(layouts: Sequence[Layout]) -> set[str]:
    return set(merged(map(merged, layouts)))


def _refines(new: Layout, old: Layout) -> bool:
    """Whether each device already has its part in the new layout."""
    return all(axes[: len(before)] == before for axes, before in zip(new, old, strict=True))


class _Layouts(NamedTuple):
    mesh: Mesh
    layouts: list[Layout]


def _read_layouts(
    arrays: Sequence[ShapeDtypeStruct], devices: Sequence[jax.Device]
) -> _Layouts | None:
    """On a mesh whose axes have prime sizes, since a reshape may divide an axis of the user's."""
    blocks = [_blocks_of(array, devices) for array in arrays]
    for sizes in _factorizations(len(devices)):
        names = tuple(f"axis{i}" for i in range(len(sizes)))
        layouts = [
            [_axes_that_number(along.reshape(sizes), names) for along in array] for array in blocks
        ]
        if not any(None in layout for layout in layouts):
            return _Layouts(Mesh(np.reshape(devices, sizes), names), layouts)  # type: ignore[arg-type]
    return None


def _blocks_of(array: ShapeDtypeStruct, devices: Sequence[jax.Device]) -> list[np.ndarray]:
    """For each axis, the number of the block that each device has."""
    slices = array.sharding.devices_indices_map((len(devices),) * array.ndim)
    starts = ([slices[device][axis].start or 0 for device in devices] for axis in range(array.ndim))
    return [np.unique(along, return_inverse=True)[1] for along in starts]


def _axes_that_number(blocks: np.ndarray, names: Axes) -> Axes | None:
    """The mesh axes whose indices are the digits of `blocks`, the highest first."""
    strides = [int(np.take(blocks, 1, axis).flat[0]) for axis in range(blocks.ndim)]
    axes = sorted((i for i, stride in enumerate(strides) if stride), key=lambda i: -strides[i])
    numbers = np.zeros_like(blocks)
    for axis in axes:
        numbers = numbers * blocks.shape[axis] + np.indices(blocks.shape)[axis]
    return tuple(names[axis] for axis in axes) if np.array_equal(numbers, blocks) else None


def _factorizations(count: int) -> Iterator[tuple[int, ...]]:
    """Into primes, in every order: 12 gives (2, 2, 3), (2, 3, 2) and (3, 2, 2)."""
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % n for n in range(2, math.isqrt(prime) + 1)):
            yield from ((prime, *rest) for rest in _factorizations(count // prime))
