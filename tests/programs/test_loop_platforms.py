"""On each platform and at each size, "taken" means that a kernel runs the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxops
from tests.programs import loop_checks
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


def test_on_a_cpu_any_other_cell_is_left(on_a_cpu):
    cell = linen.GRUCell(64, activation_fn=jnp.sin)
    layer, shapes = stock_layer(cell, steps=128, batch=8, features=64)
    accelerated = jaxops.accelerate(layer)
    assert loop_checks.loop_forms(accelerated, *shapes) == ["left"]
    assert "@jaxops_" not in loop_checks.lowered(accelerated, *shapes, platform="cpu")
