"""A collection's parameters restore into the same tables, and into no others."""

import pickle

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import jaxops.linen
import jaxops.nnx
from jaxops import sparse
from tests.flax.models import random_init
from tests.flax.test_every_module import through_orbax, uses_orbax
from tests.tolerance import assert_equal

pytestmark = [pytest.mark.every_jax, pytest.mark.all_cases, uses_orbax]

SAVED = {"item": 10, "user": 5}
OTHERS = {
    "renamed": {"item": 10, "account": 5},
    "swapped": {"item": 5, "user": 10},
    "resized": {"item": 9, "user": 6},
    "split": {"item": 10, "tag": 2, "user": 3},
}
ITEMS = np.asarray(random_init(None, (10, 2)))
IDS = {"item": np.int32([[9]]), "user": np.int32([[0]])}
MISMATCH = r"item=10x2,user=5x2|do not match"


def in_nnx(rows, init=nnx.initializers.zeros, **options):
    return jaxops.nnx.EmbeddingBagCollection(
        rows, 2, embedding_init=init, sparse=True, rngs=nnx.Rngs(0), **options
    )


def in_linen(rows, init=linen.initializers.zeros, **options):
    module = jaxops.linen.EmbeddingBagCollection(rows, 2, embedding_init=init, **options)
    return module, module.init(jax.random.key(0), dict.fromkeys(rows, IDS["user"]))


def pure(module):
    return nnx.to_pure_dict(nnx.state(module))


def updated(module, state):
    nnx.update(module, state)
    return module


def by_replacing(saved, target, _):
    graph, state = nnx.split(target)
    nnx.replace_by_pure_dict(state, pure(saved))
    return nnx.merge(graph, state)


def by_bytes(saved, target, _):
    return updated(
        target, serialization.from_bytes(pure(target), serialization.to_bytes(pure(saved)))
    )


NNX_ROUTES = {
    "orbax": lambda saved, target, folder: updated(
        target, through_orbax(folder, nnx.state(saved), nnx.state(target))
    ),
    "orbax without a target": lambda saved, target, folder: updated(
        target, through_orbax(folder, pure(saved), None)
    ),
    "update": lambda saved, target, _: updated(target, nnx.state(saved, nnx.Param)),
    "pickle": lambda saved, target, _: updated(
        target, pickle.loads(pickle.dumps(nnx.state(saved)))
    ),
    "merge": lambda saved, target, _: nnx.merge(nnx.graphdef(target), nnx.state(saved)),
    "replace_by_pure_dict": by_replacing,
    "bytes": by_bytes,
}
LINEN_ROUTES = {
    "orbax": lambda saved, target, folder: through_orbax(folder, saved, target),
    "orbax without a target": lambda saved, _, folder: through_orbax(folder, saved, None),
    "pickle": lambda saved, *_: pickle.loads(pickle.dumps(saved)),
    "bytes": lambda saved, target, _: serialization.from_bytes(
        target, serialization.to_bytes(saved)
    ),
}


@pytest.mark.parametrize("route", NNX_ROUTES)
def test_nnx_restores_the_same_tables_in_any_order(route, tmp_path):
    target = in_nnx({"user": 5, "item": 10}, features_of={"item": ["seen"]}, mode="sum")
    restored = NNX_ROUTES[route](in_nnx(SAVED, random_init), target, tmp_path)
    assert_equal(restored.table("item"), ITEMS)


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("route", NNX_ROUTES)
def test_nnx_refuses_other_tables(route, other, tmp_path):
    with pytest.raises(ValueError, match=MISMATCH):
        NNX_ROUTES[route](in_nnx(SAVED), in_nnx(OTHERS[other]), tmp_path).table("item")


def test_a_refused_update_leaves_the_module_as_it_was():
    target = in_nnx(OTHERS["renamed"])
    with pytest.raises(ValueError, match="this module has account=5x2,item=10x2"):
        nnx.update(target, nnx.state(in_nnx(SAVED, random_init)))
    assert_equal(target.table("item"), np.zeros((10, 2)))


@pytest.mark.parametrize("route", LINEN_ROUTES)
def test_linen_restores_the_same_tables(route, tmp_path):
    module, target = in_linen(SAVED)
    restored = LINEN_ROUTES[route](in_linen(SAVED, random_init)[1], target, tmp_path)
    assert_equal(module.apply(restored, IDS)["item"], ITEMS[9:])


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("route", LINEN_ROUTES)
def test_linen_refuses_other_tables(route, other, tmp_path):
    module, target = in_linen(OTHERS[other])
    saved = in_linen(SAVED)[1]
    with pytest.raises(ValueError, match=MISMATCH):
        module.apply(LINEN_ROUTES[route](saved, target, tmp_path), "item", method="table")


def test_a_list_stores_its_contents_if_asked_to():
    saved = nnx.state(in_nnx([10, 5], store_contents=True))
    with pytest.raises(ValueError, match="saved from the tables 0=10x2,1=5x2"):
        nnx.update(in_nnx([5, 10], store_contents=True), saved)


@pytest.mark.parametrize("state_of", [nnx.state, pure])
def test_a_list_refuses_the_parameters_of_a_dict(state_of):
    with pytest.raises(ValueError, match=r"contents|saved from the tables"):
        updated(in_nnx([5, 10]), state_of(in_nnx(SAVED))).table(0)


def test_the_contents_leave_tabulate_working():
    assert "EmbeddingBagCollection" in nnx.tabulate(in_nnx(SAVED), IDS)


def test_linen_from_torch_gives_the_variables_that_init_does():
    module, variables = in_linen(SAVED)
    loaded = module.from_torch({"item.weight": ITEMS, "user.weight": ITEMS[:5]})
    assert jax.tree.structure(loaded) == jax.tree.structure(variables)


def test_parameters_without_contents_open_as_they_are():
    stored = {"embedding": {"2": np.concatenate([ITEMS, ITEMS[:5]])}}
    assert_equal(updated(in_nnx(SAVED), stored)(IDS)["item"], ITEMS[9:])
    module, _ = in_linen(SAVED)
    output, variables = module.apply({"params": stored}, IDS, mutable=True)
    assert_equal(output["item"], ITEMS[9:])
    assert list(variables["params"]) == ["embedding"]


def test_a_checkpoint_without_contents_gains_them_and_resumes(tmp_path, standard_promotion):
    def start(*arguments, **options):
        model = in_nnx(SAVED, *arguments, **options)
        return model, jaxops.nnx.Optimizer(model, optax.adam(0.1), sparse=sparse.adam(0.1))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jaxops.nnx.grad(lambda m: (m(IDS)["item"] ** 2).sum())(model))

    saved = start(random_init, store_contents=False)
    assert list(pure(saved[0])) == ["embedding"]
    step(*saved)
    like = nnx.state(start(store_contents=False))
    resumed = updated(start(), through_orbax(tmp_path, nnx.state(saved), like))
    step(*saved)
    step(*resumed)
    assert list(pure(resumed[0])["contents"]) == ["item=10x2,user=5x2"]
    jax.tree.map(assert_equal, *(jax.tree.leaves(nnx.state(nodes)) for nodes in (resumed, saved)))


def test_flaxs_own_optimizer_trains_a_collection_with_contents():
    model = in_nnx(SAVED, random_init)
    optimizer = nnx.Optimizer(model, optax.sgd(1, momentum=0.5), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(IDS)["item"].sum())(model))
    assert_equal(model.table("item")[9], ITEMS[9] - 1)
