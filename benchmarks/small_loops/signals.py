"""Loops over a signal, with one or two numbers for a state."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.recurrences.parts import Program
from benchmarks.small_loops.parts import Scan, summed
from benchmarks.workload import normal


def bounded_returns(scan: Scan, steps: int, batch: int) -> Program:
    """Returns that may not fall below the value estimate."""

    def step(later: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        value, reward, is_alive = now
        later = reward + 0.99 * is_alive * jnp.maximum(value, 0.05 * value + 0.95 * later)
        return later, later

    def loss(values: Array, rewards: Array, is_alive: Array) -> Array:
        returns = scan(step, 0.0, (values, rewards, is_alive), reverse=True)[1]
        return ((returns - values) ** 2).mean()

    values, rewards, luck = (normal((batch, steps), seed=seed) for seed in range(3))
    return summed(loss, [values, rewards, (luck > -2.05).astype(jnp.float32)])


@jax.custom_jvp
def _spike(voltage: Array) -> Array:
    return (voltage > 0).astype(voltage.dtype)


@_spike.defjvp
def _surrogate(voltage: tuple[Array], change: tuple[Array]) -> tuple[Array, Array]:
    return _spike(voltage[0]), change[0] / (1 + 5 * jnp.abs(voltage[0])) ** 2


def spiking_neurons(scan: Scan, steps: int, batch: int, width: int) -> Program:
    """Leaky, with a surrogate gradient and no recurrent weights."""

    def step(state: tuple[Array, Array], current: Array) -> tuple[tuple[Array, Array], Array]:
        synapse = 0.8 * state[0] + current
        voltage = 0.9 * state[1] + synapse
        fired = _spike(voltage - 1)
        return (synapse, voltage - fired), fired

    def loss(currents: Array) -> Array:
        spikes = scan(step, (jnp.zeros(width),) * 2, currents)[1]
        return ((spikes.mean(0) - 0.1) ** 2).mean()

    return summed(loss, [0.3 * normal((batch, steps, width))])


def audio_envelope(scan: Scan, steps: int, batch: int) -> Program:
    """A compressor's, with one rate for attack and one for release."""

    def loss(rates: Array, sound: Array) -> Array:
        def step(level: Array, size: Array) -> tuple[Array, Array]:
            level += jnp.where(size > level, rates[0], rates[1]) * (size - level)
            return level, level

        return ((sound / (1 + scan(step, 0.0, jnp.abs(sound))[1])) ** 2).mean()

    return summed(loss, [jnp.array([0.1, 0.01]), normal((batch, steps))], (None, 0))
