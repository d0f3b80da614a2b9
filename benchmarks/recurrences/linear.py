"""Recurrences of the form `h[t] = a[t] * h[t - 1] + b[t]`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from benchmarks.recurrences.parts import Program, draw_matrix, draw_resets, mean_square
from benchmarks.workload import normal

_Step = tuple[Array, Array]  # a and b


def _compose(early: _Step, late: _Step) -> _Step:
    return late[0] * early[0], late[0] * early[1] + late[1]


def _associative_states(a: Array, b: Array) -> Array:
    return lax.associative_scan(_compose, (a, b))[1]


class _LRU(NamedTuple):
    """All but `x` are pairs of real arrays, which become one complex array."""

    pole: Array  # the logarithm of its decay, and its angle
    into_state: Array
    from_state: Array
    x: Array


def lru_associative(time: int, batch: int, hidden: int, features: int) -> Program:
    """Complex, with one pole for all steps, as in S5 and the LRU."""

    def as_complex(pair: Array) -> Array:
        return pair[0] + 1j * pair[1]

    def loss(layer: _LRU) -> Array:
        pole = jnp.exp(-0.01 * jnp.exp(layer.pole[0]) + 1j * layer.pole[1])
        driven = layer.x @ as_complex(layer.into_state)
        states = jax.vmap(_associative_states)(jnp.broadcast_to(pole, driven.shape), driven)
        return mean_square((states @ as_complex(layer.from_state)).real)

    layer = _LRU(
        pole=normal((2, hidden), seed=1),
        into_state=draw_matrix(2, features, hidden, seed=2),
        from_state=draw_matrix(2, hidden, features, seed=3),
        x=normal((batch, time, features)),
    )
    return Program(loss, [layer])


def rg_lru(time: int, batch: int, hidden: int, unroll: int) -> Program:
    """RecurrentGemma on a GPU: bfloat16 arrays, a float32 state, and an unrolled scan."""

    def step(h: Array, now: _Step) -> tuple[Array, Array]:
        a, b = now
        h = a.astype(h.dtype) * h + b.astype(h.dtype)
        return h, h.astype(jnp.bfloat16)

    def one_sequence(a: Array, b: Array) -> Array:
        return lax.scan(step, jnp.zeros(hidden), (a, b), unroll=unroll)[1]

    def loss(inputs: tuple[Array, Array]) -> Array:
        gate, x = inputs
        return mean_square(jax.vmap(one_sequence)(nn.sigmoid(gate + 3), x))

    gate = normal((batch, time, hidden), jnp.bfloat16, seed=1)
    x = normal((batch, time, hidden), jnp.bfloat16)
    return Program(loss, [(gate, x)])


class _Mamba(NamedTuple):
    log_decay: Array  # [channels, states]
    x: Array  # [batch, time, channels]
    step_size: Array  # likewise, before its softplus
    into_state: Array  # [batch, time, states]
    from_state: Array  # likewise


def _mamba(
    outputs: Callable[[Array, Array, Array], Array],
    time: int,
    batch: int,
    channels: int,
    states: int,
) -> Program:
    """`outputs` takes one sequence's a and b, as [time, channels, states], and `from_state`."""

    def loss(layer: _Mamba) -> Array:
        def one_sequence(x: Array, step_size: Array, into_state: Array, from_state: Array) -> Array:
            step_size = nn.softplus(step_size - 3)[..., None]
            a = jnp.exp(-step_size * jnp.exp(layer.log_decay))
            b = step_size * x[..., None] * into_state[:, None]
            return outputs(a, b, from_state)

        y = jax.vmap(one_sequence)(layer.x, layer.step_size, layer.into_state, layer.from_state)
        return mean_square(y)

    layer = _Mamba(
        log_decay=normal((channels, states), seed=1),
        x=normal((batch, time, channels)),
        step_size=normal((batch, time, channels), seed=2),
        into_state=normal((batch, time, states), seed=3),
        from_state=normal((batch, time, states), seed=4),
    )
    return Program(loss, [layer])


def mamba_associative(time: int, batch: int, channels: int, states: int) -> Program:
    """Mamba's selective scan, with the states of all steps in memory."""

    def outputs(a: Array, b: Array, from_state: Array) -> Array:
        return jnp.einsum("tcs,ts->tc", _associative_states(a, b), from_state)

    return _mamba(outputs, time, batch, channels, states)


def mamba_scan(time: int, batch: int, channels: int, states: int) -> Program:
    """Mamba's selective scan, as a loop that contracts its state in each step."""

    def step(h: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        a, b, from_state = now
        h = a * h + b
        return h, h @ from_state

    def outputs(a: Array, b: Array, from_state: Array) -> Array:
        return lax.scan(step, jnp.zeros_like(a[0]), (a, b, from_state))[1]

    return _mamba(outputs, time, batch, channels, states)


def discounted_returns(time: int, batch: int) -> Program:
    """Backwards in time, as rlax's lambda returns, GAE and V-trace."""

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = now
        total = error + 0.95 * discount * total
        return total, total

    def loss(errors: Array, discounts: Array) -> Array:
        _, returns = lax.scan(step, jnp.zeros(batch), (errors, discounts), reverse=True)
        return mean_square(returns)

    return Program(loss, [normal((time, batch)), 0.99 * ~draw_resets(time, batch)])
