"""A scan's derivatives as further scans, which `scan` runs. They are wide, and round once."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.derivatives import summed_to
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.scan.operands import Point, Terms, Time

# Gives h, and the last state if `Time` asks for it.
Scan = Callable[[Terms, Time], list[Array]]


def _wide(array: Array) -> Array:
    return array.astype(accumulation_dtype(array.dtype))


def _previous_states(point: Point, time: Time) -> Array:
    """Zero behind a reset, since the zero that multiplies them there would not stop NaN."""
    assert point.h is not None
    previous = time.previous(_wide(point.h), point.initial)
    return previous if point.cuts is None else jnp.where(point.cuts, 0, previous)


def tangent(scan: Scan, point: Point, tangents: Terms, time: Time) -> list[Array]:
    """dh[t] = a[t] * dh[t - 1] + (da[t] * h[t - 1] + db[t])"""
    if tangents.a is None:
        return scan(tangents._replace(a=point.a, cuts=point.cuts), time)
    inputs = _wide(tangents.a) * _previous_states(point, time) + _wide(tangents.b)
    dh, *d_last = scan(Terms(_wide(point.a), inputs, tangents.initial, point.cuts), time)
    return [dh.astype(tangents.b.dtype), *d_last]


def if_reached(point: Point, db: Array, factor: Array) -> Array:
    """A factor of `a`'s gradient, without the NaN of sequences that no cotangent reaches.

    With resets, sequences may share `a`. Zero times one's NaN would spoil the others' gradient.
    """
    if point.cuts is None:
        return factor
    return jnp.where((db == 0) & ~jnp.isfinite(factor), 0, factor)


def gradient_of_a(point: Point, db: Array, like: jax.ShapeDtypeStruct, time: Time) -> Array:
    return summed_to(_wide(db) * if_reached(point, db, _previous_states(point, time)), like)


def gradients(
    scan: Scan, point: Point, cotangents: Sequence[Array], wanted: Terms, time: Time
) -> Terms:
    """db[t] = a[t + 1] * db[t + 1] + dh[t], where the last state's cotangent joins the last dh."""
    dh, *d_last = cotangents
    a = _wide(point.a)
    backwards = time.backwards()
    inputs = _wide(dh)
    if d_last:
        inputs += backwards.previous(jnp.zeros_like(inputs), *d_last)
    later = a if time.is_constant(a) else backwards.previous(a, None)
    later_cuts = None if point.cuts is None else backwards.previous(point.cuts, None)
    (db,) = scan(Terms(later, inputs, None, later_cuts), backwards)
    da = None if wanted.a is None else gradient_of_a(point, db, wanted.a, time)
    d_initial = None
    if wanted.initial is not None:
        # A factor of 0 stops NaN, but the product keeps its derivative in `a`.
        first_a = time.first(a)
        first_db = time.first(db)
        d_initial = first_a * jnp.where((first_a == 0) & ~jnp.isfinite(first_db), 0, first_db)
    return Terms(da, db.astype(dh.dtype), d_initial)
