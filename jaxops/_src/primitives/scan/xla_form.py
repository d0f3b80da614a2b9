"""A scan as plain JAX.

A CPU takes the steps in order. Elsewhere it is as in src/scan/cuda/affine.cuh: composed maps
predict the state before each chunk, and the chunks' own steps must lead there.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.scan.operands import Terms, Time

FEW_STEPS = 4  # XLA fuses so many with their neighbours
_CHUNK = 16

_Affine = tuple[Array, Array]  # a factor and an offset


def _step(a: Array, b: Array, state: Array) -> Array:
    return a.astype(state.dtype) * jnp.where(a == 0, 0, state) + b.astype(state.dtype)


def _composed(earlier: _Affine, later: _Affine) -> _Affine:
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def _unrolled(steps: list[tuple[Array, Array]], state: Array) -> list[Array]:
    return [state := _step(a, b, state) for a, b in steps]


def _in_order(a: Array, b: Array, state: Array, time: Time) -> Array:
    count, axis = b.shape[time.axis], b.ndim + time.axis

    def at(index: Array | int) -> tuple[Array, Array]:
        factor = a if time.is_constant(a) else lax.dynamic_index_in_dim(a, index, axis)
        return factor, lax.dynamic_index_in_dim(b, index, axis)

    if isinstance(count, int) and count <= (FEW_STEPS if custom_call.is_for_cpu() else _CHUNK):
        order = -1 if time.reverse else 1
        states = _unrolled([*map(at, range(count))][::order], state)
        return lax.concatenate(states[::order], axis).astype(b.dtype)

    def advance(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index = count - 1 - step if time.reverse else step
        state = _step(*at(index), carry[0])
        return state, lax.dynamic_update_index_in_dim(carry[1], state.astype(b.dtype), index, axis)

    return lax.fori_loop(0, count, advance, (state, b))[1]


def _agree(x: Array, y: Array, size: Array) -> Array:
    info = jnp.finfo(x.dtype)
    is_near = abs(x - y) < 2**9 * float(info.eps) * size + float(info.tiny)
    return jnp.all(is_near | (x == y) | (jnp.isnan(x) & jnp.isnan(y)))


def in_chunks(a: Array, b: Array, state: Array, time: Time) -> Array:
    count, axis = b.shape[time.axis], b.ndim + time.axis
    spare, flip = -count % _CHUNK, lambda array: jnp.flip(array, axis) if time.reverse else array

    def by_step(array: Array, fill: int) -> tuple[Array, ...]:
        """Step k of all chunks, for each k."""
        array = jnp.broadcast_to(array, (*array.shape[:axis], count, *array.shape[axis + 1 :]))
        padding = [(0, spare * (other == axis), 0) for other in range(b.ndim)]
        array = lax.pad(flip(array).astype(state.dtype), jnp.array(fill, state.dtype), padding)
        shape = (*array.shape[:axis], (count + spare) // _CHUNK, _CHUNK, *array.shape[axis + 1 :])
        return jnp.unstack(array.reshape(shape), axis=axis + 1)

    steps = list(zip(by_step(a, 1), by_step(b, 0), strict=True))
    maps = lax.associative_scan(_composed, functools.reduce(_composed, steps), axis=axis)
    ends = maps[0] * state + maps[1]
    size = abs(starts := Time(time.axis, False).previous(ends, state))
    states = _unrolled(steps, starts)
    for factor, offset in steps:
        size = abs(factor) * size + abs(offset)
    whole = lax.collapse(jnp.stack(states, axis + 1), axis, axis + 2)
    h = flip(lax.slice_in_dim(whole, 0, count, axis=axis)).astype(b.dtype)
    return lax.cond(_agree(states[-1], ends, size), lambda: h, lambda: _in_order(a, b, state, time))


def scan(terms: Terms, time: Time) -> list[Array]:
    a, b, state, _ = terms
    wide = accumulation_dtype(b.dtype)
    if state is None:
        state = jnp.zeros_like(time.first(b), wide)
    count = b.shape[time.axis]
    is_long = isinstance(count, int) and count > _CHUNK
    run = in_chunks if is_long and not custom_call.is_for_cpu() else _in_order
    if not time.gives_last:
        return [run(a, b, state, time)]
    h = run(a, b.astype(wide), state, time)
    return [h.astype(b.dtype), time.last(h)]
