"""The frame of the loops that tests write by hand: a step `(w, carry, now) -> (carry, output)`."""

from functools import partial

from jax import lax

from tests.cases import normal
from tests.programs.loop_checks import STEPS

BATCH = 3
HIDDEN = 4


def loop_of(step):
    def loop(w, carry, inputs):
        return lax.scan(partial(step, w), carry, inputs)

    return loop


def recurrence_of(update):
    """For one state, which is also the output: `h = update(w, h, now)`."""

    def step(w, h, now):
        h = update(w, h, now)
        return h, h

    return loop_of(step)


def draw(rng):
    """Weights, a first state and inputs."""
    w = normal(rng, (HIDDEN, HIDDEN)) / HIDDEN**0.5
    return w, normal(rng, (BATCH, HIDDEN)), normal(rng, (STEPS, BATCH, HIDDEN))


def draw_flags(rng):
    return rng.random((STEPS, BATCH, 1)) < 0.3
