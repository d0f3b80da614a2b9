"""Embedding lookups, with PyTorch's keywords."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.bags import Bags
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_offsets, check_range, checked
from jaxops._src.ops import reduction
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.lookup_gradients import look_up
from jaxops._src.ops.offsets import bounds_of, is_before_end, offset_dtype
from jaxops._src.ops.promoted_rows import promoted_rows
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side
from jaxops._src.primitives.rows.flatten import signed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """A call whose arguments are checked, and which lacks only its table."""

    body: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    arrays: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, table: Array) -> Array:
        return self.body(table, *self.arrays, **dict(self.options))


def as_table(op: str, table: Input) -> Array:
    array = validate.as_data(op, "table", table)
    validate.check_rank(op, "table", array, ["rows", "width"])
    return array


def checked_ids(op: str, indices: Checkable, table: Array) -> Checkable:
    return checked(functools.partial(check_range, op, "indices", 0, table.shape[0]), indices)


def _padding_row(op: str, padding_idx: int | None, table: Array) -> int | None:
    if padding_idx is None:
        return None
    size = table.shape[0]
    return validate.static_index(op, "padding_idx", padding_idx, size, f"a table of {size} rows")


def embedding(
    table: Input,
    indices: Input,
    *,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Looks up rows of a table, as `torch.nn.functional.embedding` does.

    Args:
        table: `[rows, width]`.
        indices: Integers in `[0, rows)`, of any shape. Any other is invalid, and its row is NaN.
        padding_idx: A row that is returned but gets no gradient. Negative counts from the end.
        scale_grad_by_freq: Divides a row's gradient by its count in `indices`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[*indices.shape, width]`, in the table's dtype.
    """
    caller = validate.make_caller("embedding", implementation)
    table = as_table(caller.op, table)
    options = {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}
    return plan_embedding(caller, table, indices, **options)(table)


def plan_embedding(
    caller: Caller, table: Array, indices: Input, *, padding_idx: Any, scale_grad_by_freq: Any
) -> Lookup:
    op = caller.op
    ids = checked_ids(op, validate.as_indices(op, "indices", indices), table)
    padding = _padding_row(op, padding_idx, table)
    by_frequency = validate.static_flag(op, "scale_grad_by_freq", scale_grad_by_freq)
    options = {"padding": padding, "by_frequency": by_frequency, "caller": caller}
    return Lookup(_embedding, (ids,), tuple(options.items()))


def _embedding_layout(table: Array, indices: Array, **_: Any) -> Layout:
    (rows, width), batch = axes_of(table), axes_of(indices)
    return spec_of(*batch, width), {"rows": rows, "width": width, "entries": merged(batch)}


@jitted(_embedding_layout)
def _embedding(
    table: Array, indices: Array, *, padding: int | None, by_frequency: bool, caller: Caller
) -> Array:
    shape = (indices.size, 1, table.shape[1])

    def lookup(table: Array, entries: Entries) -> Array:
        return rows.sum_rows(table, entries, shape, caller, strict=True)

    entries = Entries(Side(Addressing.INDICES, (indices.ravel(),)), BY_POSITION)
    out = look_up(
        lookup, table[:, None], entries, caller, by_frequency=by_frequency, frozen_row=padding
    )
    return out.reshape(*indices.shape, table.shape[1])


def _unpack(op: str, bags: Bags, offsets: Any, weights: Any) -> tuple[Any, Any, Any]:
    if offsets is not None:
        raise ValueError(f"{op}: offsets must be None when indices is a Bags, which has its own")
    if weights is not None and bags.weights is not None:
        raise ValueError(f"{op}: per_sample_weights must be None when the Bags has weights")
    return bags.indices, bags.offsets, bags.weights if weights is None else weights


def _checked_layout(
    op: str, table: Array, ids: Checkable, offsets: Any, include_last_offset: bool, is_packed: bool
) -> tuple[Checkable, Checkable | None]:
    if offsets is None:
        if ids.ndim == 0 or include_last_offset:
            raise ValueError(
                f"{op}: without offsets, indices must be [..., bag length] and include_last_offset "
                f"false, got shape {ids.shape} and {include_last_offset}"
            )
        return checked_ids(op, ids, table), None
    offsets = validate.as_indices(op, "offsets", offsets)
    if is_packed and ids.ndim == 2:
        validate.check_rank(op, "offsets", offsets, ["shards", "bags + 1"])
        shape = (ids.shape[0], offsets.shape[1])
        validate.check_shape(op, "offsets", offsets, shape, "a row for each shard of indices")
    else:
        validate.check_rank(op, "indices, when there are offsets,", ids, ["ids"])
        validate.check_rank(op, "offsets", offsets, ["bags + 1" if include_last_offset else "bags"])
    if include_last_offset and offsets.shape[-1] == 0:
        raise ValueError(f"{op}: offsets must not be empty when include_last_offset is true")
    offsets = checked(functools.partial(check_offsets, op, ids.shape[-1]), offsets)
    if not include_last_offset:
        return checked_ids(op, ids, table), offsets

    def check_used_ids(ids: np.ndarray, offsets: np.ndarray) -> None:
        is_used = np.arange(ids.shape[-1]) < offsets[..., -1:]
        check_range(op, "indices", 0, table.shape[0], ids, is_used)

    return checked(check_used_ids, ids, offsets), offsets


def embedding_bag(
    table: Input,
    indices: Input | Bags,
    offsets: Input | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Input | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Reduces bags of a table's rows, as `torch.nn.functional.embedding_bag` does.

    An empty bag is 0. Max and min propagate NaN, and of tied entries the first gets the gradient.

    Args:
        table: `[rows, width]`.
        indices: `[N]` with `offsets`; `[..., L]` without, for bags of length L; or a `Bags`. An
            index outside `[0, rows)` is invalid, and its bag is NaN.
        offsets: Where each bag starts in `indices`. Offsets that do not start at 0, decrease or
            pass N are invalid, and all bags are NaN.
        mode: `"sum"`, `"mean"`, `"max"` or `"min"`.
        per_sample_weights: Shaped as `indices`, for sum and mean. A mean divides by the count.
        include_last_offset: The last offset ends the last bag, and later indices are padding.
        padding_idx: An index that is skipped and not counted. Negative counts from the end.
        scale_grad_by_freq: Divides a row's gradient by its count in the call, for sum and mean.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[bags, width]`, or `[..., width]` without offsets, in the table's dtype. Sums of
        integers widen as in `jnp.sum`, and 8-bit floats with float weights give float32.
    """
    caller = validate.make_caller("embedding_bag", implementation)
    table = as_table(caller.op, table)
    return plan_embedding_bag(
        caller,
        table,
        indices,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
    )(table)


def plan_embedding_bag(
    caller: Caller,
    table: Any,
    indices: Any,
    offsets: Input | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Input | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Lookup:
    op, weights = caller.op, per_sample_weights
    by_frequency = validate.static_flag(op, "scale_grad_by_freq", scale_grad_by_freq)
    include_last_offset = validate.static_flag(op, "include_last_offset", include_last_offset)
    if is_packed := isinstance(indices, Bags):
        indices, offsets, weights = _unpack(op, indices, offsets, weights)
        include_last_offset = True
    reduction.check_mode(
        op,
        mode,
        table,
        per_sample_weights=weights is not None,
        scale_grad_by_freq=by_frequency,
    )
    ids = validate.as_indices(op, "indices", indices)
    if weights is not None:
        weights = validate.as_data(op, "per_sample_weights", weights)
        validate.check_shape(op, "per_sample_weights", weights, ids.shape, "like indices")
    ids, bounds = _checked_layout(op, table, ids, offsets, include_last_offset, is_packed)
    options = {
        "mode": mode,
        "include_last_offset": include_last_offset,
        "padding": _padding_row(op, padding_idx, table),
        "by_frequency": by_frequency,
        "caller": caller,
    }
    return Lookup(_embedding_bag, (ids, bounds, weights), tuple(options.items()))


def unchecked_bags(
    table: Array,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    mode: str,
    padding: int | None,
    caller: Caller,
) -> Array:
    """`embedding_bag` without its checks, which would refuse the ids that are -1."""
    return _embedding_bag(
        table,
        ids,
        offsets,
        weights,
        mode=mode,
        include_last_offset=False,
        padding=padding,
        by_frequency=False,
        caller=caller,
    )


def used_ids(bags: Lookup) -> Array:
    """With -1 for the padding past a last offset."""
    ids, offsets, _ = bags.arrays
    if not dict(bags.options)["include_last_offset"]:
        return jnp.asarray(ids)
    return _without_padding(ids, offsets)


@jitted(lambda ids, _: (spec_of(*axes_of(ids)), {}))
def _without_padding(ids: Array, offsets: Array) -> Array:
    return jnp.where(is_before_end(ids, bounds_of(offsets, ids.shape[-1], True)), signed(ids), -1)


def _bag_sizes(source: Side, target: Side, caller: Caller) -> Array:
    """Without the padding index."""
    (ids,), (offsets,), padding = source.index, target.index, source.skip
    if padding is None or (isinstance(padding, int) and padding > jnp.iinfo(ids.dtype).max):
        return jnp.diff(offsets) if target.run is None else jnp.full(offsets.size - 1, target.run)
    is_counted = ids != jnp.asarray(padding, ids.dtype)
    return reduction.count_per_target(is_counted, target, offsets.shape[-1] - 1, caller)


def bags_layout(table: Array, indices: Array, offsets: Array | None, *_: Any, **__: Any) -> Layout:
    (rows, width), batch = axes_of(table), axes_of(indices)[:-1]
    fields: dict[str, Any] = {"rows": rows, "width": width}
    if offsets is None:
        return spec_of(*batch, width), fields | {"entries": merged(batch)}
    return spec_of(merged(batch), width), fields | {"batch": tuple(batch)}


@jitted(bags_layout)
def _embedding_bag(
    table: Array,
    indices: Array,
    offsets: Array | None,
    weights: Array | None,
    *,
    mode: str,
    include_last_offset: bool,
    padding: int | None,
    by_frequency: bool,
    caller: Caller,
) -> Array:
    dtype = reduction.result_dtype(caller.op, table, weights, mode)
    if weights is not None:
        weights = weights.astype(accumulation_dtype(dtype))
    if offsets is None:
        ids, (*bag_shape, run) = indices.ravel(), indices.shape
        bounds = jnp.arange(math.prod(bag_shape) + 1, dtype=offset_dtype(ids.size)) * run
    else:
        ids, run = indices, None
        bounds = bounds_of(offsets, ids.shape[-1], include_last_offset)
        bag_shape = [math.prod(ids.shape[:-1]) * (bounds.shape[-1] - 1)]
    shards, bags = ids.shape[:-1], bounds.shape[-1] - 1

    source = Side(Addressing.INDICES, (ids,), skip=padding)
    target = Side(Addressing.OFFSETS, (bounds,), run=run)
    if mode == "mean":
        target = reduction.divided_by(target, _bag_sizes(source, target, caller), dtype)

    def lookup(table: Array, entries: Entries) -> Array:
        table = lax.expand_dims(table, range(len(shards)))
        table, source = promoted_rows(table, entries.source, dtype, caller)
        entries = entries._replace(source=source)
        return reduction.reduce_rows(table, entries, bags, mode, caller, strict=True)

    entries = Entries(source, target, None if weights is None else weights.reshape(*ids.shape, 1))
    out = look_up(lookup, table[:, None], entries, caller, by_frequency=by_frequency)
    return out.reshape(*bag_shape, table.shape[1])
