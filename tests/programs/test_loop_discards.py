"""A value that a loop's program discards reaches nothing under `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.programs import loop_checks
from tests.programs.derivatives import reverse_mode
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import assert_same_function, for_cuda
from tests.programs.small_loops import draw, draw_flags, loop_of, recurrence_of


def check(function, *arguments, under=with_gradients):
    loop_checks.assert_finite(assert_same_function(function, *arguments, under=under))
    loop_checks.assert_taken(for_cuda(function), *arguments)


def with_distances(w, carry, now):
    """At a masked step the distance is zero, where its derivative is infinite."""
    h, path = carry
    x, is_masked = now
    new = jnp.where(is_masked, h, jnp.tanh(h @ w + x))
    distance = jnp.sqrt((new - h) ** 2)
    return (new, path + distance), (new, distance)


@pytest.mark.parametrize("dropped", ["inside", "outside", "outside a jit"])
def test_an_unused_carry_and_output_add_nothing_to_a_gradient(dropped, rng):
    def states_of(loop):
        def states(*arguments):
            (last, _), (every, _) = loop(*arguments)
            return last, every

        return states

    w, h, x = draw(rng)
    arguments = w, (h, np.zeros_like(h)), (x, draw_flags(rng))
    loop = loop_of(with_distances)
    if dropped == "inside":
        check(states_of(loop), *arguments, under=reverse_mode)
    elif dropped == "outside":
        check(loop, *arguments, under=lambda loop: reverse_mode(states_of(loop)))
    else:
        check(loop, *arguments, under=lambda loop: reverse_mode(states_of(jax.jit(loop))))


def test_an_unused_carry_may_overflow(rng):
    def step(w, carry, x):
        h = jnp.tanh(carry[0] @ w + x)
        return (h, jnp.exp(carry[1] + h**2)), h

    def outputs(w, h, x):
        return loop_of(step)(w, (h, jnp.ones_like(h)), x)[1]

    check(outputs, *draw(rng))


def learned_reset(parameters, h, now):
    w, learned = parameters
    x, is_reset = now
    return jnp.tanh(jnp.where(is_reset, learned, h) @ w + x)


def zero_reset(parameters, h, now):
    w, _ = parameters
    return learned_reset((w, 0), h, now)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("update", [learned_reset, zero_reset])
def test_a_reset_discards_a_first_state(update, poison, rng):
    w, h, x = draw(rng)
    is_reset = draw_flags(rng)
    is_reset[0, 0] = True
    h[0] = poison
    check(recurrence_of(update), (w, w[0]), h, (x, is_reset))


def test_a_reset_discards_a_state_that_became_nan_on_the_way(rng):
    def step(parameters, h, now):
        x, is_reset, ending = now
        h = learned_reset(parameters, h, (x, is_reset))
        return h + ending, h

    w, h, x = draw(rng)
    is_reset = draw_flags(rng)
    ending = np.zeros_like(x)
    ending[:-1] = np.where(is_reset[1:], np.nan, 0)
    check(loop_of(step), (w, w[0]), h, (x, is_reset, ending))


def test_a_learned_state_that_no_reset_selects_may_be_nan(rng):
    w, h, x = draw(rng)
    never = np.zeros_like(draw_flags(rng))
    check(recurrence_of(learned_reset), (w, w[0] * np.nan), h, (x, never))


def test_a_masked_step_discards_its_input(rng):
    def update(w, h, now):
        x, is_masked = now
        return jnp.where(is_masked, h, jnp.tanh(h @ w) / 2 + x)

    w, h, x = draw(rng)
    is_masked = draw_flags(rng)
    check(recurrence_of(update), w, h, (np.where(is_masked, np.nan, x), is_masked))
