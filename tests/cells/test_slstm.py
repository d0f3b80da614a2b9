"""The sLSTM modules, against the unscaled formulas with one block-diagonal matrix."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests import oracles
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal, wide


def oracle(x, w_ih, w_hh, bias, resets):
    heads, size, _ = w_hh.shape
    square = np.einsum("krgs,kl->krgls", wide(w_hh).reshape(heads, size, 4, size), np.eye(heads))
    state, y = np.zeros((3, len(x), heads * size)), []
    for t in range(x.shape[1]):
        h, c, n = np.where(resets[:, t, None], 0, state)
        i, f, z, o = np.split(
            wide(x[:, t]) @ w_ih + bias + h @ square.reshape(heads * size, -1), 4, 1
        )
        i, f = np.exp(i), 1 / (1 + np.exp(-f))
        c, n = f * c + i * np.tanh(z), f * n + i
        state = c / n / (1 + np.exp(-o)), c, n
        y.append(state[0])
    return np.stack(y, 1)


@pytest.mark.parametrize("input_bias", [0, 200, -200])  # past what float32 can raise e to
def test_values_and_gradients(input_bias, rng):
    x, resets = normal(rng, (2, 5, 3)), np.arange(10).reshape(2, 5) == 7
    arrays = [normal(rng, shape) / 2 for shape in [(3, 16), (2, 2, 8), 16]]
    arrays[2][:4] += input_bias

    def run(*arrays):
        params = dict(zip(["w_ih", "w_hh", "bias"], arrays, strict=True))
        return jaxops.linen.SLSTM(4, num_heads=2).apply({"params": params}, x, resets=resets)[0]

    y, pull_back = jax.vjp(jax.jit(run), *arrays)
    sizes = 1 + abs(input_bias) / 8  # The gate is rounded at its own size.
    assert_close(y, oracle(x, *arrays, resets), sizes=sizes)
    slopes = oracles.gradient(lambda *point: oracle(x, *point, resets).sum(), arrays)
    for actual, expected in zip(pull_back(np.ones_like(y)), slopes, strict=True):
        assert_close(actual, expected, 256, sizes)


def test_the_twins_agree_and_stream(rng):
    x, options = normal(rng, (6, 2, 3)), {"num_heads": 2, "time_major": True, "use_bias": False}
    module, twin = (
        jaxops.nnx.SLSTM(3, 8, **options, rngs=nnx.Rngs(0)),
        jaxops.linen.SLSTM(8, **options),
    )
    variables = {"params": nnx.to_pure_dict(nnx.state(module))}
    shapes = jax.tree.map(np.shape, (variables, jax.eval_shape(twin.init, jax.random.key(0), x)))
    assert shapes[0] == shapes[1]
    y, _ = module(x)
    assert_equal(twin.apply(variables, x)[0], y)
    assert_close(module(x[3:], module(x[:3])[1])[0], y[3:])


def test_padding_reaches_no_gradient(rng):
    module, x = jaxops.nnx.SLSTM(3, 4, rngs=nnx.Rngs(0)), normal(rng, (1, 3, 3))
    x[:, 2] = np.nan
    gradients = nnx.jit(nnx.grad(lambda module, x, lengths: module(x, lengths=lengths)[0].sum()))
    jax.tree.map(
        assert_close, gradients(module, x, np.int32([2])), gradients(module, x[:, :2], None)
    )


def test_bad_input():
    with pytest.raises(
        ValueError, match="SLSTM: num_heads must divide hidden_features, got 3 and 8"
    ):
        jaxops.nnx.SLSTM(2, 8, num_heads=3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"SLSTM: initial_state must be a tuple \(h, c, n, m\)"):
        jaxops.nnx.SLSTM(2, 8, rngs=nnx.Rngs(0))(np.ones((1, 3, 2)), np.zeros((1, 8)))
