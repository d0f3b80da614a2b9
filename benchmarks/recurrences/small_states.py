"""Programs in which a loop with a small state stands beside large products."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array, lax

from benchmarks.recurrences.parts import Program, draw_matrix, mean_square
from benchmarks.workload import draw_ids, normal


@jax.custom_gradient
def _spike(voltage: Array) -> Any:
    return (voltage > 0).astype(voltage.dtype), lambda g: g / (1 + 25 * jnp.abs(voltage)) ** 2


def _fire(voltage: Array, current: Array) -> tuple[Array, Array]:
    spikes = _spike(voltage - 1)
    return 0.9 * voltage + current - spikes, spikes


def lif_layer(steps: int, batch: int, hidden: int, features: int) -> Program:
    """Elementwise, not linear, and with no recurrent weights."""

    def loss(weights: Array, x: Array) -> Array:
        first = jnp.zeros((batch, hidden))
        return mean_square(lax.scan(lambda voltage, x: _fire(voltage, x @ weights), first, x)[1])

    return Program(loss, [draw_matrix(features, hidden, seed=1), normal((steps, batch, features))])


def lif_stack(steps: int, batch: int, hidden: int, classes: int) -> Program:
    """A whole feed-forward spiking net in one scan."""

    def loss(weights: Sequence[Array], x: Array) -> Array:
        def step(voltages: list[Array], x: Array) -> tuple[list[Array], Array]:
            low, x = _fire(voltages[0], x @ weights[0])
            high, x = _fire(voltages[1], x @ weights[1])
            readout = 0.9 * voltages[2] + x @ weights[2]
            return [low, high, readout], readout

        return mean_square(lax.scan(step, [jnp.zeros((batch, width)) for width in widths], x)[1])

    widths = hidden, hidden, classes
    weights = [draw_matrix(hidden, width, seed=1 + i) for i, width in enumerate(widths)]
    return Program(loss, [weights, normal((steps, batch, hidden))])


def _texts(batch: int, labels: int, classes: int) -> Array:
    return jnp.asarray(1 + draw_ids(batch * labels, classes - 1, "uniform").reshape(batch, labels))


def ctc(steps: int, batch: int, labels: int, classes: int) -> Program:
    """Optax's loss, with the batch written out by hand."""

    def loss(logits: Array, texts: Array) -> Array:
        no_padding = jnp.zeros((batch, steps))
        return optax.ctc_loss(logits, no_padding, texts, jnp.zeros(texts.shape)).mean()

    return Program(loss, [normal((batch, steps, classes)), _texts(batch, labels, classes)])


def speech_model(steps: int, batch: int, hidden: int, labels: int, classes: int) -> Program:
    """A bidirectional LSTM over ragged sequences, and its CTC loss."""
    layer = nn.Bidirectional(
        nn.RNN(nn.OptimizedLSTMCell(hidden)), nn.RNN(nn.OptimizedLSTMCell(hidden))
    )

    def loss(params: tuple[Any, Array], x: Array, lengths: Array, texts: Array) -> Array:
        logits = jnp.asarray(layer.apply(params[0], x, seq_lengths=lengths)) @ params[1]
        padding = (jnp.arange(steps) >= lengths[:, None]).astype(logits.dtype)
        return optax.ctc_loss(logits, padding, texts, jnp.zeros(texts.shape)).mean()

    x = normal((batch, steps, 2 * hidden))
    params = layer.init(jax.random.key(0), x[:, :2]), draw_matrix(2 * hidden, classes, seed=1)
    lengths = jnp.linspace(steps // 2, steps, batch).astype(int)
    return Program(loss, [params, x, lengths, _texts(batch, labels, classes)])
