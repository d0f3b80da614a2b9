"""What the programs are built from."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from benchmarks.policies import ENDING
from benchmarks.workload import normal


class Program(NamedTuple):
    loss: Callable[..., Array]
    arguments: list[object]  # the parameters first


class Weights(NamedTuple):
    w_ih: Array
    w_hh: Array


class LSTMState(NamedTuple):
    h: Array
    c: Array


def draw_matrix(*shape: int, seed: int) -> Array:
    """Or a stack of them. A product with it keeps its other operand's scale."""
    return normal(shape, seed=seed) / shape[-2] ** 0.5


def draw_weights(features: int, hidden: int, gates: int, seed: int = 1) -> Weights:
    """It uses `seed` and the next one."""
    return Weights(
        w_ih=draw_matrix(features, gates * hidden, seed=seed),
        w_hh=draw_matrix(hidden, gates * hidden, seed=seed + 1),
    )


def draw_resets(time: int, batch: int) -> Array:
    return jax.random.bernoulli(jax.random.key(0), ENDING, (time, batch))


def mean_square(y: Array) -> Array:
    return jnp.mean(jnp.square(y.astype(jnp.float32)))


def rms_norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-4)).astype(x.dtype)


def gru_step(weights: Weights, h: Array, x: Array) -> Array:
    x_r, x_z, x_n = jnp.split(x @ weights.w_ih, 3, -1)
    h_r, h_z, h_n = jnp.split(h @ weights.w_hh, 3, -1)
    z = nn.sigmoid(x_z + h_z)
    return z * h + (1 - z) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)


def dreamer_update(h: Array, reset: Array, candidate: Array, update: Array) -> Array:
    """The next state of DreamerV3's GRU, from its gates."""
    return h + nn.sigmoid(update - 1) * (jnp.tanh(nn.sigmoid(reset) * candidate) - h)


def lstm_step(weights: Weights, state: LSTMState, x: Array) -> LSTMState:
    i, f, g, o = jnp.split(x @ weights.w_ih + state.h @ weights.w_hh, 4, -1)
    c = nn.sigmoid(f) * state.c + nn.sigmoid(i) * jnp.tanh(g)
    return LSTMState(nn.sigmoid(o) * jnp.tanh(c), c)


def zero_state(batch: int, hidden: int) -> LSTMState:
    zeros = jnp.zeros((batch, hidden))
    return LSTMState(zeros, zeros)


def reset_gru_loss(weights: Weights, x: Array, resets: Array) -> Array:
    """`x` is [time, batch, features]."""

    def step(h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        x, is_reset = now
        h = gru_step(weights, jnp.where(is_reset[:, None], 0, h), x)
        return h, h

    _, y = lax.scan(step, jnp.zeros((x.shape[1], len(weights.w_hh))), (x, resets))
    return mean_square(y)
