"""The primitives that a kernel runs as simpler ones. Each takes its primitive's parameters."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.primitives.loop.reading import functions, linear_algebra, random_numbers, samplers
from jaxops._src.primitives.loop.refusal import NoKernelError


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in bounds]


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _stack(*arrays: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


def _empty(*, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.zeros(shape, dtype)


def _empty_scalar(*, dtype: np.dtype, memory_space: object) -> Array:
    return jnp.zeros((), dtype)


def _cumulative(
    combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool
) -> Array:
    """After the round with distance d, an element holds the last 2 d. Halves are combined wide."""
    is_half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    totals = x.astype(np.float32) if is_half else x
    totals = lax.rev(totals, [axis]) if reverse else totals
    size = x.shape[axis]
    for level in range((size - 1).bit_length()):
        distance = 2**level
        done, later = _split(totals, sizes=[distance, size - distance], axis=axis)
        earlier = lax.slice_in_dim(totals, 0, size - distance, axis=axis)
        totals = lax.concatenate([done, combine(earlier, later)], axis)
    return (lax.rev(totals, [axis]) if reverse else totals).astype(x.dtype)


def _first_extreme(
    extreme: Callable[..., Array], x: Array, *, axes: tuple[int], index_dtype: np.dtype
) -> Array:
    """The first NaN wins, if there is one."""
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    numbers = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(is_extreme, numbers, x.shape[axis] - 1).min(axis)


def _sort(*arrays: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    """An element's place is the count of those that come before it. NaN comes last."""
    arrays = tuple(jnp.moveaxis(array, dimension, -1) for array in arrays)
    numbers = lax.iota(np.int32, arrays[0].shape[-1])
    is_before = numbers < numbers[:, None]  # [i, j]: whether j comes before i
    for key in reversed(arrays[:num_keys]):
        if jnp.iscomplexobj(key):
            raise NoKernelError("it sorts complex numbers")
        mine, other = key[..., :, None], key[..., None, :]
        is_less = (other < mine) | ((mine != mine) & (other == other))
        is_more = (other > mine) | ((other != other) & (mine == mine))
        is_before = is_less | (is_before & ~is_more)
    places = is_before.sum(-1, np.int32)
    sources = jnp.where(places[..., None, :] == numbers[:, None], numbers, 0).sum(-1, np.int32)
    taken = (jnp.take_along_axis(array, sources, -1, mode="clip") for array in arrays)
    return [jnp.moveaxis(array, -1, dimension) for array in taken]


def _top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> list[Array]:
    """Of equal elements, the first comes first."""
    numbers = lax.broadcasted_iota(np.int32, x.shape, axis)
    falling = ~functions.in_total_order(x)
    _, *ranked = _sort(falling, x, numbers, dimension=axis, is_stable=True, num_keys=1)
    return [lax.slice_in_dim(array, 0, k, axis=axis) for array in ranked]


EXPANSIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    **functions.EXPANSIONS,
    "split": _split,
    "unstack": _unstack,
    "stack": _stack,
    "tile": _tile,
    "empty": _empty,
    "empty2": _empty_scalar,
    "cumsum": functools.partial(_cumulative, lax.add),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
    "argmax": functools.partial(_first_extreme, jnp.max),
    "argmin": functools.partial(_first_extreme, jnp.min),
    "sort": _sort,
    "top_k": _top_k,
    "cholesky": linear_algebra.cholesky,
    "lu": linear_algebra.lu,
    "lu_pivots_to_permutation": linear_algebra.permutation_of,
    "qr": linear_algebra.qr,
    "triangular_solve": linear_algebra.triangular_solve,
    "random_seed": random_numbers.seed,
    "random_split": random_numbers.split,
    "random_fold_in": random_numbers.fold_in,
    "random_bits": random_numbers.bits,
    "random_gamma": samplers.gamma,
    "random_poisson": samplers.poisson,
    "iota_2x32_shape": random_numbers.counters,
}
