"""Many like terms, whose rounding errors do not cancel, wherever the XLA form is taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import sparse
from tests.cases import Ops
from tests.ops.reductions import draw_ids
from tests.sharding.meshes import DATA, make_mesh
from tests.tolerance import assert_equal, fractions, wide

XLA, TENTH, MILLION = Ops("xla"), np.float32(0.1), 1_000_000


def assert_accurate(actual, expected):
    np.testing.assert_allclose(wide(actual), np.broadcast_to(expected, actual.shape), rtol=1e-5)


def mean_of_all(data, ids):
    return jaxops.segment_mean(data, ids, 1)


@pytest.mark.quick
@pytest.mark.every_jax
@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("where", ["export", "symbolic export", "auto mesh"])
def test_the_mean_of_a_million_tenths_by_default(where, width):
    arguments = np.full((MILLION, width), TENTH), np.zeros(MILLION, np.int32)
    with jax.default_device(jax.devices("cpu")[0]):
        if where == "auto mesh":
            with jax.set_mesh(make_mesh("auto")):
                return assert_accurate(jax.jit(mean_of_all)(*jax.device_put(arguments, DATA)), 0.1)
        specs = jax.export.symbolic_args_specs(arguments, "n, ..." if "symbolic" in where else None)
        exported = jax.export.export(jax.jit(mean_of_all), platforms=["cpu"])(*specs)
        assert_accurate(exported.call(*arguments), 0.1)


def periodic(period):
    return lambda rng, count, rows: np.int32(np.arange(count) % period == 0)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(
    "draw",
    [draw_ids, lambda *a: np.sort(draw_ids(*a)), periodic(2), periodic(89), periodic(128)],
    ids=["zipf", "sorted", "every 2", "every 89", "every 128"],
)
def test_every_row_of_skewed_ids(draw, width, rng):
    ids = draw(rng, 300_000, 5000)
    is_sorted, data = bool((np.diff(ids) >= 0).all()), np.full((ids.size, width), TENTH)
    out = XLA.segment_sum(data, ids, 5000, indices_are_sorted=is_sorted)
    assert_accurate(out, np.bincount(ids, minlength=5000)[:, None] * wide(TENTH))


@pytest.mark.parametrize("count", [256, 257, 40_000])
@pytest.mark.parametrize("rows", [3, 2_000_000])
def test_each_term_lands_once(count, rows, rng):
    x, values = np.ones((rows, 5), np.float32), fractions(rng, (count, 5))
    ids = rng.choice(np.int32([0, 0, 0, 0, 1, -1, rows, -rows - 1]), count)
    expected = wide(x)
    np.add.at(expected, ids[abs(ids) <= 1], values[abs(ids) <= 1])
    assert_equal(XLA.index_add(x, ids, values), expected)


def _pulled_back(function, x, cotangent):
    return jax.vjp(function, x)[1](cotangent)[0]


def _stepped(row, rows, ids):
    optimizer = sparse.sgd(-1.0, implementation="xla")
    return optimizer.step(0 * row, optimizer.init(row), sparse.embedding_grad(rows, row, ids))[0]


SUMS = {
    "bag": lambda row, rows, ids: XLA.embedding_bag(row, ids, [0], mode="sum"),
    "fixed bag": lambda row, rows, ids: XLA.embedding_bag(row, ids[None], mode="sum"),
    "edges": lambda row, rows, ids: XLA.gather_reduce(row, ids, ids, 1),
    "index_add": lambda row, rows, ids: XLA.index_add(0 * row, ids, rows),
    "into a large array": lambda row, rows, ids: XLA.index_add(
        jnp.zeros((40 * len(ids), 5), row.dtype), ids, rows
    )[:1],
    "lookup's gradient": lambda row, rows, ids: _pulled_back(
        lambda row: XLA.embedding(row, ids), row, rows
    ),
    "repeat's gradient": lambda row, rows, ids: _pulled_back(
        lambda row: XLA.repeat_interleave(row, ids[:1] + len(ids), 0, output_size=len(ids)),
        row,
        rows,
    ),
    "vmap": lambda row, rows, ids: jax.vmap(XLA.segment_sum, (None, 0, None))(
        rows, jnp.stack([ids, ids]), 1
    )[1],
    "sparse step": _stepped,
}


@pytest.mark.parametrize("name", SUMS)
def test_every_kind_of_sum(name):
    rows, ids = np.full((50_000, 5), TENTH), np.zeros(50_000, np.int32)
    assert_accurate(jax.jit(SUMS[name])(rows[:1], rows, ids), 50_000 * wide(TENTH))


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(("dtype", "value"), [(jnp.float16, 0.1), (np.complex64, 0.1 + 0.3j)])
def test_other_dtypes(dtype, value, width):
    data = np.full((MILLION, width), value, dtype)
    assert_accurate(XLA.segment_mean(data, np.zeros(MILLION, np.int32), 1), wide(data[:1]))
