"""PyTorch's `max_norm`, as a function."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_not_negative, checked
from jaxops._src.ops import reduction
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.lookups import as_table, checked_ids
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side

_EPSILON = 1e-7  # PyTorch adds it to the norm


def renorm_rows(
    table: Input,
    indices: Input,
    max_norm: float | Array,
    *,
    norm_type: float = 2.0,
    implementation: Implementation = None,
) -> Array:
    """Scales down the rows named by `indices` whose norm exceeds `max_norm`.

    Args:
        table: `[rows, width]`, of floats.
        indices: Integers in `[0, rows)`, of any shape. Any other is invalid and changes no row.
        max_norm: A scalar, not negative. A longer row is scaled by `max_norm / (norm + 1e-7)`.
        norm_type: The p of the p-norm: positive, or infinite.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where there are any.

    Returns:
        A new table, in which all other rows keep their bits. As in PyTorch the scaling is not
        differentiated: `table` gets the new table's gradient, and `max_norm` none.
    """
    caller = validate.make_caller(op := "renorm_rows", implementation)
    table = as_table(op, table)
    if not is_inexact(table.dtype):
        raise TypeError(f"{op}: table must be of floats, got dtype {table.dtype}")
    p = checked_norm_type(op, norm_type)
    limit = validate.as_array(op, "max_norm", max_norm)
    validate.check_shape(op, "max_norm", limit, (), "a scalar")
    limit = checked(functools.partial(check_not_negative, op, "max_norm"), limit)
    ids = checked_ids(op, validate.as_indices(op, "indices", indices), table)
    return unchecked_renorm(table, ids, limit, p=p, caller=caller)


def checked_norm_type(op: str, norm_type: float) -> float:
    if not (isinstance(norm_type, numbers.Real) and norm_type > 0):
        raise ValueError(f"{op}: norm_type must be a positive static number, got {norm_type!r}")
    return float(norm_type)


def _clip_norms(x: Array, max_norm: Array, p: float) -> Array:
    wide = x.astype(accumulation_dtype(x.dtype))
    sizes = jnp.abs(wide)
    norms = sizes.max(axis=-1, keepdims=True, initial=0)
    if math.isfinite(p):
        # In units of the largest element, powers cannot overflow.
        unit = jnp.where((norms > 0) & (norms < math.inf), norms, 1)
        norms = unit * ((sizes / unit) ** p).sum(axis=-1, keepdims=True) ** (1 / p)
    max_norm = max_norm.astype(norms.dtype)
    is_long = norms > max_norm
    clipped = wide / (norms + _EPSILON).astype(wide.dtype) * max_norm.astype(wide.dtype)
    clipped = jnp.where(max_norm >= 0, clipped, math.nan)
    return jnp.where(is_long, clipped.astype(x.dtype), x)


def _layout(table: Array, indices: Array, *_: Any, **__: Any) -> Layout:
    rows, width = axes_of(table)
    # Every device needs each new row, and its id is less to send.
    entries = () if _works_on_named_rows(indices, table) else merged(axes_of(indices))
    return spec_of(rows, width), {"rows": rows, "width": width, "entries": entries}


def _works_on_named_rows(indices: Array, table: Array) -> bool:
    count, size = indices.size, table.shape[0]
    return isinstance(count, int) and isinstance(size, int) and count < size


@jax.custom_jvp
def _standing_in_for(table: Array, renormalised: Array) -> Array:
    return renormalised


_standing_in_for.defjvp(lambda primals, tangents: (_standing_in_for(*primals), tangents[0]))


def unchecked_renorm(
    table: Array, indices: Checkable, max_norm: Checkable, *, p: float, caller: Caller
) -> Array:
    fixed, limit = lax.stop_gradient((table, max_norm))
    return _standing_in_for(
        *vary_together([table, _renorm(fixed, indices, limit, p=p, caller=caller)])
    )


@jitted(_layout)
def _renorm(table: Array, indices: Array, max_norm: Array, *, p: float, caller: Caller) -> Array:
    (size, width), count = table.shape, indices.size
    named = Side(Addressing.INDICES, (indices.ravel(),))
    # Works on the named rows or on the whole table, whichever is smaller.
    if _works_on_named_rows(indices, table):
        x = table[:, None]
        selected = rows.sum_rows(x, Entries(named, BY_POSITION), (count, 1, width), caller)
        entries = Entries(BY_POSITION, named, keep=rows.is_last_duplicate(named, (size,), caller))
        return rows.overwrite_rows(x, _clip_norms(selected, max_norm, p), entries, caller)[:, 0]
    is_named = reduction.count_per_target(jnp.ones(count, bool), named, size, caller) > 0
    return jnp.where(is_named[:, None], _clip_norms(table, max_norm, p), table)
