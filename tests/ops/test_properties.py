"""Drawn shapes, ids and options, zero sizes included, against the oracles."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests import oracles
from tests.cases import CASES, distinct, normal, normal_like, pull_back
from tests.tolerance import assert_close, assert_equal, wide

MODES = st.sampled_from(["sum", "mean", "max", "min"])
SIZES = st.integers(0, 5)
INDEX_DTYPES = st.sampled_from([np.int8, np.int16, np.int32, np.int64])


def integers(data, low, high, count, sort=False):
    values = data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))
    return np.array(sorted(values) if sort else values, data.draw(INDEX_DTYPES))


def check(ops, call, shapes, indices):
    """The value, and the gradient along a random direction."""
    rng = np.random.default_rng(0)
    floats = [distinct(rng, shape) for shape in shapes]
    expected = call(oracles, *floats, *indices)
    cotangent, direction = normal(rng, expected.shape), normal_like(rng, floats)
    run = jax.jit(lambda *args: pull_back(lambda *a: call(ops, *a), *args))
    out, gradients = run(floats, indices, cotangent)
    assert_close(out, expected)
    slope = oracles.derivative(
        lambda *x: np.vdot(call(oracles, *x, *indices), cotangent), floats, direction
    )
    actual = sum(np.vdot(wide(g), d) for g, d in zip(gradients, direction, strict=True))
    assert_close(np.float32(actual), slope, terms=16 * max(expected.size, 1))


@given(st.data(), MODES, SIZES, SIZES, st.booleans(), st.sampled_from([None, 0, -1]))
def test_bags(ops, data, mode, width, bags, include_last, padding):
    count = data.draw(st.integers(0, 12))
    offsets = integers(data, 0, count, bags + include_last, sort=True)
    offsets[:1] = 0
    is_weighted = mode in ("sum", "mean") and data.draw(st.booleans())

    def call(o, table, weights, ids, offsets):
        options = {"mode": mode, "include_last_offset": include_last, "padding_idx": padding}
        return o.embedding_bag(
            table, ids, offsets, per_sample_weights=weights if is_weighted else None, **options
        )

    check(ops, call, [(4, width), (count,)], [integers(data, 0, 3, count), offsets])


@given(st.data(), st.lists(st.integers(0, 4), min_size=1, max_size=4), SIZES)
def test_indexing(ops, data, shape, count):
    axis = data.draw(st.integers(0, len(shape) - 1))
    axes = data.draw(st.integers(1, len(shape) - axis))
    coordinates = [integers(data, -size - 1, size, count) for size in shape[axis : axis + axes]]
    selection = [*shape[:axis], count, *shape[axis + axes :]]
    values = [size if data.draw(st.booleans()) else 1 for size in selection]

    def call(o, x, values, *coordinates):
        results = [
            o.index_select(x, coordinates, axis=axis, fill_value=2),
            o.index_add(x, coordinates, values, axis=axis - len(shape)),
            o.index_update(x, coordinates, values, axis=axis),
        ]
        return (np if o is oracles else jnp).concatenate([result.ravel() for result in results])

    check(ops, call, [shape, values[data.draw(st.integers(0, len(values))) :]], coordinates)


@given(
    st.data(),
    MODES | st.just("softmax"),
    st.lists(SIZES, min_size=1, max_size=3),
    SIZES,
    st.booleans(),
)
def test_segments(ops, data, mode, shape, segments, is_sorted):
    options = {"indices_are_sorted": is_sorted} | (
        {"fill_value": 1} if mode in ("max", "min") else {}
    )
    ids = integers(data, -1, segments, shape[0], is_sorted)
    check(
        ops,
        lambda o, x, i: getattr(o, f"segment_{mode}")(x, i, segments, **options),
        [shape],
        [ids],
    )


@given(st.data(), MODES, SIZES, SIZES, st.integers(0, 12), st.booleans())
def test_gather_reduce(ops, data, mode, width, segments, count, is_sorted):
    def call(o, x, weights, sources, targets):
        weights = weights if mode in ("sum", "mean") else None
        return o.gather_reduce(
            x, sources, targets, segments, weights=weights, mode=mode, indices_are_sorted=is_sorted
        )

    edges = [integers(data, 0, 2, count), integers(data, -1, segments, count, is_sorted)]
    check(ops, call, [(3, width), (count,)], edges)


@given(st.data(), st.lists(st.integers(0, 3), min_size=1, max_size=3), st.integers(0, 12))
def test_repeat(ops, data, shape, size):
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    counts = integers(data, 0, 3, int(np.prod(shape)) if axis is None else shape[axis])
    check(
        ops,
        lambda o, x, r: o.repeat_interleave(x, r, axis, output_size=size, fill_value=3),
        [shape],
        [counts],
    )


_GIVE_FLOATS = "mean|renorm|softmax|frequency|heads|features|logsumexp|var|attention|scan"
_EXACT = [case for case in CASES if not re.search(_GIVE_FLOATS, case.name)]


@pytest.mark.parametrize("case", _EXACT, ids=lambda case: case.name)
def test_narrow_integers(case, rng):
    floats, indices = case.draw(rng)
    arrays = [np.round(3 * x).astype(np.int16) for x in floats]
    out = case.op(None)(*arrays, *indices)
    assert out.dtype == (np.int32 if case.name.endswith(("_sum", "_dot")) else np.int16)
    assert_equal(out, case.oracle(*arrays, *indices))


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.linear and not case.plain and "attention" not in case.name],
    ids=lambda case: case.name,
)
def test_complex_numbers_use_the_xla_form(case, rng, standard_promotion):
    (x, *others), indices = case.draw(rng)
    y = normal(rng, x.shape)
    expected = case.oracle(x, *others, *indices) + 1j * case.oracle(y, *others, *indices)
    assert_close(case.op(None)((x + 1j * y).astype(np.complex64), *others, *indices), expected)


def test_booleans():
    flags = np.array([True, False, True])
    assert jaxops.segment_sum(flags, [0, 1, 0], 3).tolist() == [2, 0, 0]
    assert list(jaxops.segment_min(flags, [0, 0, 1], 3)) == [False, True, True]
    assert list(jaxops.index_add(flags, [0, 1], True)) == [True, True, True]
    assert list(jaxops.index_select(flags, jnp.array([1, 9]))) == [False, True]
    assert list(jaxops.repeat_interleave(flags, [0, 1, 2])) == [False, True, True]


@pytest.mark.quick
@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [(bool, [1, 1]), (np.uint8, [200, 100]), (np.int8, [100, 100]), (np.int32, [5, 7])],
)
def test_sums_of_integers_widen_as_in_jnp_sum(dtype, values, has_x64):
    data = np.array(values, dtype)
    with jax.enable_x64(has_x64):
        for out in (
            jaxops.segment_sum(data, [0, 0]),
            jaxops.embedding_bag(data[:, None], [[0, 1]], mode="sum")[0],
            jaxops.gather_reduce(data, [0, 1], [0, 0], 1),
        ):
            assert (out.dtype, out.tolist()) == (jnp.sum(data).dtype, [sum(values)])
        weighted = jaxops.gather_reduce(data, [0, 1], [0, 0], 1, weights=np.int16([-300, 1]))
        assert weighted.tolist() == [values[1] - 300 * values[0]]
        assert jaxops.segment_max(data, [0, 0]).dtype == dtype


def test_a_narrow_table_is_not_widened_whole():
    table = jax.ShapeDtypeStruct((1_000_000, 32), np.int8)
    lookup = jax.jit(lambda table: jaxops.embedding_bag(table, [[0, 1]], mode="sum"))
    assert lookup.lower(table).compile().memory_analysis().temp_size_in_bytes < 100_000
