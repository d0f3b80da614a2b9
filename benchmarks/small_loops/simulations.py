"""Differential equations, and simulations that draw random numbers."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.recurrences.parts import Program
from benchmarks.small_loops.parts import Scan, keys, summed
from benchmarks.workload import normal

Pair = tuple[Array, Array]
_POPULATIONS = (1.0, 0.5)


def _runge_kutta(slope: Callable[[Array], Array], y: Array, dt: Array | float) -> Array:
    first = slope(y)
    second = slope(y + dt / 2 * first)
    third = slope(y + dt / 2 * second)
    return y + dt / 6 * (first + 2 * second + 2 * third + slope(y + dt * third))


def _predation(rates: Array, y: Array) -> Array:
    return jnp.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])])


def predator_and_prey(scan: Scan, steps: int, batch: int) -> Program:
    """Fits their rates through a Runge-Kutta solver."""

    def loss(rates: Array, seen: Array) -> Array:
        def step(y: Array, _: None) -> Pair:
            y = _runge_kutta(functools.partial(_predation, rates), y, 0.01)
            return y, y

        return ((scan(step, jnp.array(_POPULATIONS), None, length=steps)[1] - seen) ** 2).mean()

    return summed(loss, [1 + 0.1 * normal((batch, 4)), normal((batch, steps, 2), seed=1)])


def adaptive_steps(scan: Scan, end: int, batch: int) -> Program:
    """The same up to a time, in a `while_loop` that chooses its steps. Its slopes are forward's."""

    def solve(rates: Array) -> Array:
        advance = functools.partial(_runge_kutta, functools.partial(_predation, rates))

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            t, y, dt = state
            halves = advance(advance(y, dt / 2), dt / 2)
            error = lax.stop_gradient(jnp.abs(advance(y, dt) - halves).max()) / 1e-5 + 1e-3
            t, y = jnp.where(error < 1, t + dt, t), jnp.where(error < 1, halves, y)
            return t, y, jnp.minimum(0.9 * dt * error**-0.2, end - t + 1e-6)

        first = jnp.float32(0), jnp.array(_POPULATIONS), jnp.float32(0.01)
        return (lax.while_loop(lambda state: state[0] < end, step, first)[1] ** 2).sum()

    def with_slopes(rates: Array) -> Pair:
        along = functools.partial(jax.jvp, solve, (rates,))
        return jax.vmap(along, out_axes=(None, 0))((jnp.eye(4),))

    loss = jax.custom_vjp(solve)
    loss.defvjp(with_slopes, lambda slopes, cotangent: (cotangent * slopes,))
    return summed(loss, [1 + 0.1 * normal((batch, 4))])


def neural_ode(scan: Scan, steps: int, batch: int, width: int) -> Program:
    """Euler steps through a small network."""

    def loss(weights: Sequence[Array], start: Array) -> Array:
        def step(y: Array, _: None) -> Pair:
            y += 0.02 * jnp.tanh(jnp.tanh(y @ weights[0]) @ weights[1]) @ weights[2]
            return y, y

        return (scan(step, start, None, length=steps)[1] ** 2).mean()

    weights = _layers([(8, width), (width, width), (width, 8)], [0.3, 0.2, 0.2])
    return summed(loss, [weights, normal((batch, 8), seed=3)], (None, 0))


def _layers(shapes: Sequence[tuple[int, ...]], scales: Sequence[float]) -> list[Array]:
    return [scales[i] * normal(shape, seed=i) for i, shape in enumerate(shapes)]


def random_paths(scan: Scan, steps: int, batch: int) -> Program:
    """An option's price under stochastic volatility."""

    def loss(params: Array, key: Array) -> Array:
        speed, level, roughness = params

        def step(state: Pair, key: Array) -> tuple[Pair, None]:
            price, variance = state
            noise = 0.04 * jax.random.normal(key, (2,))
            spread = jnp.sqrt(jnp.maximum(variance, 1e-6))
            variance += 0.0016 * speed * (level - variance) + roughness * spread * noise[1]
            return (price * (1 + spread * noise[0]), variance), None

        (price, _), _ = scan(step, (1.0, 0.04), jax.random.split(key, steps))
        return jax.nn.relu(price - 1)

    return summed(loss, [jnp.array([2.0, 0.04, 0.2]), keys(batch)], (None, 0))


def pendulum(scan: Scan, steps: int, batch: int, width: int) -> Program:
    """Under a small policy that samples its action."""

    def loss(weights: Sequence[Array], key: Array) -> Array:
        def step(state: Pair, key: Array) -> tuple[Pair, Array]:
            angle, speed = state
            seen = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])
            mean = jnp.tanh(jnp.tanh(seen @ weights[0]) @ weights[1]) @ weights[2]
            torque = jnp.tanh(mean + 0.1 * jax.random.normal(key))
            speed = jnp.clip(0.98 * speed + 0.02 * (torque - jnp.sin(angle)), -8, 8)
            return (angle + 0.02 * speed, speed), jnp.cos(angle) + 0.1 * speed**2

        return scan(step, (jax.random.normal(key), 0.0), jax.random.split(key, steps))[1].mean()

    weights = _layers([(3, width), (width, width), (width,)], [0.3, 0.1, 0.1])
    return summed(loss, [weights, keys(batch)], (None, 0))
