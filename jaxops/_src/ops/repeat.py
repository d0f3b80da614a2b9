"""`repeat_interleave`, as in Paddle and PyTorch."""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_not_negative, checked
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side

_OP = "repeat_interleave"


def _total(counts: Checkable, slices: int) -> int:
    if isinstance(counts, jax.core.Tracer):
        raise ValueError(
            f"{_OP}: output_size is needed when repeats is traced, as under jit or vmap"
        )
    counts = np.maximum(np.asarray(counts), 0)
    if counts.size == 1:
        return int(counts.item()) * slices
    if (estimate := counts.sum(dtype=np.float64)) >= 2**62:
        raise ValueError(f"{_OP}: repeats sum to {estimate:.3g}, more than an array can hold")
    return int(counts.sum(dtype=np.int64))


def repeat_interleave(
    x: Input,
    repeats: Input,
    axis: int | None = None,
    *,
    output_size: int | None = None,
    fill_value: jax.typing.ArrayLike = 0,
    implementation: Implementation = None,
) -> Array:
    """Repeats each slice of `x` along `axis`.

    Args:
        x: An array of any shape.
        repeats: One count, or one for each slice. A negative one is invalid: all output is NaN.
        axis: `None` flattens `x` first.
        output_size: The result's length along `axis`; needed when `repeats` is traced. A shorter
            one than the counts add up to truncates.
        fill_value: The tail of a longer result. It has no gradient.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.
            One count given on the host is a broadcast, and needs no kernel.

    Returns:
        An array in the dtype of `x`.
    """
    caller = validate.make_caller(_OP, implementation)
    x = validate.as_data(_OP, "x", x)
    axis = None if axis is None else validate.static_axis(_OP, axis, x)
    slices = x.size if axis is None else x.shape[axis]
    if jax.export.is_symbolic_dim(cast(int, repeats)) and output_size is None:
        return _repeat_evenly(x, count=repeats, axis=axis)
    counts = validate.as_indices(_OP, "repeats", repeats)
    if counts.shape not in ((), (1,), (slices,)):
        raise ValueError(
            f"{_OP}: repeats must be one count or one for each of {slices} slices, "
            f"got shape {counts.shape}"
        )
    counts = checked(functools.partial(check_not_negative, _OP, "repeats"), counts)
    fill = validate.as_fill(_OP, fill_value, x.dtype)
    if output_size is None:
        output_size = _total(counts, slices)
    size = validate.static_size(_OP, "output_size", output_size)
    if isinstance(counts, np.ndarray) and counts.size == 1 and size == _total(counts, slices):
        return _repeat_evenly(x, count=int(counts.item()), axis=axis)
    return _repeat(x, counts, fill, axis=axis, size=size, caller=caller)


def _along(x: Array, axis: int | None) -> tuple[Array, int]:
    return (x.ravel(), 0) if axis is None else (x, axis)


def _even_layout(x: Array, *, axis: int | None, **_: Any) -> Layout:
    return spec_of(*([merged(axes_of(x))] if axis is None else axes_of(x))), {}


def _layout(x: Array, *_: Any, axis: int | None, **__: Any) -> Layout:
    """Where a slice goes depends on all counts before it, so the repeated axis is gathered."""
    before, after = ([], []) if axis is None else (axes_of(x)[:axis], axes_of(x)[axis + 1 :])
    return spec_of(*before, (), *after), {"batch": (merged(before),), "width": merged(after)}


@jitted(_even_layout)
def _repeat_evenly(x: Array, *, count: int, axis: int | None) -> Array:
    x, axis = _along(x, axis)
    before, slices, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # The gradient of the broadcast is a sum, which half precision must not round.
    wide = jnp.expand_dims(x.astype(accumulation_dtype(x.dtype)), axis + 1)
    out = jnp.broadcast_to(wide, (*before, slices, count, *after))
    return out.reshape(*before, slices * count, *after).astype(x.dtype)


@jitted(_layout)
def _repeat(
    x: Array, counts: Array, fill: Array, *, axis: int | None, size: int, caller: Caller
) -> Array:
    x, axis = _along(x, axis)
    before, slices, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    outer, width = math.prod(before), math.prod(after)
    source = Side(Addressing.COUNTS, (jnp.broadcast_to(counts, (1, slices)),))
    out = rows.sum_rows(
        x.reshape(outer, slices, 1, width),
        Entries(source, BY_POSITION),
        (outer, size, 1, width),
        caller,
        fill=fill[None],
        strict=True,
    )
    return out.reshape(*before, size, *after)
