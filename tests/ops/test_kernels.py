"""Sizes, dtypes and skews that reach each kernel and both sides of each threshold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.cases import Ops, normal
from tests.ops.reductions import (
    FLOATS,
    INTEGERS,
    check,
    check_bags,
    check_index_add,
    check_repeat,
    check_segments,
    draw,
    draw_ids,
    draw_weights,
    reduce_entries,
    scatter_sum,
)
from tests.tolerance import assert_close, assert_equal, fractions, wide

pytestmark = pytest.mark.sweep


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [1, 3, 6, 8])  # scalars, and each size of vector
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_kernel_of_every_dtype(ops, rng, dtype, width, request):
    if dtype != "int32":  # whose sums would widen
        request.getfixturevalue("x64")
    index = np.int64 if width == 6 else np.int32
    count = 2311  # more than one tile, even with one lane to a row
    sizes = {"dtype": dtype, "width": width, "count": count, "rows": 111, "index": index}
    is_float = dtype in FLOATS
    check_bags(ops, rng, bags=19, mode="mean" if is_float else "sum", weighted=True, **sizes)
    check_bags(ops, rng, bags=19, mode="max", **sizes)
    check_segments(ops, rng, mode="min", **sizes)
    check_segments(ops, rng, mode="mean" if is_float else "sum", is_sorted=True, **sizes)
    check_segments(ops, rng, mode="sum", **sizes)
    check_repeat(ops, rng, **sizes)
    check_index_add(ops, rng, outer=1, **sizes)
    table, ids = draw(rng, (111, width), dtype), draw_ids(rng, count, 111, dtype=index)
    assert_equal(ops.index_select(table, ids), table[ids])


@pytest.mark.parametrize("width", [1, 2, 10, 31, 33, 100, 128, 130, 264, 1030])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_widths(ops, rng, dtype, width):
    check_bags(ops, rng, dtype, width, 1500, 211, 50, "sum", weighted=True)
    check_segments(ops, rng, dtype, width, 1500, 211, "max")
    check_repeat(ops, rng, dtype, width, 1500, 211)


@pytest.mark.parametrize("count", [1, 31, 32, 33, 1024, 1025, 8192, 8193])
def test_numbers_of_entries(ops, rng, count):
    check_bags(ops, rng, "float32", 64, count, 256, 7, "mean")
    check_index_add(ops, rng, "float32", 1, 1, count, 255, skew="uniform")
    check_index_add(ops, rng, "bfloat16", 1, 8, count, 2000, is_sorted=True)


@pytest.mark.parametrize("skew", ["uniform", "zipf", "equal"])
@pytest.mark.parametrize(
    ("width", "count", "rows"), [(1, 150_000, 9000), (3, 3000, 100_000), (128, 20_000, 3000)]
)
def test_skews(ops, rng, skew, width, count, rows):
    check_bags(ops, rng, "float32", width, count, rows, rows, "sum", skew=skew)
    check_segments(ops, rng, "bfloat16", width, count, min(rows, 500), "max", skew=skew)
    check_repeat(ops, rng, "float32", width, count, rows, skew=skew)
    check_index_add(ops, rng, "float32", 1, width, count, rows, skew=skew)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("outer", "width", "count", "rows"),
    [(37, 1, 9000, 1500), (1500, 1, 5, 9), (3, 20, 700, 50), (70, 2, 40, 30), (3100, 1, 200, 90)],
)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_later_axes(ops, rng, outer, width, count, rows, is_sorted):
    check_index_add(ops, rng, "float32", outer, width, count, rows, is_sorted=is_sorted)


@pytest.mark.sanitize
def test_the_radix_sort_and_long_joins(ops, rng):
    check_bags(ops, rng, "float32", 32, 20_000, 300, 5, "sum", weighted=True)
    check_segments(ops, rng, "float32", 1, 60_000, 5, "mean")


def test_so_many_tiles_that_their_edges_get_a_launch(ops, rng):
    check_repeat(ops, rng, "float32", 1, 1000, 16_000_000, skew="uniform")


@pytest.mark.parametrize(("heads", "width"), [(1, 5), (4, 16), (3, 1), (2, 200)])
def test_heads(ops, rng, heads, width):
    x, cotangent = (
        draw(rng, (90, heads, width), "float32"),
        draw(rng, (70, heads, width), "float32"),
    )
    weights = draw_weights(rng, (3000, heads), "float32")
    sources, targets = draw_ids(rng, 3000, 90), draw_ids(rng, 3000, 70)
    expected = reduce_entries(x, sources, targets, 70, "sum", cotangent, weights)
    reduce = lambda x, w, s, t: ops.gather_reduce(x, s, t, 70, weights=w)  # noqa: E731
    check(reduce, [x, weights], [sources, targets], cotangent, lambda *_: expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [700, 9000])
def test_duplicates(ops, rng, count):
    table, ids = draw(rng, (300, 4), "float32"), draw_ids(rng, count, 300)
    values = draw(rng, (count, 4), "float32")
    expected = wide(table)
    for row, value in zip(ids, values, strict=True):
        expected[row] = value
    assert_equal(ops.index_update(table, ids, values), expected)

    _, vjp = jax.vjp(lambda table: ops.embedding(table, ids, scale_grad_by_freq=True), table)
    shares = wide(values) / np.bincount(ids)[ids, None]
    assert_close(
        vjp(values)[0], scatter_sum(shares, ids, 300), count, scatter_sum(abs(shares), ids, 300)
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("count", [50, 9000])
def test_wild_values_stay_in_bounds(ops, rng, width, count):
    """What the results hold is unspecified. Memory checkers watch this one."""
    wild = jnp.asarray(
        rng.choice([-(2**31), -101, -3, 0, 7, 99, 100, 2**31 - 1], count).astype(np.int32)
    )
    shuffled = jnp.asarray(draw_ids(rng, count, 100, "uniform"))
    table, data = jnp.ones((100, width)), jnp.ones((count, width))

    def everything(table, data, ids):
        offsets = jnp.arange(0, count, 7)
        return [
            ops.embedding(table, ids, scale_grad_by_freq=True),
            ops.embedding_bag(table, ids, offsets, mode="max"),
            ops.embedding_bag(table, ids, offsets, per_sample_weights=data[:, 0]),
            ops.embedding_bag(table, shuffled, ids),
            ops.index_add(table, ids, data, indices_are_sorted=True),
            ops.index_update(table, ids, data),
            ops.segment_max(data, ids, 100, indices_are_sorted=True),
            ops.segment_mean(data, ids, 100, indices_are_sorted=True),
            ops.gather_reduce(table, ids, ids[::-1], 100, indices_are_sorted=True),
            ops.repeat_interleave(data, ids, 0, output_size=300),
            ops.repeat_interleave(data, jnp.maximum(ids, 0), 0, output_size=300),
        ]

    @jax.jit
    def run(ids):
        outs, vjp = jax.vjp(lambda table, data: everything(table, data, ids), table, data)
        return outs, vjp([jnp.ones_like(out) for out in outs])

    for ids in (wild, shuffled):
        outs, gradients = jax.block_until_ready(run(ids))
        assert [g.shape for g in gradients] == [table.shape, data.shape]
        assert np.isnan(outs[3]).all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("width", [1, 32])
def test_a_million_updates_into_eight_rows_repeat_their_bits(rng, width):
    values, ids = normal(rng, (1_000_000, width)), draw_ids(rng, 1_000_000, 8, "uniform")

    @jax.jit
    def run(x, values, ids):
        native = Ops("native")
        gradient = jax.vjp(lambda x: native.index_select(x, ids), x)[1](values)[0]
        return native.index_add(x, ids, values), gradient

    arguments = jax.device_put((np.zeros((8, width), np.float32), values, ids))
    first = run(*arguments)
    for (
        total
    ) in first:  # Blocked, its error is that of a few terms as large as the sum typically is.
        assert_close(total, scatter_sum(wide(values), ids, 8), sizes=np.sqrt(1_000_000 / 8))
    for _ in range(20):
        assert [x.tobytes() for x in run(*arguments)] == [x.tobytes() for x in first]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("is_sorted", [False, True])
def test_twenty_million_ones_do_not_stall(is_sorted):
    ones, ids = jnp.ones(20_000_000), jnp.zeros(20_000_000, np.int32)
    assert_equal(Ops("native").segment_sum(ones, ids, 1, indices_are_sorted=is_sorted), [2e7])


@pytest.mark.parametrize("rows", [40_000, 70_000, 110_000])
def test_tables_on_both_sides_of_the_cache_size(ops, rng, rows):
    """Past it, a table that is read many times over is walked in slices of columns."""
    x, cotangent = draw(rng, (rows, 96), "float32"), draw(rng, (50, 96), "float32")
    sources = draw_ids(rng, 8 * rows, rows, "uniform")
    targets = np.full(8 * rows, 50, np.int32)  # Dropped edges keep the oracle quick.
    targets[::200] = draw_ids(rng, len(targets[::200]), 50)
    expected = reduce_entries(x, sources[::200], targets[::200], 50, "sum", cotangent)
    reduce = lambda x, sources, targets: ops.gather_reduce(x, sources, targets, 50)  # noqa: E731
    check(reduce, [x], [sources, targets], cotangent, lambda *_: expected)


@pytest.mark.parametrize(("outer", "width"), [(1, 2), (2, 1)])
def test_four_bytes_travel_through_the_sort_only_if_they_are_one_row(ops, rng, outer, width):
    check_index_add(ops, rng, "float16", outer, width, 500, 40)


@pytest.mark.parametrize("op", ["index_add", "grouped", "mapped"])
def test_native_large_sums_along_the_last_axis(op, kernels, rng):
    """All outer slices share one order, in which negative ids wrap or are dropped."""
    ids, values = rng.integers(-700, 700, (2, 9000), np.int32), fractions(rng, (2, 1000, 9000))
    base, add = (
        np.zeros((1000, 600), np.float32),
        functools.partial(Ops("native").index_add, axis=1),
    )
    if op == "mapped":
        actual = jax.vmap(add, (None, 0, 0))(base, ids, values)[1]
    else:
        actual = add(base, jaxops.group(ids[1], 600) if op == "grouped" else ids[1], values[1])
    is_kept = (ids[1] >= (0 if op == "grouped" else -600)) & (ids[1] < 600)
    expected = np.zeros((600, 1000))
    np.add.at(expected, ids[1, is_kept], values[1].T[is_kept])
    assert_equal(actual, expected.T)
