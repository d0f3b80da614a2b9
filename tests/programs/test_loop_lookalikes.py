"""Loops that look like easier ones, and what the tools for debugging see of a taken loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from tests.programs import loop_checks
from tests.programs.custom_rules import tanh_with_clipped_vjp
from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.loop_checks import STEPS, assert_same_function, for_cuda
from tests.programs.small_loops import BATCH, HIDDEN, draw, loop_of, recurrence_of
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("counts_first", [False, True])
def test_two_loops_that_differ_in_dead_work_are_kept_apart(counts_first, rng):
    def layer(counts, w, h, x):
        def step(w, carry, x):
            h, scale = carry
            return (jnp.tanh(h @ w + x), scale + 1 if counts else scale), None

        h, scale = loop_of(jax.jit(step))(w, (h, w[0, 0]), x)[0]
        return h if counts else h * scale

    def network(*arguments):
        return layer(counts_first, *arguments) + layer(not counts_first, *arguments)

    assert_same_function(network, *draw(rng), under=forward_mode)


def test_a_dead_custom_vjp_of_another_loop_does_not_bar_forward_mode(rng):
    def last_state(of_output):
        loop = loop_of(lambda w, h, x: (jnp.tanh(h @ w + x), of_output(h)))
        return lambda *arguments: loop(*arguments)[0]

    arguments = draw(rng)
    for_cuda(last_state(tanh_with_clipped_vjp))(*arguments)
    assert_same_function(last_state(jnp.tanh), *arguments, under=forward_mode)


def test_a_weakly_typed_float64_carry_keeps_its_digits(x64, rng):
    def step(w, carry, x):
        h, clock = carry
        return (jnp.tanh(h @ w + x), clock + 1.0), None

    w, h, x = draw(rng)
    (_, clock), _ = for_cuda(lambda: loop_of(step)(w, (h, 1.7e9), x))()
    assert clock == 1.7e9 + STEPS


def test_a_weakly_typed_choice_needs_no_float64(x64, rng):
    loop = recurrence_of(lambda w, h, x: jnp.tanh(h @ w + x) * jnp.where(h > 0, 1.0, 0.5))
    loop_checks.assert_taken(for_cuda(loop), *draw(rng))


@pytest.mark.parametrize(
    ("dtype", "large", "small"), [("float16", 20_000, 16), ("bfloat16", 300, 2)]
)
def test_a_readout_of_the_state_and_the_input_rounds_once(dtype, large, small):
    readout = np.repeat([[large], [-large]], HIDDEN, 0) + small * np.eye(2 * HIDDEN, 1)

    def step(w, h, x):
        h = jnp.tanh(h @ w + 20 * x)  # which is 1
        return h, jnp.concatenate([h, x], -1) @ readout.astype(jnp.dtype(dtype))

    shapes = (HIDDEN, HIDDEN), (BATCH, HIDDEN), (STEPS, BATCH, HIDDEN)
    arguments = [jnp.ones(shape, dtype) for shape in shapes]
    y = jax.jit(for_cuda(loop_of(step)))(*arguments)[1]
    assert_equal(y, np.full(y.shape, small))
    loop_checks.assert_taken(for_cuda(loop_of(step)), *arguments)


@pytest.mark.parametrize("transform", [forward_mode, reverse_mode])
def test_an_output_without_a_tangent_meets_no_infinite_slope(transform, rng):
    def step(w, h, x):
        h = jnp.tanh(h @ w + x)
        return h, (h, (h > 2).astype(h.dtype))

    def network(*arguments):
        y, spikes = loop_of(step)(*arguments)[1]
        return y / (1 + jnp.sqrt(spikes))

    loop_checks.assert_finite(assert_same_function(network, *draw(rng), under=transform))


@pytest.mark.parametrize(
    ("of_input", "checks"),
    [
        (lambda w, x: w[(100 * x[:, 0]).astype(int)], checkify.index_checks),
        (lambda w, x: 1 / jnp.round(x), checkify.div_checks),
        (lambda w, x: jnp.log(x), checkify.nan_checks),
    ],
    ids=["index", "division", "nan"],
)
def test_checkify_sees_into_a_taken_loop(of_input, checks, rng):
    loop = recurrence_of(lambda w, h, x: jnp.tanh(h @ w + of_input(w, x)))
    arguments = jax.device_put(draw(rng))
    ours, plain = (
        checkify.checkify(f, checks)(*arguments)[0].get() for f in (for_cuda(loop), loop)
    )
    assert ours == plain is not None
    loop_checks.assert_taken(for_cuda(loop), *arguments)
    assert "stablehlo.while" not in loop_checks.lowered(reverse_mode(for_cuda(loop)), *arguments)


def test_the_last_steps_unused_message_trips_no_check_for_nan(rng):
    loop = recurrence_of(lambda w, h, x: jnp.tanh((h * x / jnp.sqrt((h * x) ** 2)) @ w + x))
    with jax.debug_nans(True), jax.debug_infs(True):
        loop_checks.assert_finite(reverse_mode(for_cuda(loop))(*draw(rng)))
