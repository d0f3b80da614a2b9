import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tolerance import assert_equal, assert_value_and_gradient

pytestmark = pytest.mark.quick

X = np.array([1, 2, 3], np.float32)


def test_output_size_pads_or_truncates(ops):
    def repeat(**options):
        return lambda x: ops.repeat_interleave(x, [2, 1, 0], **options)

    assert_value_and_gradient(repeat(output_size=5), X, [1, 1, 2, 0, 0], [2, 1, 0])
    assert_value_and_gradient(repeat(output_size=4, fill_value=-1), X, [1, 1, 2, -1], [2, 1, 0])
    assert_value_and_gradient(repeat(output_size=1), X, [1], [1, 0, 0])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_counts_do_not_wrap(ops, convert):
    assert ops.repeat_interleave(X, convert(np.uint8([200, 100, 10]))).sum() == 430
    for counts in (np.int32([1, 2**31 - 1, 2**31 - 1]), np.uint32([1, 2**32 - 1, 2])):
        assert_equal(ops.repeat_interleave(X, convert(counts), output_size=3), [1, 2, 2])


@pytest.mark.sanitize
def test_64_bit_counts_do_not_wrap(ops, x64):
    assert_equal(
        ops.repeat_interleave(X, jnp.array([1, 2**63 - 1, 2**32]), output_size=3), [1, 2, 2]
    )


def test_slices_without_elements(ops):
    assert ops.repeat_interleave(np.zeros((3, 0)), [1, 0, 4], 0).shape == (5, 0)
    assert_equal(ops.repeat_interleave([], [], output_size=2, fill_value=7), [7, 7])


@pytest.mark.parametrize("count", [2, [2], np.uint8(2), jnp.array(2)], ids=repr)
def test_one_count(ops, count):
    x = np.arange(6).reshape(2, 3)
    assert_equal(ops.repeat_interleave(x, count), np.repeat(x, 2))
    assert_equal(ops.repeat_interleave(x, count, -1), np.repeat(x, 2, -1))
    assert_equal(ops.repeat_interleave(X, count, output_size=7), [1, 1, 2, 2, 3, 3, 0])


def test_one_traced_count(ops):
    repeat = jax.vmap(lambda count: ops.repeat_interleave(X, count, output_size=4))
    assert_equal(repeat(jnp.array([0, 1, 2])), [[0, 0, 0, 0], [1, 2, 3, 0], [1, 1, 2, 2]])


@pytest.mark.parametrize("count", [10_000, [10_000, 10_000]])
def test_half_precision_gradients_are_summed_in_float32(ops, count):
    x = jnp.ones(2, jnp.bfloat16)
    assert_value_and_gradient(
        lambda x: ops.repeat_interleave(x, count), x, np.ones(20_000), [9984] * 2
    )


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_concrete_counts_need_no_output_size_under_jit(ops, dtype):
    counts = jnp.array([1, 0, 2], dtype)
    assert_equal(jax.jit(lambda x: ops.repeat_interleave(x, counts))(X), [1, 3, 3])
