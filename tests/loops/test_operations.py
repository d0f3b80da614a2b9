"""The operations that move, sum and index an example's elements, on each size of team."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from jaxops._src.primitives.loop import forced_team
from tests.loops.checks import (
    STEPS,
    TEAMS,
    assert_exact_in_float64,
    assert_on_kernels,
    looped,
    normal,
    unchanged,
)
from tests.programs.loop_checks import for_cuda


def moves(x, ids):
    return (
        x.T.reshape(3, 10) * 2,
        lax.reshape(x, (15, 2), (1, 0)),
        x[::-1, 1:4:2],
        lax.pad(jnp.exp(x), x[0, 0], [(2, -1, 1), (-1, 3, 0)]),
        jnp.concatenate([jnp.sin(x), x[:2], x[3:]]) * jnp.arange(5),
        jnp.stack(jnp.split(x, [2, 4])[::-1], 1),
        jnp.roll(x, 2, 1) * x.sum(1, keepdims=True),
        jnp.tile(x[0], (2, 2)),
        sum(jnp.unstack(x)),
    )


def sums(x, ids):
    large = jnp.tanh(x.ravel()[:, None] * x[0])  # more terms than two warps have threads
    return (
        *(f(x, axis) for f in (jnp.sum, jnp.max, jnp.min) for axis in (0, 1, None)),
        x[:2].prod(0),
        large.sum(),
        large.reshape(2, 75).max(1),
        (x > 1).any(0),
        (x > -2).all(),
        (x > 0).sum(),
        x.argmax(0),
        x.argmin(),
        jnp.cumsum(x, 0),
        lax.cummax(x, 1, reverse=True),
        lax.cumlogsumexp(x[0]),
        jnp.sort(x, 0),
    )


def products(x, ids):
    return (
        x @ x.T,
        x[0] @ x.T,
        x.ravel() @ x.T.ravel(),
        jnp.outer(x[0], x[:, 0]),
        jnp.einsum("bij,bik->bkj", x.reshape(2, 3, 5), jnp.cos(x).reshape(2, 3, 5)),
        jnp.tanh(x @ np.linspace(-1, 1, 45, dtype=x.dtype).reshape(5, 9)),
    )


def reads(x, ids):
    table = np.linspace(0, 1, 14, dtype=x.dtype).reshape(7, 2)
    return (
        x[ids[0]],
        x[ids],
        x.at[ids, ids[::-1]].get(mode="fill", fill_value=-1),
        jnp.exp(x).at[:, ids].get(mode="clip"),
        lax.dynamic_slice(x, ids[:2], (2, 3)),
        jnp.take_along_axis(x[:4], ids[:, None], 1, mode="clip"),
        jnp.take(table, ids, 0, fill_value=2),
        x[0, :3][ids[1]],
    )


def writes(x, ids):
    return (
        lax.dynamic_update_slice(x, 2 * x[:2, :3], ids[:2]),
        x.at[ids[0]].set(x[0] ** 2),
        x.at[ids].add(x[:4]),
        x.at[ids, ids[::-1]].max(x[0, :4] + 1, mode="clip"),
        x.at[:, ids].subtract(1),
        x.at[1:3].multiply(x[3:5]),
    )


def solves(x, ids):
    square, sides = x[:3, :3], x[3:, :2]
    definite = square @ square.T + jnp.eye(3)
    factor = jnp.linalg.cholesky(definite)
    pivoted = square / 4 + 2 * jnp.eye(3)[::-1]
    return (
        factor,
        linalg.cho_solve((factor, True), sides),
        lax.linalg.triangular_solve(definite, sides.T, transpose_a=True, unit_diagonal=True),
        jnp.linalg.solve(pivoted, sides[:, 0]),
        jnp.linalg.inv(pivoted),
        lax.linalg.lu_pivots_to_permutation(jnp.maximum(ids[:3] % 4, jnp.arange(3, dtype="i4")), 4),
    )


def inner_loops(x, ids):
    smoothed = lax.scan(lambda h, row: (jnp.tanh(h + row.sum()),) * 2, x[0], x, reverse=True)
    short = lax.scan(lambda h, row: (h * row, h), x[0], x[:3])
    return smoothed, short, lax.fori_loop(0, 5, lambda i, y: y + jnp.sin(y[i]), x[1])


FAMILIES = [moves, sums, products, reads, writes, solves, inner_loops]


def draw(rng, dtype=np.float32):
    """Some ids lie far out of range."""
    ids = rng.choice([0, 1, 2, 3, 4, 5, 6, -1, -7, 2**31 - 1, -(2**31)], (3, STEPS, 4))
    return normal(rng, 3, STEPS, 6, 5, dtype=dtype), ids.astype(np.int32)


@pytest.mark.sanitize
@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_native_values(family, team, plans, rng):
    assert_on_kernels(plans, looped(family), *draw(rng), under=unchanged, team=team)


@pytest.mark.every_jax
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_in_float64(family, plans, rng):
    def floats(x, ids):
        return [one for one in jax.tree.leaves(family(x, ids)) if one.dtype == x.dtype]

    assert_exact_in_float64(plans, looped(floats), *draw(rng, np.float64), team=32)
    assert len(plans) == 2 + (family is inner_loops)  # JAX counts an inner loop's steps apart.


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("team", [1, 32])
def test_halves(dtype, team, plans, rng):
    def mixed(x, ids):
        wide = jnp.dot(x, x.T, preferred_element_type=np.float32)
        return (x * 3 + 1) / 7, x.sum(0), jnp.cumsum(x[0]), wide

    assert_on_kernels(plans, looped(mixed), *draw(rng, dtype), team=team)


def test_matrices_of_eight_rows(plans, rng):
    def solved(x):
        factor = jnp.linalg.cholesky(x @ x.T + jnp.eye(8))
        return factor, jnp.linalg.inv(x / 8 + jnp.eye(8)[::-1]), jnp.linalg.slogdet(factor)[1]

    xs = normal(rng, 2, STEPS, 8, 8, dtype=np.float64)
    assert_exact_in_float64(plans, looped(solved), xs, under=unchanged, team=64)


def test_complex_sums_and_solves(plans, rng):
    def solved(x):
        z = lax.complex(x[0], x[1])
        factor = jnp.linalg.cholesky(z @ z.conj().T + jnp.eye(3))
        results = factor, jnp.linalg.solve(z / 4 + jnp.eye(3)[::-1], z[0]), z.sum(0), z[0].prod()
        return [(one.real, one.imag) for one in results]

    assert_exact_in_float64(
        plans, looped(solved), normal(rng, 2, STEPS, 2, 3, 3, dtype=float), team=16
    )


@pytest.mark.every_jax
def test_qr_has_lapack_s_signs(plans, rng):
    def factored(x):
        q, r = jnp.linalg.qr(lax.complex(x[:2, :2], x[2:, :2]))
        others = jnp.linalg.qr(x.T), jnp.linalg.qr(x[:, :2], "complete"), jnp.linalg.qr(x[:3])
        return q.real, q.imag, r.real, others

    xs = normal(rng, 2, STEPS, 4, 3, dtype=float)
    assert_exact_in_float64(plans, looped(factored), xs, under=unchanged, team=1)


@pytest.mark.every_jax
def test_searches_and_top_k_order_nan_and_ties_as_jax_does(plans, rng):
    def loop(xs):
        def step(last, x):
            places = jnp.searchsorted(jnp.sort(last), x, side="right"), jnp.searchsorted(last, x)
            return jnp.sort(x + jnp.isnan(last)), (places, lax.top_k(x, 4))

        return lax.scan(step, jnp.ones(6), xs)

    xs = rng.choice([-1, 0, 1, 2, -np.inf, np.nan], (STEPS * 2, 6)).astype(np.float32)
    with forced_team(1):
        jax.tree.map(np.testing.assert_array_equal, jax.jit(for_cuda(loop))(xs), loop(xs))
    assert len(plans) == 1


@pytest.mark.parametrize("team", [1, 32])
def test_nan_and_ties_mean_what_they_do_in_jax(team, plans, rng):
    def loop(xs):
        def step(best, x):
            not_definite = jnp.linalg.cholesky(jnp.diag(jnp.nan_to_num(x[:3])))
            return jnp.fmax(best, x * best), (x.max(), x.argmax(), jnp.argsort(x), not_definite)

        return lax.scan(step, jnp.ones(7), xs)

    xs = rng.choice([-1, 1, 1, 2, -np.inf, np.nan], (STEPS * 2, 7)).astype(np.float32)
    actual = assert_on_kernels(plans, loop, xs, under=unchanged, team=team)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(np.isnan(a), np.isnan(b)), actual, loop(xs)
    )
