"""Compares a function whose loops run as kernels with itself, in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._src.primitives.loop import forced_team
from tests.programs.helpers import in_float64, with_gradients
from tests.programs.loop_checks import assert_no_less_exact, for_cuda
from tests.tolerance import assert_close_after_steps, assert_equal

STEPS = 9
KERNEL = "@jaxops_loop_kernel"
# A thread, a part of a warp, a warp, and a block that is no power of two.
TEAMS = [1, 8, 32, 96]


def unchanged(function):
    return function


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def assert_on_kernels(plans, function, *arguments, under=with_gradients, kernels=None, team=None):
    """`under` transforms it, with `accelerate` inside. By default, both passes are kernels."""
    plans.clear()
    with forced_team(team):
        results = assert_no_less_exact(
            under(for_cuda(function)), under(function), under(function), arguments
        )
    expected = kernels or (1 if under is unchanged else 2)
    assert len(plans) == expected, jaxops.explain(under(for_cuda(function)), *arguments)
    return results


def assert_exact_in_float64(plans, function, *arguments, under=with_gradients, team=None):
    with jax.enable_x64(True), forced_team(team):
        actual = jax.jit(under(for_cuda(function)))(*arguments)
    assert plans

    def check(array, expected):
        assert array.dtype == expected.dtype
        if jnp.issubdtype(array.dtype, jnp.inexact):
            assert_close_after_steps(array, expected, np.float64, 4096 * STEPS)
        else:
            assert_equal(array, expected)

    jax.tree.map(check, actual, in_float64(under(function), *arguments))


def reason_of(function, *arguments):
    """Why its one loop is left."""
    rows = jaxops.explain(for_cuda(function), *arguments).rows
    (row,) = (row for row in rows if row.op in ("scan", "while"))
    assert row.form == "left", row
    return row.reason


def looped(operation):
    """`operation(state, *rows)` in each step of a loop over each example's [steps, ...] inputs."""

    def of_example(xs, *others):
        def step(state, now):
            state = jnp.tanh(state) / 2 + now[0]
            return state, operation(state, *now[1:])

        return jax.lax.scan(step, jnp.zeros_like(xs[0]), (xs, *others))

    return jax.vmap(of_example)
