"""A loop that no kernel runs is called "left", and its program is still right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jaxops
from tests.programs import loop_checks
from tests.programs.custom_rules import tanh_with_clipped_vjp
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import STEPS, for_cuda
from tests.programs.small_loops import draw, loop_of, recurrence_of
from tests.tolerance import assert_all_close, assert_equal

CPU_KERNEL = "@jaxops_recurrence_forward"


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


def with_noise(w, h, x):
    def update(w, h, now):
        x, key = now
        return tanh_update(w, h, x) + jax.random.normal(key, h.shape)

    return recurrence_of(update)(w, h, (x, jax.random.split(jax.random.key(0), STEPS)))


def with_mapped_weights(w, h, x):
    return jax.vmap(recurrence_of(tanh_update), (0, None, None))(jnp.stack([w, w.T]), h, x)


LEFT = {
    "token": with_a_token,
    "integer carry": with_a_counter,
    "random numbers": with_noise,
    "weights under vmap": with_mapped_weights,
    "two products": recurrence_of(lambda w, h, x: tanh_update(w, jnp.tanh(h @ w.T), x)),
    "softmax": recurrence_of(lambda w, h, x: jax.nn.softmax(h @ w + x)),
    "vjp on an input": recurrence_of(lambda w, h, x: tanh_update(w, h, tanh_with_clipped_vjp(x))),
    "vjp on a weight": recurrence_of(lambda w, h, x: tanh_update(tanh_with_clipped_vjp(w), h, x)),
}


@pytest.mark.parametrize("name", LEFT)
def test_obstacles(name, rng):
    arguments = draw(rng)
    actual = jax.jit(with_gradients(for_cuda(LEFT[name])))(*arguments)
    expected = jax.jit(with_gradients(LEFT[name]))(*arguments)
    assert_all_close(jax.tree.leaves(actual), jax.tree.leaves(expected))
    loop_checks.assert_left(for_cuda(LEFT[name]), *arguments)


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


def stock_layer(cell, steps, batch, features):
    model = linen.RNN(cell)
    x = jax.ShapeDtypeStruct((batch, steps, features), np.float32)
    return model.apply, (jax.eval_shape(model.init, jax.random.key(0), x), x)


@pytest.mark.parametrize(
    ("steps", "batch", "hidden"), [(1, 64, 256), (32, 512, 1024), (32, 64, 8192)]
)
def test_taken_means_a_kernel_at_any_size(steps, batch, hidden):
    layer, shapes = stock_layer(linen.GRUCell(hidden), steps, batch, hidden)
    is_taken = "taken" in loop_checks.loop_forms(for_cuda(layer), *shapes)
    assert is_taken == ("@jaxops_" in loop_checks.lowered(for_cuda(layer), *shapes))


@pytest.fixture
def on_a_cpu(cpu_module):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("cell", [linen.OptimizedLSTMCell, linen.GRUCell, linen.SimpleCell])
def test_on_a_cpu_a_stock_cell_is_not_left(cell, on_a_cpu):
    layer, shapes = stock_layer(cell(64), steps=128, batch=8, features=64)
    accelerated = jaxops.accelerate(layer)
    assert loop_checks.loop_forms(accelerated, *shapes) == ["taken"]
    assert CPU_KERNEL in loop_checks.lowered(accelerated, *shapes, platform="cpu")


def test_on_a_cpu_any_other_cell_is_left(on_a_cpu):
    cell = linen.GRUCell(64, activation_fn=jnp.sin)
    layer, shapes = stock_layer(cell, steps=128, batch=8, features=64)
    accelerated = jaxops.accelerate(layer)
    assert loop_checks.loop_forms(accelerated, *shapes) == ["left"]
    assert "@jaxops_" not in loop_checks.lowered(accelerated, *shapes, platform="cpu")
