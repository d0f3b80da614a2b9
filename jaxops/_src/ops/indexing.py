"""Reads and writes of slices along an axis. Indices behave as in `jnp.take` and `x.at[]`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.groups import Groups
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_promise, check_range, checked
from jaxops._src.ops.groups import Ids, side_of_groups, side_of_ids
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side
from jaxops._src.primitives.rows.meshes.explicit import are_few

Coordinates = tuple[Checkable, ...]


@jitted(lambda stack: (spec_of(axes_of(stack)[1]), {}))
def _unstack(stack: Array) -> tuple[Array, ...]:
    return jnp.unstack(stack)


def _as_coordinates(op: str, indices: Input, x: Array, axis: int, *, stacked: bool) -> Coordinates:
    """K arrays of shape [N]. With `stacked` they may come as one [K, N] array."""
    if isinstance(indices, tuple):
        arrays = [validate.as_indices(op, f"indices[{k}]", ids) for k, ids in enumerate(indices)]
    else:
        array = validate.as_indices(op, "indices", indices)
        if array.ndim > 1 and not stacked:
            raise ValueError(
                f"{op}: indices must be [N] or a tuple of such arrays, got shape {array.shape}. "
                "Pass tuple(indices) if its rows are coordinates, or use embedding to look up rows "
                "with indices of any shape."
            )
        arrays = (
            [array]
            if array.ndim != 2
            else list(array if isinstance(array, np.ndarray) else _unstack(array))
        )
    shapes = [array.shape for array in arrays]
    lengths = {shape for shape in shapes if shape != ()} or {(1,)}
    if not arrays or len(lengths) > 1 or any(len(shape) > 1 for shape in shapes):
        raise ValueError(f"{op}: indices must be one or more arrays of one shape [N], got {shapes}")
    if axis + len(arrays) > x.ndim:
        raise ValueError(
            f"{op}: indices has {len(arrays)} coordinates, but x of shape {x.shape} has only "
            f"{x.ndim - axis} axes from axis {axis} on"
        )
    (shape,) = lengths
    return tuple(
        (np if isinstance(array, np.ndarray) else jnp).broadcast_to(array, shape)
        for array in arrays
    )


def _as_rows(x: Array, axis: int, row_axes: int) -> Array:
    """The axes before `axis` become the engine's batch, and those after the rows its width."""
    leading, trailing = x.shape[:axis], x.shape[axis + row_axes :]
    return x.reshape(math.prod(leading), *x.shape[axis : axis + row_axes], 1, math.prod(trailing))


def _side(coordinates: Coordinates, sizes: tuple[int, ...], is_sorted: bool = False) -> Side:
    if len(coordinates) == 1:
        return side_of_ids(coordinates[0], sizes[0], is_sorted, wrap=True)
    index: Any = coordinates
    return Side(Addressing.SORTED_INDICES if is_sorted else Addressing.INDICES, index, wrap=True)


def _grouped_side(op: str, groups: Groups, x: Array, axis: int) -> Side:
    return side_of_groups(op, "indices", groups, x.shape[axis], f"the size of axis {axis} of x")


def _shared(side: Side) -> Side:
    """By the slices before the indexed axis."""
    return jax.tree.map(lambda array: array[None], side)


def _selection_shape(x: Array, side: Side, axis: int) -> tuple[int, ...]:
    return (*x.shape[:axis], side.index[0].size, *x.shape[axis + side.row_axes :])


def index_select(
    x: Input,
    indices: Ids,
    *,
    axis: int = 0,
    fill_value: jax.typing.ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Reads slices of `x`.

    Args:
        x: An array of any shape.
        indices: `[N]` along `axis`, or a tuple of K such arrays: N coordinates in the K axes that
            start at `axis`. Negative ones count from the end. Or `Groups`, whose padding reads 0.
        axis: The first indexed axis.
        fill_value: What a coordinate out of range reads. Without it, such a read is invalid: NaN.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        An array of shape `x.shape[:axis] + (N,) + x.shape[axis + K:]`.
    """
    caller = validate.make_caller(op := "index_select", implementation)
    x = validate.as_data(op, "x", x)
    axis = validate.static_axis(op, axis, x)
    fill = None if fill_value is None else validate.as_fill(op, fill_value, x.dtype)
    if isinstance(indices, Groups):
        side, strict = _grouped_side(op, indices, x, axis), False
    else:
        coordinates = _as_coordinates(op, indices, x, axis, stacked=False)
        if strict := fill is None:
            coordinates = _checked_reads(op, coordinates, x.shape[axis:])
        side = _side(coordinates, x.shape[axis:])
    return _index_select(x, side, fill, axis=axis, strict=strict, caller=caller)


def _checked_reads(op: str, coordinates: Coordinates, sizes: tuple[int, ...]) -> Coordinates:
    label = "indices[{}]" if len(coordinates) > 1 else "indices"
    return tuple(
        checked(functools.partial(check_range, op, label.format(k), -sizes[k], sizes[k]), ids)
        for k, ids in enumerate(coordinates)
    )


def _split(x: Array, side: Side, axis: int) -> dict[str, Any]:
    axes = axes_of(x)
    return {
        "batch": (merged(axes[:axis]),),
        "rows": axes[axis],
        "width": merged(axes[axis + side.row_axes :]),
        "entries": max((axes_of(ids)[0] for ids in side.index), key=len),
    }


def _read_layout(x: Array, side: Side, _: Any, *, axis: int, **__: Any) -> Layout:
    axes, split = axes_of(x), _split(x, side, axis)
    return spec_of(*axes[:axis], split["entries"], *axes[axis + side.row_axes :]), split


def _write_layout(x: Array, side: Side, values: Array, *, axis: int, **_: Any) -> Layout:
    split, later = _split(x, side, axis), x.ndim - axis - side.row_axes
    if values.ndim > later:
        split["entries"] = axes_of(values)[-1 - later] or split["entries"]
    if are_few(side.index[0].size, math.prod(x.shape[axis : axis + side.row_axes])):
        split["entries"] = ()
    return spec_of(*axes_of(x)), split


@jitted(_read_layout)
def _index_select(
    x: Array, side: Side, fill: Array | None, *, axis: int, strict: bool, caller: Caller
) -> Array:
    source = _as_rows(x, axis, side.row_axes)
    shape = (source.shape[0], side.index[0].size, *source.shape[-2:])
    entries = Entries(_shared(side), BY_POSITION)
    fill = None if fill is None else fill[None]
    out = rows.sum_rows(source, entries, shape, caller, fill=fill, strict=strict)
    return out.reshape(_selection_shape(x, side, axis))


def _as_values(op: str, values: Input, x: Array, selection: tuple[int, ...]) -> Array:
    array = validate.as_data(op, "values", values)
    padded = (1,) * (len(selection) - array.ndim) + array.shape
    if array.ndim > len(selection) or any(
        a not in (1, b) for a, b in zip(padded, selection, strict=True)
    ):
        raise ValueError(
            f"{op}: values must broadcast to the selection's shape {selection}, got {array.shape}"
        )
    loses_kind = (jnp.iscomplexobj(array) and not jnp.iscomplexobj(x)) or (
        is_inexact(array.dtype) and not is_inexact(x.dtype)
    )
    if loses_kind and array.size != 0:
        raise TypeError(
            f"{op}: values of dtype {array.dtype} do not fit x of dtype {x.dtype}. Cast either."
        )
    if not isinstance(values, Array):
        validate.check_fits(op, "values", validate.as_array(op, "values", values), x.dtype)
    return array


def _prepare_write(
    op: str, x: Input, indices: Ids, values: Input, axis: int, is_sorted: bool = False
) -> tuple[Array, Side, Array, int]:
    x = validate.as_data(op, "x", x)
    axis = validate.static_axis(op, axis, x)
    if isinstance(indices, Groups):
        side = _grouped_side(op, indices, x, axis)
    else:
        coordinates = _as_coordinates(op, indices, x, axis, stacked=True)
        if is_sorted:
            coordinates = (check_promise(op, "indices", *coordinates), *coordinates[1:])
        side = _side(coordinates, x.shape[axis:], is_sorted)
    return x, side, _as_values(op, values, x, _selection_shape(x, side, axis)), axis


def _as_source(
    values: Array, selection: tuple[int, ...], axis: int, dtype: np.dtype
) -> tuple[Array, Side]:
    """Values that all entries share stay one row, so that the selection is never built."""
    values = values.reshape((1,) * (len(selection) - values.ndim) + values.shape)
    shape = (*selection[:axis], values.shape[axis], *selection[axis + 1 :])
    if values.shape != shape:
        # The gradient of the broadcast is a sum, which half precision must not round.
        values = jnp.broadcast_to(values.astype(accumulation_dtype(dtype)), shape)
    side = BY_POSITION
    if shape != selection:
        side = Side(Addressing.SORTED_INDICES, (jnp.zeros((1, selection[axis]), np.int32),))
    return _as_rows(values.astype(dtype), axis, 1), side


def index_add(
    x: Input,
    indices: Ids,
    values: Input,
    *,
    axis: int = 0,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Adds `values` to slices of `x`, summing duplicates. With a donated `x` it works in place.

    Args:
        x: An array of any shape.
        indices: `[N]` along `axis`; or K such arrays, as a tuple or as `[K, N]`: N coordinates in
            the K axes that start at `axis`. Negative ones count from the end, and one that is
            then out of range is dropped. Or `Groups`, whose padding is dropped.
        values: Broadcasts to `x.shape[:axis] + (N,) + x.shape[axis + K:]`.
        axis: The first indexed axis.
        indices_are_sorted: Promises that the indices, as given, do not decrease.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        An array with the shape and dtype of `x`.
    """
    caller = validate.make_caller(op := "index_add", implementation)
    is_sorted = validate.static_flag(op, "indices_are_sorted", indices_are_sorted)
    x, side, values, axis = _prepare_write(op, x, indices, values, axis, is_sorted)
    return _index_add(x, side, values, axis=axis, caller=caller)


def _sum_dtype(x: Array, values: Array) -> np.dtype:
    """Floats that `x`'s dtype would round are summed first and rounded afterwards."""
    if jax.typeof(values).weak_type or not is_inexact(values.dtype) or values.dtype == x.dtype:
        return x.dtype
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(accumulation_dtype(x.dtype), accumulation_dtype(values.dtype))


@jitted(_write_layout)
def _index_add(x: Array, side: Side, values: Array, *, axis: int, caller: Caller) -> Array:
    dtype = _sum_dtype(x, values)
    values, source = _as_source(values, _selection_shape(x, side, axis), axis, dtype)
    base = _as_rows(x.astype(dtype), axis, side.row_axes)
    out = rows.add_rows(base, values, Entries(source, _shared(side)), caller)
    return out.reshape(x.shape).astype(x.dtype)


def index_update(
    x: Input,
    indices: Ids,
    values: Input,
    *,
    axis: int = 0,
    implementation: Implementation = None,
) -> Array:
    """Replaces slices of `x` by `values`. With a donated `x` it works in place.

    Of duplicate indices the last wins, and alone gets the gradient. The arguments are those of
    `index_add`.
    """
    caller = validate.make_caller(op := "index_update", implementation)
    x, side, values, axis = _prepare_write(op, x, indices, values, axis)
    return _index_update(x, side, values, axis=axis, caller=caller)


@jitted(_write_layout)
def _index_update(x: Array, side: Side, values: Array, *, axis: int, caller: Caller) -> Array:
    values, source = _as_source(values, _selection_shape(x, side, axis), axis, x.dtype)
    base, target = _as_rows(x, axis, side.row_axes), _shared(side)
    is_last = rows.is_last_duplicate(target, base.shape[1:-2], caller)
    out = rows.overwrite_rows(base, values, Entries(source, target, keep=is_last), caller)
    return out.reshape(x.shape)
