"""Reductions by segment id. Ids behave as in `jax.ops.segment_sum`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, extreme_value, inexact_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_promise, check_range, checked
from jaxops._src.ops import reduction
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side


def _as_rows_of(op: str, name: str, value: Input) -> Array:
    array = validate.as_data(op, name, value)
    if array.ndim == 0:
        raise ValueError(f"{op}: {name} must have at least one axis, got a scalar")
    return array


def _prepare(
    op: str, name: str, data: Input, segment_ids: Input, num_segments: int | None, is_sorted: bool
) -> tuple[Array, Checkable, int]:
    data = _as_rows_of(op, name, data)
    ids = validate.as_indices(op, "segment_ids", segment_ids)
    validate.check_shape(op, "segment_ids", ids, data.shape[:1], f"an id for each row of {name}")
    if num_segments is None:
        if isinstance(ids, jax.core.Tracer):
            raise ValueError(
                f"{op}: num_segments is needed when segment_ids is traced, as under jit or vmap"
            )
        num_segments = max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0
    num_segments = validate.static_size(op, "num_segments", num_segments)
    if validate.static_flag(op, "indices_are_sorted", is_sorted):
        ids = check_promise(op, "segment_ids", ids)
    return data, ids, num_segments


def _side(ids: Array, is_sorted: bool) -> Side:
    return Side(Addressing.SORTED_INDICES if is_sorted else Addressing.INDICES, (ids,))


def _flat_rows(x: Array) -> Array:
    return x.reshape(x.shape[0], 1, math.prod(x.shape[1:]))


def _reduce_layout(
    x: Array, sources: Array | None, targets: Array, weights: Array | None, *_: Any, **__: Any
) -> Layout:
    first, *later = axes_of(x)
    entries = axes_of(targets)[0] or (first if sources is None else axes_of(sources)[0])
    heads = int(weights is not None and weights.ndim == 2)
    split = {"entries": entries, "heads": merged(later[:heads]), "width": merged(later[heads:])}
    return spec_of((), *later), split


@jitted(_reduce_layout)
def _reduce(
    x: Array,
    sources: Array | None,
    targets: Array,
    weights: Array | None,
    fill: Array | None,
    *,
    segments: int,
    is_sorted: bool,
    mode: str,
    caller: Caller,
) -> Array:
    given, (x, weights) = x, reduction.promote(caller.op, x, weights, mode)
    caller = caller if sources is None else reduction.reading(given, x, caller)
    source = BY_POSITION if sources is None else _side(sources, False)
    target = _side(targets, is_sorted)
    if mode == "mean":
        counts = reduction.count_per_target(jnp.ones(targets.size, bool), target, segments, caller)
        target = reduction.divided_by(target, counts, x.dtype)
    has_heads = weights is not None and weights.ndim == 2
    entries = Entries(source, target, weights if weights is None or has_heads else weights[:, None])
    flat = x if has_heads else _flat_rows(x)
    strict = sources is not None
    out = reduction.reduce_rows(flat, entries, segments, mode, caller, fill=fill, strict=strict)
    return out.reshape(segments, *x.shape[1:])


def _segment(
    mode: str,
    data: Input,
    segment_ids: Input,
    num_segments: int | None,
    is_sorted: bool,
    implementation: Implementation,
    fill_value: Any = None,
) -> Array:
    caller = validate.make_caller(op := f"segment_{mode}", implementation)
    data, ids, segments = _prepare(op, "data", data, segment_ids, num_segments, is_sorted)
    reduction.check_mode(op, mode, data)
    fill = None
    if fill_value is not None:
        fill = validate.as_fill(op, fill_value, data.dtype)
    elif mode in reduction.EXTREMA:
        fill = extreme_value(data.dtype, highest=mode == "min")
    return _reduce(
        data,
        None,
        ids,
        None,
        fill,
        segments=segments,
        is_sorted=bool(is_sorted),
        mode=mode,
        caller=caller,
    )


def segment_sum(
    data: Input,
    segment_ids: Input,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Sums the rows of `data` that share an id. An empty segment is 0.

    Args:
        data: `[N, ...]`.
        segment_ids: `[N]`. An id outside `[0, num_segments)`, negative included, is dropped.
        num_segments: By default the largest id plus one; needed when the ids are traced.
        indices_are_sorted: Promises that the ids do not decrease. Pad with `num_segments`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[num_segments, ...]`, in the dtype of `data`. Integers widen as in `jnp.sum`.
    """
    return _segment("sum", data, segment_ids, num_segments, indices_are_sorted, implementation)


def segment_mean(
    data: Input,
    segment_ids: Input,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """As `segment_sum`, divided by each segment's count. Integers give floats."""
    return _segment("mean", data, segment_ids, num_segments, indices_are_sorted, implementation)


def segment_max(
    data: Input,
    segment_ids: Input,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    fill_value: jax.typing.ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """As `segment_sum`, for the maximum.

    An empty segment is `fill_value`, by default the dtype's lowest value. NaN propagates, and of
    tied entries the first gets the gradient.
    """
    return _segment(
        "max", data, segment_ids, num_segments, indices_are_sorted, implementation, fill_value
    )


def segment_min(
    data: Input,
    segment_ids: Input,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    fill_value: jax.typing.ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """As `segment_max`, for the minimum. By default an empty segment is the highest value."""
    return _segment(
        "min", data, segment_ids, num_segments, indices_are_sorted, implementation, fill_value
    )


def segment_softmax(
    logits: Input,
    segment_ids: Input,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The softmax over the rows of `logits` that share an id, in the shape of `logits`.

    A dropped row is 0, and so is a segment that is all `-inf`. The arguments are those of
    `segment_sum`.
    """
    caller = validate.make_caller(op := "segment_softmax", implementation)
    logits, ids, segments = _prepare(
        op, "logits", logits, segment_ids, num_segments, indices_are_sorted
    )
    if jnp.iscomplexobj(logits):
        raise TypeError(f"{op}: logits must be real, got dtype {logits.dtype}")
    return _segment_softmax(
        logits, ids, segments=segments, is_sorted=bool(indices_are_sorted), caller=caller
    )


def _softmax_layout(logits: Array, ids: Array, **_: Any) -> Layout:
    return spec_of(*axes_of(logits)), _reduce_layout(logits, None, ids, None)[1]


@jitted(_softmax_layout)
def _segment_softmax(
    logits: Array, ids: Array, *, segments: int, is_sorted: bool, caller: Caller
) -> Array:
    dtype = inexact_dtype(logits.dtype)
    wide = _flat_rows(logits).astype(accumulation_dtype(dtype))
    out = _softmax(wide, Entries(BY_POSITION, _side(ids, is_sorted)), segments, caller)
    return out.astype(dtype).reshape(logits.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _softmax(logits: Array, entries: Entries, segments: int, caller: Caller) -> Array:
    def spread(per_segment: Array) -> Array:
        # XLA's gather fuses with the arithmetic around it, and is as reproducible as ours.
        fused = dataclasses.replace(caller, implementation="xla")
        return rows.sum_rows(per_segment, entries.transposed(), logits.shape, fused)

    largest = reduction.reduce_rows(logits, entries, segments, "max", caller)
    powers = jnp.exp(logits - spread(jnp.where(largest == -np.inf, 0, largest)))
    totals = spread(reduction.reduce_rows(powers, entries, segments, "sum", caller))
    # The total of a dropped row is 0 too.
    return jnp.where(totals == 0, 0, powers) / jnp.where(totals == 0, 1, totals)


@_softmax.defjvp
def _(segments: int, caller: Caller, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # dy = y * dx - y * (the sum of y * dx over the segment)
    (logits, entries), (tangent, _) = primals, tangents
    out = _softmax(logits, entries, segments, caller)
    weighted = jnp.where(out == 0, 0, out * tangent)
    totals = reduction.reduce_rows(weighted, entries, segments, "sum", caller)
    return out, weighted - out * rows.sum_rows(totals, entries.transposed(), out.shape, caller)


def gather_reduce(
    x: Input,
    sources: Input,
    targets: Input,
    num_segments: int,
    *,
    weights: Input | None = None,
    mode: str = "sum",
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Reduces `weights[e] * x[sources[e]]` into row `targets[e]`, without the per-edge array.

    Args:
        x: `[nodes, ...]`.
        sources: `[E]`. One outside `[0, nodes)` on a kept edge is invalid, and its target is NaN.
        targets: `[E]`. An edge whose target is outside `[0, num_segments)` is dropped, unread.
        num_segments: The number of rows of the result.
        weights: `[E]`, or `[E, heads]` for `x` of `[nodes, heads, width]`, for sum and mean.
        mode: `"sum"`, `"mean"`, `"max"` or `"min"`.
        indices_are_sorted: Promises that `targets` does not decrease. Pad with `num_segments`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[num_segments, ...]`, in the dtype of `x`. A row without edges is 0. Sums of integers
        widen as in `jnp.sum`.
    """
    caller = validate.make_caller(op := "gather_reduce", implementation)
    x = _as_rows_of(op, "x", x)
    reduction.check_mode(op, mode, x, weights=weights is not None)
    segments = validate.static_size(op, "num_segments", num_segments)
    sources = validate.as_indices(op, "sources", sources)
    targets = validate.as_indices(op, "targets", targets)
    validate.check_rank(op, "sources", sources, ["edges"])
    validate.check_shape(op, "targets", targets, sources.shape, "like sources")
    if weights is not None:
        weights = validate.as_data(op, "weights", weights)
        heads = x.shape[1:2] if x.ndim == 3 and weights.ndim == 2 else ()
        why = "that is [edges], or [edges, heads] for x of [nodes, heads, width]"
        validate.check_shape(op, "weights", weights, sources.shape + heads, why)

    def check_kept_sources(sources: np.ndarray, targets: np.ndarray) -> None:
        if not jax.export.is_symbolic_dim(segments):
            check_range(
                op, "sources", 0, x.shape[0], sources, (targets >= 0) & (targets < segments)
            )

    if validate.static_flag(op, "indices_are_sorted", indices_are_sorted):
        targets = check_promise(op, "targets", targets)
    return _reduce(
        x,
        checked(check_kept_sources, sources, targets),
        targets,
        weights,
        None,
        segments=segments,
        is_sorted=bool(indices_are_sorted),
        mode=mode,
        caller=caller,
    )
