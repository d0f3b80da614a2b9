import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import convert
from tests.recurrent.problems import Problem, family, with_gradients

pytestmark = pytest.mark.quick

PROBLEMS = [
    Problem(layers=2, directions=2, hidden=4, projection=2, precision="bfloat16"),
    Problem("gru", layers=3, precision="float64"),
    Problem("tanh", directions=2, precision="float16"),
]


def assert_same_bits(actual, expected):
    def bits(tree):
        return jax.tree.map(lambda array: (array.dtype, array.shape, array.tobytes()), tree)

    assert bits(actual) == bits(expected)


def from_mxnet(flat, problem):
    options = {"num_layers": problem.layers, "bidirectional": problem.directions == 2}
    sizes = problem.features, problem.hidden
    return convert.from_mxnet(
        flat, family(problem.cell), *sizes, projection_size=problem.projection, **options
    )


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_round_trips_are_exact(problem, rng):
    params = problem.draw(rng)[0][1]
    assert_same_bits(from_mxnet(convert.to_mxnet(params), problem), params)
    state_dict = {f"encoder.{key}": value for key, value in convert.to_torch(params).items()}
    assert all(type(value) is np.ndarray for value in state_dict.values())
    others = {"head.weight": np.zeros(3), "weight_ih_l7": np.zeros(3)}
    assert_same_bits(convert.from_torch(state_dict | others, "encoder."), params)


def test_the_order_of_mxnets_vector():
    problem = Problem(features=2, hidden=1, projection=1, directions=2)
    ((forward, backward),) = from_mxnet(np.arange(42, dtype=np.float32), problem)
    assert forward.w_ih.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert (forward.w_hh.tolist(), forward.w_hr.tolist()) == ([[8, 9, 10, 11]], [[12]])
    firsts = [backward.w_ih[0, 0], forward.b_ih[0], forward.b_hh[0], backward.b_ih[0]]
    assert firsts == [13, 26, 30, 34]


def test_missing_biases(rng):
    problem = Problem("gru", biases=())
    params = problem.draw(rng)[0][1]
    assert list(convert.to_torch(params)) == ["weight_ih_l0", "weight_hh_l0"]
    assert_same_bits(convert.from_torch(convert.to_torch(params)), params)
    assert not convert.to_mxnet(params)[-18:].any()
    one_bias = convert.to_torch(Problem("gru", biases=("b_ih",)).draw(rng)[0][1])
    assert one_bias["bias_hh_l0"].tolist() == [0] * 9


def without(key):
    return lambda d: convert.from_torch({k: v for k, v in d.items() if k != key})


ERRORS = {
    "lacks the key 'bias_hh_l1_reverse'": without("bias_hh_l1_reverse"),
    "lacks the key 'weight_hr_l0'": without("weight_hr_l0"),
    r"lacks the key 'rnn.weight_ih_l0'. Pass a prefix from \[''\]": lambda d: convert.from_torch(
        d, "rnn."
    ),
    "must be the flat state dict": lambda d: convert.from_torch({"weight": 1}),
    "'bias_ih_l2_orig' in place of": lambda d: convert.from_torch(d | {"bias_ih_l2_orig": 1}),
    "remove_parametrizations": lambda d: convert.from_torch(
        d | {"parametrizations.weight_hh_l0.original": 1}
    ),
    "prefix must be a string": lambda d: convert.from_torch(d, None),
    "must be a mapping": lambda d: convert.from_torch(list(d)),
    r"weight_ih_l1, transposed, must have shape \(4, 16\), got \(2, 16\)": lambda d: (
        convert.from_torch(d | {"weight_ih_l1": d["weight_ih_l0"]})
    ),
    "4, 3 or 1 gate": lambda d: convert.from_torch(d | {"weight_hh_l0": np.zeros((8, 2))}),
    r"flat must have shape \(63,\), for cell 'gru', .* got \(62,\)": lambda d: convert.from_mxnet(
        np.zeros(62), "gru", 2, 3
    ),
    "to_mxnet: params must hold": convert.to_mxnet,
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message, rng):
    state_dict = convert.to_torch(PROBLEMS[0].draw(rng)[0][1])
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message](state_dict)


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize(
    ("cell", "options"),
    [("lstm", {"proj_size": 2}), ("gru", {}), ("tanh", {}), ("relu", {"nonlinearity": "relu"})],
)
def test_pytorch_layers_on_packed_sequences(cell, options, implementation, rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, family(cell).upper())(2, 3, 2, bidirectional=True, **options)
    problem = Problem(cell, layers=2, directions=2, projection=options.get("proj_size"))
    (x, _, state), _, cotangents = problem.draw(rng)
    lengths, tensors = np.array([2, 5, 1]), tuple(map(torch.tensor, state))

    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False)
    y, final = module(packed, tensors if cell == "lstm" else tensors[0])
    results = torch.nn.utils.rnn.pad_packed_sequence(y)[0], final if cell == "lstm" else (final,)
    torch.autograd.backward(
        jax.tree.leaves(results), [*map(torch.tensor, jax.tree.leaves(cotangents))]
    )
    gradients = convert.from_torch({name: p.grad for name, p in module.named_parameters()})

    inputs = x, convert.from_torch(module.state_dict()), state
    actual = jax.jit(with_gradients(problem.op(implementation)))(inputs, lengths, cotangents)
    results = jax.tree.map(lambda tensor: tensor.detach().numpy(), results)
    problem.assert_close((actual[0], actual[1][1]), (results, gradients))


def test_pytorch_loads_our_state_dict_and_we_load_its_bfloat16():
    torch = pytest.importorskip("torch")
    params, module = jaxops.init_rnn(jax.random.key(0), "gru", 2, 3), torch.nn.GRU(2, 3)
    module.load_state_dict({k: torch.from_numpy(v) for k, v in convert.to_torch(params).items()})
    halves = jax.tree.map(lambda array: array.astype(jnp.bfloat16), params)
    assert_same_bits(convert.from_torch(module.bfloat16().state_dict()), halves)
