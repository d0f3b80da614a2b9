"""With `reproducible=True`, no atomics are left on a GPU, or an error names the site."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.experimental import sparse

import jaxops
from tests.programs.helpers import has_atomics, lowered_for_cuda, with_gradients
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax
for_gpu = functools.partial(jaxops.accelerate, reproducible=True, platform="cuda")
ROWS, COLUMNS = np.int32([0, 0, 0, 2, 2, 3]), np.int32([1, 1, 2, 0, 1, 1])
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def as_bcoo(weights):
    return sparse.BCOO((weights, np.stack([ROWS, COLUMNS], 1)), shape=(4, 3))


def as_bcsr(weights):
    return sparse.BCSR((weights, COLUMNS, np.int32([0, 3, 3, 5, 6])), shape=(4, 3))


def as_dense(weights):
    return jnp.einsum("e,er,ec->rc", weights, np.eye(4)[ROWS], np.eye(3)[COLUMNS])


@pytest.mark.parametrize(
    ("product", "dense"),
    [
        (lambda w, x: as_bcoo(w) @ x, lambda w, x: as_dense(w) @ x),
        (lambda w, x: x @ as_bcoo(w), lambda w, x: x @ as_dense(w)),
        (lambda w, x: as_bcoo(w) @ x[:, 0], lambda w, x: as_dense(w) @ x[:, 0]),
        (lambda w, x: as_bcsr(w) @ x, lambda w, x: as_dense(w) @ x),
        (lambda w, x: as_bcoo(w).todense() * x.T, lambda w, x: as_dense(w) * x.T),
    ],
)
def test_sparse_products(product, dense):
    arguments = np.float32([1, -2, 0.5, 3, 1, 2]), X
    step = with_gradients(for_gpu(product))
    jax.tree.map(assert_equal, jax.jit(step)(*arguments), with_gradients(dense)(*arguments))
    assert not has_atomics(lowered_for_cuda(step, *arguments))
    rows = jaxops.explain(step, *arguments).rows
    assert [row.form for row in rows if row.op.startswith("bc")] == ["taken"]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_on_a_mesh(kind):
    def function(x, ids):
        options = {"out_sharding": jax.P()} if kind == "explicit" else {}
        return jnp.zeros((3, 2)).at[ids].add(x, **options)

    with jax.set_mesh(make_mesh(kind)):
        arguments = jax.device_put((jnp.ones((8, 2)), np.arange(8) % 3), jax.P("data"))
        text = lowered_for_cuda(for_gpu(function), *arguments)
        assert jax.jit(for_gpu(function))(*arguments)[:, 0].tolist() == [3, 3, 2]
    assert "jaxops_rows_map" in text and not has_atomics(text)


def pooled(x, stride):
    return linen.max_pool(x[..., None], (2,), (stride,))


def in_an_unknown_call(x):
    return jax.custom_batching.sequential_vmap(lambda x: x.at[COLUMNS].add(1))(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.at[COLUMNS, 1:].add(1), "scatter-add .* windows"),
        (lambda x: x.astype(np.complex64).at[COLUMNS].add(1), "scatter-add .* complex64"),
        (lambda x: x.at[COLUMNS].multiply(1.5), "scatter-mul"),
        (jax.grad(lambda x: pooled(x, 1).sum()), "select_and_scatter_add .* overlap"),
        (in_an_unknown_call, "scatter-add .* does not enter"),
    ],
)
def test_a_sum_that_would_not_repeat_is_an_error(function, words):
    with pytest.raises(ValueError, match=words) as error:
        for_gpu(function)(X)
    assert "test_reproducible.py:" in str(error.value)
    on_cpu = jaxops.accelerate(function, reproducible=True, platform="cpu")
    assert_equal(on_cpu(X), function(jnp.asarray(X)))


@pytest.mark.parametrize("function", [lambda x: x[COLUMNS, 1:], lambda x: pooled(x, 1)])
def test_a_read_is_an_error_only_with_its_gradient(function):
    def pushed(function):
        return jax.jit(jax.vmap(lambda x: jax.jvp(function, [x], [-x])))(jnp.stack([X, X]))

    jax.tree.map(assert_equal, pushed(for_gpu(function)), pushed(function))
    with pytest.raises(ValueError, match=r"the gradient of .* at test_reproducible.py:\d+"):
        with_gradients(for_gpu(function))(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pooled(x, 2),
        lambda x: x.at[:, 1:].add(1),
        lambda x: jnp.take_along_axis(x, ROWS[:3, None], 1),
        lambda x: x.at[np.int32([2, 0]), 1:].add(1, unique_indices=True),
        lambda x: x * jnp.zeros(4, int).at[ROWS].add(1),
    ],
)
def test_what_adds_no_two_floats_passes(function):
    expected = with_gradients(function)(jnp.asarray(X))
    jax.tree.map(assert_equal, with_gradients(for_gpu(function))(X), expected)
