"""`LSTM`, `GRU` and `RNN`, of NNX and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from jaxops import convert
from tests.cases import normal
from tests.flax.models import random_init
from tests.recurrent import oracle
from tests.tolerance import assert_close_after_steps, assert_equal

pytestmark = pytest.mark.quick

FEATURES, HIDDEN = 3, 4
X, LENGTHS = normal(np.random.default_rng(1), (2, 5, FEATURES)), np.int32([5, 2])
INITS = {"kernel_init": random_init, "recurrent_kernel_init": random_init, "bias_init": random_init}


def assert_near(actual, expected, dtype=np.float32):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close_after_steps(one, other, dtype, 16)


def draw_state_dict(
    rng, name, num_layers=1, bidirectional=False, projection_size=None, use_bias=True
):
    gates, out = {"LSTM": 4, "GRU": 3, "RNN": 1}[name] * HIDDEN, projection_size or HIDDEN
    state_dict = {}
    for layer, direction in np.ndindex(num_layers, 1 + bidirectional):
        inputs = out * (1 + bidirectional) if layer else FEATURES
        shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, out)}
        shapes |= {"bias_ih": gates, "bias_hh": gates} if use_bias else {}
        shapes |= {"weight_hr": (out, HIDDEN)} if projection_size else {}
        for field, shape in shapes.items():
            state_dict[f"net.{field}_l{layer}{'_reverse' * direction}"] = normal(rng, shape) / 2
    return state_dict


def expected_outputs(cell, params, lengths=None, **options):
    count = len(params) * len(params[0])
    sizes = [params[0][0].w_hh.shape[0], HIDDEN][: 1 + (cell == "lstm")]
    state = tuple(np.zeros((count, len(X), size)) for size in sizes)
    (y, state), _ = oracle.layers(cell, X.swapaxes(0, 1), params, state, lengths, **options)
    return y.swapaxes(0, 1), state


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("LSTM", {"num_layers": 2, "projection_size": 2}, {"cell_clip": (-0.25, 0.5)}),
        ("GRU", {"bidirectional": True}, {"time_major": True}),
        ("RNN", {"use_bias": False}, {"nonlinearity": "relu", "reverse": True}),
    ],
    ids=["LSTM", "GRU", "RNN"],
)
def test_from_torch_and_values(name, sizes, options, implementation, rng):
    state_dict, own = (
        draw_state_dict(rng, name, **sizes),
        {**options, "implementation": implementation},
    )
    made = getattr(jaxops.nnx, name).from_torch(state_dict, "net.", **own)
    filled = getattr(jaxops.nnx, name)(FEATURES, HIDDEN, **sizes, **own, **INITS, rngs=nnx.Rngs(0))
    assert filled.from_torch(state_dict, "net.") is filled
    module = getattr(jaxops.linen, name)(HIDDEN, **sizes, **own)
    cell, axis = options.get("nonlinearity", name.lower()), options.get("time_major", 0)
    known = {key: options[key] for key in ("cell_clip", "reverse") if key in options}
    expected = expected_outputs(cell, convert.from_torch(state_dict, "net."), LENGTHS, **known)
    for call in (made, filled, module.bind(module.from_torch(state_dict, "net."))):
        y, state = call(X.swapaxes(0, axis), lengths=LENGTHS)
        assert_near((np.swapaxes(np.asarray(y), 0, axis), state), expected)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_against_torch(name):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(
        FEATURES, HIDDEN, batch_first=True, bidirectional=name == "GRU"
    )
    ours = getattr(jaxops.nnx, name).from_torch(theirs.state_dict())
    with torch.no_grad():
        expected = theirs.double()(torch.tensor(X).double())
    assert_near(ours(X), jax.tree.map(np.asarray, expected))


_CELLS = [
    ("LSTM", "LSTMCell", {}),
    ("LSTM", "OptimizedLSTMCell", {}),
    ("GRU", "GRUCell", {}),
    ("RNN", "SimpleCell", {}),
    ("RNN", "SimpleCell", {"activation_fn": jax.nn.relu}),
]


def different_inits(rng):
    return dict.fromkeys(INITS, lambda key, shape, dtype=None: jnp.asarray(normal(rng, shape) / 2))


def unrolled(step, name, x=X):
    """Flax's own cell, over a sequence."""
    zeros = np.zeros((len(x), HIDDEN), np.float32)
    y = jax.lax.scan(step, (zeros, zeros) if name == "LSTM" else zeros, x.swapaxes(0, 1))[1]
    return np.asarray(y).swapaxes(0, 1)


@pytest.mark.parametrize(("name", "cell_name", "options"), _CELLS)
def test_from_nnx_cells(name, cell_name, options, rng):
    cell = getattr(nnx, cell_name)(
        FEATURES, HIDDEN, **options, **different_inits(rng), rngs=nnx.Rngs(0)
    )
    ours, own = getattr(jaxops.nnx, name), {"nonlinearity": "relu"} if options else {}
    filled, expected = (
        ours(FEATURES, HIDDEN, **own, **INITS, rngs=nnx.Rngs(0)),
        unrolled(lambda *a: cell(*a), name),
    )
    filled.from_flax(cell)
    for module in (ours.from_flax(cell), filled):
        assert_near(module(X)[0], expected)


@pytest.mark.parametrize(("name", "cell_name", "options"), _CELLS)
def test_from_linen_cells(name, cell_name, options, rng):
    cell, zeros = getattr(linen, cell_name)(HIDDEN, **options), np.zeros((2, HIDDEN), np.float32)
    shapes = jax.eval_shape(
        cell.init, jax.random.key(0), (zeros, zeros) if name == "LSTM" else zeros, X[:, 0]
    )
    variables = jax.tree.map(lambda like: normal(rng, like.shape) / 2, shapes)
    ours = getattr(jaxops.linen, name)(HIDDEN, **({"nonlinearity": "relu"} if options else {}))
    expected = unrolled(lambda *arguments: cell.apply(variables, *arguments), name)
    assert_near(ours.apply(ours.from_flax(cell, variables), X)[0], expected)


def test_from_a_pair_of_cells(rng):
    pair = [
        nnx.GRUCell(FEATURES, HIDDEN, **different_inits(rng), rngs=nnx.Rngs(0)) for _ in range(2)
    ]
    forward = unrolled(lambda *a: pair[0](*a), "GRU")
    backward = unrolled(lambda *a: pair[1](*a), "GRU", X[:, ::-1])[:, ::-1]
    assert_near(jaxops.nnx.GRU.from_flax([pair])(X)[0], np.concatenate([forward, backward], -1))


def test_a_state_carries_on_from_one_call_to_the_next():
    module = jaxops.nnx.GRU(FEATURES, HIDDEN, **INITS, rngs=nnx.Rngs(0))
    twice = np.concatenate([X, X], 1).swapaxes(0, 1)
    (y, state), _ = oracle.layers("gru", twice, module.params, (np.zeros((1, 2, HIDDEN)),))
    assert_near(module(X, module(X)[1]), (y[5:].swapaxes(0, 1), state))


def test_dropout_is_off_in_eval_and_when_deterministic():
    options = {"num_layers": 2, "dropout": 0.5, **INITS}
    module = jaxops.nnx.RNN(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0))
    expected = expected_outputs("tanh", module.params)
    first, second = (module(X)[0] for _ in range(2))
    assert not np.array_equal(first, second)
    assert_equal(*(module(X, rngs=nnx.Rngs(dropout=1))[0] for _ in range(2)))
    assert_near(module(X, deterministic=True), expected)
    assert_near(nnx.view(module, deterministic=True)(X), expected)
    module.eval()
    assert_near(module(X), expected)
    module.train()
    assert np.abs(module(X)[0] - expected[0]).max() > 0.1

    twin = jaxops.linen.RNN(HIDDEN, **options)
    variables = twin.init(jax.random.key(0), X, deterministic=True)
    assert_near(twin.apply(variables, X, deterministic=True), expected)
    dropped = twin.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(0)})
    assert np.abs(dropped[0] - expected[0]).max() > 0.1
    with pytest.raises(ValueError, match="deterministic"):
        twin.apply(variables, X)


@pytest.mark.parametrize(
    ("dtype", "param_dtype"), [(jnp.bfloat16, np.float32), (None, jnp.bfloat16)]
)
def test_dtypes(dtype, param_dtype):
    options, x = {"dtype": dtype, "param_dtype": param_dtype}, X.astype(param_dtype)

    def of_nnx():
        module = jaxops.nnx.LSTM(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0))
        return module(x), module.params

    def of_linen():
        return jaxops.linen.LSTM(HIDDEN, **options).init_with_output(jax.random.key(0), x)

    for (y, state), params in map(jax.eval_shape, (of_nnx, of_linen)):
        assert (y.dtype, state.c.dtype) == (jnp.bfloat16, np.float32)
        assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(param_dtype)}


def _ours(name="RNN", hidden=HIDDEN, **options):
    return getattr(jaxops.nnx, name)(FEATURES, hidden, **options, **INITS, rngs=nnx.Rngs(0))


def _cell(**options):
    return nnx.SimpleCell(FEATURES, HIDDEN, **options, **INITS, rngs=nnx.Rngs(0))


_BAD_CALLS = [
    (lambda: _ours(dropout=2), ValueError, "RNN: dropout .*2"),
    (lambda: _ours(nonlinearity="gelu"), ValueError, "RNN: nonlinearity .*'gelu'"),
    (lambda: _ours("GRU", projection_size=2), ValueError, "GRU: .*projection"),
    (
        lambda: _ours("GRU").from_flax(_cell()),
        TypeError,
        "GRU reads Flax's GRUCell, got SimpleCell",
    ),
    (lambda: _ours().from_flax(_cell(residual=True)), ValueError, "no residual"),
    (lambda: _ours().from_flax(_cell(activation_fn=jax.nn.relu)), ValueError, "'tanh'.*'relu'"),
    (
        lambda: _ours(hidden=5).from_flax(_cell()),
        ValueError,
        "the module has .*5.*the weights have",
    ),
    (lambda: _ours(use_bias=False).from_flax(_cell()), ValueError, "the weights have biases"),
    (
        lambda: jaxops.nnx.GRU.from_torch(convert.to_torch(_ours().params)),
        ValueError,
        "from_torch: ",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), _BAD_CALLS, ids=[c[2] for c in _BAD_CALLS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
