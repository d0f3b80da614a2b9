"""Faults that recurrent layers elsewhere have had. The kernels are checked on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LSTMState, RNNWeights
from tests.recurrent.problems import PRECISIONS, Problem, with_gradients
from tests.tolerance import assert_close, assert_equal, assert_value_and_gradient, wide

pytestmark = pytest.mark.quick


def one_unit(biases, dtype=np.float32, w_ih=0):
    """An LSTM whose gates i, f, g, o get `biases` and `w_ih` times the input."""
    zeros = np.zeros((1, 4), dtype)
    return [[RNNWeights((zeros + w_ih).astype(dtype), zeros, np.array(biases, dtype))]]


@pytest.mark.parametrize("problem", [Problem("gru"), Problem(projection=2, directions=2)], ids=str)
def test_length_zero_passes_the_state_and_its_gradient_through(problem, on_each_path, rng):
    inputs, _, cotangents = problem.draw(rng)
    call = jax.jit(with_gradients(problem.op(on_each_path)))
    (y, state), (dx, d_params, d_state) = call(inputs, np.zeros(3, np.int32), cotangents)
    jax.tree.map(assert_equal, (state, d_state), (inputs[2], cotangents[1]))
    assert not any(array.any() for array in jax.tree.leaves((y, dx, d_params)))


@pytest.mark.parametrize(
    "problem", [Problem("gru", layers=2), Problem(projection=2, directions=2)], ids=str
)
def test_nan_in_the_padding_reaches_nothing(problem, on_each_path, rng):
    inputs, lengths, cotangents = arguments = problem.draw(rng)
    expected = problem.expected(*arguments)
    is_padding = np.arange(problem.time)[:, None] >= lengths
    inputs[0][is_padding] = cotangents[0][is_padding] = np.nan
    problem.assert_close(jax.jit(with_gradients(problem.op(on_each_path)))(*arguments), expected)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_nan_stays_in_its_sequence(precision, on_each_path, rng):
    """It has the bits that the grid path uses for what is not yet written."""
    problem = Problem("tanh", batch=20, hidden=8, precision=precision, ragged=False)
    (x, params, (h,)), _, _ = problem.draw(rng)
    (expected, _), _ = problem.oracle(x, params, (h,), None)
    x[2, 5].view(np.uint8)[:] = h[0, 11].view(np.uint8)[:] = 0xFF
    expected[2:, 5] = expected[:, 11] = np.nan
    problem.assert_close(problem.op(on_each_path)(x, params, (h,), None)[0], expected)


def test_the_reverse_direction_starts_at_the_end(on_each_path):
    half = np.full((1, 4), 0.5, np.float32)
    params, x = [[RNNWeights(half, half, half[0])] * 2], [[1.0], [2.0], [0.0], [0.0]]
    y, _ = jaxops.lstm(x, params, lengths=2, implementation=on_each_path)
    np.testing.assert_allclose(y.T, [[0.36961, 0.71723, 0, 0], [0.65781, 0.51439, 0, 0]], atol=6e-6)


def test_the_reset_gate_multiplies_the_recurrent_bias(on_each_path):
    zeros = np.zeros((1, 3), np.float32)
    y, _ = jaxops.gru(
        [[0.0]], [[RNNWeights(zeros, zeros, b_hh=[0, 0, 2.0])]], implementation=on_each_path
    )
    np.testing.assert_allclose(y, [[np.tanh(0.5 * 2) / 2]], rtol=3e-7)


def test_a_bfloat16_cell_counts_to_1000(on_each_path):
    x, params = jnp.zeros((1000, 1), jnp.bfloat16), one_unit([20] * 4, jnp.bfloat16)
    assert jaxops.lstm(x, params, implementation=on_each_path)[1].c == 1000


def test_a_half_precision_gradient_decays_at_the_right_rate(on_each_path):
    """This forget gate, 0.99988, would be saved as 1 if it were simply rounded."""
    x, params = jnp.zeros((1000, 1), jnp.float16), one_unit([0, 9, 0, 0], jnp.float16)

    def last_c(c):
        state = LSTMState(jnp.zeros((1, 1)), c)
        return jaxops.lstm(x, params, state, implementation=on_each_path)[1].c.sum()

    np.testing.assert_allclose(jax.grad(last_c)(jnp.ones((1, 1))), (1 + np.exp(-9)) ** -1000, 1e-3)


def test_70000_steps_are_two_chained_halves(implementation, rng):
    problem = Problem(time=70_000, batch=1, features=1, hidden=2, ragged=False)
    (x, params, state), _, _ = problem.draw(rng)
    op = problem.op(implementation)
    first, middle = op(x[:35_000], params, state, None)
    second, last = op(x[35_000:], params, middle, None)
    jax.tree.map(assert_equal, op(x, params, state, None), (np.concatenate([first, second]), last))


@pytest.mark.parametrize("precision", ["highest", "default"])
def test_huge_and_tiny_gate_inputs(precision, on_each_path):
    x = np.array([50, -50, 1e-6, -1e-6, 0.04, 0.06, 200, -200, np.inf], np.float32)[:, None, None]
    x = x if precision == "highest" else wide(x.astype(jnp.bfloat16)).astype(np.float32)
    params, options = one_unit([0] * 4, w_ih=1), {"precision": precision}
    call = jax.jit(lambda x: jaxops.lstm(x, params, implementation=on_each_path, **options)[0])
    gate = np.exp(-np.logaddexp(0, -wide(x)))
    expected = gate * np.tanh(gate * np.tanh(wide(x)))
    rtol = 5e-7 if precision == "highest" else 1e-5
    np.testing.assert_allclose(call(x), expected, rtol=rtol, atol=1e-37)
    assert np.isfinite(jax.grad(lambda x: call(x).sum())(x)).all()


def test_a_clipped_nan_becomes_the_low_bound(on_each_path):
    x, params = np.zeros((2, 1, 1), np.float32), one_unit([0] * 4)
    state = LSTMState(np.zeros((1, 2, 1)), np.array([[[np.nan], [9]]]))
    options = {"cell_clip": (-2, 3), "implementation": on_each_path}
    assert_equal(jaxops.lstm(x, params, state, **options)[1].c.ravel(), [np.nan, 3])
    y, final = jaxops.lstm(x, params, state, clip_nan=True, **options)
    assert_equal(final.c.ravel(), [-2, 3])
    np.testing.assert_allclose(y.ravel(), np.tanh([-2, 3]) / 2, rtol=3e-7)
    gradient = jax.grad(lambda s: jaxops.lstm(x, params, s, clip_nan=True, **options)[0].sum())
    assert not gradient(state).c.any()


def test_an_infinite_relu_state_stays_infinite(on_each_path):
    def run(x):
        params = [[RNNWeights([[1.0]], [[1.0]])]]
        return jaxops.rnn(x, params, nonlinearity="relu", implementation=on_each_path)[0]

    assert_value_and_gradient(run, [[np.inf], [1.0]], [np.inf] * 2, [np.inf] * 2, cotangent=np.inf)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("hidden", [3, 40, 250, 1100])
def test_infinities_meet_no_weights_but_the_layers_own(hidden, precision, on_each_path, request):
    """The kernels pad the units, and the product's terms, with weights of zero."""
    if hidden > 256 and "cluster" in request.node.name:
        pytest.skip("too wide for a cluster")
    dtype, products = PRECISIONS[precision]
    params = [[RNNWeights(np.ones((1, hidden), dtype), np.ones((hidden, hidden), dtype))]]
    options = {"nonlinearity": "relu", "precision": products, "implementation": on_each_path}
    x, infinite = np.array([[np.inf], [1], [1]], dtype), np.full(3 * hidden, np.inf)
    assert_value_and_gradient(
        jax.jit(lambda x: jaxops.rnn(x, params, **options)[0]), x, infinite, [np.inf] * 3, np.inf
    )


def test_an_infinite_initial_state_only_saturates_the_gates(on_each_path):
    params = [[RNNWeights(np.ones((1, 4), np.float32), np.ones((1, 4), np.float32))]]
    state = LSTMState(np.full((1, 1), np.inf, np.float32), np.zeros((1, 1), np.float32))
    x, options = np.zeros((2, 1), np.float32), {"precision": "highest"}
    y, _ = jaxops.lstm(x, params, state, implementation=on_each_path, **options)
    first, gate = np.tanh(1), 1 / (1 + np.exp(-np.tanh(1)))
    assert_close(y, [[first], [gate * np.tanh(gate * (1 + np.tanh(first)))]])
