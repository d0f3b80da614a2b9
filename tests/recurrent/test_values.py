"""Outputs, states and gradients, for every option."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from benchmarks.scan import scan_layers
from jaxops._src.core import native
from jaxops._src.primitives.recurrence import forced_path
from tests import oracles
from tests.recurrent.problems import CELLS, PRECISIONS, Problem, run, with_gradients
from tests.tolerance import assert_close, assert_equal, relative_error, wide


@pytest.mark.parametrize(
    "problem",
    [Problem(cell, layers=2, directions=2) for cell in CELLS]
    + [Problem(projection=2, reverse=True, cell_clip=(-0.3, 0.4))],
    ids=str,
)
def test_the_oracle_has_the_gradients_of_its_values(problem, rng):
    inputs, lengths, cotangents = problem.draw(rng)
    leaves, tree = jax.tree.flatten(inputs)

    def loss(*leaves):
        results = jax.tree.leaves(problem.oracle(*tree.unflatten(leaves), lengths)[0])
        return sum(map(np.vdot, results, jax.tree.leaves(cotangents)))

    gradients = jax.tree.leaves(problem.expected(inputs, lengths, cotangents)[1])
    for which, gradient in enumerate(gradients):
        direction = [rng.standard_normal(x.shape) * (i == which) for i, x in enumerate(leaves)]
        slope = oracles.derivative(loss, leaves, direction, step=2.0**-16)
        np.testing.assert_allclose(np.vdot(gradient, direction[which]), slope, atol=1e-8)


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(cell, features=5, layers=3, directions=2) for cell in CELLS),
        Problem(hidden=9, projection=4, layers=2, directions=2),
        Problem(hidden=4, projection=7, ragged=False, reverse=True, time_major=True),
        Problem(hidden=19, projection=5, precision="bfloat16", directions=2),
        Problem(hidden=8, cell_clip=(-0.3, 0.4), directions=2, time_major=True),
        Problem(cell_clip=(0.1, 0.5), projection=2, biases=()),
        Problem("gru", reverse=True, layers=2, biases=("b_hh",)),
        Problem("tanh", ragged=False, directions=2, biases=("b_ih",), time_major=True),
        Problem("gru", time=1, batch=1, features=1, hidden=1),
        Problem("gru", hidden=16, layers=2, directions=2),  # states are slices, with no copy
        Problem("tanh", time=33, batch=6, features=3),  # weight gradients in blocks
        Problem(time=0),
        Problem(batch=0, projection=2),
        Problem("gru", features=0),
    ],
    ids=str,
)
def test_options(problem, implementation, rng):
    problem.check(implementation, rng)


@settings(max_examples=8)
@given(
    problem=st.builds(
        Problem,
        cell=st.sampled_from(CELLS),
        time=st.integers(1, 9),
        batch=st.integers(1, 40),
        features=st.integers(1, 9),
        hidden=st.integers(1, 70),
        directions=st.integers(1, 2),
        ragged=st.booleans(),
        time_major=st.booleans(),
    )
)
def test_any_size(problem, implementation):
    problem.check(implementation, np.random.default_rng(0))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.sweep
def test_at_most_twice_the_error_of_scan_on_every_path(
    cell, precision, implementation, rng, request
):
    if precision == "tf32" and jax.default_backend() != "gpu":
        pytest.skip("TF32 needs a GPU")
    problem = Problem(cell, 24, 24, 32, 48, directions=2, precision=precision, time_major=True)
    # A bias has so few elements that in one draw its error is largely chance.
    draws = [problem.draw(rng) for _ in range(3)]
    if cell == "relu" and PRECISIONS[precision][1] == "default":
        for arguments in draws:
            _keep_away_from_zero(arguments[0][1][0], rng)

    def stacked(function):
        results = [jax.tree.leaves(function(*arguments)) for arguments in draws]
        return [np.stack(arrays) for arrays in zip(*results, strict=True)]

    def errors(function):
        return np.array(list(map(relative_error, stacked(function), expected)))

    expected = stacked(problem.expected)
    variants = [contextlib.nullcontext()]
    if implementation == "native" and jax.default_backend() == "cpu":
        variants = map(native.forced_on_cpu, range(native.cpu.module.best_level + 1))
    elif implementation == "native" and precision != "float64":
        variants = map(forced_path, request.getfixturevalue("paths"))
    with jax.enable_x64(precision == "float64"):
        with jax.default_matmul_precision(PRECISIONS[precision][1]):
            of_scan = errors(jax.jit(with_gradients(functools.partial(scan_layers, cell))))
        ours = jax.jit(with_gradients(problem.op(implementation)))
        for which, variant in enumerate(variants):
            with variant:
                ratios = errors(ours) / of_scan
            assert ratios.max() <= 2, (which, ratios.round(2), of_scan)


def _keep_away_from_zero(directions, rng):
    """Where rounding flips a ReLU, a gradient's error is chance, not a measure of precision."""
    for weights in directions:
        weights.w_hh[:] = wide(weights.w_hh) / 8
        weights.b_ih[:] = rng.choice([-9, 9], weights.b_ih.shape)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_one_sequence_without_a_batch_axis(cell, implementation, rng):
    problem = Problem(cell, batch=1, directions=2)
    (x, params, state), _, _ = problem.draw(rng)
    (y, final), _ = problem.oracle(x, params, state, [3])
    first = functools.partial(jax.tree.map, lambda array: array[:, 0])
    for time_major in (False, True):
        options = {"time_major": time_major, "implementation": implementation}
        problem.assert_close(
            run(cell, x[:, 0], params, first(state), 3, **options), first((y, final))
        )


def test_the_default_state_is_zero_and_float32(implementation, rng):
    problem = Problem(precision="bfloat16", projection=2)
    (x, params, state), lengths, _ = problem.draw(rng)
    y, final = problem.op(implementation)(x, params, None, lengths)
    assert [array.dtype for array in (y, *final)] == [jnp.bfloat16, np.float32, np.float32]
    zeros = jax.tree.map(np.zeros_like, state)
    problem.assert_close((y, final), problem.oracle(x, params, zeros, lengths)[0])


def test_dtypes_promote_and_the_state_keeps_its_own(implementation, rng):
    problem = Problem(precision="bfloat16")
    (x, params, (h, c)), lengths, (dy, d_state) = problem.draw(rng)
    inputs = x.astype(np.float32), params, (h.astype(np.float16), c)
    cotangents = dy.astype(np.float32), (d_state[0].astype(np.float16), d_state[1])
    actual = jax.jit(with_gradients(problem.op(implementation)))(inputs, lengths, cotangents)
    dtypes = functools.partial(jax.tree.map, lambda array: array.dtype)
    assert dtypes(actual) == dtypes((cotangents, inputs))
    problem.assert_close(actual, problem.expected(inputs, lengths, cotangents))


@pytest.mark.usefixtures("x64")
def test_length_zero_keeps_a_state_that_is_wider_than_the_layer(implementation, rng):
    problem = Problem("gru")
    (x, params, (h,)), _, _ = problem.draw(rng)
    h = wide(h) + 2**-40
    assert_equal(problem.op(implementation)(x, params, (h,), [3, 0, 1])[1][0][:, 1], h[:, 1])


def test_lists_of_integers(implementation):
    params = [[jaxops.RNNWeights([[2]], [[1]])]]
    y, h = jaxops.rnn([[1], [3]], params, [[5]], nonlinearity="relu", implementation=implementation)
    assert (y.dtype, h.dtype, y.tolist(), h.tolist()) == (
        np.float32,
        np.float32,
        [[7], [13]],
        [[13]],
    )


def test_complex_numbers_take_the_xla_form():
    def last(w):
        return jaxops.rnn(np.array([[0.5j], [0.25]]), [[jaxops.RNNWeights([[1.0]], w)]])[1][0, 0]

    w, first = np.array([[0.5 + 0.5j]], np.complex64), np.tanh(0.5j)
    expected = np.tanh(0.25 + first * w)
    value, gradient = jax.value_and_grad(last, holomorphic=True)(w)
    assert_close(value, expected[0, 0])
    assert_close(gradient, first * (1 - expected**2))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_stream_in_chunks_matches_one_pass(cell, implementation, rng):
    problem = Problem(cell, time=12, hidden=16, precision="bfloat16", ragged=False)
    (x, params, state), _, _ = problem.draw(rng)
    op = problem.op(implementation)
    whole, pieces = op(x, params, state, None), []
    for chunk in np.split(x, 3):
        y, state = op(chunk, params, state, None)
        pieces.append(y)
    jax.tree.map(assert_equal, (np.concatenate(pieces), state), whole)


class TestDropout:
    """Two ReLU layers that pass their input on show the mask."""

    X = np.ones((64, 9, 16), np.float32)
    PARAMS = [[jaxops.RNNWeights(np.eye(16, dtype=np.float32), np.zeros((16, 16), np.float32))]] * 2

    def run(self, implementation, seed=0, x=X, params=PARAMS, **options):
        options = {"dropout": 0.25, "key": jax.random.key(seed), **options}
        return jaxops.rnn(x, params, nonlinearity="relu", implementation=implementation, **options)

    def test_scales_what_it_keeps_and_masks_the_gradient_alike(self, implementation):
        (y, h), pull_back = jax.vjp(lambda x: self.run(implementation, x=x), self.X)
        assert set(np.unique(y)) == {0, np.float32(4 / 3)}
        assert abs(np.mean(y == 0) - 0.25) < 0.02  # four standard deviations
        assert_equal(h[0], self.X[:, 0])
        assert_equal(pull_back((self.X, jnp.zeros_like(h)))[0], y)

    def test_depends_on_the_key_and_not_on_the_layout(self, implementation):
        y = self.run(implementation)[0]
        assert (y != self.run(implementation, seed=1)[0]).any()
        swapped = self.run(implementation, x=self.X.swapaxes(0, 1), time_major=True)[0]
        assert_equal(swapped.swapaxes(0, 1), y)

    def test_layers_have_their_own_masks_and_the_last_has_none(self, implementation):
        assert_equal(self.run(implementation, params=self.PARAMS[:1])[0], self.X)
        y = self.run(implementation, params=self.PARAMS + self.PARAMS[:1])[0]
        assert abs(np.mean(y != 0) - 0.75**2) < 0.02

    def test_a_rate_of_one_drops_everything(self, implementation):
        assert not self.run(implementation, dropout=1)[0].any()


def test_initial_parameters():
    options = {"num_layers": 2, "bidirectional": True, "projection_size": 5, "dtype": jnp.bfloat16}
    params = jaxops.init_rnn(jax.random.key(0), "lstm", 7, 16, **options)
    shapes = [[[array.shape for array in weights] for weights in layer] for layer in params]
    assert shapes == [[[(n, 64), (5, 64), (64,), (64,), (16, 5)]] * 2 for n in (7, 10)]
    leaves = jax.tree.leaves(params)
    assert {array.dtype for array in leaves} == {np.dtype(jnp.bfloat16)}
    assert all(0.2 < np.abs(wide(array)).max() <= 0.25 for array in leaves)
    assert len({array.tobytes() for array in leaves}) == len(leaves)
    ((weights,),) = jaxops.init_rnn(jax.random.key(0), "gru", 2, 3, bias=False)
    assert (weights.w_hh.shape, weights[2:]) == ((3, 9), (None,) * 3)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "problem",
    [
        Problem(
            "lstm", 1, ragged=False, layers=2, directions=2, projection=2, cell_clip=(-0.3, 0.4)
        ),
        Problem("gru", 1, ragged=False, hidden=16, precision="bfloat16"),
        Problem("relu", 1, ragged=False, precision="float16", time_major=True),
        Problem("gru", 3, directions=2),
    ],
    ids=str,
)
def test_few_steps_by_default(problem, rng):
    problem.check(None, rng)
