"""One LSTM or GRU in a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array, lax

from benchmarks.recurrences.parts import (
    LSTMState,
    Program,
    Weights,
    draw_resets,
    draw_weights,
    gru_step,
    lstm_step,
    mean_square,
    reset_gru_loss,
    zero_state,
)
from benchmarks.workload import normal


def _init(model: linen.Module, x: Array) -> Any:
    """The variables do not depend on the number of steps, so two are enough."""
    return jax.jit(model.init)(jax.random.key(0), x[:, :2])


def reset_gru(time: int, batch: int, hidden: int) -> Program:
    """A policy whose state starts anew with each episode, as in purejaxrl and JaxMARL."""
    weights = draw_weights(hidden, hidden, gates=3)
    resets = draw_resets(time, batch)
    return Program(reset_gru_loss, [weights, normal((time, batch, hidden)), resets])


def gru_large_batch(time: int, batch: int, hidden: int, features: int) -> Program:
    """A GRU written for one sequence and mapped over many, as in XLand-MiniGrid."""

    def loss(weights: Weights, x: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            h = gru_step(weights, h, x)
            return h, h

        def one_sequence(x: Array) -> Array:
            return lax.scan(step, jnp.zeros(hidden), x)[1]

        return mean_square(jax.vmap(one_sequence)(x))

    weights = draw_weights(features, hidden, gates=3)
    return Program(loss, [weights, normal((batch, time, features))])


def masked_lstm(time: int, batch: int, hidden: int, features: int) -> Program:
    """A masked step keeps the old state, as in Keras."""

    def loss(weights: Weights, x: Array, mask: Array) -> Array:
        def step(old: LSTMState, now: tuple[Array, Array]) -> tuple[LSTMState, Array]:
            x, is_valid = now
            new = lstm_step(weights, old, x)
            h = jnp.where(is_valid[:, None], new.h, old.h)
            c = jnp.where(is_valid[:, None], new.c, old.c)
            return LSTMState(h, c), h

        _, y = lax.scan(step, zero_state(batch, hidden), (x, mask))
        return mean_square(y)

    weights = draw_weights(features, hidden, gates=4)
    mask = jnp.arange(time)[:, None] < jnp.linspace(time // 4, time, batch)
    return Program(loss, [weights, normal((time, batch, features)), mask])


def remat_lstm(time: int, batch: int, hidden: int, features: int) -> Program:
    """A stock Flax LSTM whose step is under a checkpoint, to save memory."""
    model = linen.RNN(linen.remat(linen.OptimizedLSTMCell)(hidden))

    def loss(variables: Any, x: Array) -> Array:
        y: Any = model.apply(variables, x)
        return mean_square(y[:, -1])

    x = normal((batch, time, features))
    return Program(loss, [_init(model, x), x])


def long_lstm_last_state(time: int, batch: int, hidden: int, features: int) -> Program:
    """It keeps only its last state, so without a gradient it needs almost no memory."""

    def loss(weights: Weights, x: Array) -> Array:
        def step(state: LSTMState, x: Array) -> tuple[LSTMState, None]:
            return lstm_step(weights, state, x), None

        last, _ = lax.scan(step, zero_state(batch, hidden), x)
        return mean_square(last.h)

    weights = draw_weights(features, hidden, gates=4)
    return Program(loss, [weights, normal((time, batch, features))])


def bf16_encoder(time: int, batch: int, hidden: int, features: int) -> Program:
    """A stock Flax LSTM in bfloat16 that returns its carry at each sequence's length."""
    model = linen.RNN(linen.OptimizedLSTMCell(hidden, dtype=jnp.bfloat16), return_carry=True)

    def loss(variables: Any, x: Array, lengths: Array) -> Array:
        (c, h), _ = model.apply(variables, x, seq_lengths=lengths)
        return mean_square(c) + mean_square(h)

    x = normal((batch, time, features), jnp.bfloat16)
    lengths = jnp.linspace(1, time, batch).astype(jnp.int32)
    return Program(loss, [_init(model, x), x, lengths])
