"""Lookups whose result has another dtype than their table, or whose table has no kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close, assert_equal, wide

IDS = np.int32([[3, 1, 3, 0], [7, 2, 1, 1]])
WEIGHTS = np.float32([[0.5, 2, -1, 200], [1, 0.25, 3, 4]])
BAGS = np.int32([0, 0, 0, 0, 1, 1, 1, 1])
# With fewer rows than ids a table is converted whole, and with more only its named rows are.
SIZES = [8, 40]

LOOKUPS = {
    "embedding": lambda table: jaxops.embedding(table, IDS),
    "index_select": lambda table: jaxops.index_select(table, IDS[0]),
    "sum": lambda table: jaxops.embedding_bag(table, IDS, mode="sum"),
    "mean": lambda table: jaxops.embedding_bag(table, IDS.ravel(), [0, 3], padding_idx=1),
    "max": lambda table: jaxops.embedding_bag(table, IDS, mode="max"),
    "weights": lambda table: jaxops.embedding_bag(table, IDS, per_sample_weights=WEIGHTS),
    "gather_reduce": lambda table: jaxops.gather_reduce(table, IDS.ravel(), BAGS, 2, mode="mean"),
    "gather_dot": lambda table: jaxops.gather_dot(table, table, *IDS),
}


def codes(rng, rows, dtype):
    return rng.integers(0, 8, (rows, 3)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, jnp.float8_e4m3fn])
@pytest.mark.parametrize("name", LOOKUPS)
def test_memory_follows_the_ids(name, dtype):
    table = jax.ShapeDtypeStruct((1_000_000, 64), dtype)
    memory = jax.jit(LOOKUPS[name]).lower(table).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1_000_000


@pytest.mark.takes_turns
@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("dtype", [np.int8, np.int32, jnp.float8_e4m3fn])
def test_weighted_bags_with_padding_and_an_invalid_id(dtype, rows, implementation, rng):
    table = codes(rng, rows, dtype)

    def bags(weights, ids):
        options = {"padding_idx": 1, "implementation": implementation}
        return jaxops.embedding_bag(table, ids, per_sample_weights=weights, **options)

    is_counted = IDS != 1
    shares = is_counted / is_counted.sum(1, keepdims=True)
    out, pull_back = jax.vjp(lambda weights: bags(weights, IDS), WEIGHTS)
    expected = np.einsum("bi,bi,biw->bw", WEIGHTS, shares, wide(table)[IDS])
    assert out.dtype == np.float32
    assert_close(out, expected)
    assert_close(pull_back(jnp.ones_like(out))[0], shares * wide(table)[IDS].sum(-1))
    for invalid in (-2, -1, rows):
        out = bags(WEIGHTS, jnp.asarray(np.where(IDS == 7, invalid, IDS)))
        assert_close(out, [expected[0], [np.nan] * 3])


@pytest.mark.takes_turns
@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("grouped", [False, True])
def test_edges(grouped, rows, implementation, rng):
    x = codes(rng, rows, np.int8)
    y = 20 * codes(rng, rows, np.uint8)
    sources, targets = np.int32([[3, 1, 3, 0], [7, rows, 1, 1]])
    edges = [jaxops.group(ids, rows) if grouped else ids for ids in (sources, targets)]
    is_kept = targets < rows
    with jax.numpy_dtype_promotion("standard"):
        products = jaxops.gather_dot(x, y, *edges, implementation=implementation)
    assert_equal(products, is_kept * (wide(x)[sources] * wide(y)[targets % rows]).sum(1))
    expected = np.zeros((rows, 3))
    np.add.at(expected, targets[is_kept], (WEIGHTS[0, :, None] * wide(x)[sources])[is_kept])
    options = {"weights": WEIGHTS[0], "implementation": implementation}
    assert_equal(jaxops.gather_reduce(x, *edges, rows, **options), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_weights_scale_float8_beyond_its_range(dtype):
    table = np.full((5, 1), 1.5, dtype)
    weights = np.float32([200, 200])
    for out in (
        jaxops.embedding_bag(table, [0, 1], [0], mode="sum", per_sample_weights=weights),
        jaxops.gather_reduce(table, [0, 1], [0, 0], 1, weights=weights),
    ):
        assert (out.dtype, out.tolist()) == (np.float32, [[600]])


def test_examples_and_shards_of_bags(rng):
    table = codes(rng, 40, np.int8)
    expected = wide(table)[IDS].mean(1)
    assert_equal(jax.vmap(jaxops.embedding_bag, (None, 0))(table, IDS), expected)
    shards = jaxops.Bags(IDS, np.int32([[0, 4], [0, 4]]))
    assert_equal(jaxops.embedding_bag(table, shards), expected)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("specs", [(jax.P("data"), jax.P()), (jax.P(), jax.P("data"))], ids=str)
def test_on_a_mesh(kind, specs, rng):
    table = codes(rng, 40, np.int8)
    ids = np.concatenate([IDS, 39 - IDS])
    with jax.set_mesh(make_mesh(kind)):
        out = jax.jit(jaxops.embedding_bag)(*jax.device_put((table, ids), specs))
    assert_equal(out, wide(table)[ids].mean(1))
