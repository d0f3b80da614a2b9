"""Shared tables, padding, weights and a mode for each table of an `EmbeddingBagCollection`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops.linen
import jaxops.nnx
from jaxops import Bags, sparse
from tests import oracles
from tests.cases import distinct, normal
from tests.flax.models import makers_of_large_arrays, random_init
from tests.flax.test_collection import collection, state_dict
from tests.sparse import oracle
from tests.tolerance import assert_close, assert_equal, wide
from tests.transforms.helpers import lowered

ROWS = {"item": 7, "user": 5, "tag": 4, "area": 6, "shop": 3}
WIDTHS = dict.fromkeys(ROWS, 3) | {"shop": 2}
MODES = {"item": "mean", "user": "mean", "tag": "max", "area": "mean", "shop": "sum"}
PADDINGS = {"item": 0, "user": -1, "tag": 1}
OPTIONS = {"mode": MODES, "padding_idx": PADDINGS, "features_of": {"item": ["seen", "clicked"]}}
TABLE_OF = {"seen": "item", "clicked": "item"} | {name: name for name in ROWS if name != "item"}
# Each table's padding id is a real row of the others.
INPUTS = {
    "seen": Bags(np.int32([6, 0, 4, 0, 0, 99]), np.int32([0, 3, 3, 5])),
    "clicked": np.int32([[6, 1], [0, 4]]),
    "user": np.int32([[4, 0, 1], [4, 4, 4]]),
    "tag": Bags(np.int32([1, 0, 3, 1]), np.int32([0, 3, 4])),
    "area": np.int32([[0, 5], [4, 1]]),
    "shop": np.int32([[[0, 2], [2, 2]]]),
}
WEIGHTS = {
    "seen": np.float32([1, 2, 3, 4, 5, 6]),
    "user": np.float32([[np.nan, 2, 3], [4, 5, 6]]),
    "shop": np.float32([[[1, -2], [3, 0.5]]]),
}


@pytest.fixture
def tables(rng):
    return {name: distinct(rng, (ROWS[name], WIDTHS[name])) for name in ROWS}


def bag_arguments(feature):
    """What `embedding_bag` takes after the table to give this feature."""
    table = TABLE_OF[feature]
    bags = INPUTS[feature]
    options = {
        "mode": MODES[table],
        "padding_idx": PADDINGS.get(table),
        "per_sample_weights": WEIGHTS.get(feature),
    }
    if isinstance(bags, Bags):
        return bags[:2], options | {"include_last_offset": True}
    return (bags,), options


def expected_output(tables, feature, **overrides):
    arguments, options = bag_arguments(feature)
    return oracles.embedding_bag(tables[TABLE_OF[feature]], *arguments, **options | overrides)


def expected_gradients(tables, cotangents):
    gradients = {name: np.zeros(table.shape) for name, table in tables.items()}
    for feature, name in TABLE_OF.items():
        arguments, options = bag_arguments(feature)
        gradient, _ = oracle.bag_gradient(cotangents[feature], tables[name], *arguments, **options)
        gradients[name] += gradient
    return gradients


def draw_cotangents(rng, tables):
    return {name: normal(rng, expected_output(tables, name).shape) for name in INPUTS}


def weighted_sum(outputs, cotangents):
    return sum((outputs[name] * cotangents[name]).sum() for name in cotangents)


def test_nnx_values_and_sparse_gradients(tables, implementation, rng):
    module = collection(ROWS, WIDTHS, **OPTIONS, sparse=True, implementation=implementation)
    module.from_torch(state_dict(tables), "bags")
    cotangents = draw_cotangents(rng, tables)

    def loss(module, inputs, weights):
        outputs = module(inputs, per_sample_weights=weights)
        return weighted_sum(outputs, cotangents), outputs

    gradients, outputs = nnx.jit(jaxops.nnx.grad(loss, has_aux=True))(module, INPUTS, WEIGHTS)
    assert set(outputs) == set(INPUTS)
    for feature in INPUTS:
        assert_close(outputs[feature], expected_output(tables, feature))
    dense = nnx.merge(nnx.graphdef(module), gradients.to_dense())
    for name, expected in expected_gradients(tables, cotangents).items():
        assert_close(dense.table(name), expected)


def test_linen_values_and_gradients_of_tables_and_weights(tables, implementation, rng):
    module = jaxops.linen.EmbeddingBagCollection(
        ROWS, WIDTHS, **OPTIONS, implementation=implementation
    )
    variables = module.from_torch(state_dict(tables), "bags")
    cotangents = draw_cotangents(rng, tables)

    def loss(variables, weights):
        outputs = module.apply(variables, INPUTS, per_sample_weights=weights)
        return weighted_sum(outputs, cotangents), outputs

    gradients, outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, WEIGHTS)
    for feature in INPUTS:
        assert_close(outputs[feature], expected_output(tables, feature))
    for name, expected in expected_gradients(tables, cotangents).items():
        assert_close(module.apply(gradients[0], name, method="table"), expected)
    for feature, weights in WEIGHTS.items():
        # A bag is linear in its weights, so a unit weight gives one element of the gradient.
        units = np.eye(weights.size).reshape(-1, *weights.shape)
        bags = [expected_output(tables, feature, per_sample_weights=unit) for unit in units]
        expected = [np.vdot(bag, wide(cotangents[feature])) for bag in bags]
        assert_close(gradients[1][feature].ravel(), expected)


@pytest.mark.parametrize("form", ["array", "list"])
def test_numbered_features(form, implementation, rng):
    rows = [5, 4, 6]
    modes = ["mean", "sum", "mean"]
    paddings = [1, None, 2]
    table_of = [2, 0, 1, 2, 0]
    module = collection(
        rows,
        2,
        features_of=[[1, 4], [2], [3, 0]],
        mode=modes,
        padding_idx=paddings,
        implementation=implementation,
    )
    ids = rng.integers(0, 4, (3, 5, 4), np.int32)
    weights = normal(rng, ids.shape)
    run = nnx.jit(lambda module, ids, weights: module(ids, per_sample_weights=weights))
    if form == "array":
        outputs = run(module, ids, weights).swapaxes(0, 1)
    else:
        outputs = run(module, [*ids.swapaxes(0, 1)], [*weights.swapaxes(0, 1)])
    for feature, table in enumerate(table_of):
        expected = oracles.embedding_bag(
            np.asarray(random_init(None, (rows[table], 2))),
            ids[:, feature],
            mode=modes[table],
            padding_idx=paddings[table],
            per_sample_weights=weights[:, feature],
        )
        assert_close(outputs[feature], expected)


def test_padding_rows_start_as_zeros():
    in_nnx = collection([3, 4], 2, padding_idx=-1)
    in_linen = jaxops.linen.EmbeddingBagCollection(
        [3, 4], 2, padding_idx=-1, embedding_init=random_init
    )
    variables = in_linen.init(jax.random.key(0), [[[0]], [[0]]])
    expected = np.concatenate([random_init(None, (3, 2)), random_init(None, (4, 2))])
    expected[[2, 6]] = 0
    assert_equal(in_nnx.embedding["2"][...], expected)
    assert_equal(variables["params"]["embedding"]["2"], expected)


def test_a_step_leaves_padding_rows_and_makes_no_dense_gradient(implementation):
    options = {"padding_idx": [0, 3], "mode": ["sum", "max"], "features_of": [[0, 2], [1]]}
    module = collection([50, 51], 2, **options, sparse=True, implementation=implementation)
    module.from_torch({"0.weight": np.ones((50, 2)), "1.weight": np.ones((51, 2))})
    graph, state = nnx.split(module)
    ids = np.int32([[[0, 3], [3, 0], [7, 0]]])

    def gradient(state):
        module = nnx.merge(graph, state, copy=True)
        gradients = jaxops.nnx.grad(lambda module: module(ids).sum())(module)
        return gradients["embedding"]["2"].get_raw_value()

    assert makers_of_large_arrays(jax.make_jaxpr(gradient)(state).jaxpr, 101) == []
    optimizer = sparse.sgd(1, weight_decay=0.5, implementation=implementation)
    table = module.embedding["2"][...]
    stepped, _ = optimizer.step(table, optimizer.init(table), gradient(state))
    expected = np.ones((101, 2))
    expected[[3, 7, 50]] = -0.5
    assert_equal(stepped, expected)


def test_max_norm_limits_the_rows_of_every_feature(tables):
    module = collection(ROWS, WIDTHS, **OPTIONS, max_norm=0.25)
    module.from_torch(state_dict(tables), "bags")(INPUTS)
    assert_close(module.table("item"), oracles.renorm_rows(tables["item"], [0, 1, 4, 6], 0.25))
    assert_close(module.table("user"), oracles.renorm_rows(tables["user"], [0, 1, 4], 0.25))


@pytest.mark.parametrize("count", [2, 9])
def test_one_launch_for_each_width_and_mode(count, cuda_module):
    features_of = {"a": [f"a{i}" for i in range(count)]}
    modes = {"a": "sum", "b": "max", "c": "sum"}
    module = collection(
        dict.fromkeys(modes, 4), 2, features_of=features_of, mode=modes, padding_idx=0
    )
    graph, state = nnx.split(module)
    inputs = dict.fromkeys([*features_of["a"], "b", "c"], np.int32([[1, 0]]))
    text = lowered(lambda state, inputs: nnx.merge(graph, state)(inputs), state, inputs)
    assert text.count("custom_call @jaxops_") == 2


def build(**options):
    return lambda: collection({"a": 3, "b": 4}, 2, **options)


def call(weights, inputs=INPUTS):
    return lambda: collection(ROWS, WIDTHS, **OPTIONS)(inputs, per_sample_weights=weights)


def call_with_array(weights, **options):
    ids = np.zeros((2, 1), np.int32)
    return lambda: collection([3, 4], 2, **options)(ids, per_sample_weights=weights)


ERRORS = {
    r"features_of names \['seen'\], but there are only \['a', 'b'\]": build(
        features_of={"seen": "a"}
    ),
    r"features_of\['a'\] must be a list .*got 'seen'": build(features_of={"a": "seen"}),
    r"features_of\['a'\] must be a list .*got \[\]": build(features_of={"a": []}),
    r"features_of must be a list or a dict, got str": build(features_of="a"),
    r"\['b'\] occur more than once": build(features_of={"a": ["b"]}),
    r"mode must have an item for each of \['a', 'b'\]": build(mode={"a": "sum"}),
    r"\['b'\]: mode must be one of": build(mode={"a": "sum", "b": "median"}),
    r"\['a'\]: padding_idx must be in \[-3, 3\)": build(padding_idx=3),
    r"padding_idx names \['c'\]": build(padding_idx={"c": 0}),
    r"inputs must have an item for each of .*'seen', 'clicked'": call(None, dict.fromkeys(ROWS)),
    r"\['clicked'\]: indices.*7": call(None, INPUTS | {"clicked": [[7]]}),
    r"per_sample_weights names \['item'\]": call({"item": [1.0]}),
    r"\['tag'\]: per_sample_weights needs mode": call({"tag": np.ones(4)}),
    r"\['area'\]: per_sample_weights must have shape \(2, 2\)": call({"area": np.ones(4)}),
    r"\['seen'\]: per_sample_weights must be None when": call(
        WEIGHTS, INPUTS | {"seen": INPUTS["seen"]._replace(weights=WEIGHTS["seen"])}
    ),
    r"per_sample_weights must have shape \(2, 1\)": call_with_array(np.ones(2)),
    r"\[1\]: per_sample_weights needs mode": call_with_array(np.ones((2, 1)), mode=["sum", "min"]),
    r"features are numbered from 0": call_with_array(None, features_of=[["x"], ["y"]]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
