"""`linear_scan`: first-order linear recurrences."""

from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives.scan import Terms, Time, run_scan, with_cuts

_OP = "linear_scan"


@overload
def linear_scan(
    a: Input,
    b: Input,
    initial: Input | None = None,
    *,
    axis: int = 0,
    reverse: bool = False,
    resets: Input | None = None,
    return_state: Literal[False] = False,
    implementation: Implementation = None,
) -> Array: ...


@overload
def linear_scan(
    a: Input,
    b: Input,
    initial: Input | None = None,
    *,
    axis: int = 0,
    reverse: bool = False,
    resets: Input | None = None,
    return_state: Literal[True],
    implementation: Implementation = None,
) -> tuple[Array, Array]: ...


def linear_scan(
    a: Input,
    b: Input,
    initial: Input | None = None,
    *,
    axis: int = 0,
    reverse: bool = False,
    resets: Input | None = None,
    return_state: bool = False,
    implementation: Implementation = None,
) -> Array | tuple[Array, Array]:
    """Every `h[t] = a[t] * h[t - 1] + b[t]` along `axis`.

    Args:
        a: Real or complex, of any sign and size. It broadcasts to `b` as in NumPy. A weakly typed
            one, such as `jnp.where(dones, 0, 0.999)`, is never rounded to half precision.
        b: The inputs.
        initial: `h` before the first step. It broadcasts to `b` without `axis`. Zero by default.
        axis: The axis of `b` that is time.
        reverse: Runs from the end: `h[t] = a[t] * h[t + 1] + b[t]`.
        resets: Booleans that broadcast to `b`. As for `lstm`, true at step `t` says that a new
            sequence starts there, in either direction. No value or derivative crosses it.
        return_state: Also gives the state after the last step taken, to pass as the next `initial`.
        implementation: `"native"`, `"xla"`, or `None` for the native kernels where they are faster.

    Returns:
        `h`, shaped as `b`, in the dtype that `a`, `b` and `initial` promote to, or a float for
        integers. With `return_state` it is `(h, last)`. A wider `initial` then widens only `last`,
        which is as it was carried: in float32 or wider.
    """
    caller = validate.make_caller(_OP, implementation)
    a = validate.as_data(_OP, "a", a)
    b = validate.as_data(_OP, "b", b)
    axis = validate.static_index(_OP, "axis", axis, b.ndim, f"b of shape {b.shape}")
    _check_broadcasts("a", a, b.shape, "that of b")
    if initial is not None:
        initial = validate.as_data(_OP, "initial", initial)
        shape = b.shape[:axis] + b.shape[axis + 1 :]
        _check_broadcasts("initial", initial, shape, f"that of b without axis {axis}")
    if resets is not None:
        resets = validate.as_resets(_OP, resets)
        _check_broadcasts("resets", resets, b.shape, "that of b")
    time = Time(
        axis=axis - b.ndim,
        reverse=validate.static_flag(_OP, "reverse", reverse),
        gives_last=validate.static_flag(_OP, "return_state", return_state),
    )
    h, *last = _linear_scan(a, b, initial, resets, time=time, caller=caller)
    return (h, last[0]) if last else h


def _check_broadcasts(name: str, array: Array, shape: tuple[int, ...], why: str) -> None:
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(given not in (1, size) for given, size in pairs):
        raise ValueError(
            f"{_OP}: {name} must broadcast to shape {shape}, {why}, got {array.shape}. "
            "Axes line up from the last, as in NumPy."
        )


def _layout(a: Array, b: Array, *others: Array | None, time: Time, **static: Any) -> Layout:
    of_a = [()] * (b.ndim - a.ndim) + axes_of(a)
    axes = [of_b or other for of_b, other in zip(axes_of(b), of_a, strict=True)]
    place = b.ndim + time.axis
    before, after = axes[:place], axes[place + 1 :]
    specs = [spec_of(*axes), spec_of(*before, *after)]
    return specs if time.gives_last else specs[:1], {"batch": (*before, (), *after)}


def _dtypes(a: Array, b: Array, initial: Array | None, time: Time) -> tuple[np.dtype, np.dtype]:
    """That of the scan's steps, and that of `h`, which may be narrower."""
    with jax.numpy_dtype_promotion("standard"):
        of_terms = inexact_dtype(jnp.result_type(a, b))
        of_all = of_terms if initial is None else jnp.result_type(of_terms, initial)
        if not time.gives_last:
            return of_all, of_all
        of_h = jnp.result_type(of_terms, 1j) if of_all.kind == "c" else of_terms
    return of_h if accumulation_dtype(of_h) == accumulation_dtype(of_all) else of_all, of_h


def _cuts(resets: Array, steps: int, time: Time) -> Array:
    """The steps that start from zero. A reset lies before its step, whichever way time runs."""
    resets = jnp.broadcast_to(resets, time.step_shape(resets.shape, steps))
    return time.previous(resets, None) if time.reverse else resets


@jitted(_layout)
def _linear_scan(
    a: Array, b: Array, initial: Array | None, resets: Array | None, *, time: Time, caller: Caller
) -> list[Array]:
    dtype, h_dtype = _dtypes(a, b, initial, time)
    wide = accumulation_dtype(dtype)
    is_weak = jax.typeof(a).weak_type
    a = lax.broadcast_to_rank(a.astype(wide), b.ndim)
    state_shape = time.step_shape(b.shape)
    if initial is not None:
        channels = b.shape[: time.axis] + b.shape[time.axis :][1:]
        initial = jnp.broadcast_to(initial.astype(wide), channels).reshape(state_shape)

    if b.size == 0:
        h, last = b, [jnp.zeros(state_shape, wide) if initial is None else initial]
    else:
        terms = Terms(a, b, initial)
        if resets is not None:
            cuts = _cuts(lax.broadcast_to_rank(resets, b.ndim), b.shape[time.axis], time)
            terms = with_cuts(terms, cuts, time)
        if not time.is_constant(terms.a):  # The kernels then take it in the steps' dtype.
            dtype = wide if is_weak else dtype
            terms = terms._replace(a=terms.a.astype(dtype))
        h, *last = run_scan(terms._replace(b=b.astype(dtype)), time, caller)
    h = h.astype(h_dtype)
    return [h, last[0].squeeze(time.axis)] if time.gives_last else [h]
