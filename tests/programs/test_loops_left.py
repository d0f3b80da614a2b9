"""A loop that no kernel runs is called "left", and its program is still right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.programs import loop_checks
from tests.programs.custom_rules import tanh_with_clipped_vjp
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import for_cuda
from tests.programs.small_loops import draw, loop_of, recurrence_of
from tests.tolerance import assert_all_close, assert_equal


def tanh_update(w, h, x):
    return jnp.tanh(h @ w + x)


def with_a_token(w, h, x):
    def step(w, carry, x):
        h, token = carry
        h = tanh_update(w, h, x)
        return (h, lax.after_all(token)), h

    return loop_of(step)(w, (h, lax.create_token()), x)[1]


def with_a_counter(w, h, x):
    def step(w, carry, x):
        h, count = carry
        h = tanh_update(w, h, x / (1 + count))
        return (h, count + (h > 0)), h

    return loop_of(step)(w, (h, jnp.zeros(h.shape, np.int32)), x)[1]


LEFT = {
    "integer carry": with_a_counter,
    "softmax": recurrence_of(lambda w, h, x: jax.nn.softmax(h @ w + x)),
    "vjp on a weight": recurrence_of(lambda w, h, x: tanh_update(tanh_with_clipped_vjp(w), h, x)),
}


def check_left(function, arguments):
    actual = jax.jit(with_gradients(for_cuda(function)))(*arguments)
    expected = jax.jit(with_gradients(function))(*arguments)
    assert_all_close(jax.tree.leaves(actual), jax.tree.leaves(expected))
    loop_checks.assert_left(for_cuda(function), *arguments)


@pytest.mark.parametrize("name", LEFT)
@pytest.mark.usefixtures("without_loop_kernels")
def test_obstacles(name, rng):
    check_left(LEFT[name], draw(rng))


@pytest.mark.every_jax
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its own scan cannot carry a token")
def test_a_token(rng):
    check_left(with_a_token, draw(rng))


def test_an_effect_happens_at_each_step_in_order(rng):
    seen = []

    def update(w, h, x):
        jax.debug.callback(seen.append, x, ordered=True)
        return tanh_update(w, h, x)

    w, h, x = draw(rng)
    loop = for_cuda(recurrence_of(update))
    jax.block_until_ready(jax.jit(loop)(w, h, x))
    jax.effects_barrier()
    assert_equal(seen, x)
    assert loop_checks.loop_forms(loop, w, h, x) == ["left"]
