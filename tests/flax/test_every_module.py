"""What all the modules promise: parameters, sharding, training, checkpoints and `vmap`."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx, traverse_util

import jaxops.linen
import jaxops.nnx
from jaxops import RNNWeights, sparse
from tests import oracles
from tests.cases import normal
from tests.flax.models import random_init
from tests.flax.test_recurrent import INITS, X, assert_near, expected_outputs
from tests.tolerance import assert_equal

pytestmark = pytest.mark.takes_turns

# At most two terms for a row, so that even atomic additions give the same bits on every run.
IDS = np.int32([[4, 9], [4, 2], [1, 7], [9, 3]])
uses_orbax = pytest.mark.filterwarnings(
    "ignore:jax.sharding.SingleDeviceSharding is deprecated:DeprecationWarning:orbax.*"
)


@dataclasses.dataclass
class Kind:
    name: str
    sizes: tuple
    input: np.ndarray
    shapes: dict  # Checkpoints hold these names.
    oracle: Callable  # (parameters by name)

    @property
    def is_lookup(self):
        return self.input is not X

    def options(self, init):
        return dict.fromkeys(["embedding_init"] if self.is_lookup else INITS, init)

    def nnx(self, init=random_init, **options):
        options |= self.options(init) | ({"sparse": True} if self.is_lookup else {})
        return getattr(jaxops.nnx, self.name)(*self.sizes, **options, rngs=nnx.Rngs(0))

    def linen(self, init=random_init, **options):
        sizes = self.sizes if self.is_lookup else self.sizes[1:]
        return getattr(jaxops.linen, self.name)(*sizes, **options, **self.options(init))

    def output(self, result):
        return result if self.is_lookup else result[0]


def _recurrent(name, cell, size):
    shapes = {"w_ih_l0": (3, size), "w_hh_l0": (4, size), "b_ih_l0": (size,), "b_hh_l0": (size,)}
    return Kind(
        name,
        (3, 4),
        X,
        shapes,
        lambda p: expected_outputs(cell, [[RNNWeights(*map(p.get, shapes))]])[0],
    )


def _collection_oracle(parameters):
    return oracles.embedding_bag(
        parameters["embedding/4"], IDS.reshape(2, 2, 2) + np.int32([[0], [10]])
    )


KINDS = [
    Kind("Embed", (10, 4), IDS, {"embedding": (10, 4)}, lambda p: p["embedding"][IDS]),
    Kind(
        "EmbeddingBag",
        (10, 4),
        IDS,
        {"embedding": (10, 4)},
        lambda p: oracles.embedding_bag(p["embedding"], IDS),
    ),
    Kind(
        "EmbeddingBagCollection",
        ([10, 12], 4),
        IDS.reshape(2, 2, 2),
        {"embedding/4": (22, 4)},
        _collection_oracle,
    ),
    _recurrent("LSTM", "lstm", 16),
    _recurrent("GRU", "gru", 12),
    _recurrent("RNN", "tanh", 4),
]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


def by_name(parameters):
    pure = (
        nnx.to_pure_dict(nnx.state(parameters, nnx.Param))
        if isinstance(parameters, nnx.Module)
        else parameters["params"]
    )
    return {k: np.array(v) for k, v in traverse_util.flatten_dict(pure, sep="/").items()}


def through_orbax(folder, state, like):
    import orbax.checkpoint  # here, where its warning is filtered

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", like)


def assert_same(actual, expected):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_equal(one, other)


def assert_first_step(kind, before, after, loss, rate):
    """Of gradient descent on the mean square, measured along one direction."""

    def expected_loss(*arrays):
        return np.mean(kind.oracle(dict(zip(before, arrays, strict=True))) ** 2)

    assert {name: array.shape for name, array in before.items()} == kind.shapes
    assert_near(loss, expected_loss(*before.values()))
    rng = np.random.default_rng(0)
    direction = [normal(rng, array.shape) / np.sqrt(array.size) for array in before.values()]
    slope = oracles.derivative(expected_loss, before.values(), direction)
    moved = sum(
        np.vdot(np.float64(before[n]) - after[n], d) for n, d in zip(before, direction, strict=True)
    )
    assert_near(moved, rate * slope)


@uses_orbax
def test_nnx_trains_and_resumes_from_a_checkpoint(kind, implementation, tmp_path):
    # The schedule and the momentum make each step depend on the optimizer's state.
    tables = sparse.sgd(
        lambda count: 0.25 / (count.astype(np.float32) + 1), implementation=implementation
    )
    others = optax.sgd(0.25, momentum=0.5)

    def start():
        model = kind.nnx(implementation=implementation)
        return model, jaxops.nnx.Optimizer(model, others, sparse=tables)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradients = jaxops.nnx.value_and_grad(lambda m: (kind.output(m(x)) ** 2).mean())(
            model
        )
        optimizer.update(model, gradients)
        return loss

    first, resumed = start(), start()
    before, loss = by_name(first[0]), step(*first, kind.input)
    assert_first_step(kind, before, by_name(first[0]), loss, 0.25)
    nnx.update(resumed, through_orbax(tmp_path, nnx.state(first), nnx.state(resumed)))
    assert step(*first, kind.input) == step(*resumed, kind.input) < loss
    assert_same(nnx.state(resumed), nnx.state(first))


@uses_orbax
def test_linen_trains_and_resumes_from_a_checkpoint(kind, implementation, tmp_path):
    module, optimizer = kind.linen(implementation=implementation), optax.sgd(0.25, momentum=0.5)
    variables = module.lazy_init(
        jax.random.key(0), jax.ShapeDtypeStruct(kind.input.shape, kind.input.dtype)
    )

    @jax.jit
    def step(variables, state):
        loss, gradients = jax.value_and_grad(
            lambda v: (kind.output(module.apply(v, kind.input)) ** 2).mean()
        )(variables)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(variables, updates), state), loss

    first, loss = step(*(start := (variables, optimizer.init(variables))))
    assert_first_step(kind, by_name(variables), by_name(first[0]), loss, 0.25)
    resumed = jax.device_get(through_orbax(tmp_path, first, start))
    assert_same(step(*resumed), second := step(*first))
    assert second[1] < loss


def test_vmap_over_an_ensemble(kind, implementation):
    model, module = (
        kind.nnx(implementation=implementation),
        kind.linen(implementation=implementation),
    )
    graph, state = nnx.split(model)
    states = jax.tree.map(lambda array: np.stack([array, -np.asarray(array) / 2]), state)

    @jax.jit
    def run(states, x):
        of_nnx = nnx.vmap(lambda model, x: model(x))(nnx.merge(graph, states), x)
        return of_nnx, jax.vmap(module.apply)({"params": nnx.to_pure_dict(states)}, x)

    parameters = by_name(model)
    expected = np.stack([kind.oracle({k: v * s for k, v in parameters.items()}) for s in (1, -0.5)])
    for result in run(states, np.stack([kind.input] * 2)):
        assert_near(kind.output(result), expected)


@pytest.mark.parametrize("by", ["metadata", "initialiser"])
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[2], KINDS[3]], ids=lambda kind: kind.name)
def test_nnx_parameters_are_sharded_also_after_loading(kind, by):
    names = ["embedding"] if kind.is_lookup else ["kernel", "recurrent_kernel", "bias"]
    options = {f"{name}_metadata": {"out_sharding": ("model",)} for name in names}
    if by == "initialiser":
        options = {"init": nnx.with_partitioning(random_init, ("model",))}
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))):
        model = (kind if kind.is_lookup else dataclasses.replace(kind, sizes=(4, 4))).nnx(**options)
    tables = {
        "weight": np.ones((10, 4)),
        "0.weight": np.ones((10, 4)),
        "1.weight": np.ones((12, 4)),
    }
    for _ in range(2):
        for _, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            assert parameter.out_sharding == ("model",)
            assert (
                parameter[...].sharding.shard_shape(parameter.shape)[0] == parameter.shape[0] // 2
            )
            assert parameter.get_metadata().get("sparse", False) == kind.is_lookup
        model.from_torch(tables if kind.is_lookup else jaxops.convert.to_torch(model.params))


def test_linen_parameters_keep_their_partitioning(kind):
    options = {"padding_idx": 0} if kind.name == "Embed" else {}
    module = kind.linen(linen.with_partitioning(random_init, ("model",)), **options)
    variables = jax.eval_shape(module.init, jax.random.key(0), kind.input)
    specs = traverse_util.flatten_dict(linen.get_partition_spec(variables)["params"], sep="/")
    assert specs == dict.fromkeys(kind.shapes, jax.P("model"))
    out = kind.output(jax.eval_shape(module.apply, variables, kind.input))
    assert out.shape[-1] == 4


def test_names_of_a_stack():
    options = {"num_layers": 2, "bidirectional": True, "projection_size": 2, "use_bias": False}
    expected = {
        f"{field}_l{layer}{direction}": shape
        for layer, inputs in enumerate([3, 4])
        for direction in ("", "_reverse")
        for field, shape in {"w_ih": (inputs, 16), "w_hh": (2, 16), "w_hr": (4, 2)}.items()
    }
    assert {
        name: array.shape for name, array in by_name(KINDS[3].nnx(**options)).items()
    } == expected
    variables = jax.eval_shape(KINDS[3].linen(**options).init, jax.random.key(0), X)
    assert {name: array.shape for name, array in variables["params"].items()} == expected


@pytest.mark.parametrize("name", ["Embed", "EmbeddingBag", "LSTM", "GRU"])
def test_a_mistyped_keyword_names_the_module(name):
    with pytest.raises(TypeError, match=f"^{name}: .* 'dtpye'"):
        getattr(jaxops.nnx, name)(3, 2, dtpye=np.float32, rngs=nnx.Rngs(0))
