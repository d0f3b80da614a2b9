"""The elementwise functions that a kernel computes from others."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.loop.reading.maps import for_each
from jaxops._src.primitives.loop.refusal import NoKernelError


def _wide(function: Callable[..., Array]) -> Callable[..., Array]:
    """A half is rounded only once."""

    def widened(*operands: Array) -> Array:
        dtype = operands[0].dtype
        return function(*(one.astype(accumulation_dtype(dtype)) for one in operands)).astype(dtype)

    return widened


def _half_turns(x: Array) -> tuple[Array, Array]:
    """Exactly, the r in [-1/2, 1/2] and the sign (-1)^n for which x = n + r."""
    whole = jnp.rint(x)
    return x - whole, 1 - 2 * abs(lax.rem(whole, jnp.full_like(whole, 2)))


def _sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(rest == 0, 0 * x, sign * jnp.sin(math.pi * rest))


def _cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(abs(rest) == 0.5, 0, sign * jnp.sin(math.pi * (0.5 - abs(rest))))


def _in_half_turns(angle: Callable[..., Array], *operands: Array) -> Array:
    return angle(*operands) / math.pi


def _exp2m1(x: Array) -> Array:
    return jnp.where(abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.exp2(x) - 1)


def _gamma_sample_derivative(a: Array, x: Array) -> Array:
    a, x = jnp.broadcast_arrays(a, x)
    return for_each(lax.random_gamma_grad, a.ndim)(a, x)


def _incomplete_gamma_derivative(a: Array, x: Array) -> Array:
    """A sample x keeps its quantile P(a, x) as `a` moves, so dP/da = -dx/da dP/dx."""
    slope = _gamma_sample_derivative(a, x)
    return jnp.where(x == 0, slope, -slope / x * jnp.exp(a * jnp.log(x) - x - lax.lgamma(a)))


_OF_FLOATS: dict[str, Callable[..., Array]] = {
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    "asinpi": functools.partial(_in_half_turns, lax.asin),
    "acospi": functools.partial(_in_half_turns, lax.acos),
    "atanpi": functools.partial(_in_half_turns, lax.atan),
    "atan2pi": functools.partial(_in_half_turns, lax.atan2),
    "exp2m1": _exp2m1,
    "log2p1": lambda x: jnp.log1p(x) / math.log(2),
    "random_gamma_grad": _gamma_sample_derivative,
    "igamma_grad_a": _incomplete_gamma_derivative,
}


def in_total_order(x: Array) -> Array:
    """Floats become integers in the order -NaN < -inf < -0 < 0 < inf < NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _compare_totally(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return compare(in_total_order(x), in_total_order(y))


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info = jnp.finfo(x.dtype)
    if exponent_bits >= info.nexp and mantissa_bits >= info.nmant:
        return x
    if (exponent_bits, mantissa_bits) == (8, 7):
        return x.astype(jnp.bfloat16).astype(x.dtype)
    raise NoKernelError("it reduces precision to a format other than bfloat16")


def _next_after(x: Array, toward: Array) -> Array:
    """Neighbouring floats of one sign have neighbouring bits."""
    x, toward = jnp.broadcast_arrays(x, toward)
    word = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, word)
    moved = jnp.where((x < toward) == (x > 0), bits + 1, bits - 1)
    least = jnp.where(toward > 0, word.type(1), word.type(np.iinfo(word).min + 1))
    following = lax.bitcast_convert_type(jnp.where(x == 0, least, moved), x.dtype)
    return jnp.where(x == toward, toward, jnp.where(x == x, following, x) + 0 * jnp.sign(toward))


EXPANSIONS: dict[str, Callable[..., Array]] = {
    **{name: _wide(function) for name, function in _OF_FLOATS.items()},
    "eq_to": functools.partial(_compare_totally, lax.eq),
    "le_to": functools.partial(_compare_totally, lax.le),
    "lt_to": functools.partial(_compare_totally, lax.lt),
    "reduce_precision": _reduce_precision,
    "nextafter": _next_after,
}
