"""Every element of results and gradients, just under and just over 2^31 elements.

Arrays are formulas of their row and column, and are made and compared on the device. Their values
are small integers, so every sum is exact.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import sparse
from tests.cases import Ops
from tests.tolerance import assert_equal

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("gpu")]

NATIVE = Ops("native")
LIMIT, WIDTH = 2**31, 1024


@pytest.fixture(params=[-2, 2], ids=["under", "over"])
def spare(request):
    return request.param


@pytest.fixture
def rows(spare):
    return LIMIT // WIDTH + spare


def count_to(size):
    return lax.iota(np.uint32, size)


def pattern(rows, period, width):
    """With a prime period, an address that wraps finds another value."""
    return ((rows[:, None] % period * 5 + count_to(width)[None]) % period).astype(np.float32)


def value(rows, width=WIDTH):
    return pattern(rows, 61, width)


def cotangent(rows, width=WIDTH):
    return pattern(rows, 59, width)


def half(array):
    return array.astype(jnp.bfloat16)


def as_ids(array):
    return array.astype(np.int32)


def only(is_kept, array):
    return jnp.where(is_kept[:, None], array, 0)


def check(pairs):
    """`pairs()` gives results and their formulas. Counting shows that all elements were seen."""
    sizes = {}

    def count_matches():
        matches = {}
        for name, (actual, expected) in pairs().items():
            assert actual.shape == expected.shape, name
            sizes[name] = actual.size
            matches[name] = (actual.astype(np.float32) == expected).sum(dtype=np.uint32)
        return matches

    assert jax.tree.map(int, jax.jit(count_matches)()) == sizes


def with_gradients(function, *inputs):
    out, pull_back = jax.vjp(function, *inputs)
    return out, *pull_back(half(cotangent(count_to(out.shape[0]), out.shape[1])))


def test_a_gather(rows):
    def pairs():
        row = count_to(rows)
        mirror = rows - 1 - row
        out, dx = with_gradients(lambda x: NATIVE.embedding(x, as_ids(mirror)), half(value(row)))
        return {"out": (out, value(mirror)), "dx": (dx, cotangent(mirror))}

    check(pairs)


def mirrored_bags(table, **options):
    """Bag i has the rows i and -1 - i."""
    row = as_ids(count_to(len(table)))
    ids = jnp.stack([row, len(table) - 1 - row], 1).ravel()
    return NATIVE.embedding_bag(table, ids, 2 * row, **options)


def test_weighted_sums_by_offsets(rows):
    def pairs():
        row = count_to(rows)
        mirror = rows - 1 - row
        out, dx, dw = with_gradients(
            lambda x, weights: mirrored_bags(x, mode="sum", per_sample_weights=weights),
            half(value(row)),
            (1 + count_to(2 * rows) % 2).astype(np.float32),
        )
        return {
            "out": (out, value(row) + 2 * value(mirror)),
            "dx": (dx, cotangent(row) + 2 * cotangent(mirror)),
            "first dw": (dw[::2], (value(row) * cotangent(row)).sum(1)),
            "second dw": (dw[1::2], (value(mirror) * cotangent(row)).sum(1)),
        }

    check(pairs)


def test_maxima(rows):
    def pairs():
        row = count_to(rows)
        mirror = rows - 1 - row
        out, dx = with_gradients(lambda x: mirrored_bags(x, mode="max"), half(value(row)))
        as_first = jnp.where(value(row) >= value(mirror), cotangent(row), 0)
        as_second = jnp.where(value(row) > value(mirror), cotangent(mirror), 0)
        return {
            "out": (out, jnp.maximum(value(row), value(mirror))),
            "dx": (dx, as_first + as_second),
        }

    check(pairs)


def odd_rows_twice(rows):
    """Ids that run down the odd rows twice; and for each row, its first and its second entry."""
    first = (rows - 1 - count_to(rows)) // 2
    return rows - 1 - count_to(rows) % (rows // 2) * 2, first, first + rows // 2


def test_sums_by_unsorted_ids(rows):
    def pairs():
        row, (ids, first, second) = count_to(rows), odd_rows_twice(rows)
        out, dx = with_gradients(
            lambda x: NATIVE.segment_sum(x, as_ids(ids), rows), half(value(row))
        )
        return {
            "out": (out, only(row % 2 == 1, value(first) + value(second))),
            "dx": (dx, cotangent(ids)),
        }

    check(pairs)


def test_an_overwrite(rows):
    def pairs():
        row, (ids, _, second) = count_to(rows), odd_rows_twice(rows)
        out, dx = with_gradients(
            lambda x: NATIVE.index_update(half(-value(row)), as_ids(ids), x), half(value(row))
        )
        return {
            "out": (out, jnp.where(row[:, None] % 2 == 1, value(second), -value(row))),
            "dx": (dx, only(row >= rows // 2, cotangent(ids))),
        }

    check(pairs)


def test_a_repeat(rows):
    def pairs():
        row = count_to(rows)
        out, dx = with_gradients(
            lambda x: NATIVE.repeat_interleave(x, as_ids(row % 2 * 2), 0, output_size=rows),
            half(value(row)),
        )
        return {
            "out": (out, value(row | 1)),
            "dx": (dx, only(row % 2 == 1, cotangent(row - 1) + cotangent(row))),
        }

    check(pairs)


def test_a_sparse_step(rows):
    """From an empty state, Adagrad takes its rate from each element with a positive gradient."""
    optimizer = sparse.adagrad(0.5, initial_accumulator_value=0, eps=0, implementation="native")

    def pairs():
        row, (ids, first, second) = count_to(rows), odd_rows_twice(rows)
        table = half(value(row))
        gradient = sparse.embedding_grad(half(cotangent(row)), table, as_ids(ids))
        table, state = optimizer.step(table, optimizer.init(table), gradient)
        sums = only(row % 2 == 1, cotangent(first) + cotangent(second))
        return {
            "table": (table, value(row) - jnp.sign(sums) / 2),
            "squares": (state.squares, sums * sums),
        }

    check(pairs)


@pytest.mark.parametrize(("mode", "spare"), [("sum", -2), ("sum", 2), ("max", -2)])
def test_as_many_sorted_ids(mode, spare):
    """The derivative of a maximum over more is refused."""
    count, reduce = LIMIT + spare, getattr(NATIVE, f"segment_{mode}")

    def pairs():
        entry, segment = count_to(count), count_to(count // 2)
        out, dx = with_gradients(
            lambda x: reduce(x, as_ids(entry // 2), count // 2, indices_are_sorted=True),
            half(value(entry, 1)),
        )
        both, spread = (value(2 * segment, 1), value(2 * segment + 1, 1)), cotangent(entry // 2, 1)
        if mode == "sum":
            return {"out": (out, jnp.add(*both)), "dx": (dx, spread)}
        wins = value(entry, 1) > value(entry ^ 1, 1)  # Neighbours never tie.
        return {"out": (out, jnp.maximum(*both)), "dx": (dx, jnp.where(wins, spread, 0))}

    check(pairs)


def test_as_many_counts(spare):
    """Every 1,024th slice from the last is taken twice."""
    count = LIMIT + spare
    start, taken = (count - 1) % 1024, -(-count // 1024)

    def pairs():
        row = count_to(count)
        is_taken, place = row % 1024 == start, row // 1024 * 2
        out, dx = with_gradients(
            lambda x: NATIVE.repeat_interleave(x, 2 * as_ids(is_taken), 0, output_size=2 * taken),
            half(value(row, 1)),
        )
        return {
            "out": (out, value(start + count_to(2 * taken) // 2 * 1024, 1)),
            "dx": (dx, only(is_taken, cotangent(place, 1) + cotangent(place + 1, 1))),
        }

    check(pairs)


def test_the_longest_sort_of_32_bit_keys():
    is_one_piece = os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
    if not is_one_piece or jax.devices()[0].memory_stats()["bytes_limit"] < 56e9:
        pytest.skip("this needs 56 GB in one piece: set XLA_PYTHON_CLIENT_PREALLOCATE=true")
    count = LIMIT - 2

    def pairs():
        entry, segment = count_to(count), count_to(count // 2)
        out = NATIVE.segment_sum(half(value(entry, 1)), as_ids(entry % (count // 2)), count // 2)
        return {"out": (out, value(segment, 1) + value(segment + count // 2, 1))}

    check(pairs)


def test_a_product_of_a_column_and_a_row(rows):
    """Both gradients are sums. Their terms have a period of 3, apart from those of the last row."""
    x, y = np.ones(rows), np.arange(WIDTH) % 5
    x[-1] = 64

    def residue(row, column):
        return (row + column) % 3

    @jax.jit
    def run(x, y):
        out, pull_back = jax.vjp(NATIVE.multiply, x, y)
        terms = half(residue(count_to(rows)[:, None], count_to(WIDTH)[None])) - 1
        return out[-2:], *pull_back(terms)

    out, dx, dy = run(half(x[:, None]), half(y))
    period, phase = residue(np.arange(3)[:, None], np.arange(WIDTH)) - 1.0, np.arange(rows) % 3
    assert_equal(out, np.outer(x[-2:], y))
    assert_equal(dx[:, 0], (period @ y)[phase])
    assert_equal(dy, np.bincount(phase, x) @ period)
