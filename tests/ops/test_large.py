"""Arrays of more than 2^31 elements, with jax_enable_x64 off. They stay on the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import Ops
from tests.tolerance import assert_equal

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("gpu")]


def last(array, count):
    """Eager slicing passes its start as an int32."""
    return jax.jit(lambda array: lax.slice_in_dim(array, len(array) - count, None))(array)


def test_the_last_row_of_a_huge_table(ops):
    table, ids = jnp.ones((2**21 + 1, 1024), jnp.bfloat16), jnp.array([[2**21]])
    gradient = jax.jit(jax.grad(lambda t: ops.embedding_bag(t, ids, mode="max").sum()))(table)
    assert_equal(gradient[-1], np.ones(1024))
    assert jnp.abs(gradient).sum(dtype=np.float32) == 1024


def test_a_table_with_more_rows_than_32_bits_count():
    table, ids = jnp.ones((2**31 + 2, 1), jnp.bfloat16), jnp.full(9000, 2**31 + 1, np.uint32)
    out, vjp = jax.vjp(lambda t: Ops("native").embedding_bag(t, ids, [0, 1000]), table)
    assert_equal(out, [[1], [1]])
    assert_equal(last(vjp(out)[0], 2), [[0], [2]])


def test_one_huge_row(ops):
    row = jnp.arange(2**27, dtype=np.float32)[None]
    assert (ops.index_add(row, [0, -1], jnp.concatenate([row, 2 * row])) == 4 * row).all()
    assert (ops.index_select(row, [0]) == row).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [3, 9000])
def test_coordinates_whose_flat_row_passes_32_bits(ops, count):
    coordinates = jnp.full(count, 2**16 - 1), -1 - jnp.arange(count) % 3
    x = jnp.zeros((2**16, 2**15 + 1), np.float16)
    x = jax.jit(ops.index_add, donate_argnums=0)(x, coordinates, 1.5)
    x = jax.jit(ops.index_update, donate_argnums=0)(x, (-1, [-4, -4]), jnp.array([5, 7], x.dtype))
    expected = [0, 7, *[count / 2] * 3]
    assert_equal(x[-1:, -5:], [expected])
    assert_equal(ops.index_select(x, (-1, jnp.arange(-5, 0))), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])  # which the kernels read as 32 and 64 bits
def test_repeat_past_32_bits(dtype):
    x, counts = jnp.array([1, 2, 3], jnp.bfloat16), jnp.array([2**30, 2**30, 4], dtype)
    out, vjp = jax.vjp(
        lambda x: Ops("native").repeat_interleave(x, counts, output_size=2**31 + 5), x
    )
    assert_equal(last(out, 6), [2, 3, 3, 3, 3, 0])
    assert_equal(vjp(out)[0], [2**30, 2**31, 12])
