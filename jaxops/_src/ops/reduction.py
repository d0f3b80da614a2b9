"""What bags, segments and `gather_reduce` share: a reduction of rows in one of four modes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import (
    INT32_MAX,
    accumulation_dtype,
    inexact_dtype,
    is_inexact,
    sum_dtype,
)
from jaxops._src.core.primitive import Caller
from jaxops._src.core.validate import Input
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Entries, Side

MODES = ("sum", "mean", "max", "min")
EXTREMA = ("max", "min")


def as_rows_of(op: str, name: str, value: Input) -> Array:
    array = validate.as_data(op, name, value)
    if array.ndim == 0:
        raise ValueError(f"{op}: {name} must have at least one axis, got a scalar")
    return array


def check_mode(op: str, mode: str, x: Array, **only_linear: bool) -> None:
    """`only_linear` says which of the options that need a sum or a mean are in use."""
    validate.check_choice(op, "mode", mode, MODES)
    if mode not in EXTREMA:
        return
    if jnp.iscomplexobj(x):
        raise TypeError(f"{op}: complex numbers have no {mode}, got dtype {x.dtype}")
    for name, is_used in only_linear.items():
        if is_used:
            raise ValueError(f"{op}: {name} needs mode 'sum' or 'mean', got {mode!r}")


def result_dtype(op: str, x: Array, weights: Array | None, mode: str) -> np.dtype:
    """Weights are then converted to its accumulation dtype."""
    if weights is not None and jnp.iscomplexobj(weights) and not jnp.iscomplexobj(x):
        raise TypeError(f"{op}: complex weights need complex data, got dtype {x.dtype}")
    has_float_weights = weights is not None and is_inexact(weights.dtype)
    if mode in EXTREMA:
        return x.dtype
    if is_inexact(x.dtype):
        # Like integers, 8-bit floats are codes that their weights scale far beyond their range.
        is_quantized = x.dtype.itemsize == 1 and has_float_weights
        return accumulation_dtype(x.dtype) if is_quantized else x.dtype
    if mode == "mean" or has_float_weights:
        return inexact_dtype(x.dtype)
    with jax.numpy_dtype_promotion("standard"):
        return sum_dtype(x.dtype if weights is None else jnp.result_type(x, weights))


def count_per_target(is_counted: Array, target: Side, targets: int, caller: Caller) -> Array:
    # An int32 is exact and quick to sort. Only a float32 can count past it without x64.
    is_long = isinstance(is_counted.size, int) and is_counted.size > INT32_MAX
    ones = is_counted.astype(np.float32 if is_long else np.int32)
    entries = Entries(rows.BY_POSITION, target)
    return rows.sum_rows(ones[..., None, None], entries, (*ones.shape[:-1], targets, 1, 1), caller)[
        ..., 0, 0
    ]


def count(target: Side, targets: int, caller: Caller, is_counted: Array | None = None) -> Array:
    """Of the entries of each row that ids address, or only of those that are counted."""
    if is_counted is None and target.starts is not None:
        return jnp.diff(target.starts)
    is_counted = jnp.ones(target.index[0].shape, bool) if is_counted is None else is_counted
    return count_per_target(is_counted, target, targets, caller)


def divided_by(target: Side, counts: Array, dtype: np.dtype) -> Side:
    divisors = jnp.maximum(counts, 1).astype(accumulation_dtype(dtype))
    return dataclasses.replace(target, divisors=divisors)


def reduce_rows(
    x: Array,
    entries: Entries,
    targets: int,
    mode: str,
    caller: Caller,
    *,
    fill: Array | None = None,
    strict: bool = False,
) -> Array:
    """`x` is [..., rows, heads, width]. For a mean, the target side carries the counts."""
    shape = (*entries.target.index[0].shape[:-1], targets, *x.shape[-2:])
    if mode in EXTREMA:
        is_min = mode == "min"
        return rows.extremum_rows(
            x, entries, shape, caller, is_min=is_min, fill=fill, strict=strict
        )
    return rows.sum_rows(x, entries, shape, caller, fill=fill, strict=strict)
