"""JAX's random primitives, as its own Threefry generator computes them on each key's two words."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxops._src.primitives.loop.refusal import NoKernelError

_NAME = "threefry2x32"


def _for_each(function: Callable[..., Array], rank: int) -> Callable[..., Array]:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=_NAME)


def seed(seeds: Array, *, impl: object) -> Array:
    return _keys(_for_each(threefry.seed, seeds.ndim)(seeds))


def split(keys: Array, *, shape: tuple[int, ...]) -> Array:
    one = _for_each(lambda words: threefry.split(words, shape), keys.ndim)
    return _keys(one(jax.random.key_data(keys)))


def fold_in(keys: Array, numbers: Array) -> Array:
    shape = np.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return _keys(_for_each(threefry.fold_in, len(shape))(words, jnp.broadcast_to(numbers, shape)))


def bits(keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1) -> Array:
    if num_streams != 1:
        raise NoKernelError("it draws several streams of random bits at once")
    one = _for_each(lambda words: threefry.random_bits(words, bit_width, shape), keys.ndim)
    return one(jax.random.key_data(keys))


def counters(*, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The high and low words of each element's number. A step has under 2^31 elements."""
    zeros = jnp.zeros(shape, np.uint32)
    terms = (
        lax.broadcasted_iota(np.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]))
        for axis in range(len(shape))
    )
    return zeros, sum(terms, zeros)
