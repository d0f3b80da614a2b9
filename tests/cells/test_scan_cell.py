"""`scan_cell` with an LSTM written as a user's cell, against the layers' oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import jaxops
from tests import oracles
from tests.recurrent import test_resets as resets
from tests.recurrent.problems import Problem, with_gradients
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close
from tests.transforms.helpers import round_trip


def lstm_cell(state, inputs, products):
    i, f, g, o = map(jnp.add, inputs, products)
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def op(problem):
    def call(x, params, state, bounds):
        ((weights,),), axis = params, 0 if problem.time_major else 1
        inputs, flags = (jnp.swapaxes(a, 0, axis) for a in (x @ weights.w_ih, bounds[1]))
        options = {"time_major": problem.time_major, "reverse": problem.reverse}
        state = tuple(array[0] for array in state)
        y, state = jaxops.scan_cell(
            lstm_cell, inputs, weights.w_hh, state, lengths=bounds[0], resets=flags, **options
        )
        return y.swapaxes(0, axis), tuple(array[None] for array in state)

    return with_gradients(call)


LSTM = Problem(time=7, batch=4, biases=())


@pytest.mark.parametrize(
    "problem",
    [
        LSTM,
        Problem(time=7, batch=6, biases=(), reverse=True, time_major=True),
        Problem(time=40, hidden=8, biases=(), reverse=True, ragged=False, precision="bfloat16"),
    ],
    ids=str,
)
def test_values_and_gradients(problem, rng):
    arguments = resets.draw(problem, rng)
    problem.assert_close(jax.jit(op(problem))(*arguments), resets.expected(problem, *arguments))


@pytest.mark.every_jax
@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "export", "vmap"])
def test_transforms(kind, rng):
    arguments, function, batch = resets.draw(LSTM, rng), op(LSTM), jax.P(None, "data")
    expected, specs = (
        resets.expected(LSTM, *arguments),
        ((batch, jax.P(), batch), (jax.P("data"), batch), batch),
    )
    if kind == "export":
        steps, state = "t, b, _", "_, b, _"
        shapes = (steps, None, state), ("b", "t, b"), (steps, state)
        actual = round_trip(function, *jax.export.symbolic_args_specs(arguments, shapes))(
            *arguments
        )
    elif kind == "vmap":
        arguments, expected = jax.tree.map(lambda a: np.stack([a, a]), (arguments, expected))
        actual = jax.jit(jax.vmap(function))(*arguments)
    else:
        if kind == "shard_map":
            function = jax.shard_map(function, in_specs=specs, out_specs=(batch, specs[0]))
        with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
            actual = jax.jit(function)(*jax.device_put(arguments, specs))
    LSTM.assert_close(actual, expected)


def test_closed_over_values_get_gradients_that_padding_does_not_reach(rng):
    """The cell is NaN for inputs of zero, and its units mix."""
    inputs, w_hh, h = (
        rng.uniform(0.5, 1, s).astype(np.float32) for s in [(3, 5, 2), (2, 2), (3, 2)]
    )
    lengths, gain = np.int32([4, 0, 2]), np.float32([0.5, 2])
    inputs[np.arange(5) >= lengths[:, None]] = np.nan

    def step(module, gain, x, product):
        return module.tanh(
            gain[None] * module.log(x) + product - product.mean(1, keepdims=True) / 2
        )

    def loss(gain):
        def cell(_, inputs, products):
            return (step(jnp, gain, inputs[0], products[0]),)

        return jaxops.scan_cell(cell, inputs, w_hh, (h,), lengths=lengths)[0].sum()

    def oracle(gain):
        total = 0
        for own, state, length in zip(inputs.astype(float), h[:, None], lengths, strict=True):
            for x in own[:length]:
                total += (state := step(np, gain, x, state @ w_hh.astype(float))).sum()
        return total

    assert_close(jax.grad(loss)(gain), oracles.gradient(oracle, [gain])[0], 64)


RUN = functools.partial(
    jaxops.scan_cell,
    inputs=np.ones((2, 3, 4)),
    w_hh=np.ones((2, 4)),
    initial_state=(np.ones((2, 2)),),
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cell", "options", "error", "message"),
    [
        (lambda s, x, p: s[0], {}, TypeError, "the cell must return a tuple of 1 arrays"),
        (lambda s, x, p: x, {}, TypeError, "the cell must return a tuple of 1 arrays"),
        (
            lambda s, x, p: (s[0][0],),
            {},
            ValueError,
            r"the cell's state 0 must have shape \(2, 2\)",
        ),
        (
            lambda s, x, p: (s[0] > 0,),
            {},
            TypeError,
            "the cell's state 0 must be float32, got bool",
        ),
        (lambda s, x, p: s if s[0].sum() > 0 else x, {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: (np.tanh(s[0]),), {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: (x[2],), {}, ValueError, "the cell failed .* 1 states and 2 gates"),
        (None, {}, TypeError, "cell must be a function"),
        (lstm_cell, {"initial_state": np.ones((2, 2))}, TypeError, "initial_state must be a tuple"),
        (lstm_cell, {"w_hh": np.ones((3, 4))}, ValueError, "w_hh must be"),
        (lstm_cell, {"lengths": [4, 0]}, ValueError, "lengths must be"),
        (
            lambda s, x, p: (nn.softmax(x[0]),),
            {"implementation": "native"},
            ValueError,
            "implementation='native' .* the operation reduce_max",
        ),
    ],
)
def test_bad_input(cell, options, error, message):
    with pytest.raises(error, match=f"scan_cell: {message}"):
        RUN(cell, **options)
