"""`jaxops.nnx.value_and_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops.nnx
from jaxops import pack_bags, sparse
from tests import oracles
from tests.flax.models import (
    IDS,
    WIDTH,
    Model,
    Twin,
    arrays_of,
    assert_gradients,
    expected_gradients,
    features,
    loss,
    makers_of_large_arrays,
    random_init,
)
from tests.tolerance import assert_close, assert_equal

pytestmark = [pytest.mark.takes_turns, pytest.mark.every_jax]

# Later versions of Flax warn, but still store what is sown.
sows = pytest.mark.filterwarnings(r"ignore:Using 'Module.sow\(\)' outside:DeprecationWarning")


def densely(function, **options):
    @nnx.jit
    def run(*arguments):
        value, gradients = jaxops.nnx.value_and_grad(function, **options)(*arguments)
        return value, gradients.to_dense()

    return run


def _scanned(model, ids):
    return jax.lax.scan(lambda total, own: (total + loss(model, own), None), 0.0, ids)[0]


_SAME_LOSS = {
    "plain": loss,
    "jit": nnx.jit(loss),
    "remat": nnx.remat(loss),
    "vmap": lambda model, ids: nnx.vmap(loss, in_axes=(None, 0))(model, ids).sum(),
    "scan": _scanned,
    "cond": lambda model, ids: nnx.cond(ids[0, 0] > 0, loss, lambda *_: 0.0, model, ids),
}


@pytest.mark.parametrize("transform", _SAME_LOSS)
def test_value_and_gradients(transform, implementation):
    arrays = arrays_of(model := Model(implementation))
    value, gradients = densely(_SAME_LOSS[transform])(model, IDS)
    assert_close(value, loss(Twin(*arrays), IDS), 64)
    assert_gradients(gradients, loss, arrays, IDS)


def _of_collection(model, ids):
    return sum((out**2).sum() for out in model.many([ids, pack_bags([[1], [2, 3]])]))


_SPARSE_LOSSES = {name: _SAME_LOSS[name] for name in ("plain", "jit", "remat", "vmap")} | {
    "remat_of_vmap_of_jit": nnx.remat(
        lambda m, ids: nnx.vmap(nnx.jit(loss), in_axes=(None, 0))(m, ids).sum()
    ),
    "conventions": lambda m, ids: m.words(ids, padding_idx=1, scale_grad_by_freq=True).sum(),
    "max": lambda m, ids: m.bags(ids, mode="max").sum(),
    "learned_weights": lambda m, ids: m.bags(ids, per_sample_weights=m.kernel[:4, :2]).sum(),
    "collection": _of_collection,
    "unused": lambda m, ids: m.kernel[...].sum(),
}


@pytest.mark.parametrize("name", _SPARSE_LOSSES)
def test_only_the_step_makes_an_array_as_large_as_a_table(name):
    model, options = Model(), {"sparse": True, "embedding_init": random_init, "rngs": nnx.Rngs(0)}
    model.words = jaxops.nnx.Embed(101, WIDTH, dtype=np.float32, **options)
    model.bags = jaxops.nnx.EmbeddingBag(101, WIDTH, **options)
    model.many = jaxops.nnx.EmbeddingBagCollection([50, 51], WIDTH, **options)
    optimizer = jaxops.nnx.Optimizer(model, optax.sgd(1), sparse=sparse.sgd(1), max_grad_norm=1)
    graph, state = nnx.split((model, optimizer))

    def step(state, ids):
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, jaxops.nnx.grad(_SPARSE_LOSSES[name])(model, ids))
        return nnx.state((model, optimizer))

    jaxpr = jax.make_jaxpr(step)(state, IDS).jaxpr
    assert makers_of_large_arrays(jaxpr, 101) == ["jaxops_step_rows"] * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda model, ids: (model.words.attend(model.words(ids)) ** 2).sum() / 8,
        lambda model, ids: loss(model, ids) + (model.bags.embedding[...] ** 2).sum(),
        lambda model, ids: (model.words.embedding[...][ids] * model.words(ids[::-1])).sum(),
    ],
    ids=["tied", "l2", "indexed"],
)
def test_a_dense_use_counts(function, implementation):
    arrays = arrays_of(model := Model(implementation))
    assert_gradients(densely(function)(model, IDS)[1], function, arrays, IDS)


def test_plain_grad_gives_the_dense_gradient(implementation):
    model = Model(implementation)
    assert_gradients(nnx.jit(nnx.grad(loss))(model, IDS), loss, arrays_of(model), IDS)


def test_a_table_that_two_modules_share_has_one_gradient():
    model = Model()
    model.bags.embedding = model.words.embedding
    words, _, kernel = arrays_of(model)
    gradients = densely(loss)(model, IDS)[1]
    (table,) = [v for path, v in nnx.to_flat_state(gradients) if path[-1] == "embedding"]
    assert_close(table[...], sum(expected_gradients(loss, [words, words, kernel], IDS)[:2]), 64)


def test_accumulation(implementation):
    arrays, grad = arrays_of(model := Model(implementation)), jaxops.nnx.grad(loss)

    @nnx.jit
    def run(model, ids):
        halves = nnx.scan(grad, in_axes=(None, 0), out_axes=0)(model, ids.reshape(2, 2, 2)).sum()
        each = nnx.vmap(grad, in_axes=(None, 0))(model, ids).sum()
        total = sum([np.float32(3) * halves, each]) / 4
        assert isinstance(total["words"]["embedding"].get_value(), sparse.RowGradient)
        return total.to_dense(), total.norm()

    gradients, norm = run(model, IDS)
    assert_gradients(gradients, loss, arrays, IDS)
    assert_close(
        norm, np.sqrt(sum((g**2).sum() for g in expected_gradients(loss, arrays, IDS))), 64
    )


def test_gradients_refuse_what_would_sum_their_ids():
    gradients = jax.eval_shape(lambda: jaxops.nnx.grad(loss)(Model(), IDS))
    for misuse in (optax.tree.norm, lambda g: jax.tree.map(jnp.add, g, g)):
        with (
            jax.numpy_dtype_promotion("standard"),
            pytest.raises((TypeError, ValueError), match="key<fry>"),
        ):
            jax.eval_shape(misuse, gradients)


@sows
def test_state_and_other_arguments_are_kept():
    model, rngs = Model(), nnx.Rngs(1)
    model.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=nnx.Rngs(0))
    model.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    frozen, average = nnx.Param(jnp.float32(2)), nnx.metrics.Average()

    def function(model, ids, others, *, rngs):
        x = features(model, ids)
        model.norm(x)
        model.sow(nnx.Intermediate, "seen", x)
        mask = model.drop(jnp.ones_like(x)) * others["scale"][...]
        others["average"].update(values=jnp.float32(3))
        return (x * mask).sum(), (mask, jax.random.key_data(rngs()))

    @nnx.jit
    def run(model, others, rngs):
        gradients, aux = jaxops.nnx.grad(function, has_aux=True)(model, IDS, others, rngs=rngs)
        return gradients.to_dense(), aux, nnx.pop(model, nnx.Intermediate)["seen"].get_value()

    arrays, others = arrays_of(model), {"scale": frozen, "average": average}
    x = features(Twin(*arrays), IDS)
    (_, before, _), (gradients, after, (seen,)) = (run(model, others, rngs) for _ in range(2))
    assert_gradients(gradients, lambda m: (features(m, IDS) * np.asarray(after[0])).sum(), arrays)
    assert set(gradients) == {"words", "bags", "kernel", "norm"}
    assert set(np.unique(after[0])) == {0, 4}
    assert not any(map(np.array_equal, before, after))
    assert_close(model.norm.mean[...], 0.75 * x.mean(axis=0))
    assert_close(seen, x)
    assert (average.count[...], average.total[...]) == (2, 6)


@sows
def test_without_jit_and_with_wrt():
    model = Model()
    table, wrt = model.words.embedding[...], nnx.PathContains("words")

    def function(model):
        model.sow(nnx.Intermediate, "seen", 1.0)
        return model.words([2, 2, 0]).sum()

    for _ in range(2):
        gradients = jaxops.nnx.grad(function, wrt=wrt)(model)
    assert set(gradients.state) == {"words"}
    rows, values = gradients["words"]["embedding"].get_value().coalesce()
    assert_equal(rows, [0, 2, 13])
    assert_equal(values, [[1] * WIDTH, [2] * WIDTH, [0] * WIDTH])
    assert model.words.embedding[...] is table
    assert model.seen.get_value() == (1, 1)


def test_capture_gets_what_is_sown():
    def function(model):
        model.sow(nnx.Intermediate, "seen", 2 * model.kernel[...])
        return model.kernel[...].sum()

    _, captured = nnx.capture(jaxops.nnx.grad(function), nnx.Intermediate)(model := Model())
    assert_equal(captured["seen"].get_value(), [2 * arrays_of(model)[2]])


@pytest.mark.parametrize("grad", [jaxops.nnx.grad, nnx.grad], ids=["sparse", "dense"])
def test_max_norm_gives_the_gradient_at_the_stored_rows(grad):
    words, bags, kernel = arrays_of(model := Model(max_norm=0.5))

    def function(model, ids):
        return (model.words(ids[:, 0]) * model.bags(ids)).sum()

    gradients = nnx.jit(grad(function))(model, IDS)
    gradients = gradients if grad is nnx.grad else jax.jit(type(gradients).to_dense)(gradients)
    stored = [
        oracles.renorm_rows(words, IDS[:, 0], 0.5),
        oracles.renorm_rows(bags, IDS, 0.5),
        kernel,
    ]
    assert_gradients(gradients, function, stored, IDS)
    for actual, expected in zip(arrays_of(model), stored, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "has_aux", "message"),
    [
        (lambda model: model.kernel[0], False, r"a real scalar.*float32\[3\]"),
        (lambda model: (model.kernel[0, 0], 1.0), False, "with has_aux=True a pair"),
        (lambda model: model.kernel[0, 0], True, "with has_aux, f must return a pair"),
    ],
)
def test_bad_losses(function, has_aux, message):
    with pytest.raises(TypeError, match=f"value_and_grad: .*{message}"):
        nnx.eval_shape(jaxops.nnx.grad(function, has_aux=has_aux), Model())
