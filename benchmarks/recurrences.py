"""Recurrent programs in plain JAX and Flax, of the shapes that public projects have.

Each function builds one from its sizes. None of them knows of jaxops.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, lax, nn

from benchmarks.policies import ENDING
from benchmarks.workload import normal


class Program(NamedTuple):
    loss: Callable[..., Array]
    arguments: list[Any]  # the parameters first


class Weights(NamedTuple):
    w_ih: Array
    w_hh: Array


class LSTMState(NamedTuple):
    h: Array
    c: Array


def _draw_weights(features: int, hidden: int, gates: int) -> Weights:
    return Weights(
        w_ih=normal((features, gates * hidden), seed=1) / features**0.5,
        w_hh=normal((hidden, gates * hidden), seed=2) / hidden**0.5,
    )


def _init(model: linen.Module, x: Array) -> Any:
    """The variables do not depend on the number of steps, so two are enough."""
    return jax.jit(model.init)(jax.random.key(0), x[:, :2])


def _mean_square(y: Array) -> Array:
    return jnp.mean(jnp.square(y.astype(jnp.float32)))


def _gru(weights: Weights, h: Array, x: Array) -> Array:
    x_r, x_z, x_n = jnp.split(x @ weights.w_ih, 3, -1)
    h_r, h_z, h_n = jnp.split(h @ weights.w_hh, 3, -1)
    z = nn.sigmoid(x_z + h_z)
    return z * h + (1 - z) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)


def _lstm(weights: Weights, state: LSTMState, x: Array) -> LSTMState:
    i, f, g, o = jnp.split(x @ weights.w_ih + state.h @ weights.w_hh, 4, -1)
    c = nn.sigmoid(f) * state.c + nn.sigmoid(i) * jnp.tanh(g)
    return LSTMState(nn.sigmoid(o) * jnp.tanh(c), c)


def _zero_state(batch: int, hidden: int) -> LSTMState:
    zeros = jnp.zeros((batch, hidden))
    return LSTMState(zeros, zeros)


def reset_gru(time: int, batch: int, hidden: int) -> Program:
    """A policy whose state starts anew with each episode, as in purejaxrl and JaxMARL."""

    def loss(weights: Weights, x: Array, resets: Array) -> Array:
        def step(h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            x, is_reset = now
            h = _gru(weights, jnp.where(is_reset[:, None], 0, h), x)
            return h, h

        _, y = lax.scan(step, jnp.zeros((batch, hidden)), (x, resets))
        return _mean_square(y)

    weights = _draw_weights(hidden, hidden, gates=3)
    resets = jax.random.bernoulli(jax.random.key(0), ENDING, (time, batch))
    return Program(loss, [weights, normal((time, batch, hidden)), resets])


def gru_large_batch(time: int, batch: int, hidden: int, features: int) -> Program:
    """A GRU written for one sequence and mapped over many, as in XLand-MiniGrid."""

    def loss(weights: Weights, x: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            h = _gru(weights, h, x)
            return h, h

        def one_sequence(x: Array) -> Array:
            return lax.scan(step, jnp.zeros(hidden), x)[1]

        return _mean_square(jax.vmap(one_sequence)(x))

    weights = _draw_weights(features, hidden, gates=3)
    return Program(loss, [weights, normal((batch, time, features))])


def masked_lstm(time: int, batch: int, hidden: int, features: int) -> Program:
    """A masked step keeps the old state, as in Keras."""

    def loss(weights: Weights, x: Array, mask: Array) -> Array:
        def step(old: LSTMState, now: tuple[Array, Array]) -> tuple[LSTMState, Array]:
            x, is_valid = now
            new = _lstm(weights, old, x)
            h = jnp.where(is_valid[:, None], new.h, old.h)
            c = jnp.where(is_valid[:, None], new.c, old.c)
            return LSTMState(h, c), h

        _, y = lax.scan(step, _zero_state(batch, hidden), (x, mask))
        return _mean_square(y)

    weights = _draw_weights(features, hidden, gates=4)
    mask = jnp.arange(time)[:, None] < jnp.linspace(time // 4, time, batch)
    return Program(loss, [weights, normal((time, batch, features)), mask])


def remat_lstm(time: int, batch: int, hidden: int, features: int) -> Program:
    """A stock Flax LSTM whose step is under a checkpoint, to save memory."""
    model = linen.RNN(linen.remat(linen.OptimizedLSTMCell)(hidden))

    def loss(variables: Any, x: Array) -> Array:
        y: Any = model.apply(variables, x)
        return _mean_square(y[:, -1])

    x = normal((batch, time, features))
    return Program(loss, [_init(model, x), x])


def long_lstm_last_state(time: int, batch: int, hidden: int, features: int) -> Program:
    """It keeps only its last state, so without a gradient it needs almost no memory."""

    def loss(weights: Weights, x: Array) -> Array:
        def step(state: LSTMState, x: Array) -> tuple[LSTMState, None]:
            return _lstm(weights, state, x), None

        last, _ = lax.scan(step, _zero_state(batch, hidden), x)
        return _mean_square(last.h)

    weights = _draw_weights(features, hidden, gates=4)
    return Program(loss, [weights, normal((time, batch, features))])


def bf16_encoder(time: int, batch: int, hidden: int, features: int) -> Program:
    """A stock Flax LSTM in bfloat16 that returns its carry at each sequence's length."""
    model = linen.RNN(linen.OptimizedLSTMCell(hidden, dtype=jnp.bfloat16), return_carry=True)

    def loss(variables: Any, x: Array, lengths: Array) -> Array:
        (c, h), _ = model.apply(variables, x, seq_lengths=lengths)
        return _mean_square(c) + _mean_square(h)

    x = normal((batch, time, features), jnp.bfloat16)
    lengths = jnp.linspace(1, time, batch).astype(jnp.int32)
    return Program(loss, [_init(model, x), x, lengths])
