"""Row ops at sizes too large for the loop oracles, on data that sums exactly."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.tolerance import assert_close, assert_rounded_once, fractions, wide

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int32", "int64"]


def draw(rng, shape, dtype):
    if dtype in INTEGERS:
        return rng.integers(-99, 100, shape).astype(dtype)
    return fractions(rng, shape, jnp.dtype(dtype))


def draw_for(mode, rng, shape, dtype):
    """Among `fractions`, a long segment's extreme would be one of its first entries."""
    if mode in ("max", "min") and dtype in FLOATS:
        return rng.standard_normal(shape).astype(jnp.dtype(dtype))
    return draw(rng, shape, dtype)


def draw_weights(rng, shape, dtype):
    return rng.choice([-2, -1, 1, 2] if dtype in INTEGERS else [-1, -0.5, 1, 2], shape).astype(
        jnp.dtype(dtype)
    )


def draw_ids(rng, count, rows, skew="zipf", dtype=np.int32):
    if skew == "uniform":
        return rng.integers(0, rows, count).astype(dtype)
    if skew == "equal":
        return np.full(count, rows // 2, dtype)
    return rng.permutation(rows)[(rng.zipf(1.3, count) - 1) % rows].astype(dtype)


def scatter_sum(values, targets, rows):
    out = np.zeros((rows, *values.shape[1:]))
    np.add.at(out, targets, values)
    return out


def reduce_entries(x, sources, targets, rows, mode, cotangent, weights=None):
    """The result, and its gradients in x and the weights: the loop oracles are too slow here."""
    values, pulled = wide(x)[sources], wide(cotangent)[targets]
    if mode in ("max", "min"):
        out, shares = np.zeros((rows, *x.shape[1:])), np.zeros(values.shape)
        for row in np.unique(targets):
            (members,) = np.nonzero(targets == row)
            first = members[getattr(values[members], f"arg{mode}")(axis=0)]
            out[row] = np.take_along_axis(values, first[None], 0)[0]
            np.put_along_axis(shares, first[None], wide(cotangent)[row][None], 0)
        return out, [scatter_sum(shares, sources, len(x))]
    counts = (
        np.bincount(targets, minlength=rows)[targets] if mode == "mean" else np.ones(len(targets))
    )
    counts = counts.reshape(-1, *[1] * (x.ndim - 1))
    scales = (1 if weights is None else wide(weights)[..., None]) / counts
    gradients = [scatter_sum(pulled * scales, sources, len(x))]
    if weights is not None:
        gradients.append((values * pulled / counts).sum(-1))
    return scatter_sum(values * scales, targets, rows), gradients


def check(function, floats, integers, cotangent, oracle, *, divides=False):
    """`oracle(cotangent, *floats)` gives the result and its gradients."""

    @jax.jit
    def run(floats, integers, cotangent):
        plain = function(*floats, *integers)
        if not jnp.issubdtype(plain.dtype, jnp.floating):
            return [plain]
        out, vjp = jax.vjp(lambda *point: function(*point, *integers), *floats)
        return [plain, out, *vjp(cotangent)]

    def expected(*arrays):
        out, gradients = oracle(*arrays)
        return [out, out, *gradients][: len(actual)]

    actual = run(floats, integers, cotangent)
    assert {array.dtype for array in actual} == {floats[0].dtype}
    if not divides:
        return jax.tree.map(assert_rounded_once, actual, expected(cotangent, *floats))
    sizes = expected(*(abs(wide(array)) for array in (cotangent, *floats)))
    # A gradient by ids sums quotients. All else divides an exact sum.
    terms = [1, 1, integers[0].size, 1]
    for arguments in zip(actual, expected(cotangent, *floats), terms, sizes, strict=False):
        assert_close(*arguments)


def check_bags(
    ops, rng, dtype, width, count, rows, bags, mode, *, weighted=False, skew="zipf", index=np.int32
):
    table, cotangent = draw_for(mode, rng, (rows, width), dtype), draw(rng, (bags, width), dtype)
    ids, targets = (
        draw_ids(rng, count, rows, skew, index),
        np.sort(draw_ids(rng, count, bags, skew)),
    )
    offsets = np.searchsorted(targets, np.arange(bags)).astype(index)
    floats = [table, draw_weights(rng, count, dtype)] if weighted else [table]

    def oracle(cotangent, table, weights=None):
        return reduce_entries(table, ids, targets, bags, mode, cotangent, weights)

    def lookup(table, *rest):
        weights = rest[0] if weighted else None
        return ops.embedding_bag(table, *rest[-2:], mode=mode, per_sample_weights=weights)

    check(lookup, floats, [ids, offsets], cotangent, oracle, divides=mode == "mean")


def check_segments(
    ops, rng, dtype, width, count, rows, mode, *, is_sorted=False, skew="zipf", index=np.int32
):
    data, cotangent = draw_for(mode, rng, (count, width), dtype), draw(rng, (rows, width), dtype)
    ids = draw_ids(rng, count, rows, skew, index)
    ids = np.sort(ids) if is_sorted else ids
    options = {"fill_value": 0} if mode in ("max", "min") else {}

    def reduce(data, ids):
        return getattr(ops, f"segment_{mode}")(
            data, ids, rows, indices_are_sorted=is_sorted, **options
        )

    def oracle(cotangent, data):
        return reduce_entries(data, np.arange(count), ids, rows, mode, cotangent)

    check(reduce, [data], [ids], cotangent, oracle, divides=mode == "mean")


def check_repeat(ops, rng, dtype, width, count, rows, *, skew="zipf", index=np.int32):
    x, cotangent = draw(rng, (rows, width), dtype), draw(rng, (count + 7, width), dtype)
    sources = np.sort(draw_ids(rng, count, rows, skew))
    expected = reduce_entries(x, sources, np.arange(count), count + 7, "sum", cotangent)
    counts = np.bincount(sources, minlength=rows).astype(index)
    repeat = lambda x, counts: ops.repeat_interleave(x, counts, 0, output_size=count + 7)  # noqa: E731
    check(repeat, [x], [counts], cotangent, lambda *_: expected)


def check_index_add(
    ops, rng, dtype, outer, width, count, rows, *, is_sorted=False, skew="zipf", index=np.int32
):
    x, cotangent = (draw(rng, (outer, rows, width), dtype) for _ in range(2))
    values, ids = draw(rng, (outer, count, width), dtype), draw_ids(rng, count, rows, skew, index)
    ids -= rows * (rng.random(count) < 0.3)
    ids = np.sort(ids) if is_sorted else ids
    out = wide(x) + scatter_sum(wide(values).swapaxes(0, 1), ids, rows).swapaxes(0, 1)
    add = lambda x, values, ids: ops.index_add(x, ids, values, axis=1, indices_are_sorted=is_sorted)  # noqa: E731
    check(add, [x, values], [ids], cotangent, lambda *_: (out, [cotangent, cotangent[:, ids]]))
