"""What `group` returns, and which `Groups` an op refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import normal
from tests.tolerance import assert_close, assert_equal
from tests.transforms.helpers import round_trip

pytestmark = pytest.mark.quick

X, IDS = np.ones((3, 2), np.float32), np.int32([2, -1, 0, 2, 7])


def assert_groups(groups, ids, rows):
    members = [np.flatnonzero(ids == row) for row in range(rows)]
    order = np.arange(len(ids)) if groups.order is None else np.asarray(groups.order)
    assert_equal(groups.ids, ids)
    assert_equal(groups.counts, [len(own) for own in members])
    assert_equal(np.sort(order), np.arange(len(ids)))
    offsets = np.asarray(groups.offsets)
    assert_equal(np.diff(offsets), groups.counts)
    assert_equal(order[offsets[0] : offsets[-1]], np.concatenate([[], *members]))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("count", "rows"), [(0, 3), (5, 0), (1, 1), (200, 7), (50, 256)])
def test_on_the_host_under_jit_and_under_vmap(ops, rng, count, rows, is_sorted):
    batch = rng.integers(-3, rows + 3, (2, count), np.int32)
    batch = np.sort(batch) if is_sorted else batch

    def group(ids):
        return ops.group(ids, rows, indices_are_sorted=is_sorted)

    on_host, jitted, mapped = group(batch[1]), jax.jit(group)(batch[1]), jax.vmap(group)(batch)
    assert_groups(on_host, batch[1], rows)
    for other in (jitted, jax.tree.map(lambda array: array[1], mapped)):
        jax.tree.map(np.testing.assert_array_equal, other, on_host)
        assert [a.dtype for a in jax.tree.leaves(other)] == [
            a.dtype for a in jax.tree.leaves(on_host)
        ]


@pytest.mark.sanitize
@pytest.mark.sweep
@pytest.mark.parametrize("rows", [255, 256, 9000, 70_000])  # one, two and three digits
@pytest.mark.parametrize("count", [8192, 8193, 65_536, 65_537])  # both sides of each sort's limit
def test_each_sort_is_stable(ops, rng, count, rows):
    ids = np.where(rng.random(count) < 0.3, 5, rng.integers(-9, rows + 9, count)).astype(np.int32)
    groups, keys = ops.group(jnp.asarray(ids), rows), np.where((ids < 0) | (ids > rows), rows, ids)
    assert_equal(groups.order, np.argsort(keys, kind="stable"))
    assert_equal(groups.counts, np.bincount(keys, minlength=rows)[:rows])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_any_integer_dtype(ops, dtype, place, x64):
    ids = np.array([2, np.iinfo(dtype).max, 0, np.iinfo(dtype).min, 2], dtype)
    assert_groups(ops.group(place(ids), 3), ids, 3)


def test_the_host_needs_no_device_and_keeps_no_buffer(monkeypatch):
    ids = IDS.copy()
    monkeypatch.setattr(jax.extend.core.Primitive, "bind", None)
    groups = jaxops.group(ids, 3)
    ids[:] = 0
    assert {type(array) for array in groups} == {np.ndarray}
    assert_groups(pickle.loads(pickle.dumps(groups)), IDS, 3)
    assert groups.num_groups == 3


def test_padding_reads_zero_and_is_not_written(ops):
    x, groups = np.float32([1, 10, 100]), jaxops.group(IDS, 3)
    values = np.float32([1, np.nan, 2, 4, np.nan])
    assert_equal(ops.index_select(x, groups), [100, 0, 1, 100, 0])
    assert_equal(ops.index_select(x, groups, fill_value=5), [100, 5, 1, 100, 5])
    assert_equal(ops.index_add(x, groups, values), [3, 10, 105])
    assert_equal(ops.index_update(x, groups, values), [2, 10, 4])
    assert_equal(ops.segment_mean(values, groups), [2, 0, 2.5])
    assert_equal(jax.vjp(lambda x: ops.index_select(x, groups), x)[1](values)[0], [2, 0, 5])


def test_a_stack_of_groups_from_the_host_is_a_batch(ops, rng):
    ids, data = rng.integers(-1, 5, (3, 9), np.int32), normal(rng, (3, 9, 2))
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *(jaxops.group(i, 4) for i in ids))
    expected = [oracles.segment_mean(*pair, 4) for pair in zip(data, ids, strict=True)]
    assert_close(jax.vmap(ops.segment_mean)(data, stack), expected)
    with pytest.raises(ValueError, match=r"segment_mean: .*one list of ids.*jax.vmap"):
        ops.segment_mean(data[0], stack)


@pytest.mark.every_jax
def test_groups_of_symbolic_sizes_are_exported(ops, rng):
    data, groups = normal(rng, (5, 2)), jaxops.group(IDS, 3)
    specs = jax.export.symbolic_args_specs(
        [data, groups], ["e, 2", jaxops.Groups("e", "n", "n + 1", "e")]
    )
    assert_close(
        round_trip(ops.segment_var, *specs)(data, groups), oracles.segment_var(data, IDS, 3)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: jaxops.segment_sum(np.ones(5), g, 4), "3 groups, but num_segments is 4"),
        (lambda g: jaxops.segment_sum(np.ones(6), g), r"segment_ids must have shape \(6,\)"),
        (lambda g: jaxops.index_select(X, g, axis=1), "3 groups, but the size of axis 1 of x is 2"),
        (lambda g: jaxops.index_add(X[:2], g, 1.0), "3 groups, but the size of axis 0 of x is 2"),
        (
            lambda g: jaxops.gather_reduce(X[:2], g, g),
            "sources has 3 groups, but .* rows of x is 2",
        ),
        (lambda g: jaxops.gather_reduce(X, [0], g), r"targets must have shape \(1,\)"),
        (
            lambda g: jaxops.gather_dot(X, X[:2], g, g),
            "targets has 3 groups, but .* rows of y is 2",
        ),
        (
            lambda g: jaxops.gather_attention(X[:2, None], X[:, None], X[:, None], g, g),
            "query is 2",
        ),
        (lambda g: jaxops.segment_sum(np.ones(5), g._replace(order=IDS[:4])), r"\.order must have"),
        (lambda g: jaxops.segment_sum(np.ones(5), g._replace(offsets=IDS)), r"\.offsets must have"),
        (lambda g: jaxops.segment_sum(np.ones(5), g._replace(order=X)), "must be integers"),
        (lambda g: jaxops.embedding(X, g), "embedding: indices must be an array, got Groups"),
        (lambda g: jaxops.group(g, 3), "group: ids must be an array, got Groups"),
        (lambda g: jaxops.group([[0]], 3), r"group: ids must be \[entries\]"),
        (lambda g: jaxops.group([0.5], 3), "group: ids must be integers"),
        (lambda g: jaxops.group(IDS, -1), "group: num_groups must not be negative"),
        (lambda g: jaxops.group(IDS, 3, indices_are_sorted=True), "group: ids must not decrease"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jaxops.group(IDS, 3))


@pytest.mark.sanitize
@pytest.mark.parametrize(("count", "width"), [(50, 1), (3000, 8), (70_000, 16)])
def test_wild_groups_stay_in_bounds(ops, rng, count, width):
    """What their results hold is unspecified. Memory checkers watch this one."""
    x, data = jnp.ones((100, 2, width)), jnp.ones((count, 2, width))

    @jax.jit
    def run(x, data, groups):
        def everything(x, data):
            return [
                ops.segment_sum(data, groups),
                ops.segment_max(data, groups),
                ops.index_add(x, groups, data),
                ops.index_update(x, groups, data),
                ops.gather_reduce(x, groups, groups, weights=data),
                ops.gather_reduce(x, groups, groups, weights=data[:, 0, 0], mode="mean"),
                ops.gather_attention(x, x, x, groups, groups, bias=data[..., 0]),
            ]

        outs, vjp = jax.vjp(everything, x, data)
        return outs, vjp([jnp.ones_like(out) for out in outs])

    def wild(size):
        extremes = rng.choice([-(2**31), -count - 1, -1, count, 2**31 - 1], size)
        return np.where(rng.random(size) < 0.2, extremes, rng.integers(0, count, size)).astype(
            np.int32
        )

    good = jaxops.group(rng.integers(0, 100, count, np.int32), 100)
    offsets = np.append(wild(100), np.int32(count))
    for changes in ({"order": wild(count)}, {"offsets": offsets}, {"ids": wild(count)}):
        jax.block_until_ready(run(x, data, good._replace(**changes)))
    assert_equal(run(x, data, good)[0][0][:, 0, 0], good.counts)
