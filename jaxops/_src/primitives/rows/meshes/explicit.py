"""The row primitives on shards: each device runs its own part, and then they combine."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import (
    INT32_MAX,
    accumulation_dtype,
    extreme_value,
    invalid_value,
    is_inexact,
)
from jaxops._src.core.sharding import (
    Axes,
    OnShards,
    Split,
    first_index,
    summed_axes,
)
from jaxops._src.primitives.rows.entries import (
    Addressing,
    DotOperands,
    Entries,
    MapOperands,
    Operation,
)
from jaxops._src.primitives.rows.flatten import Shape, count_entries
from jaxops._src.primitives.rows.meshes.division import Division
from jaxops._src.primitives.rows.meshes.ordered_bits import from_keys, to_keys

# (operands, shape=, operation=, strict=, keep_winners=): a map on one device.
LocalMap = Callable[..., list[Array]]


def _count_per_row(
    run: LocalMap, operands: MapOperands, shape: Shape, strict: bool = False
) -> Array:
    """[..., 1, 1], in float32. It is NaN for a target that is invalid."""
    x, entries, _, _ = operands
    source = dataclasses.replace(entries.source, divisors=None)
    target = dataclasses.replace(entries.target, divisors=None)
    ones = MapOperands(
        jnp.ones((*x.shape[:-2], 1, 1), np.float32), Entries(source, target, keep=entries.keep)
    )
    return run(ones, shape=(*shape[:-2], 1, 1), operation=Operation.SUM, strict=strict)[0]


def overwrite_by_sums(
    run: LocalMap, operands: MapOperands, shape: Shape, combine: Callable[[Array], Array]
) -> Array:
    """No two entries have one target, so a row's sum is its new value. Sums can be divided."""
    x, entries, base, _ = operands
    assert base is not None
    # As integers, so that every bit survives.
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    bits = np.dtype(f"int{8 * x.dtype.itemsize}") if is_float else x.dtype
    wide = np.int32 if is_float and bits.itemsize < 4 else accumulation_dtype(bits)
    summands = MapOperands(x.view(bits).astype(wide), entries)
    (written,) = run(summands, shape=shape, operation=Operation.SUM, strict=False)
    is_written = combine(_count_per_row(run, operands, shape)) > 0
    return jnp.where(is_written, combine(written).astype(bits).view(x.dtype), base)


def _combine_extrema(axes: Axes, is_min: bool, local: Array, *winners: Array) -> list[Array]:
    """NaN beats every number, and of equal entries the first wins, whichever shard it is on."""
    across_shards = lax.pmin if is_min else lax.pmax
    best = from_keys(across_shards(to_keys(local, is_min), axes), local.dtype)
    if not winners:
        return [best]
    is_best = (winners[0] >= 0) & ((local == best) | jnp.isnan(local))
    first = lax.pmin(jnp.where(is_best, winners[0], INT32_MAX), axes)
    return [best, jnp.where(first == INT32_MAX, -1, first)]


def are_few(entries: int, rows: int) -> bool:
    """Whether it costs much less to gather the entries than to add up arrays of all the rows."""
    spare = rows - 8 * entries
    return not isinstance(spare, int) or spare > 0


def has_few_updates(operands: MapOperands) -> bool:
    x, entries, base, _ = operands
    if base is None or entries.source.has_ids:
        return False
    rows = math.prod(base.shape[-2 - entries.target.row_axes : -2])
    return are_few(count_entries(entries, x.shape, base.shape), rows)


def map_on_shards(
    run: LocalMap,
    operands: MapOperands,
    split: Split,
    *,
    shape: Shape,
    operation: Operation,
    strict: bool,
    keep_winners: bool = False,
) -> OnShards:
    if has_few_updates(operands):
        split = dataclasses.replace(split, entries=())
    division = Division(split, operands.entries, operands.x.shape, shape)
    result = division.target.array_spec()
    fill_spec = jax.tree.map(lambda fill: split.spec(fill.shape), operands.fill)
    base_spec = None if operands.base is None else result
    specs = MapOperands(division.source.array_spec(), division.specs(), base_spec, fill_spec)  # type: ignore[arg-type]
    summed, shape = summed_axes(specs, result), split.local_shape(shape, result)
    dtype, wide = operands.x.dtype, accumulation_dtype(operands.x.dtype)
    is_extremum, is_min = operation >= Operation.MAX, operation is Operation.MIN

    def own_part(operands: MapOperands, operation: Operation) -> list[Array]:
        options = {"keep_winners": keep_winners} if is_extremum else {}
        out, *winners = run(operands, shape=shape, operation=operation, strict=strict, **options)
        if winners and division.entry_axes:
            first = first_index(division.entry_axes, division.local_entries, np.int32)
            winners = [jnp.where(winners[0] < 0, -1, winners[0] + first)]
        return [out, *winners]

    def total(x: Array, entries: Entries) -> Array:
        # Parts are not rounded, unless that would take a wide copy of a table.
        is_table = entries.source.has_ids and division.source.row_axes
        (part,) = own_part(MapOperands(x if is_table else x.astype(wide), entries), Operation.SUM)
        is_lookup = entries.target.addressing is Addressing.POSITION and summed == is_table
        if is_lookup and jnp.issubdtype(dtype, jnp.floating):
            # The other shards have zeros. To add those would lose a negative zero or a subnormal.
            return lax.pmax(part.view(f"uint{8 * dtype.itemsize}"), summed).view(dtype)
        return lax.psum(part.astype(wide), summed)

    def compute(operands: MapOperands) -> list[Array]:
        operands = operands._replace(entries=division.localised(operands.entries))
        x, entries, base, fill = operands
        if not summed:
            return own_part(operands, operation)
        if operation is Operation.OVERWRITE:
            return [overwrite_by_sums(run, operands, shape, lambda a: lax.psum(a, summed))]
        if base is not None:
            return [(base.astype(wide) + total(x, entries)).astype(dtype)]
        if is_extremum:
            rank = x.ndim - 2 - entries.source.row_axes
            identity = jnp.full((1,) * rank, extreme_value(dtype, highest=is_min))
            parts = own_part(MapOperands(x, entries, fill=identity), operation)
            out, *winners = _combine_extrema(summed, is_min, *parts)
        else:
            out, winners = total(x, entries), []
        out = out.astype(dtype)
        # Only a count tells which rows are empty on all shards, or invalid if there is no NaN.
        if is_extremum or fill is not None or (strict and not is_inexact(dtype)):
            counts = lax.psum(_count_per_row(run, operands, shape, strict), summed)
            fill = jnp.zeros((), dtype) if fill is None else fill
            out = jnp.where(counts == 0, jnp.expand_dims(fill, range(fill.ndim, out.ndim)), out)
            out = jnp.where(jnp.isnan(counts), invalid_value(dtype), out) if strict else out
        return [out, *winners]

    return OnShards(compute, specs, [result] * (1 + keep_winners))


def dot_on_shards(
    run: Callable[[DotOperands], list[Array]], operands: DotOperands, split: Split, shape: Shape
) -> OnShards:
    division = Division(split, operands.entries, operands.x.shape, operands.y.shape)
    specs: Any = (division.source.array_spec(), division.target.array_spec(), division.specs())
    result = division.weight_spec(shape)

    def compute(operands: DotOperands) -> list[Array]:
        part = run(operands._replace(entries=division.localised(operands.entries)))
        return lax.psum(part, summed_axes(specs, result))

    return OnShards(compute, DotOperands(*specs), [result])
