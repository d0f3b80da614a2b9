"""Sizes that cannot be served are refused before anything runs. These arrays are only shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import sparse
from tests.cases import Ops

pytestmark = pytest.mark.usefixtures("kernels")

NATIVE = Ops("native")
MOST = 2**31 - 1


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def ids(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def check_limit(function, shapes, largest, op):
    """`shapes(size)` are the arguments."""
    assert "@jaxops_" in jax.jit(function).lower(*shapes(largest)).as_text()
    with pytest.raises(ValueError, match=f"^{op}: .*{MOST}"):
        jax.jit(function).lower(*shapes(largest + 1))


def gradient(function):
    return jax.grad(lambda *arguments: function(*arguments).sum())


def test_heads_with_weights_of_their_own():
    def attend(x, weights, edges):
        return NATIVE.gather_reduce(x, edges, edges, 1, weights=weights)

    check_limit(attend, lambda n: (floats(1, n, 1), floats(1, n), ids(1)), MOST, "gather_reduce")


@pytest.mark.parametrize(("edges", "largest"), [(255, MOST), (2047, MOST), (2048, MOST // 2)])
def test_a_batch_of_scalars(edges, largest):
    function = jax.vmap(lambda x, edges: NATIVE.gather_reduce(x, edges, edges, 1), (0, None))
    check_limit(function, lambda n: (floats(n, 1), ids(edges)), largest, "gather_reduce")


def test_slices_that_share_blocks_have_no_limit():
    function = jax.jit(lambda x, ids: NATIVE.index_select(x, ids, axis=1))
    assert "@jaxops_" in function.lower(floats(2**33, 2), ids(1)).as_text()


def test_entries_of_a_maximum_with_a_derivative():
    function = gradient(lambda x, ids: NATIVE.segment_max(x, ids, 3))
    check_limit(function, lambda n: (floats(n), ids(n)), MOST, "segment_max")


def test_indices_of_bags():
    def shapes(count):
        return floats(3, 2), ids(count), ids(5)

    check_limit(NATIVE.embedding_bag, shapes, MOST - 1, "embedding_bag")
    with jax.enable_x64(True):
        assert "@jaxops_" in jax.jit(NATIVE.embedding_bag).lower(*shapes(2**32)).as_text()


def test_rows_of_a_sparse_table():
    sgd = sparse.sgd(0.1, implementation="native")

    def step(table, cotangent, ids):
        state = sgd.init(table)
        return sgd.step(table, state, sparse.embedding_grad(cotangent, table, ids))

    check_limit(step, lambda n: (floats(n, 1), floats(5, 1), ids(5)), MOST - 1, "sgd")


def test_offsets_of_bags():
    check_limit(
        NATIVE.embedding_bag, lambda n: (floats(3, 1), ids(5), ids(n)), MOST - 1, "embedding_bag"
    )


def test_indices_whose_frequency_is_counted():
    function = gradient(lambda table, ids: NATIVE.embedding(table, ids, scale_grad_by_freq=True))
    check_limit(function, lambda n: (floats(3, 1), ids(n)), MOST, "embedding")


def test_ids_of_a_sparse_gradient():
    def coalesce(table, cotangent, ids):
        gradient = sparse.embedding_grad(cotangent, table, ids)
        return (gradient + gradient).coalesce(implementation="native")

    check_limit(coalesce, lambda n: (floats(3, 1), floats(n, 1), ids(n)), MOST // 2, "coalesce")


def test_a_stack_of_sparse_gradients():
    def total(table, cotangent, ids):
        stack = jax.vmap(sparse.embedding_grad, (0, None, 0))(cotangent, table, ids)
        return stack.sum().to_dense(implementation="native")

    check_limit(
        total, lambda n: (floats(3, 1), floats(2, n, 1), ids(2, n)), MOST // 2, "RowGradient"
    )
