"""On each platform and at each size, "taken" means that a kernel runs the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxops
from tests.cases import normal
from tests.programs import loop_checks
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import for_cuda

CPU_KERNEL = "@jaxops_recurrence_forward"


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
def test_on_a_cpu_a_stock_cell_is_a_kernel(cell, on_a_cpu):
    layer, shapes = stock_layer(cell(64), steps=128, batch=8, features=64)
    accelerated = jaxops.accelerate(layer)
    assert loop_checks.loop_forms(accelerated, *shapes) == ["taken"]
    assert CPU_KERNEL in loop_checks.lowered(accelerated, *shapes, platform="cpu")


def _stacked_in_one_step(variables, x):
    def step(carry, x):
        low, y = linen.OptimizedLSTMCell(8).apply(variables[0], carry[0], x)
        high, y = linen.GRUCell(8).apply(variables[1], carry[1], y)
        return (low, high, 0.9 * carry[2] + y), y

    zeros = jnp.zeros_like(x[0])
    return jax.lax.scan(step, ((zeros, zeros), zeros, zeros), x)


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_on_a_cpu_stacked_cells_are_kernels(is_ensemble, on_a_cpu, rng):
    x = normal(rng, (12, 3, 8))
    key = jax.random.key(0)
    shapes = (
        jax.eval_shape(linen.OptimizedLSTMCell(8).init, key, (x[0], x[0]), x[0]),
        jax.eval_shape(linen.GRUCell(8).init, key, x[0], x[0]),
    )
    variables = jax.tree.map(
        lambda like: normal(rng, (*[2] * is_ensemble, *like.shape)) / 3, shapes
    )
    plain = jax.vmap(_stacked_in_one_step, (0, None)) if is_ensemble else _stacked_in_one_step
    ours = with_gradients(jaxops.accelerate(plain))
    loop_checks.assert_no_less_exact(ours, *[with_gradients(plain)] * 2, (variables, x))
    assert loop_checks.lowered(ours, variables, x, platform="cpu").count(CPU_KERNEL) == 2


def test_on_a_cpu_a_large_batch_is_left(on_a_cpu):
    layer, shapes = stock_layer(linen.GRUCell(64), steps=128, batch=128, features=64)
    assert loop_checks.loop_forms(jaxops.accelerate(layer), *shapes) == ["left"]


def test_on_a_cpu_a_linear_loop_is_left(on_a_cpu):
    def returns(rewards):
        return jax.lax.scan(lambda total, reward: (0.9 * total + reward,) * 2, rewards[0], rewards)

    assert loop_checks.loop_forms(jaxops.accelerate(returns), jnp.ones((128, 64))) == ["left"]


def test_on_a_cpu_any_other_cell_is_left(on_a_cpu):
    cell = linen.GRUCell(64, activation_fn=jnp.sin)
    layer, shapes = stock_layer(cell, steps=128, batch=8, features=64)
    accelerated = jaxops.accelerate(layer)
    assert loop_checks.loop_forms(accelerated, *shapes) == ["left"]
    assert "@jaxops_" not in loop_checks.lowered(accelerated, *shapes, platform="cpu")
