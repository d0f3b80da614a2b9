"""The scans as custom calls. The other end is src/ffi/scan.h."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core import custom_call
from jaxops._src.core.derivatives import summed_to
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.scan.derivatives import gradient_of_a, if_reached
from jaxops._src.primitives.scan.operands import Point, Terms, Time

MOST_AXES = 16  # as in src/scan/contract.h
_SLABS = 32


def _workspace(steps: Array) -> ShapeDtypeStruct | None:
    """Five numbers for each channel of each chunk. Only few channels have chunks."""
    if custom_call.is_for_cpu():
        return None
    numbers = jax.core.min_dim(steps.size // 64, 2**16)
    size = 5 * (numbers * accumulation_dtype(steps.dtype).itemsize + 256)
    return ShapeDtypeStruct((size,), np.uint8)


def _call(target: str, operands: list[Any], results: list[Any], time: Time) -> list[Any]:
    a, steps = operands[:2]
    attributes = {"axis": np.int32(steps.ndim + time.axis), "reverse": time.reverse}
    return custom_call.ffi_call(
        target, operands, results, is_constant=time.is_constant(a), **attributes
    )


def scan(terms: Terms, time: Time) -> list[Array]:
    results = [terms.b, _workspace(terms.b), time.state_like(terms.b) if time.gives_last else None]
    h, _, last = _call("jaxops_scan_forward", [terms.a, terms.b, terms.initial], results, time)
    return [h, last] if time.gives_last else [h]


def _gradient_of_a_in_slabs(point: Point, db: Array, like: ShapeDtypeStruct, time: Time) -> Array:
    """On a CPU, XLA stores the terms of a sum. So it gets a few steps' terms at a time."""
    _, h, _, cuts = point
    count, axis = db.shape[time.axis], db.ndim + time.axis
    if not isinstance(count, int) or h is None or count == 1:
        return gradient_of_a(point, db, like, time)
    steps, later = -(-(count - 1) // _SLABS), int(not time.reverse)

    def add_slab(index: Array, da: Array) -> Array:
        start = jnp.minimum(index * steps, count - 1 - steps)  # The last may overlap.
        cotangents, states = (
            lax.dynamic_slice_in_dim(array, start + shift, steps, axis).astype(like.dtype)
            for array, shift in ((db, later), (h, 1 - later))
        )
        terms = cotangents * if_reached(point, cotangents, states)
        slab = summed_to(terms, like.update(shape=time.step_shape(like.shape, steps)))
        return lax.dynamic_update_slice_in_dim(da, slab, start + later, axis)

    first_cuts = None if cuts is None else time.first(cuts)
    one_step = like.update(shape=time.step_shape(like.shape))
    first = gradient_of_a(
        point._replace(h=time.first(h), cuts=first_cuts), time.first(db), one_step, time
    )
    return lax.fori_loop(0, _SLABS, add_slab, jnp.broadcast_to(first, like.shape))


def gradients(point: Point, cotangents: Sequence[Array], wanted: Terms, time: Time) -> Terms:
    """The kernel gives the gradient of `a` whole, or summed over time. Any other sum is XLA's."""
    dh, *d_last = cotangents
    whole = summed = None
    if wanted.a is not None and time.is_constant(wanted.a):
        summed = time.state_like(dh)
    elif wanted.a is not None and (wanted.a.shape, wanted.a.dtype) == (dh.shape, dh.dtype):
        whole = wanted.a
    states = [None, None] if whole is None and summed is None else [point.initial, point.h]
    results = [dh, wanted.initial, whole, summed, _workspace(dh)]
    operands = [point.a, dh, *states, *d_last]
    db, d_initial, da, sums, _ = _call("jaxops_scan_backward", operands, results, time)
    if sums is not None:
        da = summed_to(sums, wanted.a)
    elif da is not None:
        da = if_reached(point, db, da)
    elif wanted.a is not None:
        by_xla = _gradient_of_a_in_slabs if custom_call.is_for_cpu() else gradient_of_a
        da = by_xla(point, db, wanted.a, time)
    return Terms(da, db, d_initial)
