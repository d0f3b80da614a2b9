"""The row engine's routes without a sort. The numbers sum exactly, so any order gives the same."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Route, Side
from tests.tolerance import assert_equal, assert_rounded_once, wide

pytestmark = pytest.mark.usefixtures("gpu", "x64")
NATIVE = Caller("segment_sum", "native")


def quarters(rng, shape, dtype):
    return (rng.integers(-4, 5, shape) / 4).astype(dtype)


def kinds_of_ids(rng, shape, count):
    """Some of each kind are negative, and some out of range on both sides."""
    even = rng.integers(-count - 2, count + 2, shape)
    yield even
    yield even * rng.integers(2, size=shape)
    yield np.sort(even)
    yield np.sort(abs(even))


def side(ids, route, wrap):
    return Side(Addressing.INDICES, (ids,), wrap, route=route)


def rows_of(ids, count, wrap):
    found = np.where(wrap & (ids < 0), ids + count, ids)
    return found, (found >= 0) & (found < count)


def expected_sum(base, x, sources, targets, weights, wrap):
    """Arrays are [examples, outer, rows, heads, width], and ids [examples, 1, entries]."""
    out = wide(base)
    for example, outer in np.ndindex(base.shape[:2]):
        into, is_written = rows_of(targets[example, 0], base.shape[2], wrap)
        read, is_read = rows_of(sources[example, 0], x.shape[2], wrap)
        kept = is_written & is_read
        scales = np.broadcast_to(weights, (*base.shape[:2], *weights.shape[2:]))[example, outer]
        terms = wide(x[example, outer, read[kept]]) * scales[kept, :, None]
        np.add.at(out[example, outer], into[kept], terms)
    return out


SIZES = [
    (1, 5),
    (300, 1),
    (5000, 7),
    (5000, 4000),
    (600_000, 200),
    (600_000, 900),
    (70_000, 30_000),
]
ROW_SHAPES = [(1, 1), (1, 2), (1, 3), (3, 1), (1, 16), (2, 20), (1, 33), (1, 132), (4, 64)]


@pytest.mark.parametrize("seed", range(len(SIZES) * len(ROW_SHAPES)))
def test_sums_into_any_rows_by_any_ids(seed):
    rng = np.random.default_rng(seed)
    (count, row_count), row = list(itertools.product(SIZES, ROW_SHAPES))[seed]
    count = min(count, 2**22 // np.prod(row))
    dtype = np.dtype([np.float32, jnp.bfloat16, np.float32, np.float64, np.float16][seed % 5])
    batch = [(1, 1), (1, 1), (2, 1), (1, 3), (2, 2)][rng.integers(5)] if count < 10**5 else (1, 1)
    gathers, has_weights, has_base, wrap, is_checked, is_wide = rng.integers(2, size=6) == 1
    id_shape, id_dtype = (batch[0], 1, count), np.int64 if is_wide else np.int32

    x = quarters(rng, (*batch, 50 if gathers else count, *row), dtype)
    base = quarters(rng, (*batch, row_count, *row), dtype) * dtype.type(has_base)
    weight_shape = (batch[0], rng.choice([1, batch[1]]), count, row[0])
    weights = quarters(rng, weight_shape, np.float64 if dtype == np.float64 else np.float32)
    weights = weights if has_weights else np.ones_like(weights)
    sources = rng.integers(-52, 52, id_shape) if gathers else np.indices(id_shape)[-1]

    @jax.jit
    def total(base, x, sources, targets, weights):
        entries = Entries(
            side(sources, Route.SORT, bool(wrap)) if gathers else BY_POSITION,
            side(targets, Route.CHECKED if is_checked else Route.ATOMICS, bool(wrap)),
            weights if has_weights else None,
        )
        if has_base:
            return rows.add_rows(base, x, entries, NATIVE)
        return rows.sum_rows(x, entries, base.shape, NATIVE)

    for targets in kinds_of_ids(rng, id_shape, row_count):
        arguments = base, x, sources.astype(id_dtype), targets.astype(id_dtype), weights
        assert_rounded_once(total(*arguments), expected_sum(*arguments, wrap))
    is_atomic = "jaxops_rows_atomic_sum" in total.lower(*arguments).as_text()
    assert is_atomic == (1 in batch)


@pytest.mark.parametrize("route", [Route.ATOMICS, Route.CHECKED])
def test_a_value_that_is_not_finite_reaches_only_its_row(route):
    x = np.float32([np.nan, 1, np.inf, 2, np.nan, -np.inf]).reshape(6, 1, 1)
    entries = Entries(BY_POSITION, side(np.int32([9, 0, 1, 1, 3, -1]), route, False))
    assert_equal(rows.sum_rows(x, entries, (4, 1, 1), NATIVE).ravel(), [1, np.inf, 0, np.nan])


@pytest.mark.parametrize("route", [Route.ATOMICS, Route.CHECKED])
@pytest.mark.parametrize("is_mean", [False, True])
def test_the_gradient_of_bags_takes_the_route_of_their_ids(route, is_mean, rng):
    ids, cotangent = rng.integers(0, 9, 40, np.int32), quarters(rng, (10, 1, 4), np.float32)
    divisors = np.full(10, 4, np.float32) if is_mean else None
    bags = Side(
        Addressing.OFFSETS, (np.arange(0, 41, 4, dtype=np.int32),), run=4, divisors=divisors
    )

    def sums(table):
        return rows.sum_rows(table, Entries(side(ids, route, False), bags), (10, 1, 4), NATIVE)

    gradient = jax.jit(jax.linear_transpose(sums, np.zeros((9, 1, 4), np.float32)))
    expected = np.zeros((9, 1, 4))
    np.add.at(expected, ids, cotangent.repeat(4, 0) / (4 if is_mean else 1))
    assert_equal(gradient(cotangent)[0], expected)
    assert "jaxops_rows_atomic_sum" in gradient.lower(cotangent).as_text()
