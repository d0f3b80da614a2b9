"""Long loops stay within the promise on temporary memory, and are still taken. Nothing runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from tests.programs import loop_checks
from tests.programs.loop_checks import for_cuda
from tests.programs.small_loops import loop_of

BATCH = 64
HIDDEN = 512


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def last_state(steps, features):
    """A tanh RNN. With no `features`, its inputs are already projected."""

    def step(weights, h, x):
        w_ih, w_hh = weights
        return jnp.tanh((x @ w_ih if features else x) + h @ w_hh), None

    def loss(weights, x):
        return loop_of(step)(weights, jnp.zeros((x.shape[1], HIDDEN)), x)[0].sum()

    weights = floats(features, HIDDEN) if features else None, floats(HIDDEN, HIDDEN)
    return loss, weights, floats(steps, BATCH, features or HIDDEN)


def checkpointed_lstm(steps, features):
    model = linen.RNN(linen.remat(linen.LSTMCell)(HIDDEN), time_major=True)

    def loss(variables, x):
        return model.apply(variables, x)[-1].sum()

    variables = jax.eval_shape(model.init, jax.random.key(0), floats(2, BATCH, features))
    return loss, variables, floats(steps, BATCH, features)


# The odd counts of steps are primes, which no size of a chunk divides.
PROGRAMS = {
    "last state": (last_state, 100_000, 8),
    "last state, prime": (last_state, 100_003, 8),
    "last state, projected inputs": (last_state, 100_000, None),
    "last state, projected inputs, prime": (last_state, 100_003, None),
    "checkpoint": (checkpointed_lstm, 4000, 32),
    "checkpoint, prime": (checkpointed_lstm, 4001, 32),
    "checkpoint, wide inputs, prime": (checkpointed_lstm, 4001, HIDDEN),
}
PASSES = {"loss": lambda loss: loss, "gradient": jax.grad}


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_long_loops(name, passes):
    build, steps, features = PROGRAMS[name]
    loss, *shapes = build(steps, features)
    transform = PASSES[passes]
    loop_checks.assert_no_more_memory(transform(for_cuda(loss)), transform(loss), shapes)
    loop_checks.assert_taken(for_cuda(loss), *shapes)


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("name", ["last state", "last state, projected inputs", "checkpoint"])
def test_under_a_vmap_that_accelerate_does_not_see(name, passes):
    """A chunk that is sized for one of the mapped calls is 16 times too large."""
    build, steps, features = PROGRAMS[name]
    loss, parameters, x = build(steps, features)

    def mapped(loss):
        def total(parameters, x):
            return jax.vmap(loss, (None, 1))(parameters, x).sum()

        return PASSES[passes](total)

    shapes = parameters, floats(steps, 16, *x.shape[1:])
    loop_checks.assert_no_more_memory(mapped(for_cuda(loss)), mapped(loss), shapes)
    loop_checks.assert_taken(for_cuda(loss), parameters, x)


@jax.custom_jvp
def log_partition(h, readout):
    return jax.nn.logsumexp(h @ readout, -1)


log_partition.defjvp(lambda *point: jax.jvp(log_partition.fun, *point))


@jax.custom_vjp
def projected(x, w):
    """Each step's gradient of `w` is clipped, so they cannot be one product."""
    return x @ w


projected.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, cotangent: (cotangent @ saved[1].T, (saved[0].T @ cotangent).clip(-1, 1)),
)


@pytest.mark.parametrize("passes", PASSES)
def test_large_arrays_inside_custom_functions(passes):
    def step(weights, h, x):
        w_ih, w_hh, readout = weights
        h = jnp.tanh(projected(x, w_ih) + h @ w_hh)
        return h, log_partition(h, readout) if passes == "loss" else h

    def loss(weights, x):
        return loop_of(step)(weights, jnp.zeros((8, 256)), x)[1].sum()

    shapes = (floats(1024, 256), floats(256, 256), floats(256, 32_000)), floats(2000, 8, 1024)
    transform = PASSES[passes]
    loop_checks.assert_no_more_memory(transform(for_cuda(loss)), transform(loss), shapes)
