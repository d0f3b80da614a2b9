"""The softmax and the log-sum-exp of the entries that share a target, from the row primitives.

`logits` is [*batch, entries, heads, width], in the accumulation dtype.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.primitive import Caller
from jaxops._src.primitives.rows.entries import BY_POSITION, Entries, Side
from jaxops._src.primitives.rows.extremum import extremum_rows
from jaxops._src.primitives.rows.map_and_dot import sum_rows


def _per_row(values: Array, rows: int) -> tuple[int, ...]:
    return (*values.shape[:-3], rows, *values.shape[-2:])


def _total(values: Array, target: Side, rows: int, caller: Caller) -> Array:
    return sum_rows(values, Entries(BY_POSITION, target), _per_row(values, rows), caller)


def spread(per_row: Array, side: Side, caller: Caller) -> Array:
    """Each entry's row, or 0, for an array that is not differentiated.

    XLA's gather fuses with the arithmetic around it, and is as reproducible as ours.
    """
    fused = dataclasses.replace(caller, implementation="xla")
    shape = _per_row(per_row, side.index[0].shape[-1])
    return sum_rows(per_row, Entries(side, BY_POSITION), shape, fused)


def normalizers(
    logits: Array, target: Side, rows: int, caller: Caller
) -> tuple[Array, Array, Array]:
    """Each row's shift, the powers of the shifted logits, and each row's total of those."""
    entries, shape = Entries(BY_POSITION, target), _per_row(logits, rows)
    largest = extremum_rows(logits, entries, shape, caller, is_min=False)
    shifts = jnp.where(largest == -np.inf, 0, largest)
    powers = jnp.exp(logits - spread(shifts, target, caller))
    return shifts, powers, _total(powers, target, rows, caller)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def softmax(logits: Array, target: Side, rows: int, caller: Caller) -> Array:
    _, powers, totals = normalizers(logits, target, rows, caller)
    totals = spread(totals, target, caller)  # That of a dropped entry is 0 too.
    return jnp.where(totals == 0, 0, powers) / jnp.where(totals == 0, 1, totals)


@softmax.defjvp
def _(rows: int, caller: Caller, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # dy = y * dx - y * (the sum of y * dx over the row)
    (logits, target), (tangent, _) = primals, tangents
    out = softmax(logits, target, rows, caller)
    weighted = jnp.where(out == 0, 0, out * tangent)
    totals = _total(weighted, target, rows, caller)
    return out, weighted - out * sum_rows(totals, Entries(target, BY_POSITION), out.shape, caller)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def logsumexp(logits: Array, target: Side, rows: int, caller: Caller) -> Array:
    shifts, _, totals = normalizers(logits, target, rows, caller)
    return jnp.where(shifts == np.inf, shifts, shifts + jnp.log(totals))


@logsumexp.defjvp
def _(rows: int, caller: Caller, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (logits, target), (tangent, _) = primals, tangents
    weights = softmax(logits, target, rows, caller)
    weighted = jnp.where(weights == 0, 0, weights * tangent)
    return logsumexp(logits, target, rows, caller), _total(weighted, target, rows, caller)
