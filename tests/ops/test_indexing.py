import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal, assert_value_and_gradient

pytestmark = pytest.mark.quick

X = np.array([1, 2, 3], np.float32)


def test_stacked_coordinates_as_in_mxnet(ops):
    expected = np.zeros((2, 3, 4))
    expected[0, 0] = [1, 2, 0, 0]
    assert_equal(ops.index_add(np.zeros((2, 3, 4)), [[0, 0], [0, 0], [0, 1]], [1, 2]), expected)
    expected[0, :2] = [0, 1, 2, 3]
    assert_equal(ops.index_add(np.zeros((2, 3, 4)), [[0, 0], [0, 1]], np.arange(4)), expected)


def test_the_last_duplicate_wins_and_alone_gets_the_gradient(ops):
    assert_value_and_gradient(
        lambda v: ops.index_update(X, [1, -2], v), [7.0, 8], [1, 8, 3], [0, 1]
    )
    assert_value_and_gradient(
        lambda x: ops.index_update(x, [1, 1], [7, 8]), X, [1, 8, 3], [1, 0, 1]
    )


def test_a_scalar_index_is_one_entry(ops):
    assert_equal(ops.index_select(X, -1), [3])
    assert_equal(ops.index_select(np.arange(6).reshape(2, 3), (1, [0, 2])), [3, 5])
    assert_equal(ops.index_add(X, 1, 5), [1, 7, 3])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_index_arithmetic_does_not_wrap(ops, convert):
    x = np.arange(300, dtype=np.float32)
    assert_equal(ops.index_select(x, convert(np.int8([-1]))), [299])
    assert_equal(ops.index_add(x, convert(np.int8([-1])), 1)[np.array([43, 299])], [43, 300])
    assert_equal(ops.index_select(x, convert(np.uint32([2**32 - 1, 7])), fill_value=-1), [-1, 7])
    grid = x.reshape(3, 100)
    assert_equal(ops.index_select(grid, (convert(np.uint8([2])), convert(np.int8([-1])))), [299])
    # Flattened in 32 bits, 2**30 * 100 would be row 0.
    assert_equal(ops.index_add(grid, convert(np.int32([[2**30], [0]])), 1), grid)


def test_64_bit_indices_do_not_wrap(ops, x64):
    for ids in (jnp.array([2**32 + 1, 1]), jnp.array([2**64 - 1, 1], np.uint64)):
        assert_equal(ops.index_select(X, ids, fill_value=0), [0, 2])
        assert_equal(ops.segment_sum(X[:2], ids, 3), [0, 2, 0])


def test_each_coordinate_has_its_own_range(ops):
    x = np.zeros((2, 3), np.float32)
    assert_equal(ops.index_update(x, ([0, 0], [3, -4]), 1), x)


@pytest.mark.parametrize("op", ["index_add", "index_update"])
def test_a_donated_array_is_reused_and_other_rows_keep_their_bits(ops, op):
    x = jnp.full((100_000, 8), -0.0, jnp.bfloat16)
    write = jax.jit(getattr(ops, op), donate_argnums=0)
    arguments = jnp.array([5, 7]), jnp.ones((2, 8), x.dtype)
    if jax.default_backend() == "gpu":  # XLA's own half-precision scatter on a CPU converts x.
        assert (
            write.lower(x, *arguments).compile().memory_analysis().temp_size_in_bytes
            < x.nbytes / 10
        )
    address = x.unsafe_buffer_pointer()
    out = write(x, *arguments)
    assert out.unsafe_buffer_pointer() == address
    assert list(np.nonzero(~np.signbit(np.asarray(out, np.float32)[:, 0]))[0]) == [5, 7]


@pytest.mark.parametrize("rows", [1, 2000])
def test_half_precision_rounds_once(ops, rows):
    x, ids = jnp.full(rows, 256, jnp.bfloat16), np.zeros(1000, np.int32)
    assert_equal(ops.index_add(x, ids, jnp.ones(1000, x.dtype))[0], 1256)
    assert_equal(ops.index_add(x, [0, 0], np.float32([1025, -1023]))[0], 258)


def test_the_gradient_of_broadcast_values_is_summed_in_float32(ops):
    x, ids = jnp.zeros((1, 100), jnp.bfloat16), np.zeros(100, np.int32)
    gradient = jax.grad(lambda v: ops.index_add(x, ids, v).sum())(jnp.ones((), x.dtype))
    assert_equal(gradient, 9984)


def test_the_result_has_the_dtype_of_x(ops):
    for x in (jnp.zeros(2, np.float16), jnp.zeros(2, np.int32)):
        assert ops.index_add(x, [0], 1).dtype == ops.index_update(x, [0], [1]).dtype == x.dtype


def test_a_fill_has_no_gradient(ops):
    assert_value_and_gradient(lambda f: ops.index_select(X, [9, 0], fill_value=f), 7.0, [7, 1], [0])
    fills = jax.vmap(lambda f: ops.index_select(X, [9, 0], fill_value=f))(jnp.array([5.0, 6]))
    assert_equal(fills, [[5, 1], [6, 1]])


def test_a_python_float_as_the_differentiated_fill(ops):
    assert jax.grad(lambda fill: ops.index_select(X, [7], fill_value=fill).sum())(1.0) == 0


def test_eight_bit_floats_meet_wider_values():
    out = jaxops.index_add(X.astype(jnp.float8_e4m3fn), [0, 0], [17.0, -16.0])
    assert out.dtype == jnp.float8_e4m3fn
    assert_equal(out, [2, 2, 3])


@pytest.mark.parametrize("name", ["index_add", "index_update"])
def test_writing_into_a_slice_of_a_larger_array(name, ops, rng):
    """XLA passes such a slice where it lies, and then does not alias it to the result."""
    x, values, ids = normal(rng, (128, 64)), normal(rng, (3, 64)), np.array([5, 0, 9])
    out = jax.jit(lambda x, ids, values: getattr(ops, name)(x[64:], ids, values))(x, ids, values)
    assert_close(out, getattr(oracles, name)(x[64:], ids, values))
