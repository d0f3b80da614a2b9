"""`linear_scan`: first-order linear recurrences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives.scan import Terms, Time, run_scan


def linear_scan(
    a: Input,
    b: Input,
    initial: Input | None = None,
    *,
    axis: int = 0,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Every `h[t] = a[t] * h[t - 1] + b[t]` along `axis`.

    Args:
        a: Real or complex, of any sign and size. It broadcasts to `b` as in NumPy, and is not
            expanded in memory. An `a` of 0 is a reset, which not even NaN crosses.
        b: The inputs.
        initial: `h` before the first step. It broadcasts to `b` without `axis`. Zero by default.
        axis: The axis of `b` that is time.
        reverse: Runs from the end: `h[t] = a[t] * h[t + 1] + b[t]`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where they are faster.

    Returns:
        `h`, shaped as `b`. Its dtype is the one that `a` and `b` promote to, as a float if they are
        integers, and complex if `initial` is. The state is carried in float32 or wider.
    """
    caller = validate.make_caller(op := "linear_scan", implementation)
    a, b = validate.as_data(op, "a", a), validate.as_data(op, "b", b)
    axis = validate.static_index(op, "axis", axis, b.ndim, f"b of shape {b.shape}")
    _check_broadcasts(op, "a", a, b.shape, "that of b")
    if initial is not None:
        initial = validate.as_data(op, "initial", initial)
        shape = b.shape[:axis] + b.shape[axis + 1 :]
        _check_broadcasts(op, "initial", initial, shape, f"that of b without axis {axis}")
    time = Time(axis - b.ndim, validate.static_flag(op, "reverse", reverse))
    return _linear_scan(a, b, initial, time=time, caller=caller)


def _check_broadcasts(op: str, name: str, array: Array, shape: tuple[int, ...], why: str) -> None:
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"{op}: {name} must broadcast to shape {shape}, {why}, got {array.shape}. "
            "Axes line up from the last, as in NumPy."
        )


def _layout(a: Array, b: Array, _: Array | None, *, time: Time, **__: Any) -> Layout:
    of_a = [()] * (b.ndim - a.ndim) + axes_of(a)
    axes = [own or other for own, other in zip(axes_of(b), of_a, strict=True)]
    channels = tuple(() if i == time.axis else own for i, own in enumerate(axes, -b.ndim))
    return spec_of(*axes), {"batch": channels}


@jitted(_layout)
def _linear_scan(a: Array, b: Array, initial: Array | None, *, time: Time, caller: Caller) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        dtype = inexact_dtype(jnp.result_type(a, b))
        dtype = (
            jnp.result_type(dtype, 1j)
            if initial is not None and jnp.iscomplexobj(initial)
            else dtype
        )
    wide, a = accumulation_dtype(dtype), a.reshape((1,) * (b.ndim - a.ndim) + a.shape)
    if initial is not None:
        channels = b.shape[: time.axis] + b.shape[time.axis :][1:]
        initial = jnp.expand_dims(jnp.broadcast_to(initial.astype(wide), channels), time.axis)
    terms = Terms(a.astype(wide if time.is_constant(a) else dtype), b.astype(dtype), initial)
    return terms.b if b.size == 0 else run_scan(terms, time, caller)
