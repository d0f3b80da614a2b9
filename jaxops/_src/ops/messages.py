"""Message passing along edges from `sources` to `targets`, without an array of the edges' rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import (
    NATIVE_DTYPES,
    accumulation_dtype,
    inexact_dtype,
    invalid_value,
    sum_dtype,
)
from jaxops._src.core.groups import Groups
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import Axes, axes_of, merged, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.core.value_checks import check_range, checked
from jaxops._src.ops import reduction
from jaxops._src.ops.groups import Ids, as_targets, side_of_groups, side_of_ids
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.promoted_rows import promoted_rows
from jaxops._src.primitives import attention, rows
from jaxops._src.primitives.rows import Entries, Side
from jaxops._src.primitives.rows.flatten import is_in_range


def _as_edges(
    op: str, sources: Ids, nodes: int, of: str, target: Side, segments: int
) -> tuple[Entries, bool]:
    """Also whether a source out of range is invalid, rather than padding."""
    (targets,) = target.index
    if is_grouped := isinstance(sources, Groups):
        source = side_of_groups(op, "sources", sources, nodes, f"the number of rows of {of}")
        ids: Any = source.index[0]
    else:
        ids = validate.as_indices(op, "sources", sources)
    validate.check_rank(op, "sources", ids, ["edges"])
    validate.check_shape(op, "targets", targets, ids.shape, "like sources")

    def check_kept_sources(sources: np.ndarray, targets: np.ndarray) -> None:
        if not jax.export.is_symbolic_dim(segments):
            check_range(op, "sources", 0, nodes, sources, (targets >= 0) & (targets < segments))

    if not is_grouped:
        source = side_of_ids(checked(check_kept_sources, ids, targets), nodes)
    return Entries(source, target), not is_grouped


def _edge_axes(edges: Entries) -> Axes:
    return axes_of(edges.target.index[0])[0] or axes_of(edges.source.index[0])[0]


def _layout(x: Array, edges: Entries, head_axes: int) -> Layout:
    """For a result with a row for each target. The first `head_axes` of a row's axes are heads."""
    later = axes_of(x)[1:]
    split = {"heads": merged(later[:head_axes]), "width": merged(later[head_axes:])}
    return spec_of((), *later), {"entries": _edge_axes(edges), **split}


def _with_heads(x: Array, head_axes: int) -> Array:
    heads, width = x.shape[1 : 1 + head_axes], x.shape[1 + head_axes :]
    return x.reshape(x.shape[0], math.prod(heads), math.prod(width))


def gather_reduce(
    x: Input,
    sources: Ids,
    targets: Ids,
    num_segments: int | None = None,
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
            In `Groups` it is padding, and its edge is dropped.
        targets: `[E]`, or `Groups`. An edge whose target is outside `[0, num_segments)` is
            dropped, unread.
        num_segments: The number of rows of the result. `Groups` know it.
        weights: For sum and mean: `[E]`; `[E, heads]` for `x` of `[nodes, heads, width]`; or
            `[E, *x.shape[1:]]`, one for each feature.
        mode: `"sum"`, `"mean"`, `"max"` or `"min"`.
        indices_are_sorted: Promises that `targets` does not decrease. Pad with `num_segments`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[num_segments, ...]`, in the dtype of `x`. A row without edges is 0. Sums of integers
        widen as in `jnp.sum`, and 8-bit floats with float weights give float32.
    """
    caller = validate.make_caller(op := "gather_reduce", implementation)
    x = reduction.as_rows_of(op, "x", x)
    reduction.check_mode(op, mode, x, weights=weights is not None)
    if num_segments is None and not isinstance(targets, Groups):
        raise TypeError(f"{op}: num_segments is needed, unless targets are Groups")
    target, segments = as_targets(op, "targets", targets, num_segments, indices_are_sorted)
    edges, strict = _as_edges(op, sources, x.shape[0], "x", target, segments)
    if weights is not None:
        weights = validate.as_data(op, "weights", weights)
        has_heads = weights.ndim == x.ndim or (weights.ndim, x.ndim) == (2, 3)
        shape = target.index[0].shape + x.shape[1 : weights.ndim] * has_heads
        why = "that is one for each edge, each feature, or each head of [nodes, heads, width]"
        validate.check_shape(op, "weights", weights, shape, why)
    options: Any = {"segments": segments, "mode": mode, "strict": strict, "caller": caller}
    return _gather_reduce(x, edges, weights, **options)


def _head_axes(weights: Array | None) -> int:
    return 0 if weights is None else weights.ndim - 1


@jitted(lambda x, edges, weights, **_: _layout(x, edges, _head_axes(weights)))
def _gather_reduce(
    x: Array,
    edges: Entries,
    weights: Array | None,
    *,
    segments: int,
    mode: str,
    strict: bool,
    caller: Caller,
) -> Array:
    dtype = reduction.result_dtype(caller.op, x, weights, mode)
    target = edges.target
    if weights is not None:
        # To convert a weight for each feature would build an array of the edges' rows.
        dtypes = (dtype, weights.dtype)
        are_floats = all(d in NATIVE_DTYPES and jnp.issubdtype(d, jnp.floating) for d in dtypes)
        if not (are_floats and weights.ndim == x.ndim):
            weights = weights.astype(accumulation_dtype(dtype))
        edges = edges._replace(weights=_with_heads(weights, weights.ndim - 1)[..., 0])
    if mode == "mean":
        is_counted = None if strict else is_in_range(edges.source, x.shape[0])
        counts = reduction.count(target, segments, caller, is_counted)
        edges = edges._replace(target=reduction.divided_by(target, counts, dtype))
    flat, source = promoted_rows(_with_heads(x, _head_axes(weights)), edges.source, dtype, caller)
    edges = edges._replace(source=source)
    out = reduction.reduce_rows(flat, edges, segments, mode, caller, strict=strict)
    return out.reshape(segments, *x.shape[1:])


def gather_dot(
    x: Input,
    y: Input,
    sources: Ids,
    targets: Ids,
    *,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`(x[sources] * y[targets]).sum(-1)`, without the per-edge arrays.

    Args:
        x: `[nodes, width]` or `[nodes, heads, width]`.
        y: The same, with its own number of nodes.
        sources: As in `gather_reduce`. An invalid one makes its edge NaN.
        targets: `[E]`, or `Groups`. An edge whose target is outside `[0, len(y))` is dropped: 0.
        indices_are_sorted: Promises that `targets` does not decrease.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[E]` or `[E, heads]`, in the dtype that `x` and `y` promote to.
    """
    caller = validate.make_caller(op := "gather_dot", implementation)
    x, y = validate.as_data(op, "x", x), validate.as_data(op, "y", y)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must be [nodes, width] or [nodes, heads, width], got {x.shape}")
    validate.check_shape(op, "y", y, y.shape[:1] + x.shape[1:], "with rows like those of x")
    what = "the number of rows of y"
    target, segments = as_targets(op, "targets", targets, y.shape[0], indices_are_sorted, what)
    edges, strict = _as_edges(op, sources, x.shape[0], "x", target, segments)
    return _gather_dot(x, y, edges, strict=strict, caller=caller)


def _dot_layout(x: Array, y: Array, edges: Entries, **_: Any) -> Layout:
    return spec_of(_edge_axes(edges), *axes_of(x)[1:-1]), _layout(x, edges, x.ndim - 2)[1]


@jitted(_dot_layout)
def _gather_dot(x: Array, y: Array, edges: Entries, *, strict: bool, caller: Caller) -> Array:
    dtype = sum_dtype(jnp.result_type(x, y))
    x_rows, source = promoted_rows(_with_heads(x, x.ndim - 2), edges.source, dtype, caller)
    y_rows, target = promoted_rows(_with_heads(y, x.ndim - 2), edges.target, dtype, caller)
    out = rows.dot_rows(x_rows, y_rows, Entries(source, target), caller).astype(dtype)
    if strict:
        is_kept = is_in_range(edges.target, y.shape[0])
        is_invalid = is_kept & ~is_in_range(edges.source, x.shape[0])
        out = jnp.where(is_invalid[:, None], invalid_value(dtype), out)
    return out.reshape(out.shape[0], *x.shape[1:-1])


def gather_attention(
    query: Input | None,
    key: Input | None,
    value: Input,
    sources: Ids,
    targets: Ids,
    *,
    bias: Input | None = None,
    scale: jax.typing.ArrayLike | None = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`jax.nn.dot_product_attention`, where each target attends to the sources of its edges.

    Args:
        query: `[targets, heads, width]`. With None for it and `key`, the logits are `bias` alone,
            as in a GAT. The targets are then the nodes of `value`, or those of `Groups`.
        key: `[nodes, heads, width]`. It may have fewer heads, if their number divides the query's.
        value: As `key`, with a width of its own.
        sources: As in `gather_reduce`.
        targets: `[E]`, or `Groups`. An edge whose target is out of range is dropped, unread.
        bias: `[E, heads]` or `[E, 1]`, added to the scaled logits. `-inf` masks an edge.
        scale: Of the products. By default `width ** -0.5`.
        indices_are_sorted: Promises that `targets` does not decrease.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        `[targets, heads, value's width]`. A target whose edges are none or all masked is 0.
    """
    caller = validate.make_caller(op := "gather_attention", implementation)
    if (query is None) != (key is None):
        raise TypeError(f"{op}: query and key must both be given, or both be None")
    value = _as_heads(op, "value", value)
    row_count, heads = None if isinstance(targets, Groups) else value.shape[0], value.shape[1]
    if query is not None and key is not None:
        query, key = _as_heads(op, "query", query), _as_heads(op, "key", key)
        why = "the nodes and heads of value and the width of query"
        validate.check_shape(op, "key", key, (*value.shape[:2], query.shape[2]), why)
        row_count, heads = query.shape[:2]
        if heads != key.shape[1] and (key.shape[1] == 0 or heads % key.shape[1]):
            raise ValueError(
                f"{op}: the {key.shape[1]} heads of key must divide the {heads} of query"
            )
    what = "the number of rows of query"
    target, segments = as_targets(op, "targets", targets, row_count, indices_are_sorted, what)
    edges, strict = _as_edges(op, sources, value.shape[0], "value", target, segments)
    if bias is not None:
        bias = _as_real(op, "bias", bias)
        shape = (*target.index[0].shape, 1 if bias.shape[1:] == (1,) else heads)
        validate.check_shape(op, "bias", bias, shape, "that is [edges, heads]")
    factor = None
    if isinstance(scale, jax.core.Tracer):
        factor, scale = _as_real(op, "scale", scale), 1.0
        validate.check_shape(op, "scale", factor, (), "a scalar")
    elif scale is not None:
        scale = validate.static_float(op, "scale", scale)
    options: Any = {"segments": segments, "scale": scale, "strict": strict, "caller": caller}
    return _gather_attention(value, edges, query, key, bias, factor, **options)


def _as_real(op: str, name: str, value: Any) -> Array:
    if jnp.iscomplexobj(array := validate.as_data(op, name, value)):
        raise TypeError(f"{op}: {name} must be real, got dtype {array.dtype}")
    return array


def _as_heads(op: str, name: str, value: Input) -> Array:
    validate.check_rank(op, name, array := _as_real(op, name, value), ["nodes", "heads", "width"])
    return array


@jitted(lambda value, edges, *_, **__: _layout(value, edges, 1))
def _gather_attention(
    value: Array,
    edges: Entries,
    query: Array | None,
    key: Array | None,
    bias: Array | None,
    factor: Array | None,
    *,
    segments: int,
    scale: Any,
    strict: bool,
    caller: Caller,
) -> Array:
    dtype = working = inexact_dtype(jnp.result_type(*jax.tree.leaves([query, key, value])))
    wide = accumulation_dtype(dtype)
    _, heads, width = (value if query is None else query).shape
    if scale is None and isinstance(width, int):
        scale = max(width, 1) ** -0.5
    elif scale is None:
        factor, scale = jnp.asarray(width, wide) ** -0.5, 1.0
    if factor is not None and query is not None:
        # The kernels take a static scale, and this product must not be rounded.
        query, working = query.astype(wide) * factor.astype(wide), wide
    if key is not None and heads != key.shape[1]:
        # The gradient of the repeat is a sum, which half precision must not round.
        key, value = (jnp.repeat(a.astype(wide), heads // a.shape[1], 1) for a in (key, value))
        working = wide
    if bias is not None:
        bias = jnp.broadcast_to(bias.astype(wide), (bias.shape[0], heads))
    query, key, value = jax.tree.map(lambda array: array.astype(working), (query, key, value))
    inputs = attention.Inputs(query, key, value, bias, segments)
    out = attention.attend(inputs, edges, scale, caller).astype(dtype)
    if not strict:
        return out
    # NaN for a target with an invalid source, and 0 for the others. It is the same in every layer.
    zeros = jnp.zeros((value.shape[0], 1, 1), np.float32)
    return out + rows.sum_rows(zeros, edges, (segments, 1, 1), caller, strict=True).astype(dtype)
