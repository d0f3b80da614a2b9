import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracles
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal, assert_value_and_gradient

pytestmark = pytest.mark.quick

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("data", "cotangent", "largest", "gradient"),
    [
        ([-3, -2], 1, -2, [0, 1]),
        ([5, 5], -1, 5, [-1, 0]),
        ([-INF, -INF], 1, -INF, [1, 0]),
        ([1, 2], INF, 2, [0, INF]),
        ([1, NAN, NAN], 1, NAN, [0, 1, 0]),
    ],
)
def test_the_first_winner_gets_the_gradient(ops, data, cotangent, largest, gradient):
    data, ids = np.float32(data), [0] * len(data)
    assert_value_and_gradient(
        lambda x: ops.segment_max(x, ids), data, [largest], gradient, cotangent
    )
    assert_value_and_gradient(
        lambda x: ops.segment_min(x, ids), -data, [-largest], gradient, cotangent
    )


def test_empty_segments(ops):
    data = np.zeros((0, 5), np.float32)
    for op, fill in [
        (ops.segment_sum, 0),
        (ops.segment_mean, 0),
        (ops.segment_max, -INF),
        (ops.segment_min, INF),
    ]:
        assert_equal(op(data, [], 3), np.full((3, 5), fill))
    assert_equal(ops.segment_max([1], [1]), [-(2**31), 1])
    assert_equal(ops.segment_min([-(2**31)], [1]), [2**31 - 1, -(2**31)])
    assert_equal(ops.segment_max([-INF], [1], fill_value=7), [7, -INF])


def test_num_segments_follows_the_ids(ops):
    assert_equal(ops.segment_sum([1, 2, 4], jnp.array([2, -1, 0])), [4, 0, 1])
    assert ops.segment_sum([1], [-5]).shape == ops.segment_sum([], []).shape == (0,)


def test_the_mean_of_integers_is_a_float(ops):
    assert_equal(ops.segment_mean([1, 2], [0, 0]), [1.5])


def test_softmax_of_masked_dropped_and_huge_logits(ops):
    logits, ids = np.float32([-INF, -INF, NAN, 1e30, 1e30, -INF, INF]), [0, 0, 9, 1, 1, 1, -1]
    expected = [0, 0, 0, 0.5, 0.5, 0, 0]
    assert_value_and_gradient(
        lambda x: ops.segment_softmax(x, ids, 3), logits, expected, np.zeros(7)
    )


def test_softmax_of_nan_is_nan_in_its_segment_alone(ops):
    assert_equal(ops.segment_softmax([NAN, 1, 1], [0, 0, 1]), [NAN, NAN, 1])


def test_softmax_in_half_precision_rounds_once(ops, rng):
    logits, ids = normal(rng, (3000, 2)).astype(jnp.bfloat16), rng.integers(0, 3, 3000)
    out = ops.segment_softmax(logits, ids, 3)
    assert out.dtype == logits.dtype
    assert_close(out, oracles.segment_softmax(logits, ids, 3))


def test_dropped_edges_are_not_read(ops):
    def reduce(weights):
        return ops.gather_reduce(
            [2.0, NAN], [0, 1, 99], [0, -1, 2], 2, weights=weights, mode="mean"
        )

    assert_value_and_gradient(reduce, [3, NAN, NAN], [6, 0], [2, 0, 0])
    gradient = jax.grad(lambda x: ops.gather_reduce(x, [0, 1], [0, 5], 1, weights=[3, NAN]).sum())
    assert_equal(gradient(jnp.ones(2)), [3, 0])
