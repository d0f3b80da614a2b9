"""JAX's random primitives, as its own Threefry generator computes them on each key's two words."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxops._src.primitives.loop.reading.maps import for_each
from jaxops._src.primitives.loop.refusal import NoKernelError

_NAME = "threefry2x32"
_NEWEST_KNOWN_JAX = (0, 12)


def _keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=_NAME)


def seed(seeds: Array, *, impl: object) -> Array:
    return _keys(for_each(threefry.seed, seeds.ndim)(seeds))


def split(keys: Array, *, shape: tuple[int, ...]) -> Array:
    one = for_each(lambda words: threefry.split(words, shape), keys.ndim)
    return _keys(one(jax.random.key_data(keys)))


def fold_in(keys: Array, numbers: Array) -> Array:
    shape = np.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return _keys(for_each(threefry.fold_in, len(shape))(words, jnp.broadcast_to(numbers, shape)))


def bits(
    keys: Array,
    *,
    bit_width: int,
    shape: tuple[int, ...],
    num_streams: int = 1,
    order: object = None,
) -> list[Array]:
    """JAX gives "unordered" bits in the usual order, and lowers no other."""
    if order not in (None, "unordered"):
        raise NoKernelError(f"it draws random bits in the order {order}")

    def of_key(words: Array) -> list[Array]:
        if num_streams == 1:
            return [threefry.random_bits(words, bit_width, shape)]
        return _streams(words, bit_width, shape, num_streams)

    return for_each(of_key, keys.ndim)(jax.random.key_data(keys))


def _streams(words: Array, bit_width: int, shape: tuple[int, ...], count: int) -> list[Array]:
    """One run of Threefry gives two streams of 32 bits, or one of 64. More runs split the key."""
    check_known("random bits in several streams")
    runs = count if bit_width == 64 else count // 2
    keys = [words] if runs == 1 else list(threefry.split(words, (runs,)))
    draw = threefry.raw_bits  # type: ignore[attr-defined]
    pairs = [[half.astype(f"uint{bit_width}") for half in draw(key, shape)] for key in keys]
    if bit_width == 64:
        return [high << 32 | low for high, low in pairs]
    return [half for pair in pairs for half in pair]


def check_known(draws: str) -> None:
    """For draws whose definition JAX does not export, so that ours may fall behind it."""
    if jax.__version_info__[:2] > _NEWEST_KNOWN_JAX:
        raise NoKernelError(f"this version of JAX may draw {draws} in another way")


def counters(*, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The high and low words of each element's number. A step has under 2^31 elements."""
    zeros = jnp.zeros(shape, np.uint32)
    terms = (
        lax.broadcasted_iota(np.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]))
        for axis in range(len(shape))
    )
    return zeros, sum(terms, zeros)
