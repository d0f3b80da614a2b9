"""Temporary memory and values at the sizes and skews that benchmarks/scaling.py times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import scaling
from benchmarks.scaling import BAG_SIZE, GROWTH, WIDTH, Skew
from benchmarks.workload import with_gradients
from jaxops import sparse
from tests.cases import Ops

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("gpu")]

NATIVE = Ops("native")
ROWS, BAGS = scaling.ROWS, GROWTH * scaling.BAGS
# Row r of the table and of the cotangent is row r % 7 of this, repeated along the columns. Its
# values are small and cancel, so every sum is exact in float32.
PERIOD = 7
PATTERN = (np.arange(PERIOD)[:, None] + np.arange(PERIOD)) % PERIOD - 3.0


def temporary_bytes(case, scale):
    """It follows from the shapes, so no skew can change it."""
    arguments = jax.eval_shape(lambda: case.arguments(scale, None))
    function = jax.jit(case.function, donate_argnums=[0] if case.donates else [])
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("case", scaling.CASES, ids=lambda case: f"{case.name}, {case.grows}")
def test_temporary_memory_grows_no_more_than_the_work(case):
    # XLA puts some scratch arrays into results that do not grow, such as the weights' gradients.
    hidden = 2 << 20
    assert temporary_bytes(case, GROWTH) <= GROWTH * (temporary_bytes(case, 1) + hidden)


def sum_patterns(targets, sources, size):
    counts = np.bincount(targets * PERIOD + sources % PERIOD, minlength=size * PERIOD)
    return counts.reshape(size, PERIOD) @ PATTERN


def maxima_and_gradient(ids, bags):
    first = np.full(BAGS * PERIOD, ids.size)
    np.minimum.at(first, bags * PERIOD + ids % PERIOD, np.arange(ids.size))
    first = first.reshape(BAGS, PERIOD)
    (filled,) = np.nonzero((first < ids.size).any(1))
    maxima, gradient = np.zeros((BAGS, PERIOD)), np.zeros((ROWS, PERIOD))
    for column, values in enumerate(PATTERN.T):
        best = np.where(first[filled] < ids.size, values, -np.inf).argmax(1)
        maxima[filled, column] = values[best]
        winners = ids[first[filled, best]]
        gradient[:, column] = np.bincount(winners, values[filled % PERIOD], ROWS)
    return maxima, gradient


@jax.jit
def count_wrong(ids, bags, sizes, sums, gradient, maxima, max_gradient):
    def rows_of(numbers, width=WIDTH):
        return ((numbers[:, None] + jnp.arange(width)[None]) % PERIOD - 3).astype(np.float32)

    def lookup(mode):
        function = with_gradients(lambda table: NATIVE.embedding_bag(table, *layout, mode=mode))
        return function(table, cotangent)

    def wrong(actual, expected):
        return (actual != expected[:, np.arange(actual.shape[1]) % PERIOD]).sum()

    table, cotangent = rows_of(jnp.arange(ROWS)), rows_of(jnp.arange(BAGS))
    layout, sgd = (ids, jnp.cumsum(sizes) - sizes), sparse.sgd(1.0, implementation="native")
    sparse_gradient = sparse.embedding_bag_grad(cotangent, table, *layout, mode="sum")
    repeat = with_gradients(lambda x: NATIVE.repeat_interleave(x, sizes, 0, output_size=ids.size))
    segment_sum = with_gradients(lambda x: NATIVE.segment_sum(x, ids, ROWS))
    by_id, by_bag = rows_of(ids, 8), rows_of(bags, 8)
    results = {
        "sum": (lookup("sum"), (sums, gradient)),
        "max": (lookup("max"), (maxima, max_gradient)),
        "step": ((table - sgd.step(table, sgd.init(table), sparse_gradient)[0],), (gradient,)),
        "repeat": (repeat(cotangent[:, :8], by_id), (by_bag, sums)),
        "segment_sum": (segment_sum(by_bag, table[:, :8]), (gradient, by_id)),
    }
    return {name: jax.tree.map(wrong, *pair) for name, pair in results.items()}


@pytest.mark.parametrize("skew", Skew, ids=lambda skew: skew.value)
def test_values_and_gradients_under_the_worst_skews(skew):
    ids = np.asarray(scaling.skewed_ids(BAGS * BAG_SIZE, ROWS, skew))
    sizes = scaling.skewed_sizes(BAGS, BAG_SIZE, skew)
    bags = np.repeat(np.arange(BAGS, dtype=np.int32), sizes)
    sums, gradient = sum_patterns(bags, ids, BAGS), sum_patterns(ids, bags, ROWS)
    wrong = count_wrong(ids, bags, sizes, sums, gradient, *maxima_and_gradient(ids, bags))
    assert not any(jax.tree.leaves(wrong)), wrong
