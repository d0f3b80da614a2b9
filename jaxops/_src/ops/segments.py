"""Reductions by segment id. Ids behave as in `jax.ops.segment_sum`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, extreme_value, inexact_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops import reduction
from jaxops._src.ops.groups import Ids, as_targets
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives.rows import BY_POSITION, Entries, Side, softmax
from jaxops._src.primitives.rows.flatten import is_in_range


def _prepare(
    op: str, name: str, data: Input, segment_ids: Ids, num_segments: int | None, is_sorted: bool
) -> tuple[Array, Side, int]:
    data = reduction.as_rows_of(op, name, data)
    target, segments = as_targets(op, "segment_ids", segment_ids, num_segments, is_sorted)
    why = f"an id for each row of {name}"
    validate.check_shape(op, "segment_ids", target.index[0], data.shape[:1], why)
    return data, target, segments


def _flat_rows(x: Array) -> Array:
    return x.reshape(x.shape[0], 1, math.prod(x.shape[1:]))


def _layout(data: Array, target: Side, *_: Any, **__: Any) -> Layout:
    first, *later = axes_of(data)
    split = {"entries": axes_of(target.index[0])[0] or first, "width": merged(later)}
    return spec_of((), *later), split


@jitted(_layout)
def _reduce(
    data: Array, target: Side, fill: Array | None, *, segments: int, mode: str, caller: Caller
) -> Array:
    data = data.astype(reduction.result_dtype(caller.op, data, None, mode))
    if mode == "mean":
        target = reduction.divided_by(target, reduction.count(target, segments, caller), data.dtype)
    entries = Entries(BY_POSITION, target)
    out = reduction.reduce_rows(_flat_rows(data), entries, segments, mode, caller, fill=fill)
    return out.reshape(segments, *data.shape[1:])


def _segment(
    mode: str,
    data: Input,
    segment_ids: Ids,
    num_segments: int | None,
    is_sorted: bool,
    implementation: Implementation,
    fill_value: Any = None,
) -> Array:
    caller = validate.make_caller(op := f"segment_{mode}", implementation)
    data, target, segments = _prepare(op, "data", data, segment_ids, num_segments, is_sorted)
    reduction.check_mode(op, mode, data)
    fill = None
    if fill_value is not None:
        fill = validate.as_fill(op, fill_value, data.dtype)
    elif mode in reduction.EXTREMA:
        fill = extreme_value(data.dtype, highest=mode == "min")
    return _reduce(data, target, fill, segments=segments, mode=mode, caller=caller)


def segment_sum(
    data: Input,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Sums the rows of `data` that share an id. An empty segment is 0.

    Args:
        data: `[N, ...]`.
        segment_ids: `[N]`, or `Groups`. An id outside `[0, num_segments)`, negative included, is
            dropped.
        num_segments: By default the largest id plus one; needed when plain ids are traced.
        indices_are_sorted: Promises that the ids do not decrease. Pad with `num_segments`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[num_segments, ...]`, in the dtype of `data`. Integers widen as in `jnp.sum`.
    """
    return _segment("sum", data, segment_ids, num_segments, indices_are_sorted, implementation)


def segment_mean(
    data: Input,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """As `segment_sum`, divided by each segment's count. Integers give floats."""
    return _segment("mean", data, segment_ids, num_segments, indices_are_sorted, implementation)


def segment_max(
    data: Input,
    segment_ids: Ids,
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
    segment_ids: Ids,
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
    segment_ids: Ids,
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
    logits, target, segments = _prepare_real(
        op, "logits", logits, segment_ids, num_segments, indices_are_sorted
    )
    return _segment_softmax(logits, target, segments=segments, caller=caller)


def _prepare_real(op: str, name: str, *arguments: Any) -> tuple[Array, Side, int]:
    data, target, segments = _prepare(op, name, *arguments)
    if jnp.iscomplexobj(data):
        raise TypeError(f"{op}: {name} must be real, got dtype {data.dtype}")
    return data, target, segments


def _wide_rows(x: Array) -> Array:
    return _flat_rows(x).astype(accumulation_dtype(inexact_dtype(x.dtype)))


def _softmax_layout(logits: Array, target: Side, **_: Any) -> Layout:
    return spec_of(*axes_of(logits)), _layout(logits, target)[1]


@jitted(_softmax_layout)
def _segment_softmax(logits: Array, target: Side, *, segments: int, caller: Caller) -> Array:
    out = softmax.softmax(_wide_rows(logits), target, segments, caller)
    return out.astype(inexact_dtype(logits.dtype)).reshape(logits.shape)


def segment_logsumexp(
    data: Input,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`log(segment_sum(exp(data)))`, without overflow. The arguments are those of `segment_sum`.

    A segment that is empty or all `-inf` is `-inf`, and gives its entries no gradient.
    """
    caller = validate.make_caller(op := "segment_logsumexp", implementation)
    data, target, segments = _prepare_real(
        op, "data", data, segment_ids, num_segments, indices_are_sorted
    )
    return _segment_logsumexp(data, target, segments=segments, caller=caller)


@jitted(_layout)
def _segment_logsumexp(data: Array, target: Side, *, segments: int, caller: Caller) -> Array:
    out = softmax.logsumexp(_wide_rows(data), target, segments, caller)
    return out.astype(inexact_dtype(data.dtype)).reshape(segments, *data.shape[1:])


def segment_var(
    data: Input,
    segment_ids: Ids,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Each segment's sum of squares around its mean, over its count less `ddof`.

    It is 0 for a segment of no more than `ddof` entries. The other arguments are those of
    `segment_sum`.
    """
    caller = validate.make_caller(op := "segment_var", implementation)
    data, target, segments = _prepare(
        op, "data", data, segment_ids, num_segments, indices_are_sorted
    )
    ddof = validate.static_size(op, "ddof", ddof)
    return _segment_var(data, target, segments=segments, ddof=ddof, caller=caller)


@jitted(_layout)
def _segment_var(data: Array, target: Side, *, segments: int, ddof: int, caller: Caller) -> Array:
    wide, counts = _wide_rows(data), reduction.count(target, segments, caller)

    def mean(values: Array) -> Array:
        entries = Entries(BY_POSITION, reduction.divided_by(target, counts, values.dtype))
        return reduction.reduce_rows(values, entries, segments, "mean", caller)

    def square(values: Array) -> Array:
        return (values * values.conj()).real

    # var(x) = mean((x - c)^2) - mean(x - c)^2 for any c, which so needs no derivative. With the
    # rounded mean for c, the second term is tiny, and nothing cancels.
    centres = softmax.spread(mean(lax.stop_gradient(wide)), target, caller)
    is_kept = is_in_range(target, segments)[:, None, None]
    deviations = jnp.where(is_kept, wide - centres, 0)
    correction = square(mean(deviations))
    variance = mean(square(deviations)) - correction
    is_noise = variance <= 4 * jnp.finfo(variance.dtype).eps * correction  # as for equal entries
    variance -= lax.stop_gradient(jnp.where(is_noise, variance, 0))
    if ddof:
        sizes = counts.astype(variance.dtype)[:, None, None]
        variance = jnp.where(sizes > ddof, variance * (sizes / jnp.maximum(sizes - ddof, 1)), 0)
    dtype = np.dtype(jnp.finfo(inexact_dtype(data.dtype)).dtype)
    return variance.astype(dtype).reshape(segments, *data.shape[1:])
