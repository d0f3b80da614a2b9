"""The sort of ids that a loop does not change stands before the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg, gmres

import jaxops
from jaxops._src.core import jaxprs
from jaxops._src.core.primitive import PRIMITIVES, arguments_of
from tests.programs.helpers import in_float64, sites, with_gradients
from tests.programs.sum_checks import draw_ids, halves
from tests.tolerance import assert_close, assert_equal

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("without_loop_kernels")]


def for_gpu(function):
    return jaxops.accelerate(function, reproducible=True, platform="cuda")


def spread(x, s, r):
    return jnp.zeros_like(x).at[r].add(x[s] / 2)


def are_grouped_in_loops(function, *arguments):
    """For each sum by ids in a loop, whether it is given their order."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*arguments).eqns
    loops = [one for one in jaxprs.walk(call) if one.primitive.name in ("scan", "while")]
    inner = [one for loop in loops for one in jaxprs.walk(loop) if one.primitive in PRIMITIVES]
    sums = [arguments_of(one)[0] for one in inner if one.primitive.name == "jaxops_map_rows"]
    return {one.entries.target.is_grouped for one in sums if one.entries.target.has_ids}


def by_while(step, x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]


def by_scan(step, x):
    return lax.scan(lambda x, _: (step(x), x), x, length=3, reverse=True)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
@pytest.mark.parametrize("loop", [by_while, by_scan])
@pytest.mark.parametrize("rows", [4, 40])
def test_constant_ids_are_sorted_once(loop, wrap, rows, rng):
    def function(x, s, r):
        return loop(lambda x: x + wrap(spread)(x, s, r), x)

    arguments = halves(rng, (rows, 3)), *draw_ids(rng, (2, 9), rows, "int32")
    arguments[1][:3] = arguments[2][:3] = -1
    transform = with_gradients if loop is by_scan else lambda function: function
    program = transform(for_gpu(function))
    assert are_grouped_in_loops(program, *arguments) == {True}
    assert sites(program, *arguments, op="scatter-add")[0].startswith("taken")
    expected = in_float64(transform(function), *arguments)
    jax.tree.map(assert_equal, jax.jit(program)(*arguments), expected)


def test_a_loop_that_carries_a_token_keeps_its_sort(rng):
    def function(x, s, r):
        def step(carry, _):
            return (carry[0], spread(carry[1], s, r)), None

        return lax.scan(step, (lax.create_token(), x), length=2)[0][1]

    arguments = halves(rng, (4, 3)), *draw_ids(rng, (2, 9), 4, "int32")
    assert are_grouped_in_loops(for_gpu(function), *arguments) == {False}
    assert_equal(jax.jit(for_gpu(function))(*arguments), jax.jit(function)(*arguments))


def test_ids_that_change_are_sorted_in_each_step(rng):
    def function(x, s, r):
        return lax.scan(lambda x, r: (spread(x, s, r), None), x, r)[0]

    arguments = halves(rng, (4, 3)), draw_ids(rng, 9, 4, "int32"), draw_ids(rng, (3, 9), 4, "int32")
    assert are_grouped_in_loops(for_gpu(function), *arguments) == {False}
    actual = jax.jit(with_gradients(for_gpu(function)))(*arguments)
    jax.tree.map(assert_equal, actual, in_float64(with_gradients(function), *arguments))


@pytest.mark.parametrize("solver", [cg, gmres])
def test_in_a_solver_and_its_transpose(solver, rng):
    def function(b, w, s, r):
        def matrix(x):
            return x + jax.ops.segment_sum(x[s] * jnp.tile(w, 2)[:, None], r, 4) / 32

        return solver(matrix, b, tol=1e-7, maxiter=12)[0]

    ends = rng.integers(0, 4, (2, 5), np.int32)
    arguments = halves(rng, (4, 1)), halves(rng, 5), ends.ravel(), ends[::-1].ravel()
    program = with_gradients(for_gpu(function))
    assert all(site.startswith("taken") for site in sites(program, *arguments, op="scatter-add"))
    assert solver is gmres or are_grouped_in_loops(program, *arguments) == {True}
    expected = in_float64(with_gradients(function), *arguments)
    jax.tree.map(assert_close, jax.jit(program)(*arguments), expected)
