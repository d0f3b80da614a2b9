"""Sizes, dtypes and skews that reach each path of the kernels that take an order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.cases import Ops, normal
from tests.graphs.problems import (
    as_given,
    attention_with_gradients,
    check_edges,
    check_messages,
    draw_edges,
)
from tests.ops.reductions import (
    FLOATS,
    draw,
    draw_ids,
    scatter_sum,
)
from tests.tolerance import assert_equal, assert_rounded_once, wide

pytestmark = pytest.mark.sweep


FORMS = ["plain", "sorted", "groups", "sorted groups"]


@pytest.mark.sanitize
@pytest.mark.parametrize("row", [(2, 8), (3, 3)])  # with vectors and without
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_walk_of_every_dtype(ops, rng, dtype, row, x64):
    for mode, weight in [("sum", row[:1]), ("sum", row), ("max", None)]:
        check_messages(ops, rng, "groups", dtype, row, 5000, 300, mode, weight)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("count", "nodes", "width", "skew"),
    [
        (3000, 2500, 1, "zipf"),
        (3000, 20_000, 4, "uniform"),
        (20_000, 30, 20, "uniform"),
        (20_000, 50, 64, "equal"),
        (270_000, 9000, 1, "zipf"),  # These are too large for one launch.
        (270_000, 9000, 8, "zipf"),
        (18_000, 700, 520, "zipf"),
    ],
)
def test_sums_of_every_form(ops, rng, form, count, nodes, width, skew):
    check_messages(ops, rng, form, "float32", (width,), count, nodes, "sum", (), skew)
    if width > 1:
        check_messages(ops, rng, form, "float32", (width,), count, nodes, "sum", (width,), skew)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("count", "width"), [(3000, 4), (270_000, 1), (270_000, 4)])
def test_extrema_and_segments_of_every_form(ops, rng, form, count, width):
    check_messages(ops, rng, form, "float32", (width,), count, 200, "min")
    (sources, ids), data = (
        draw_edges(rng, count, 200, is_sorted="sorted" in form),
        draw(rng, (count, width), "float32"),
    )
    given, is_kept = as_given(form, sources, ids, 200)[1], (ids >= 0) & (ids < 200)
    expected = scatter_sum(wide(data)[is_kept], ids[is_kept], 200)
    assert_equal(ops.segment_sum(data, given, 200, indices_are_sorted=form == "sorted"), expected)
    if "groups" in form:
        assert_equal(ops.index_add(data[:200], given, data), expected + data[:200])


@pytest.mark.parametrize("count", [500, 270_000])
def test_one_sort_serves_ops_that_wrap_and_ops_that_drop(ops, rng, count):
    ids, data = rng.integers(-120, 120, count, np.int32), draw(rng, (count, 6), "float32")
    both = jax.jit(lambda x, i: (ops.segment_sum(x, i, 100), ops.index_add(0 * x[:100], i, x)))
    for actual, lowest in zip(both(data, ids), (0, -100), strict=True):
        is_kept = (ids >= lowest) & (ids < 100)
        assert_equal(actual, scatter_sum(wide(data)[is_kept], ids[is_kept], 100))


def test_few_updates_of_many_rows_by_groups_and_by_constants(ops, rng):
    x, values = draw(rng, (5000, 20), "bfloat16"), draw(rng, (70, 20), "bfloat16")
    ids = rng.choice(np.int32([-1, 0, 17, 4999, 5000]), 70)
    for given, lowest in [(jaxops.group(ids, 5000), 0), (ids, -1)]:
        is_kept = (ids >= lowest) & (ids < 5000)
        out = jax.jit(lambda x, given=given: ops.index_add(x, given, values))(x)
        assert_rounded_once(out, wide(x) + scatter_sum(wide(values)[is_kept], ids[is_kept], 5000))


@pytest.mark.parametrize("weight_dtype", FLOATS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_feature_weights_of_another_dtype(ops, rng, dtype, weight_dtype, x64):
    x, cotangent = (draw(rng, (50, 16), dtype) for _ in "xc")
    weights, (sources, targets) = (
        draw(rng, (700, 16), "float32").astype(jnp.dtype(weight_dtype)),
        draw_ids(rng, 1400, 50).reshape(2, -1),
    )
    out, vjp = jax.vjp(
        lambda x, w: ops.gather_reduce(x, sources, targets, 50, weights=w), x, weights
    )
    of_x, of_weights = vjp(cotangent)
    assert (out.dtype, of_x.dtype, of_weights.dtype) == (x.dtype, x.dtype, weights.dtype)
    assert_rounded_once(out, scatter_sum(wide(x)[sources] * wide(weights), targets, 50))
    assert_rounded_once(of_x, scatter_sum(wide(cotangent)[targets] * wide(weights), sources, 50))
    assert_rounded_once(of_weights, wide(x)[sources] * wide(cotangent)[targets])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32"])
@pytest.mark.parametrize("row", [(1,), (100,), (3, 1), (4, 32)])
def test_dot(ops, rng, dtype, row):
    x, y, (sources, targets) = (
        draw(rng, (90, *row), dtype),
        draw(rng, (90, *row), dtype),
        draw_edges(rng, 3000, 90),
    )
    products = (wide(x)[sources] * wide(y)[targets % 90]).sum(-1)
    products[(targets < 0) | (targets >= 90)] = 0
    assert_rounded_once(ops.gather_dot(x, y, sources, targets), products)


@pytest.mark.sanitize
@pytest.mark.parametrize("widths", [(16, 8), (5, 11)])  # with vectors and without
@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_of_every_dtype(ops, rng, dtype, widths, x64):
    check_edges(ops, rng, "groups", dtype, 3, widths, draw_edges(rng, 4000, 150), 150)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("heads", "widths", "count"),
    [
        (1, (1, 1), 3000),
        (4, (32, 32), 70_000),
        (1, (128, 24), 2000),
        (2, (129, 3), 500),
        (40, (0, 4), 2000),
    ],
)
def test_attention_of_every_form(ops, rng, form, heads, widths, count):
    edges = draw_edges(rng, count, 900, is_sorted="sorted" in form)
    check_edges(ops, rng, form, "float32", heads, widths, edges, 900)


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_huge_logits_keep_the_digits_of_their_differences(ops, rng, offset):
    check_edges(ops, rng, "groups", "float32", 2, (0, 8), draw_edges(rng, 5000, 20), 20, offset)


def test_a_hub_of_a_million_edges(ops, rng):
    sources = rng.integers(0, 1000, 1_000_000, np.int32)
    targets = np.where(np.arange(1_000_000) < 2000, sources, 7)
    check_edges(ops, rng, "groups", "float32", 1, (4, 4), (sources, targets), 1000)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("count", [20_000, 400_000])
def test_attention_repeats_its_bits(rng, count):
    arrays = [normal(rng, (500, 2, 16)) for _ in "qkv"]
    arguments = jax.device_put(
        [*arrays, normal(rng, (count, 2)), *draw_edges(rng, count, 500), arrays[0]]
    )
    run = attention_with_gradients(Ops("native"))
    first = [array.tobytes() for array in run(*arguments)]
    for _ in range(5):
        assert [array.tobytes() for array in run(*arguments)] == first
