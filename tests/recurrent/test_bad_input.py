import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LSTMState, gru, init_rnn, lstm, rnn
from tests.recurrent.problems import Problem, with_gradients


def zeros(cell, **options):
    return jax.tree.map(np.zeros_like, init_rnn(jax.random.key(0), cell, 2, 3, **options))


@pytest.fixture(scope="module")
def p():
    """Parameters by name."""
    two = zeros("lstm", num_layers=2, bidirectional=True)
    named = {cell: zeros(cell) for cell in ("lstm", "gru", "rnn")}
    return named | {"two": two, "projected": zeros("lstm", projection_size=2)}


def changed(params, **fields):
    return [*params[:-1], [*params[-1][:-1], params[-1][-1]._replace(**fields)]]


X, H, KEY = np.zeros((4, 5, 2), np.float32), np.zeros((1, 4, 3), np.float32), np.zeros(2, np.uint32)
ERRORS = {
    r"lstm: x must be \[batch, time, features\] or .* \(2,\)": lambda p: lstm(X[0, 0], p["lstm"]),
    r"x must have 2 features.* \(4, 5, 1\)": lambda p: lstm(X[..., :1], p["lstm"]),
    r"params\[layer\]\[direction\], as \[\[weights\]\]": lambda p: lstm(X, p["lstm"][0][0]),
    "params must hold an RNNWeights": lambda p: lstm(X, p["lstm"][0]),
    "gru: params must hold": lambda p: gru(X, []),
    r"1 direction or all 2, got \[2, 1\]": lambda p: lstm(X, [p["two"][0], p["two"][1][:1]]),
    r"gru: params\[0\]\[0\].w_hh must have 3 gate.* That fits lstm": lambda p: gru(X, p["lstm"]),
    r"params\[1\]\[1\].b_hh must have shape \(12,\), got \(3,\)": lambda p: lstm(
        X, changed(p["two"], b_hh=H[0, 0])
    ),
    r"\[1\]\[1\].w_hr must have shape None": lambda p: lstm(X, changed(p["two"], w_hr=H[0])),
    r"w_hh must be \[rows, columns\]": lambda p: rnn(X, changed(p["rnn"], w_hh=H)),
    "w_ih must be an array of numbers, got None": lambda p: rnn(X, changed(p["rnn"], w_ih=None)),
    "only an LSTM has a projection": lambda p: gru(X, changed(p["gru"], w_hr=H[0, :3])),
    r"must be an LSTMState, got tuple.*\(c, h\)": lambda p: lstm(X, p["lstm"], (H, H)),
    "initial_state must be one array": lambda p: gru(X, p["gru"], LSTMState(H, H)),
    r"initial_state.h must have shape \(1, 4, 2\), .* got \(1, 4, 3\)": lambda p: lstm(
        X, p["projected"], LSTMState(H, H)
    ),
    r"initial_state.c must have shape \(1, 4, 3\)": lambda p: lstm(
        X, p["lstm"], LSTMState(H, H[0])
    ),
    r"initial_state must have shape \(1, 5, 3\)": lambda p: gru(X, p["gru"], H, time_major=True),
    r"initial_state must have shape \(1, 3\)": lambda p: gru(X[0], p["gru"], H),
    r"lengths must have shape \(4,\)": lambda p: gru(X, p["gru"], lengths=[1, 2]),
    "lengths must be integers": lambda p: gru(X, p["gru"], lengths=[1.0] * 4),
    r"in \[0, 6\), but lengths\[2\] is 6": lambda p: gru(X, p["gru"], lengths=[5, 0, 6, -1]),
    "lengths must fit in int32": lambda p: gru(X, p["gru"], lengths=np.full(4, 2**32 + 1)),
    "reverse is for layers of one direction": lambda p: lstm(X, p["two"], reverse=True),
    "dropout=0.5 needs key": lambda p: lstm(X, p["two"], dropout=0.5),
    "key must be one JAX random key": lambda p: lstm(X, p["two"], dropout=0.5, key=7),
    r"dropout must be in \[0, 1\], got nan": lambda p: lstm(X, p["two"], dropout=np.nan, key=KEY),
    "dropout must be a real number": lambda p: lstm(X, p["two"], dropout=True, key=KEY),
    "dropout must be static": lambda p: jax.jit(lambda r: lstm(X, p["two"], dropout=r))(0.5),
    r"cell_clip must be a pair \(low, high\)": lambda p: lstm(X, p["lstm"], cell_clip=3.0),
    "cell_clip must have low <= high": lambda p: lstm(X, p["lstm"], cell_clip=(1, -1)),
    "clip_nan needs cell_clip": lambda p: lstm(X, p["lstm"], clip_nan=True),
    "nonlinearity must be one of": lambda p: rnn(X, p["rnn"], nonlinearity="gelu"),
    "rnn: precision must be as for jnp.dot": lambda p: rnn(X, p["rnn"], precision="exact"),
    r"key must be one .* \(3, 2\)": lambda p: init_rnn(np.stack([KEY] * 3), "gru", 2, 3),
    "from_torch transposes": lambda p: lstm(X, jax.tree.map(np.transpose, p["lstm"])),
    "initial_state is complex": lambda p: gru(X, p["gru"], H + 1j),
    "init_rnn: cell must be one of": lambda p: init_rnn(KEY, "LSTM", 2, 3),
    "hidden_size must be at least 1": lambda p: init_rnn(KEY, "gru", 2, 0),
    "num_layers must be an integer": lambda p: init_rnn(KEY, "gru", 2, 3, num_layers=2.0),
    "projection_size is for an LSTM": lambda p: init_rnn(KEY, "gru", 2, 3, projection_size=2),
    "dtype must be a floating dtype": lambda p: init_rnn(KEY, "gru", 2, 3, dtype=np.int32),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message, p):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message](p)


@pytest.mark.parametrize("invalid", [np.int32([-1, 6]), np.uint32([2**31, 2**32 - 1])], ids=str)
def test_an_invalid_length_is_nan_and_adds_no_gradient(invalid, implementation, rng):
    problem = Problem(batch=4, directions=2)
    inputs, _, cotangents = problem.draw(rng)
    lengths = jnp.asarray(np.insert(invalid, [0, 2], [5, 2]))
    actual = jax.jit(with_gradients(problem.op(implementation)))(inputs, lengths, cotangents)
    for array in jax.tree.leaves(cotangents):
        array[:, 1:3] = 0
    expected = problem.expected(inputs, [5, 0, 0, 2], cotangents)
    for array in jax.tree.leaves(expected[0]):
        array[:, 1:3] = np.nan
    problem.assert_close(actual, expected)


def test_debug_checks_name_an_invalid_length(p):
    call = jax.jit(lambda lengths: gru(X, p["gru"], lengths=lengths))
    with jaxops.debug_checks(), pytest.raises(Exception, match=r"gru: .*lengths\[1\] is 9"):
        jax.block_until_ready(call(jnp.array([1, 9, 1, 1])))


def test_valid_lengths_do_not_trip_the_nan_debugger(p):
    with jax.debug_nans(True), jax.disable_jit():
        assert not rnn(X[:, :1], p["rnn"], lengths=[1, 0, 1, 1])[0].any()
