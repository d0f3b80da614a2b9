"""`jaxops.nnx.Optimizer`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops.nnx
from jaxops import sparse
from tests.flax.models import IDS, Model, arrays_of, expected_gradients, loss
from tests.sparse import oracle
from tests.tolerance import assert_all_close, assert_close, assert_equal, wide

pytestmark = pytest.mark.every_jax


def stepper(grad=jaxops.nnx.grad, function=loss):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        optimizer.update(model, grad(function)(model, ids))

    return step


@pytest.mark.parametrize(
    ("grad", "limit"),
    [(jaxops.nnx.grad, None), (jaxops.nnx.grad, 0.5), (nnx.grad, 0.5)],
    ids=["sparse", "clipped", "dense_clipped"],
)
def test_against_dense_optax(grad, limit, implementation):
    model, step = Model(implementation), stepper(grad)
    tables = sparse.adagrad(0.1, implementation=implementation)
    optimizer = jaxops.nnx.Optimizer(model, optax.sgd(0.1, 0.5), sparse=tables, max_grad_norm=limit)
    theirs = optax.chain(
        optax.clip_by_global_norm(limit or np.inf),
        optax.partition({0: optax.adagrad(0.1), 1: optax.sgd(0.1, 0.5)}, [0, 0, 1]),
    )
    arrays, state, norms = [*map(wide, arrays_of(model))], None, []
    update = jax.jit(theirs.update)
    for ids in (IDS, IDS // 2, np.full_like(IDS, 3)):
        step(model, optimizer, ids)
        gradients = expected_gradients(loss, arrays, ids)
        norms.append(np.sqrt(sum((g**2).sum() for g in gradients)))
        with jax.enable_x64(True):
            updates, state = update(gradients, state or jax.jit(theirs.init)(arrays))
        arrays = [array + wide(change) for array, change in zip(arrays, updates, strict=True)]
    assert max(norms) > 0.5
    assert_all_close(arrays_of(model), arrays, 64)
    assert optimizer.step[...] == 3


@pytest.mark.parametrize("grad", [jaxops.nnx.grad, nnx.grad], ids=["sparse", "dense"])
def test_adam_leaves_unused_rows_and_tables_alone(grad, implementation):
    def function(model, ids):
        return (model.words(ids) ** 2).sum()

    model, step = Model(implementation), stepper(grad, function)
    tables = sparse.adam(0.1, implementation=implementation)
    optimizer = jaxops.nnx.Optimizer(model, optax.sgd(0.1), sparse=tables, max_grad_norm=np.inf)
    words, bags, kernel = (array.copy() for array in arrays_of(model))
    state = 0, np.zeros(words.shape), np.zeros(words.shape)
    for ids in (IDS, IDS // 2):
        step(model, optimizer, ids)
        gradient = oracle.embedding_gradient(2 * words[ids], words, ids)
        words, state = oracle.step("adam", words, state, *gradient, 0.1)
    assert_close(model.words.embedding[...], words)
    assert_equal(model.bags.embedding[...], bags)
    assert_equal(model.kernel[...], kernel)


def test_wrt_freezes_a_table():
    model, wrt = Model(), nnx.All(nnx.Param, nnx.Not(nnx.PathContains("bags")))
    optimizer = jaxops.nnx.Optimizer(
        model, optax.sgd(1), sparse=sparse.sgd(1), wrt=wrt, max_grad_norm=0.125
    )
    before = [array.copy() for array in arrays_of(model)]
    stepper()(model, optimizer, IDS)
    words, _, kernel = expected_gradients(loss, before, IDS)
    scale = 0.125 / np.sqrt((words**2).sum() + (kernel**2).sum())
    assert_all_close(
        arrays_of(model), [before[0] - scale * words, before[1], before[2] - scale * kernel]
    )


def test_half_precision_tables_beside_float32_parameters():
    model = Model(param_dtype=jnp.bfloat16, dtype=np.float32)
    optimizer = jaxops.nnx.Optimizer(model, optax.sgd(1), sparse=sparse.sgd(1), max_grad_norm=0.5)
    words = wide(model.words.embedding[...])
    stepper(function=lambda model, ids: model.words(ids).sum())(model, optimizer, IDS)
    gradient, _ = oracle.embedding_gradient(np.ones((*IDS.shape, 3)), words, IDS)
    assert model.words.embedding[...].dtype == jnp.bfloat16
    expected = words - 0.5 * gradient / np.linalg.norm(gradient)
    assert_close(model.words.embedding[...], expected, at_random=True)


def test_the_dense_optimizer_keeps_no_state_for_a_table():
    optimizer = jaxops.nnx.Optimizer(Model(), optax.adam(1), sparse=sparse.rowwise_adagrad(1))
    state = nnx.to_flat_state(nnx.state(optimizer))
    assert {path: variable.shape for path, variable in state} == {
        ("opt_state", 0, "count"): (),
        ("opt_state", 0, "mu", "kernel"): (13, 3),
        ("opt_state", 0, "nu", "kernel"): (13, 3),
        ("sparse_state", "bags/embedding", "squares"): (11,),
        ("sparse_state", "bags/embedding", "steps"): (),
        ("sparse_state", "words/embedding", "squares"): (13,),
        ("sparse_state", "words/embedding", "steps"): (),
        ("step",): (),
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"tx": optax.MultiSteps(optax.sgd(1), 2)},
            ValueError,
            "MultiSteps .*Add up the gradients",
        ),
        ({"tx": optax.chain(optax.MultiSteps(optax.sgd(1), 2))}, ValueError, "MultiSteps"),
        ({"sparse": optax.sgd(1)}, TypeError, "sparse must be an optimizer of jaxops.sparse"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be positive.*, got 0"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"Optimizer: .*{message}"):
        jaxops.nnx.Optimizer(Model(), **{"tx": optax.sgd(1), "sparse": sparse.sgd(1), **options})


def test_a_table_without_a_gradient_is_refused():
    model = Model()
    optimizer = jaxops.nnx.Optimizer(model, optax.sgd(1), sparse=sparse.sgd(1))
    step = stepper(lambda f: jaxops.nnx.grad(f, wrt=nnx.Not(nnx.PathContains("bags"))))
    with pytest.raises(ValueError, match=r"\['bags/embedding'\] lack a gradient"):
        step(model, optimizer, IDS)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_table_keeps_its_sharding_and_shares_it_with_its_state(axis_type):
    devices = jax.devices("cpu")[:2]
    mesh = jax.sharding.Mesh(devices, ("rows",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        metadata = {"out_sharding": ("rows", None)}
        model = jaxops.nnx.Embed(
            10, 3, max_norm=100, sparse=True, embedding_metadata=metadata, rngs=nnx.Rngs(0)
        )
        optimizer = jaxops.nnx.Optimizer(model, optax.sgd(1), sparse=sparse.rowwise_adagrad(0.5))
        table = wide(model.embedding[...])
        stepper(function=lambda model, ids: model(ids).sum())(model, optimizer, IDS)
    gradient = oracle.embedding_gradient(np.ones((*IDS.shape, 3)), table, IDS)
    expected, _ = oracle.step("rowwise_adagrad", table, (0, None, np.full(10, 0.1)), *gradient, 0.5)
    assert_close(model.embedding[...], expected)
    for variable in (model.embedding, optimizer.sparse_state["embedding"]["squares"]):
        assert variable[...].sharding.shard_shape(variable.shape)[0] == 5
