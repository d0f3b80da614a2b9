"""The parts that generated steps are made of. Each has a carry, and maps a signal to a signal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from tests.programs.custom_rules import spike_with_vjp, tanh_with_clipped_vjp


class Now(NamedTuple):
    """What a part may read besides its carry. The signal is [batch, hidden]."""

    signal: Array
    weights: Array  # [hidden, 4 * hidden], the part's own
    flag: Array  # [batch, 1]
    key: Array


class StepPart(NamedTuple):
    """`first(h, time)` gives a carry from an array like the signal. `engine` is what it runs on."""

    step: Callable  # (carry, now) -> (carry, signal)
    engine: str
    first: Callable = lambda h, time: h


PARTS = {}


def part(engine, **options):
    def register(step):
        PARTS[step.__name__] = StepPart(step, engine, **options)
        return step

    return register


def _both(h):
    return h, h


def _blocks(now):
    return jnp.split(now.weights, 4, -1)


def _key(h, time):
    return jax.random.key(1)


def _noise(key, like):
    return jax.random.normal(key, like.shape, np.float32).astype(like.dtype) / 4


@part("cell")
def rnn(h, now):
    w_ih, w_hh, *_ = _blocks(now)
    return _both(jnp.tanh(jnp.concatenate([now.signal, h], -1) @ jnp.concatenate([w_ih, w_hh])))


@part("cell", first=lambda h, time: (h, h / 2))
def lstm(carry, now):
    h, c = carry
    i, f, g, o = jnp.split(jnp.tile(now.signal, 4) + jnp.where(now.flag, 0, h) @ now.weights, 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


@part("cell")
def reset_first_gru(h, now):
    w_z, w_r, w_n, w_x = _blocks(now)
    x = now.signal @ w_x
    new = tanh_with_clipped_vjp(x + (nn.sigmoid(x + h @ w_r) * h) @ w_n)
    return _both(h + nn.sigmoid(h @ w_z - x) * (new - h))


@part("cell")
def three_products(h, now):
    first, second, third, _ = _blocks(now)
    shared = tanh_with_clipped_vjp(h @ first + now.signal)
    return jnp.tanh(jnp.tanh(shared @ second) @ third + shared), shared


@part("cell")
def normed_with_its_input(h, now):
    joined = jnp.concatenate([h, now.signal], -1)
    normed = joined * lax.rsqrt(jnp.mean(joined**2, -1, keepdims=True) + 0.1)
    return _both(jnp.tanh(normed @ jnp.concatenate(_blocks(now)[:2])))


@part("linear")
def average(s, now):
    return _both(s + nn.sigmoid(now.weights[0, : s.shape[-1]]) * (now.signal - s))


@part("linear")
def returns(s, now):
    return _both(now.signal + 0.9 * jnp.where(now.flag, 0, s * nn.sigmoid(now.signal)))


@part("linear")
def held(s, now):
    """Gives the carry from before the step."""
    return jnp.where(now.flag, s, (now.signal - s) / 3), s


@part("linear", first=lambda h, time: lax.complex(h, h / 2))
def rotation(s, now):
    angle = now.weights[1, : s.shape[-1]]
    s = 0.9 * jnp.exp(1j * angle) * s + now.signal
    return s, s.real - s.imag


@part("linear")
def cumulative_sum(s, now):
    return s + now.signal, (s + now.signal) / 8


@part("linear")
def transposed_and_back(s, now):
    return _both((s.T * nn.sigmoid(now.signal).T).T + now.signal)


@part("none", first=lambda h, time: h.sum())
def running_loss(total, now):
    return total + jnp.where(now.flag.any(), jnp.mean(now.signal**2), 0), now.signal


@part("none", first=lambda h, time: jnp.int32(3))
def counter(count, now):
    return count + 2, now.signal + jnp.sin(count.astype(now.signal.dtype))


@part("none")
def delay(previous, now):
    return now.signal, now.signal - previous / 2


@part("none", first=lambda h, time: (jnp.int32(-2), jnp.stack([h] * (time // 2))))
def buffer(carry, now):
    """Its row starts below zero, comes twice or more, and ends past the last."""
    count, rows = carry
    return (count + 1, rows.at[count * 2 // 3].set(now.signal)), now.signal


@part("none")
def noise_from_the_inputs(unused, now):
    return unused, now.signal + _noise(now.key, now.signal)


@part("keys", first=_key)
def noise_from_a_chain(key, now):
    key, fresh = jax.random.split(key)
    return key, now.signal + _noise(fresh, now.signal)


@part("loop")
def running_maximum(s, now):
    return _both(jnp.maximum(0.9 * s, now.signal))


@part("loop")
def spiking(v, now):
    spikes = spike_with_vjp(v - 0.3)
    return 0.8 * v + now.signal - spikes, spikes


# Near misses


@part("loop")
def state_enters_twice(s, now):
    return _both(s * s / 8 + jnp.tanh(now.signal))


@part("loop")
def state_divides(s, now):
    return _both(jnp.tanh(now.signal) / (s + 8))


@part("loop")
def state_selects(s, now):
    return _both(jnp.where(s > 0.2, s / 2, s) + now.signal)


@part("loop")
def gradient_stops(s, now):
    return _both(lax.stop_gradient(s) / 2 + s / 4 + now.signal)


@part("loop")
def elements_move(s, now):
    return _both(s.T.reshape(s.shape) / 2 + now.signal)


@part("loop", first=lambda h, time: (h, jax.random.key(2)))
def key_follows_the_state(carry, now):
    h, key = carry
    key = jax.random.fold_in(key, (h > 0).sum())
    h = jnp.tanh(h @ _blocks(now)[0] + now.signal + _noise(key, h))
    return (h, key), h


@part("loop")
def branch(unused, now):
    return unused, lax.cond(now.flag.any(), jnp.sin, jnp.tanh, now.signal)
