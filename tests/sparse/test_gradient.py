"""What a RowGradient holds, for each way to look rows up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Bags, sparse
from tests.cases import distinct, normal
from tests.sparse import oracle
from tests.tolerance import assert_close, assert_equal

pytestmark = pytest.mark.takes_turns

ROWS, WIDTH = 13, 3
IDS = np.array([4, 9, 4, 2, 2, 12, 4, 7, 1, 0], np.int32)
OFFSETS = np.array([0, 3, 3, 8], np.int32)
WEIGHTS = np.linspace(-1, 2, IDS.size, dtype=np.float32)
INVALID = np.array([4, 13, 4, -1, 2, 12, 2**31 - 1, 7, -(2**31), 0], np.int32)
# Padding is never read, so it may hold anything.
BAGS = Bags(
    np.append(IDS[:8], np.int32([99, 0])), OFFSETS, np.append(WEIGHTS[:8], np.float32([np.nan, 1]))
)


def views(gradient, implementation):
    names = ("to_dense", "coalesce", "norm")
    return [getattr(gradient, name)(implementation=implementation) for name in names]


def assert_views(actual, expected, is_used, dtype=np.float32):
    dense, (rows, values), norm = actual
    assert (dense.dtype, values.dtype) == (dtype, dtype)
    assert norm.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_close(dense, expected)
    assert_close(norm, np.linalg.norm(expected))
    padding = len(rows) - is_used.sum()
    assert_equal(rows, [*np.flatnonzero(is_used), *[len(expected)] * padding])
    assert_close(values, np.pad(expected[is_used], [(0, padding), (0, 0)]))


def bag_views(implementation, *arguments, per_sample_weights=None, **options):
    @jax.jit
    def run(arguments, weights):
        gradient = sparse.embedding_bag_grad(
            *arguments, per_sample_weights=weights, implementation=implementation, **options
        )
        return views(gradient, implementation)

    return run(arguments, per_sample_weights)


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (IDS.reshape(2, 5), {}),
        (IDS, {"padding_idx": -4, "scale_grad_by_freq": True}),
        (INVALID, {}),
        (IDS[0], {}),
        (IDS[:0], {}),
        (IDS.astype(np.uint8), {"padding_idx": 2}),
    ],
    ids=["plain", "conventions", "invalid", "scalar", "empty", "uint8"],
)
def test_embedding(ids, options, implementation, rng):
    arguments = normal(rng, (*ids.shape, WIDTH)), normal(rng, (ROWS, WIDTH)), ids

    @jax.jit
    def run(*arguments):
        gradient = sparse.embedding_grad(*arguments, implementation=implementation, **options)
        assert (gradient.shape, gradient.dtype) == ((ROWS, WIDTH), np.float32)
        return views(gradient, implementation)

    actual = run(*arguments)
    assert actual[1][0].shape == (ids.size,)
    assert_views(actual, *oracle.embedding_gradient(*arguments, **options))


_LAYOUTS = {
    "sum": ((4,), (IDS, OFFSETS), {"mode": "sum"}),
    "mean_padding_idx": ((4,), (IDS, OFFSETS), {"padding_idx": 2}),
    "max": ((3,), (IDS, OFFSETS), {"mode": "max", "include_last_offset": True}),
    "min_padding_idx": ((2,), (IDS.reshape(2, 5),), {"mode": "min", "padding_idx": 4}),
    "fixed_weighted": (
        (1, 2),
        (IDS.reshape(1, 2, 5),),
        {"per_sample_weights": WEIGHTS.reshape(1, 2, 5)},
    ),
    "bags_by_frequency": ((3,), (BAGS,), {"scale_grad_by_freq": True}),
    "invalid_ids": ((4,), (INVALID, OFFSETS), {"mode": "sum"}),
    "narrow_indices": ((4,), (IDS.astype(np.int8), OFFSETS.astype(np.uint16)), {}),
    "huge_unsigned_ids": (
        (4,),
        (INVALID.astype(np.uint32), OFFSETS.astype(np.uint32)),
        {"mode": "sum"},
    ),
    "no_ids": ((2,), (IDS[:0], np.zeros(2, np.int32)), {"mode": "max"}),
    "no_bags": ((0,), (IDS, OFFSETS[:1]), {"include_last_offset": True}),
    "more_ids_than_rows": ((4,), (np.tile(IDS, 2).reshape(4, 5),), {}),
}


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_bags(layout, implementation, rng):
    shape, indices, options = _LAYOUTS[layout]
    arguments = normal(rng, (*shape, WIDTH)), distinct(rng, (ROWS, WIDTH)), *indices
    actual = bag_views(implementation, *arguments, **options)
    assert actual[1][0].size == min(ROWS, jax.tree.leaves(indices)[0].size)
    assert_views(actual, *oracle.bag_gradient(*arguments, **options))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_invalid_offsets_give_no_gradient(mode, implementation, rng):
    @jax.jit
    def run(*arguments):
        gradient = sparse.embedding_bag_grad(*arguments, mode=mode, implementation=implementation)
        return views(gradient, implementation)

    for offsets in ([1, 3, 8], [0, 5, 3], [0, 3, 11], [0, -1, 3]):
        actual = run(normal(rng, (3, WIDTH)), normal(rng, (ROWS, WIDTH)), IDS, np.int32(offsets))
        assert_views(actual, np.zeros((ROWS, WIDTH)), np.zeros(ROWS, bool))


@pytest.mark.parametrize("shape", [(0, WIDTH), (ROWS, 0)])
def test_empty_tables(shape, implementation, rng):
    arguments = normal(rng, (4, shape[1])), normal(rng, shape), IDS, OFFSETS
    assert_views(bag_views(implementation, *arguments), *oracle.bag_gradient(*arguments))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_is_summed_in_float32(dtype, implementation, rng):
    ids = rng.integers(0, 2, (40, 100), np.int32)
    cotangent = np.abs(oracle.quarters(rng, (40, WIDTH), dtype))
    arguments = cotangent, np.zeros((ROWS, WIDTH), dtype), ids
    actual = bag_views(implementation, *arguments, mode="sum")
    assert_views(actual, *oracle.bag_gradient(*arguments, mode="sum"), dtype)


def test_64_bit_ids_do_not_wrap(implementation, rng, x64):
    ids = np.where(IDS == 9, 2**32 + 3, IDS.astype(np.int64))
    arguments = rng.normal(size=(4, WIDTH)), np.zeros((ROWS, WIDTH)), ids, OFFSETS.astype(np.int64)
    actual = bag_views(implementation, *arguments, mode="sum")
    assert_views(actual, *oracle.bag_gradient(*arguments, mode="sum"), np.float64)


def test_lists_without_jit(implementation):
    table = [[0.0], [0.0], [0.0]]
    gradient = sparse.embedding_grad(
        [[1], [2], [4]], table, [2, 0, 2], implementation=implementation
    )
    assert repr(gradient) == "RowGradient(shape=(3, 1), dtype=float32, ids=3)"
    assert_equal(gradient.to_dense(implementation=implementation), [[2], [0], [5]])
