"""A scan's derivatives as further scans, which `scan` runs. They are wide, and round once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.derivatives import summed_to
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.scan.operands import Point, Terms, Time

Scan = Callable[[Terms, Time], Array]


def _wide(array: Array) -> Array:
    return array.astype(accumulation_dtype(array.dtype))


def _previous_states(point: Point, time: Time) -> Array:
    assert point.h is not None
    return time.previous(_wide(point.h), point.initial)


def tangent(scan: Scan, point: Point, tangents: Terms, time: Time) -> Array:
    """dh[t] = a[t] * dh[t - 1] + (da[t] * h[t - 1] + db[t])"""
    if tangents.a is None:
        return scan(tangents._replace(a=point.a), time)
    inputs = _wide(tangents.a) * _previous_states(point, time) + _wide(tangents.b)
    return scan(Terms(_wide(point.a), inputs, tangents.initial), time).astype(tangents.b.dtype)


def gradient_of_a(point: Point, db: Array, like: jax.ShapeDtypeStruct, time: Time) -> Array:
    return summed_to(_wide(db) * _previous_states(point, time), like)


def gradients(scan: Scan, point: Point, dh: Array, wanted: Terms, time: Time) -> Terms:
    """db[t] = a[t + 1] * db[t + 1] + dh[t]"""
    a, backwards = _wide(point.a), time.backwards()
    later = a if time.is_constant(a) else backwards.previous(a, None)
    db = scan(Terms(later, _wide(dh), None), backwards)
    da = None if wanted.a is None else gradient_of_a(point, db, wanted.a, time)
    d_initial = None
    if wanted.initial is not None:
        # A reset stops NaN, but the product keeps its derivative in `a`.
        a, first = time.first(a), time.first(db)
        d_initial = a * jnp.where((a == 0) & ~jnp.isfinite(first), 0, first)
    return Terms(da, db.astype(dh.dtype), d_initial)
