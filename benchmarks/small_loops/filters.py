"""Dynamic programs and filters."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.recurrences.parts import Program
from benchmarks.small_loops.parts import Scan, summed
from benchmarks.workload import draw_ids, normal


def hidden_markov_model(scan: Scan, steps: int, batch: int, states: int) -> Program:
    """The forward algorithm, as a CRF has it too."""

    def loss(params: tuple[Array, Array]) -> Array:
        transitions, scores = params

        def step(alpha: Array, score: Array) -> tuple[Array, None]:
            return jax.nn.logsumexp(alpha[:, None] + transitions, axis=0) + score, None

        return jax.nn.logsumexp(scan(step, jnp.zeros(states), scores)[0]) / steps

    params = normal((states, states)) - 4, normal((batch, steps, states), seed=1)
    return summed(loss, [params], ((None, 0),))


def ctc(scan: Scan, steps: int, batch: int, labels: int, classes: int) -> Program:
    """Optax's loss. It has its own `scan`."""

    def loss(logits: Array, text: Array) -> Array:
        no_padding = jnp.zeros((1, steps)), jnp.zeros((1, labels))
        return optax.ctc_loss(logits[None], no_padding[0], text[None], no_padding[1])[0] / steps

    text = 1 + draw_ids(batch * labels, classes - 1, "uniform").reshape(batch, labels)
    return summed(loss, [normal((batch, steps, classes)), jnp.asarray(text)])


def kalman_filter(scan: Scan, steps: int, batch: int, states: int) -> Program:
    """The likelihood of one observation in each step."""

    def loss(params: tuple[Array, Array], seen: Array) -> Array:
        move, look = params
        identity = jnp.eye(states)

        def step(belief: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
            mean = move @ belief[0]
            spread = move @ belief[1] @ move.T + 0.1 * identity
            variance = look @ spread @ look + 0.5
            error = y - look @ mean
            gain = spread @ look / variance
            belief = mean + gain * error, spread - variance * jnp.outer(gain, gain)
            return belief, error**2 / variance + jnp.log(variance)

        return scan(step, (jnp.zeros(states), identity), seen)[1].mean()

    params = 0.8 * jnp.eye(states) + 0.05 * normal((states, states)), normal((states,), seed=1)
    return summed(loss, [params, normal((batch, steps), seed=2)], (None, 0))
