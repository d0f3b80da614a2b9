"""The gradient of a table of any rank stays sparse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import sparse
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax
IDS = np.array([5, 0, 5], np.int32)


def _in_a_branch(table, ids):
    return lax.cond(ids[0] > 1, lambda: table[ids].sum(), lambda: jnp.float32(0))


USES = {
    "gather": (lambda table, ids: table[ids].sum(), [1, 0, 0, 0, 0, 2, 0]),
    "slice": (lambda table, _: table[1:3].sum(), [0, 1, 1, 0, 0, 0, 0]),
    "one row": (lambda table, ids: table[ids[0]].sum(), [0, 0, 0, 0, 0, 1, 0]),
    "scan": (lambda table, ids: lax.map(lambda i: table[i], ids).sum(), [1, 0, 0, 0, 0, 2, 0]),
    "cond": (_in_a_branch, [1, 0, 0, 0, 0, 2, 0]),
}


@pytest.mark.parametrize("shape", [(7,), (7, 2, 3)], ids=str)
@pytest.mark.parametrize(("use", "counts"), USES.values(), ids=USES)
def test_lookups_of_whole_rows(use, counts, shape):
    table = jnp.ones(shape)
    gradient = jax.jit(sparse.grad(use, True))
    expected = np.outer(counts, np.ones(table[0].size))
    assert_equal(gradient(table, IDS).to_dense(), expected)
    assert not [row for row in jaxops.explain(gradient, table, IDS).rows if row.form == "dense"]


@pytest.mark.parametrize(
    "use",
    [lambda t: t[IDS, 1], lambda t: t[IDS, :, 1:], lambda t: t[:, IDS % 2], lambda t: t[1:3, 1:]],
)
def test_parts_of_rows_are_right(use):
    table = jnp.arange(42.0).reshape(7, 2, 3)
    places = np.asarray(use(table), int).ravel()
    gradient = sparse.grad(lambda table: (use(table) ** 2).sum(), True)(table)
    assert_equal(gradient.to_dense().ravel(), 2 * np.arange(42) * np.bincount(places, minlength=42))
