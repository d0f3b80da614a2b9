"""The rejection samplers that are primitives in JAX. Each spends its keys as JAX does."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from jaxops._src.primitives.loop.reading import random_numbers
from jaxops._src.primitives.loop.reading.maps import for_each

_LEAST_RATE_TO_REJECT = 10
# Where the other method is chosen, JAX rejects at this rate.
_IDLE_RATE = 1e5


def gamma(keys: Array, shapes: Array, *, log_space: bool) -> Array:
    """Each element gets a key of its own."""
    random_numbers.check_known("gamma variates")
    own_keys = random_numbers.split(keys, shape=shapes.shape[keys.ndim :])
    sample = functools.partial(_one_gamma, log_space=log_space)
    return for_each(sample, shapes.ndim)(own_keys, shapes)


def _one_gamma(key: Array, shape: Array, *, log_space: bool) -> Array:
    """Below a shape of 1, Gamma(shape) = Gamma(shape + 1) U^(1 / shape)."""
    key, last_key = random.split(key)
    is_direct = shape >= 1
    scale = jnp.where(is_direct, shape, shape + 1) - 1 / 3
    cube = _accepted_cube(key, scale)
    if not log_space:
        uniform = 1 - random.uniform(last_key, (), shape.dtype)
        return scale * cube * jnp.where(is_direct, 1, uniform ** (1 / shape))
    log_uniform = -random.exponential(last_key, (), shape.dtype)
    log_factor = jnp.where(is_direct | (log_uniform == 0), 0, log_uniform * (1 / shape))
    return jnp.log(scale) + jnp.log(cube) + log_factor


def _accepted_cube(key: Array, scale: Array) -> Array:
    """Marsaglia and Tsang's method: `scale` times it has the shape `scale` + 1/3."""
    spread = (1 / 3) / jnp.sqrt(scale)
    one = jnp.ones_like(scale)

    def draw_normal(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, normal_key = random.split(state[0])
        normal = random.normal(normal_key, (), scale.dtype)
        return key, normal, 1 + normal * spread

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, normal_key, uniform_key = random.split(state[0], 3)
        first: tuple[Array, ...] = normal_key, one, -one
        _, normal, root = lax.while_loop(lambda drawn: drawn[2] <= 0, draw_normal, first)
        square, cube = normal * normal, root * root * root
        uniform = random.uniform(uniform_key, (), scale.dtype)
        is_past_squeeze = uniform >= 1 - 0.0331 * (square * square)
        is_past_density = jnp.log(uniform) >= square / 2 + scale * (1 - cube + jnp.log(cube))
        return key, cube, is_past_squeeze & is_past_density

    first: tuple[Array, ...] = key, one, jnp.isfinite(scale)
    return lax.while_loop(lambda state: state[2], propose, first)[1]


def poisson(keys: Array, rates: Array, *, dtype: np.dtype) -> Array:
    """The elements of one key share each round's draw. A rate that is not finite gives -1."""
    random_numbers.check_known("Poisson variates")

    def of_key(key: Array, rates: Array) -> Array:
        is_small = rates < _LEAST_RATE_TO_REJECT
        is_large = jnp.isfinite(rates) & ~is_small
        counted = _count_arrivals(key, jnp.where(is_small, rates, 0))
        accepted = _accepted_count(key, jnp.where(is_large, rates, _IDLE_RATE))
        counts = jnp.where(is_large, accepted.astype(dtype), counted.astype(dtype))
        return jnp.where(rates == 0, 0, counts)

    return for_each(of_key, keys.ndim)(keys, rates)


def _count_arrivals(key: Array, rates: Array) -> Array:
    """Knuth's method: how many exponential waits fit in the rate."""

    def wait(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, counts, times = state
        key, wait_key = random.split(key)
        waits = -jnp.log(random.uniform(wait_key, rates.shape, rates.dtype))
        return key, counts + (times < rates), times + waits

    first: tuple[Array, ...] = key, jnp.full(rates.shape, -1, np.int32), jnp.zeros_like(rates)
    return lax.while_loop(lambda state: (state[2] < rates).any(), wait, first)[1]


def _accepted_count(key: Array, rates: Array) -> Array:
    """Hörmann's transformed rejection, PTRS, with the names and constants of his paper."""
    b = 0.931 + 2.53 * jnp.sqrt(rates)
    a = -0.059 + 0.02483 * b
    hat_area = 1.1239 + 1.1328 / (b - 3.4)
    squeeze = 0.9277 - 3.6224 / (b - 2)

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, counts, is_open = state
        key, *pair = random.split(key, 3)
        u, v = (random.uniform(one, rates.shape, rates.dtype) for one in pair)
        u -= 0.5
        margin = 0.5 - abs(u)
        k = jnp.floor((2 * a / margin + b) * u + rates + 0.43)
        log_height = jnp.log(v * hat_area / (a / (margin * margin) + b))
        is_under = log_height <= -rates + k * jnp.log(rates) - lax.lgamma(k + 1)
        is_far_out = (k < 0) | ((margin < 0.013) & (v > margin))
        is_accepted = ((margin >= 0.07) & (v <= squeeze)) | (is_under & ~is_far_out)
        return key, jnp.where(is_open, k, counts), is_open & ~is_accepted

    first: tuple[Array, ...] = key, jnp.zeros_like(rates), jnp.ones(rates.shape, bool)
    return lax.while_loop(lambda state: state[2].any(), propose, first)[1]
