"""`EmbeddingBagCollection`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops.linen
import jaxops.nnx
from jaxops import Bags
from tests import oracles
from tests.cases import distinct, normal
from tests.flax.models import random_init
from tests.sparse import oracle
from tests.tolerance import assert_close, assert_equal
from tests.transforms.helpers import lowered

ROWS, WIDTHS = (
    {"user": 5, "item": 7, "tag": 4, "area": 6},
    {"user": 3, "item": 3, "tag": 2, "area": 3},
)
INPUTS = {
    "user": np.int32([[[4, 0], [1, 1]]]),
    "item": Bags(np.int32([6, 0, 6, 2, 99, 3]), np.int32([0, 3, 3, 4])),
    "tag": Bags(np.uint8([3, 1, 0]), np.uint8([0, 2])),
    "area": np.int8([[5], [0]]),
}
WEIGHTED = INPUTS | {"item": INPUTS["item"]._replace(weights=np.float32([1, 2, 3, 4, np.nan, 6]))}


def collection(rows=ROWS, widths=WIDTHS, **options):
    return jaxops.nnx.EmbeddingBagCollection(
        rows, widths, embedding_init=random_init, rngs=nnx.Rngs(0), **options
    )


def expected_bags(table, bags, mode="mean"):
    if not isinstance(bags, Bags):
        return oracles.embedding_bag(np.asarray(table), bags, mode=mode)
    options = {"mode": mode, "per_sample_weights": bags.weights, "include_last_offset": True}
    return oracles.embedding_bag(np.asarray(table), *bags[:2], **options)


@pytest.fixture
def tables(rng):
    return {name: distinct(rng, (ROWS[name], WIDTHS[name])) for name in ROWS}


def state_dict(tables):
    return {f"bags.{name}.weight": table for name, table in tables.items()}


@pytest.mark.parametrize(
    ("mode", "inputs"), [("mean", WEIGHTED), ("max", INPUTS)], ids=["mean", "max"]
)
def test_values_and_gradients(mode, inputs, tables, implementation, rng):
    module = collection(mode=mode, sparse=True, implementation=implementation)
    assert module.from_torch(state_dict(tables), "bags.") is module
    expected = {name: expected_bags(tables[name], inputs[name], mode) for name in ROWS}
    cotangents = {name: normal(rng, out.shape) for name, out in expected.items()}

    def loss(module, inputs):
        out = module(inputs)
        return sum((out[name] * cotangents[name]).sum() for name in ROWS), out

    @nnx.jit
    def run(module, inputs):
        gradients, out = jaxops.nnx.grad(loss, has_aux=True)(module, inputs)
        of_gradients = nnx.merge(nnx.graphdef(module), gradients.to_dense())
        return out, {name: of_gradients.table(name) for name in ROWS}

    out, gradients = run(module, inputs)
    for name, table in tables.items():
        assert_close(out[name], expected[name])
        assert_close(
            gradients[name],
            oracle.bag_gradient(cotangents[name], table, inputs[name], mode=mode)[0],
        )


def test_linen(tables, implementation):
    module = jaxops.linen.EmbeddingBagCollection(
        ROWS, WIDTHS, mode="sum", dtype=np.float16, implementation=implementation
    )
    variables = module.from_torch(state_dict(tables), "bags.")
    out = jax.jit(module.apply)(variables, WEIGHTED)
    for name, table in tables.items():
        assert out[name].dtype == np.float16
        assert_close(out[name], expected_bags(table, WEIGHTED[name], "sum"))
    assert_equal(module.apply(variables, "item", method="table"), tables["item"])


def test_tables_are_stored_by_width_in_the_order_of_their_names(tables):
    stored = jaxops.nnx.EmbeddingBagCollection.from_torch(state_dict(tables), "bags.").embedding
    assert_equal(stored["3"][...], np.concatenate([tables[n] for n in ("area", "item", "user")]))
    assert_equal(stored["2"][...], tables["tag"])


def test_from_torch_on_the_class_reads_a_list(rng):
    tables = [normal(rng, (2, 1)) for _ in range(11)]
    others = {"head.weight": tables[0], "bags.0.inner.weight": tables[0]}
    given = state_dict(dict(enumerate(tables))) | others
    module = jaxops.nnx.EmbeddingBagCollection.from_torch(given, "bags.", mode="sum")
    assert_close(module(np.ones((11, 2), np.int32)), [2 * table[1] for table in tables])


@pytest.mark.parametrize("as_list", [False, True], ids=["one_array", "list"])
def test_an_id_out_of_range_never_reads_another_table(as_list, implementation):
    module = collection([4, 5, 3], 2, implementation=implementation)
    ids = np.int32([[[3, 0], [4, 1], [2, 2]], [[4, 0], [-1, 1], [0, 1]], [[1, 1], [5, 0], [-4, 0]]])
    out = nnx.jit(lambda m, x: m(x))(module, [*ids.swapaxes(0, 1)] if as_list else ids)
    assert isinstance(out, list) == as_list
    for i, rows in enumerate([4, 5, 3]):
        expected = expected_bags(random_init(None, (rows, 2)), ids[:, i])
        assert_close(out[i] if as_list else out[:, i], expected)


def test_invalid_offsets_spoil_only_their_table(implementation):
    module, good = (
        collection([4, 5], 2, implementation=implementation),
        Bags(np.int32([1, 2, 3]), np.int32([0, 1, 3])),
    )
    run = nnx.jit(lambda m, x: m(x))
    for offsets in ([0, 2, 5], [1, 2, 3], [0, 3, 2]):
        spoilt, kept = run(module, [good._replace(offsets=np.int32(offsets)), good])
        assert_equal(spoilt, np.full((2, 2), np.nan))
        assert_close(kept, expected_bags(random_init(None, (5, 2)), good))


def test_max_norm(tables):
    module = collection(max_norm=0.25).from_torch(state_dict(tables), "bags.")
    out, stored = nnx.jit(lambda m, x: (m(x), {name: m.table(name) for name in ROWS}))(
        module, INPUTS
    )
    for name, bags in INPUTS.items():
        used = bags.indices[: bags.offsets[-1]] if isinstance(bags, Bags) else bags
        expected = oracles.renorm_rows(tables[name], used, 0.25)
        assert_close(stored[name], expected)
        assert_close(out[name], expected_bags(expected, bags))


def test_one_launch_for_each_width(cuda_module):
    graph, state = nnx.split(collection())
    text = lowered(lambda state, inputs: nnx.merge(graph, state)(inputs), state, WEIGHTED)
    assert text.count("custom_call @jaxops_") == 2


_BAD_CALLS = [
    (lambda: collection(5, 2), TypeError, "num_embeddings must be a list or a dict.*got 5"),
    (
        lambda: collection([5, 4], [2]),
        ValueError,
        r"features must have an item for each of \[0, 1\]",
    ),
    (lambda: collection({"a": -1}, 2), ValueError, r"\['a'\]: num_embeddings .*-1"),
    (
        lambda: collection()({"user": [[0]]}),
        ValueError,
        r"inputs must have an item .*got \['user'\]",
    ),
    (lambda: collection()(INPUTS["item"]), TypeError, "inputs must be a list or a dict.*got Bags"),
    (lambda: collection()(INPUTS | {"user": [[5]]}), ValueError, r"\['user'\]: indices.*5"),
    (lambda: collection()(np.zeros((4, 1), int)), ValueError, "a list of tables of one width"),
    (lambda: collection([4, 5], 2)(np.int32([[4], [4]])), ValueError, r"\[0\]: indices.*4"),
    (lambda: collection().table("day"), KeyError, "no table 'day'"),
    (
        lambda: jaxops.nnx.EmbeddingBagCollection.from_torch({"a.b.weight": 0}),
        ValueError,
        r"no key .*'a.b.weight'",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), _BAD_CALLS, ids=[c[2] for c in _BAD_CALLS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
