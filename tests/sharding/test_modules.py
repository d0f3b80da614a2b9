"""The Flax modules with a sharded batch, against the same module on one device."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops.linen
import jaxops.nnx
from jaxops import sparse
from tests.cases import normal
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.tolerance import assert_all_close

pytestmark = pytest.mark.every_jax


def _ids(rng, *shape):
    return rng.integers(0, 6, (8, *shape), np.int32)


def _bags(rng):
    return jaxops.pack_bags(
        [rng.integers(0, 6, n) for n in rng.integers(0, 4, 8)], capacity=6, shards=4
    )


# The class, its arguments in Linen, and a batch.
MODULES = {
    "embed": ("Embed", (6, 3), lambda rng: _ids(rng, 2)),
    "bags": ("EmbeddingBag", (6, 3), _bags),
    "stacked_ids": ("EmbeddingBagCollection", ([6, 7], 3), lambda rng: _ids(rng, 2, 3)),
    "listed_ids": ("EmbeddingBagCollection", ([6, 7], 3), lambda rng: [_ids(rng, 2), _ids(rng, 3)]),
    "listed_bags": (
        "EmbeddingBagCollection",
        ([6, 7, 8], [3, 2, 3]),
        lambda rng: [_bags(rng), _bags(rng), _ids(rng, 2)],
    ),
    **{name: (name, (3,), lambda rng: normal(rng, (8, 4, 2))) for name in ("LSTM", "GRU", "RNN")},
}


def _pure(library, name, arguments, inputs, implementation):
    """The parameters, and a function of those and the inputs."""
    if library == "linen":
        module = getattr(jaxops.linen, name)(*arguments, implementation=implementation)
        return module.init(jax.random.key(0), inputs), module.apply
    arguments = arguments if len(arguments) == 2 else (2, *arguments)
    module = getattr(jaxops.nnx, name)(*arguments, implementation=implementation, rngs=nnx.Rngs(0))
    graph, params = nnx.split(module)
    return params, lambda params, inputs: nnx.merge(graph, params)(inputs)


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("name", MODULES)
def test_a_sharded_batch(name, library, kind, best, rng):
    class_name, arguments, draw = MODULES[name]
    inputs = draw(rng)

    def outputs(apply, params, inputs):
        out = apply(params, inputs)
        return out[0] if isinstance(out, tuple) else out

    def both(function, params, inputs):
        out, pull_back = jax.vjp(lambda params: function(params, inputs), params)
        return jax.tree.leaves((out, pull_back(jax.tree.map(jax.numpy.cos, out))))

    with jax.set_mesh(None):
        params, apply = _pure(library, class_name, arguments, inputs, best)
        params, function = jax.device_get(params), functools.partial(outputs, apply)
        expected = jax.jit(functools.partial(both, function))(params, inputs)
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(WHOLE, DATA), out_specs=DATA)
    program = Program.of(functools.partial(both, function), params, jax.device_put(inputs, DATA))
    assert_all_close(program.result, expected, 64)
    assert 0 < len(program.all_reduces()) <= len(jax.tree.leaves(params))
    assert program.is_native()


@pytest.mark.parametrize("form", ["array", "list"])
def test_a_collections_options_on_a_sharded_batch(form, kind, rng):
    options = {"features_of": [[0, 2], [1]], "mode": ["mean", "sum"], "padding_idx": [1, 2]}
    module = jaxops.linen.EmbeddingBagCollection([6, 7], 3, **options)
    params = {"params": {"embedding": {"3": normal(rng, (13, 3))}}}
    batch = _ids(rng, 3, 2), normal(rng, (8, 3, 2))
    if form == "list":
        batch = tuple(list(array.swapaxes(0, 1)) for array in batch)

    def look_up(params, batch):
        return module.apply(params, batch[0], per_sample_weights=batch[1])

    def both(function, params, batch):
        out, pull_back = jax.vjp(lambda params: function(params, batch), params)
        return jax.tree.leaves((out, pull_back(out)))

    with jax.set_mesh(None):
        expected = jax.jit(functools.partial(both, look_up))(params, batch)
    if kind == "shard_map":
        look_up = jax.shard_map(look_up, in_specs=(WHOLE, DATA), out_specs=DATA)
    program = Program.of(functools.partial(both, look_up), params, jax.device_put(batch, DATA))
    assert_all_close(program.result, expected, 64)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("axes", [("model", None), (None, "model")], ids=["rows", "columns"])
def test_training_a_sharded_collection(kind, axes, rng):
    inputs = [_bags(rng), _ids(rng, 2)]

    def train(inputs, **options):
        model = jaxops.nnx.EmbeddingBagCollection(
            [30, 76], 4, max_norm=0.9, sparse=True, rngs=nnx.Rngs(0), **options
        )
        optimizer = jaxops.nnx.Optimizer(
            model, optax.sgd(1), sparse=sparse.adagrad(0.5), max_grad_norm=1.0
        )
        graph, state = nnx.split((model, optimizer))

        def step(state, inputs):
            model, optimizer = nnx.merge(graph, state)
            gradients = jaxops.nnx.grad(lambda model: jax.numpy.multiply(*model(inputs)).sum())(
                model
            )
            assert max(leaf.size for leaf in jax.tree.leaves(gradients)) < 106 * 4
            optimizer.update(model, gradients)
            return nnx.state((model, optimizer))

        return Program.of(step, state, inputs)

    expected = train(inputs).result
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        program = train(jax.device_put(inputs, DATA), embedding_metadata={"out_sharding": axes})
    assert_all_close(*map(jax.tree.leaves, (program.result, expected)))
    assert not program.holds(106, 4)


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
@pytest.mark.parametrize("name", ["Embed", "EmbeddingBagCollection"])
def test_each_device_draws_only_its_part_of_a_table(name, kind):
    def make(**options):
        rows = 108 if name == "Embed" else [32, 76]
        return getattr(jaxops.nnx, name)(rows, 4, rngs=nnx.Rngs(0), **options)

    program = Program.of(lambda: make(embedding_metadata={"out_sharding": ("data", None)}))
    assert not program.holds(108, 4)
    if name != "Embed":
        assert program.result.table(1).shape == (76, 4)
    with jax.set_mesh(None):
        assert_all_close(*(jax.tree.leaves(model) for model in (program.result, make())))


@pytest.mark.parametrize("kind", ["explicit"], indirect=True)
def test_an_initialiser_may_shard_the_table_itself(kind):
    init = functools.partial(jax.nn.initializers.normal(), out_sharding=DATA)
    table = jaxops.nnx.Embed(8, 3, embedding_init=init, rngs=nnx.Rngs(0)).embedding[...]
    assert table.sharding.shard_shape(table.shape) == (2, 3)


@pytest.mark.parametrize("kind", ["shard_map"], indirect=True)
def test_max_norm_in_shard_map(kind, rng):
    graph, state = nnx.split(jaxops.nnx.Embed(6, 3, max_norm=0.1, rngs=nnx.Rngs(0)))
    indices = _ids(rng)
    look_up = jax.shard_map(
        lambda state, ids: nnx.merge(graph, state, copy=True)(ids),
        in_specs=(WHOLE, DATA),
        out_specs=DATA,
    )
    gradient = jax.jit(jax.grad(lambda *arrays: look_up(*arrays).sum()))(
        state, jax.device_put(indices, DATA)
    )
    assert_all_close(
        [np.asarray(gradient["embedding"][...])[:, 0]], [np.bincount(indices, minlength=6)]
    )
