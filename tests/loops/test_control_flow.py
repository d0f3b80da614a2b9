"""`while_loop`, `fori_loop`, `cond` and `switch`, around a step and in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops._src.primitives.loop import estimate
from tests.loops.checks import STEPS, assert_on_kernels, normal, unchanged
from tests.programs.loop_checks import for_cuda


def halve(x, limit):
    """Gives the count of steps too, which differs between examples."""
    step = lambda state: (state[0] + 1, jnp.roll(state[1], 1) / 2)  # noqa: E731
    return lax.while_loop(lambda state: abs(state[1]).sum() > limit, step, (0, x))


@pytest.mark.sanitize
@pytest.mark.parametrize("team", [1, 32, 64])
def test_native_while_stops_for_each_example(team, plans, rng):
    x = normal(rng, 40, 6) * 2.0 ** rng.integers(-8, 8, (40, 1)).astype(np.float32)
    function = jax.vmap(halve, (0, None))
    counts, _ = assert_on_kernels(plans, function, x, np.float32(0.3), under=unchanged, team=team)
    assert counts.min() == 0 and counts.max() > 8
    assert plans[0].kernel.example_count == 40


def test_integers_that_leave_an_inner_loop(plans, rng):
    def function(xs):
        return lax.scan(lambda h, x: (jnp.sin(h + x), halve(8 * h, 0.1)[0] - 1), xs[0], xs)

    assert_on_kernels(plans, function, normal(rng, STEPS, 3), under=unchanged)


@pytest.mark.every_jax
def test_a_while_in_forward_mode(plans, rng):
    def pushed(function):
        return lambda x: jax.jvp(function, (x,), (jnp.cos(x),))

    function = jax.vmap(lambda x: halve(x, 0.1)[1])
    assert_on_kernels(plans, function, normal(rng, 5, 3), under=pushed, kernels=1)


def test_a_while_has_no_reverse_mode_as_in_jax(plans):
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(for_cuda(lambda x: halve(x, 0.1)[1].sum()))(jnp.ones(3))


def test_a_fori_loop_with_traced_bounds(plans, rng):
    def function(xs, counts):
        one = lambda x, n: lax.fori_loop(0, n, lambda i, h: jnp.tanh(h + x[i]), x[0])  # noqa: E731
        return jax.vmap(one)(xs, counts)

    counts = np.array([0, 3, 20, 25], np.int32)
    assert_on_kernels(plans, function, normal(rng, 4, 20, 2), counts, under=unchanged)


@pytest.mark.every_jax
@pytest.mark.parametrize("team", [1, 8])
def test_branches_and_their_gradients(team, plans, rng):
    def function(xs, choices):
        def step(h, now):
            x, choice = now
            h = lax.cond(choice > 0, lambda: jnp.sqrt(choice * (1 + h * h)), lambda: h[:, ::-1] * x)
            h = lax.switch(choice, [jnp.sin, lambda h: h / 2, lambda h: jnp.tanh(h + x)], h)
            return h, h

        return lax.scan(step, xs[0], (xs, choices))

    choices = np.array([-3, 0, 1, 2, 7, 0, 1, -1, 2], np.int32)
    assert_on_kernels(plans, function, normal(rng, STEPS, 4, 5), choices, team=team)


@pytest.mark.parametrize("team", [1, 64])
def test_a_while_in_a_branch_that_is_not_taken_does_not_run(team, plans, rng):
    def function(xs, limits):
        def step(h, now):
            x, limit = now
            # With a negative limit, it would never end.
            h = lax.cond(limit > 0, lambda: halve(h + x, limit)[1], lambda: h - x)
            return h, h

        return lax.scan(step, xs[0], (xs, limits))

    limits = np.array([0.5, -1, 0.25, -1, 4, 0.125, -2, 1, 1], np.float32)
    assert_on_kernels(plans, function, normal(rng, STEPS, 6), limits, under=unchanged, team=team)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cached_bytes", [0, 2**30])
def test_steps_that_fill_no_whole_number_of_chunks(reverse, cached_bytes, plans, rng, monkeypatch):
    monkeypatch.setattr(estimate, "_LIKELY_CACHED_BYTES", cached_bytes)

    def function(xs):
        return lax.scan(lambda h, x: (jnp.maximum(h / 2, x), h), xs[0], xs, reverse=reverse)

    assert_on_kernels(plans, function, normal(rng, 67, 35 + bool(cached_bytes)))
    assert bool(plans[0].launch.chunks_to_cache) != bool(cached_bytes)
    assert 67 % plans[0].launch.chunk
