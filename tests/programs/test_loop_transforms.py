"""A taken loop under transformations that `accelerate` does not see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.programs import loop_checks
from tests.programs.derivatives import along_direction, direction, forward_mode
from tests.programs.loop_checks import assert_same_function, for_cuda
from tests.programs.small_loops import draw, loop_of
from tests.tolerance import assert_close_after_steps

pytestmark = pytest.mark.every_jax


def step(w, carry, x):
    h, unchanged = carry
    h = jnp.tanh(jnp.sin(h) @ w + x * unchanged)
    return (h, unchanged), (h, x > 0)


def network(w, h, x):
    (last, unchanged), (y, is_positive) = loop_of(step)(w, (h, h + 1), x)
    return last + unchanged, y * is_positive


def gradient(function):
    return jax.grad(lambda *arguments: along_direction(function(*arguments)), (0, 1, 2))


def in_layers(function):
    def layers(w, h, x):
        return lax.scan(lambda x, w: function(w, h, x)[::-1], x, jnp.stack([w, w.T]))

    return layers


def in_a_branch(function):
    return lambda w, h, x: lax.cond(w.sum() < 100, function, lambda *_: (h, x), w, h, x)


def for_two_weights(function):
    return lambda w, h, x: jax.vmap(function, (0, None, None))(jnp.stack([w, w.T]), h, x)


def for_two_inputs(function):
    return lambda w, h, x: jax.vmap(function, (None, None, 3))(w, h, jnp.stack([x, -x], 3))


def transposed_jvp(function):
    def pull_back(w, h, x):
        def tangents(dw):
            return jax.jvp(lambda w: function(w, h, x), [w], [dw])[1]

        return jax.linear_transpose(tangents, w)((direction(h), direction(x)))

    return pull_back


def linearized(function):
    def push(w, h, x):
        results, linear = jax.linearize(function, w, h, x)
        return results, linear(*map(direction, (w, h, x)))

    return push


REVERSE = {
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "checkpoint that saves": lambda f: gradient(
        jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable)
    ),
    "two checkpoints": lambda f: gradient(jax.checkpoint(jax.jit(jax.checkpoint(f)))),
    "scan": lambda f: gradient(in_layers(f)),
    "checkpoint in a scan": lambda f: gradient(in_layers(jax.checkpoint(f))),
    "cond": lambda f: gradient(in_a_branch(f)),
    "vmap of weights": lambda f: gradient(for_two_weights(f)),
    "vmap of a checkpoint": lambda f: gradient(for_two_inputs(jax.checkpoint(f))),
    "vmap around the gradient": lambda f: for_two_inputs(gradient(f)),
    "jacrev": jax.jacrev,
    "transposed jvp": transposed_jvp,
}
OTHERS = {
    "jvp": forward_mode,
    "jacfwd": jax.jacfwd,
    "jvp in a scan": lambda f: forward_mode(in_layers(f)),
    "jvp of a checkpoint": lambda f: forward_mode(jax.checkpoint(f)),
    "vmap around jvp": lambda f: for_two_weights(forward_mode(f)),
    "jvp of jvp": lambda f: forward_mode(forward_mode(f)),
    "gradient of jvp": lambda f: gradient(forward_mode(f)),
    "linearize": linearized,
}


@pytest.mark.parametrize("name", REVERSE)
def test_reverse_mode_reaches_the_backward_kernel(name, rng):
    arguments = draw(rng)
    assert_same_function(network, *arguments, under=REVERSE[name])
    loop_checks.assert_gradient_is_a_kernel(REVERSE[name](for_cuda(network)), *arguments)


@pytest.mark.parametrize("name", OTHERS)
def test_other_derivatives(name, rng):
    assert_same_function(network, *draw(rng), under=OTHERS[name])


def test_eager_calls(rng):
    arguments = draw(rng)
    for transform in (gradient, forward_mode):
        actual, expected = (transform(f)(*arguments) for f in (for_cuda(network), network))
        jax.tree.map(
            lambda *pair: assert_close_after_steps(*pair, np.float32, 576), actual, expected
        )


def test_forward_mode_saves_nothing():
    def last_state(w, h, x):
        return network(w, h, x)[0]

    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(256, 256), (64, 256), (9000, 64, 256)]]
    ours = forward_mode(for_cuda(last_state))
    loop_checks.assert_no_more_memory(ours, forward_mode(last_state), shapes)
    assert loop_checks.loop_forms(ours, *shapes) == ["left"]
