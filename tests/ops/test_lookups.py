import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal, assert_value_and_gradient

W = np.array([[1], [10], [100], [1000]], np.float32)
MODES = ["sum", "mean", "max", "min"]
NAN = np.nan


def test_frequency_is_each_rows_own(ops):
    options = {"mode": "sum", "scale_grad_by_freq": True}
    assert_value_and_gradient(
        lambda w: ops.embedding_bag(w, [0, 0, 0, 2, 3, 3], [0, 4], **options),
        W,
        [103, 2000],
        [1, 0, 1, 1],
    )


@pytest.mark.parametrize("mode", MODES)
def test_indices_past_the_last_offset_are_padding(ops, mode):
    options = {"mode": mode, "include_last_offset": True}
    assert_value_and_gradient(
        lambda w: ops.embedding_bag(w, [0, 1, 2, 3], [0, 1, 2], **options), W, [1, 10], [1, 1, 0, 0]
    )
    for convert in (list, jnp.array):
        assert_equal(
            ops.embedding_bag(W, convert([2, -1, -1]), convert([0, 1]), **options), [[100]]
        )


def test_padding_weights_are_not_read(ops):
    def lookup(weights):
        return ops.embedding_bag(W, jaxops.Bags(np.array([2, 1]), np.array([0, 1]), weights))

    assert_value_and_gradient(lookup, [2, NAN], [200], [100, 0])


def test_empty_bags_are_zero(ops):
    assert_value_and_gradient(
        lambda w: ops.embedding_bag(w, [2, 3], [0, 0, 2]), W, [0, 550, 0], [0, 0, 0.5, 0.5]
    )
    for mode in MODES:
        assert_equal(
            ops.embedding_bag(-W, [1, 3], [0, 0, 1], mode=mode, padding_idx=3), [[0], [-10], [0]]
        )


def test_padding_is_skipped_not_multiplied(ops):
    table = np.array([[1], [10], [100], [NAN]], np.float32)
    assert_value_and_gradient(
        lambda w: ops.embedding_bag(w, [1, 3, 3, 3], [0, 2], padding_idx=3),
        table,
        [10, 0],
        [0, 1, 0, 0],
    )


def test_embedding_returns_its_padding_row(ops):
    assert_value_and_gradient(
        lambda w: ops.embedding(w, [3, 1], padding_idx=-1), W, [1000, 10], [0, 1, 0, 0]
    )


@pytest.mark.parametrize("mode", ["max", "min"])
def test_nan_wins_in_either_order(ops, mode):
    table = np.array([[NAN], [5]], np.float32)
    assert_value_and_gradient(
        lambda t: ops.embedding_bag(t, [[0, 1], [1, 0]], mode=mode), table, [NAN, NAN], [2, 0]
    )


def test_half_precision_is_summed_in_float32(ops):
    ids = np.zeros((10_000, 1), np.int32)
    assert_value_and_gradient(
        lambda t: ops.embedding_bag(t, ids, mode="sum"),
        jnp.ones((1, 1), jnp.bfloat16),
        np.ones(10_000),
        [9984],
    )
    assert_equal(ops.embedding_bag(np.full((1, 1), 30000, np.float16), [[0] * 4]), [[30000]])


def test_float32_weights_on_a_half_precision_table(ops):
    table, weights = jnp.full((1, 2), 3, jnp.bfloat16), np.array([[257, -256]], np.float32)
    out, vjp = jax.vjp(
        lambda w: ops.embedding_bag(table, [[0, 0]], mode="sum", per_sample_weights=w), weights
    )
    assert out.dtype == jnp.bfloat16
    assert_equal(out, [[3, 3]])
    assert vjp(jnp.ones_like(out))[0].dtype == np.float32


def test_integer_tables_give_floats_only_where_they_must(ops):
    table = [[1], [10], [100]]
    assert ops.embedding_bag(table, [[0, 1]], mode="sum").dtype == np.int32
    assert_equal(ops.embedding_bag(table, [[0, 1]]), [[5.5]])
    assert_equal(
        ops.embedding_bag(table, [[0, 1]], mode="sum", per_sample_weights=[[0.5, 1]]), [[10.5]]
    )


@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, np.inf])
@pytest.mark.parametrize("indices", [[[0, 2], [2, 3]], [0, 2, 3] * 3], ids=["few", "many"])
@pytest.mark.takes_turns
def test_renorm_rows(ops, rng, norm_type, indices):
    table = normal(rng, (5, 4)) * np.array([[1e30], [9], [9], [0], [9]], np.float32)
    out = ops.renorm_rows(table, indices, 1.5, norm_type=norm_type)
    assert_close(out[np.array([0, 2])], oracles.renorm_rows(table, indices, 1.5, norm_type)[[0, 2]])
    assert_equal(out[np.array([1, 3, 4])], table[[1, 3, 4]])


def test_the_scaling_is_not_differentiated(ops):
    def loss(table, limit):
        return ops.embedding(ops.renorm_rows(table, [0], limit), [0]).sum()

    value, (of_table, of_limit) = jax.value_and_grad(loss, (0, 1))(np.float32([[3, 4]]), 1.0)
    assert_close(value, 1.4)
    assert_equal(of_table, [[1, 1]])
    assert of_limit == 0


def test_pack_bags():
    bags = jaxops.pack_bags([[3, 1], [], np.array([2], np.uint8)], [[0.5, 2], [], [1]], capacity=4)
    assert [list(array) for array in bags] == [[3, 1, 2, 0], [0, 2, 2, 3], [0.5, 2, 1, 0]]
    assert [array.dtype for array in bags] == [np.int32, np.int32, np.float32]
    assert_equal(jax.jit(jaxops.embedding_bag)(W, bags), [[260], [0], [100]])


def test_pack_bags_of_nothing():
    assert jaxops.embedding_bag(W, jaxops.pack_bags([])).shape == (0, 1)
    assert_equal(jaxops.embedding_bag(W, jaxops.pack_bags([[]], capacity=0)), [[0]])


def test_pack_bags_takes_few_sizes():
    sizes = {count: len(jaxops.pack_bags([[0] * count]).indices) for count in range(1025)}
    assert sorted(set(sizes.values())) == [64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert all(size >= count for count, size in sizes.items())
