"""An accelerated loop holds no value in a narrower dtype than its program, and keeps its casts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from tests.cases import normal
from tests.programs import loop_checks
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import STEPS, assert_same_function, for_cuda
from tests.programs.small_loops import BATCH, HIDDEN, draw, loop_of, recurrence_of
from tests.tolerance import assert_close, assert_equal

HALVES = ["bfloat16", "float16"]


def check(build, dtype, *arguments, under=with_gradients):
    """`build(dtype)` is a program that casts to `dtype`."""
    results = assert_same_function(build(dtype), *arguments, under=under, exact=build("float64"))
    loop_checks.assert_finite(results)
    loop_checks.assert_taken(for_cuda(build(dtype)), *arguments)
    return results


def scaled_down(factor):
    def build(dtype):
        return recurrence_of(lambda w, h, x: h + jnp.tanh((h * factor).astype(dtype) @ w + x))

    return build


def with_two_units(state):
    w = np.float16([[1, 1], [-1, 1]])
    return w, np.float32([state]), np.zeros((STEPS, 1, 2), np.float16)


def test_a_state_past_float16_is_scaled_before_its_cast():
    (_, states), _ = check(scaled_down(1e-5), "float16", *with_two_units([1e5, 9e4]))
    assert_close(states[2, 0], [100_000.3, 90_002.87])


def test_a_small_gradient_is_scaled_after_its_cast():
    def gradient(loop):
        def loss(*arguments):
            return loop(*arguments)[0].sum() / 8192

        return jax.grad(loss)

    arguments = with_two_units([1e4, 9e3])
    w_gradient = check(scaled_down(1e-4), "float16", *arguments, under=gradient)
    assert np.all(w_gradient != 0)


def test_a_state_below_float16_is_scaled_before_its_cast(rng):
    def build(dtype):
        return recurrence_of(lambda w, h, x: 1e-9 * jnp.tanh((h * 1e9).astype(dtype) @ w + x))

    def in_units_of_the_state(loop):
        return lambda *arguments: loop(*arguments)[1] * 1e9

    w, h, x = draw(rng)
    check(build, "float16", w.astype(np.float16), h * 1e-9, x, under=in_units_of_the_state)


def test_a_product_past_float16_stays_in_its_float32(rng):
    def build(dtype):
        def update(w, h, x):
            product = jnp.dot((h * 1e3).astype(dtype), w, preferred_element_type=h.dtype)
            return jnp.tanh(product * 1e-6 + x)

        return recurrence_of(update)

    w, h, x = draw(rng)
    arguments = (w * 1e3).astype(np.float16), h, x
    check(build, "float16", *arguments, under=lambda loop: loop)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_float32_state_is_put_out_in_float32(dtype):
    def build(dtype):
        return recurrence_of(lambda w, h, x: h + 0.01 * jnp.tanh(h.astype(dtype) @ w + x))

    w = np.eye(HIDDEN).astype(dtype)
    h = np.full((BATCH, HIDDEN), 100, np.float32)
    (_, states), _ = check(build, dtype, w, h, np.zeros((STEPS, BATCH, HIDDEN), dtype))
    assert_close(states[:, 0, 0], 100 + 0.01 * np.arange(1, STEPS + 1))


def test_each_output_has_a_dtype_of_its_own(rng):
    def build(dtype):
        def step(w, states, x):
            gate = states[0].astype(dtype) @ w + x
            h = jnp.tanh(gate).astype(states[0].dtype)
            total = states[1] + 0.01 * h
            return (h, total), (total, gate, total.astype(dtype))

        return loop_of(step)

    w, h, x = draw(rng)
    check(build, "bfloat16", w.astype(jnp.bfloat16), (h, h + 100), x.astype(jnp.bfloat16))


def test_a_bfloat16_lstm_returns_its_float32_carry_at_each_length(rng):
    def model(dtype):
        param_dtype = jnp.promote_types(dtype, "float32")
        cell = linen.OptimizedLSTMCell(8, dtype=dtype, param_dtype=param_dtype)
        return linen.RNN(cell, return_carry=True)

    def build(dtype):
        return lambda variables, x, lengths: model(dtype).apply(variables, x, seq_lengths=lengths)

    x = normal(rng, (BATCH, STEPS, 5)).astype(jnp.bfloat16)
    shapes = jax.eval_shape(model("float32").init, jax.random.key(0), x)
    variables = jax.tree.map(lambda like: normal(rng, like.shape) / 3, shapes)
    check(build, "bfloat16", variables, x, np.int32([STEPS, 1, 5]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("narrow", ["weights", "state"])
def test_float32_inputs_joined_to_something_narrower_stay_float32(narrow, dtype, rng):
    def build(dtype):
        def step(w, h, x):
            y = jnp.tanh(jnp.concatenate([x, h], -1) @ w)
            # A narrow state is rounded, so it is kept from hiding the rounding of x.
            return (y if narrow == "weights" else (y / 1024).astype(dtype)), y

        return loop_of(step)

    _, h, x = draw(rng)
    w = normal(rng, (2 * HIDDEN, HIDDEN)) / 3
    if narrow == "weights":
        check(build, dtype, w.astype(dtype), h, x)
    else:
        check(build, dtype, w, h.astype(dtype), x)


@pytest.mark.parametrize(("dtype", "value"), [("bfloat16", 256.25), ("float16", 2048.25)])
def test_a_rounding_error_can_be_fed_back(dtype, value):
    def rounding_error(w, h, x):
        z = h @ w + x
        return z - z.astype(dtype).astype(np.float32)

    w = np.eye(HIDDEN, dtype=np.float32)
    h = np.zeros((BATCH, HIDDEN), np.float32)
    x = np.full((STEPS, BATCH, HIDDEN), value, np.float32)
    expected = [h]
    for now in x:  # in NumPy, since XLA may skip such a pair of casts
        expected.append(rounding_error(w, expected[-1], now))

    loop = for_cuda(recurrence_of(rounding_error))
    _, states = jax.jit(loop)(w, h, x)
    assert_equal(states[:3, 0, 0], [0.25, 0.5, 0.75])
    assert_equal(states, expected[1:])
    loop_checks.assert_taken(loop, w, h, x)


def test_a_cast_before_a_float32_product_still_rounds():
    def update(w, h, x):
        return h.astype(jnp.bfloat16).astype(np.float32) @ w + x

    w = np.eye(HIDDEN, dtype=np.float32)
    h = np.full((BATCH, HIDDEN), 256, np.float32)
    x = np.full((STEPS, BATCH, HIDDEN), 0.25, np.float32)
    loop = for_cuda(recurrence_of(update))
    assert_equal(jax.jit(loop)(w, h, x)[1], x + 256)
    loop_checks.assert_taken(loop, w, h, x)
