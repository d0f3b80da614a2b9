"""Cells with dense weights, in other forms than one product of the state in each step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from benchmarks.recurrences.parts import (
    LSTMState,
    Program,
    Weights,
    draw_matrix,
    draw_resets,
    draw_weights,
    dreamer_update,
    lstm_step,
    mean_square,
    reset_gru_loss,
    rms_norm,
    zero_state,
)
from benchmarks.workload import normal

_TwoStates = tuple[LSTMState, LSTMState]


def stacked_cells(time: int, batch: int, hidden: int, features: int) -> Program:
    """Two layers in one step, as in Haiku's `DeepRNN` and Keras' `StackedRNNCells`."""

    def loss(weights: tuple[Weights, Weights], x: Array) -> Array:
        def step(states: _TwoStates, x: Array) -> tuple[_TwoStates, Array]:
            lower = lstm_step(weights[0], states[0], x)
            upper = lstm_step(weights[1], states[1], nn.relu(lower.h))
            return (lower, upper), upper.h

        zeros = zero_state(batch, hidden)
        _, y = lax.scan(step, (zeros, zeros), x)
        return mean_square(y)

    lower = draw_weights(features, hidden, gates=4)
    upper = draw_weights(hidden, hidden, gates=4, seed=3)
    return Program(loss, [(lower, upper), normal((time, batch, features))])


def ensemble_gru(time: int, batch: int, hidden: int, members: int) -> Program:
    """A `vmap` over weights inside the loss, as for twin critics or a network for each agent."""

    def loss(weights: Weights, x: Array, resets: Array) -> Array:
        return jax.vmap(reset_gru_loss, (0, None, None))(weights, x, resets).mean()

    weights = Weights(
        w_ih=draw_matrix(members, hidden, 3 * hidden, seed=1),
        w_hh=draw_matrix(members, hidden, 3 * hidden, seed=2),
    )
    return Program(loss, [weights, normal((time, batch, hidden)), draw_resets(time, batch)])


def rate_rnn(time: int, batch: int, hidden: int) -> Program:
    """A leaky network of firing rates, whose product is of `tanh` of its state."""

    def loss(weights: Array, x: Array) -> Array:
        def step(v: Array, x: Array) -> tuple[Array, Array]:
            v = v + 0.1 * (jnp.tanh(v) @ weights + x - v)
            return v, v

        _, y = lax.scan(step, jnp.zeros((batch, hidden)), x)
        return mean_square(y)

    return Program(loss, [draw_matrix(hidden, hidden, seed=1), normal((time, batch, hidden))])


def recurrent_dropout_lstm(time: int, batch: int, hidden: int, features: int) -> Program:
    """One mask for all steps, on the state before its product, as in Keras."""

    def loss(weights: Weights, x: Array, mask: Array) -> Array:
        def step(state: LSTMState, x: Array) -> tuple[LSTMState, Array]:
            state = lstm_step(weights, LSTMState(state.h * mask, state.c), x)
            return state, state.h

        _, y = lax.scan(step, zero_state(batch, hidden), x)
        return mean_square(y)

    kept = 0.8
    mask = jax.random.bernoulli(jax.random.key(0), kept, (batch, hidden)) / kept
    weights = draw_weights(features, hidden, gates=4)
    return Program(loss, [weights, normal((time, batch, features)), mask])


class _ResetFirstWeights(NamedTuple):
    inputs: Array
    gates: Array
    candidate: Array


def reset_first_gru(time: int, batch: int, hidden: int, features: int) -> Program:
    """The reset gate comes before the candidate's product, as in Haiku."""

    def loss(weights: _ResetFirstWeights, x: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            x_z, x_r, x_n = jnp.split(x @ weights.inputs, 3, -1)
            h_z, h_r = jnp.split(h @ weights.gates, 2, -1)
            candidate = jnp.tanh(x_n + (nn.sigmoid(x_r + h_r) * h) @ weights.candidate)
            h = h + nn.sigmoid(x_z + h_z) * (candidate - h)
            return h, h

        _, y = lax.scan(step, jnp.zeros((batch, hidden)), x)
        return mean_square(y)

    weights = _ResetFirstWeights(
        inputs=draw_matrix(features, 3 * hidden, seed=1),
        gates=draw_matrix(hidden, 2 * hidden, seed=2),
        candidate=draw_matrix(hidden, hidden, seed=3),
    )
    return Program(loss, [weights, normal((time, batch, features))])


def normed_gru(time: int, batch: int, hidden: int) -> Program:
    """An RMS norm of the state and the input, before one product in bfloat16, as in DreamerV3."""

    def loss(weights: Array, x: Array, resets: Array) -> Array:
        def step(h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            x, is_reset = now
            h = jnp.where(is_reset[:, None], 0, h)
            gates = rms_norm(jnp.concatenate([h, x], -1)) @ weights.astype(jnp.bfloat16)
            h = dreamer_update(h, *jnp.split(gates, 3, -1))
            return h, h

        _, y = lax.scan(step, jnp.zeros((batch, hidden), jnp.bfloat16), (x, resets))
        return mean_square(y)

    weights = draw_matrix(2 * hidden, 3 * hidden, seed=1)
    x = normal((time, batch, hidden), jnp.bfloat16)
    return Program(loss, [weights, x, draw_resets(time, batch)])
