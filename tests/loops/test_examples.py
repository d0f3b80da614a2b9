"""Which axes number the examples, and the sums over them that are left until after the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops._src.primitives.loop.reading import examples
from tests.loops.checks import STEPS, assert_on_kernels, normal, unchanged
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_equal

BATCH, WIDTH = 6, 5
# Each step takes a state [BATCH, WIDTH], and has so many examples.
STEPS_AND_COUNTS = {
    "elementwise": (lambda h: jnp.sin(h), BATCH * WIDTH),
    "softmax": (jax.nn.softmax, BATCH),
    "batch last": (lambda h: h - h.mean(0) / 2, WIDTH),
    "transposed": (lambda h: jnp.cumsum(h.T, 0).T, BATCH),
    "numbered": (lambda h: h * jnp.arange(BATCH)[:, None] / 8 + jnp.eye(BATCH, WIDTH), 30),
    "all mixed": (lambda h: h / (1 + abs(h).sum()), 1),
    "neighbours": (lambda h: jnp.roll(h, 1, (0, 1)), 1),
    "first row": (lambda h: h * h[:1], WIDTH),
    "reversed": (lambda h: h[::-1] * h, WIDTH),
    "flattened": (lambda h: h.reshape(WIDTH, BATCH).T, 1),
    "pairs": (lambda h: (h[:, None] * h).sum(1) / 8, WIDTH),
    "similarities": (lambda h: h @ h.T @ h / 32, 1),
    "largest": (lambda h: h - h.max(0), WIDTH),
    "gathered": (lambda h: h[h.argmax(1)], 1),
}


@pytest.mark.parametrize("name", STEPS_AND_COUNTS)
def test_examples_are_what_does_not_mix(name, plans, rng):
    function, count = STEPS_AND_COUNTS[name]

    def loop(xs):
        return lax.scan(lambda h, x: (function(jnp.tanh(h + x)),) * 2, xs[0], xs)

    assert_on_kernels(plans, loop, normal(rng, STEPS, BATCH, WIDTH), team=8)
    forward, backward = (plan.kernel.example_count for plan in plans)
    assert forward == count <= backward  # A saved index no longer mixes what it came from.


def with_totals(xs, first):
    def step(carry, x):
        h, total, decayed, count = carry
        h = jnp.tanh(h + x)
        total = jnp.where(count > 2, total + h.sum() + 1, -total)
        decayed = decayed / 2 + jnp.concatenate([h.sum(0), first[None]])
        return (h, total, decayed, count + 1), (h.mean(0), (h > 0).sum(), 2 * first)

    return lax.scan(step, (xs[0], first, jnp.ones(WIDTH + 1), 0), xs)


def test_a_sum_over_examples_counts_whole_terms_once(plans, rng):
    arguments = normal(rng, STEPS, BATCH, WIDTH), np.float32(3)
    assert_on_kernels(plans, with_totals, *arguments, under=unchanged, team=1)
    assert plans[0].kernel.example_count == BATCH


def shared_weights(weights, scales, table, xs, ids):
    def step(h, now):
        x, scale, row = now
        return jnp.tanh(jnp.tanh(h @ weights[0]) @ weights[1] + x * scale + table[row]), h

    return lax.scan(step, xs[0], (xs, scales, ids))


def draw_shared(rng, batch, dtype=np.float32):
    weights = normal(rng, 3, 7, dtype=dtype) / 2, normal(rng, 7, 3, dtype=dtype) / 2
    others = [normal(rng, *shape, dtype=dtype) for shape in [(STEPS,), (4, 3), (STEPS, batch, 3)]]
    return weights, *others, rng.integers(0, 4, (STEPS, batch)).astype(np.int32)


@pytest.mark.sanitize
@pytest.mark.parametrize("team", [1, 4, 64])
def test_native_gradients_of_shared_weights(team, plans, rng):
    assert_on_kernels(plans, shared_weights, *draw_shared(rng, 37), team=team)
    assert [plan.kernel.example_count for plan in plans] == [37, 37]


def test_shares_of_a_half_stay_wide(plans):
    """bfloat16 cannot count past 256."""

    def total(weight, xs):
        last, _ = lax.scan(lambda h, x: (jnp.maximum(h, x) + weight, None), xs[0], xs)
        return last.astype(np.float32).sum()

    xs = jnp.full((512, 3), -1000, jnp.bfloat16).at[0].set(0).at[0].add(-512)
    gradient = jax.jit(jax.grad(for_cuda(total)))(jnp.bfloat16(2), xs)
    assert_equal(gradient, 3 * 512)


def test_an_example_takes_several_rows_where_shares_would_take_too_much(plans, rng, monkeypatch):
    monkeypatch.setattr(examples, "_OUTPUTS_TO_STACKS", 0.05)
    monkeypatch.setattr(examples, "_SPARE_OUTPUT_BYTES", 0)
    assert_on_kernels(plans, shared_weights, *draw_shared(rng, 40), team=32)
    assert [plan.kernel.example_count for plan in plans] == [40, 10]


def test_bits_repeat(plans, rng):
    function = jax.jit(with_gradients(for_cuda(shared_weights)))
    arguments = draw_shared(rng, 70)
    jax.tree.map(assert_equal, function(*arguments), function(*arguments))
    assert len(plans) == 2


def test_a_maximum_equals_one_of_its_terms_in_every_thread(plans, rng):
    """Its gradient counts the terms that equal it, and would be 0 / 0 after another rounding."""

    def loop(weights, xs):
        return lax.scan(lambda h, x: ((h[:, None] * weights + x).max(0) / 2, h), xs[0], xs)

    assert_on_kernels(plans, loop, normal(rng, 12, 12), normal(rng, STEPS, 12), team=64)


@pytest.mark.parametrize(("between", "examples"), [(jnp.sin, 12), (jnp.flip, 1)])
def test_raveling_for_elementwise_work_mixes_nothing(between, examples, plans, rng):
    def function(xs, rates):
        def step(h, x):
            return between(h.ravel() * rates + x.ravel()).reshape(h.shape), h

        return lax.scan(step, xs[0], xs)

    assert_on_kernels(plans, function, normal(rng, STEPS, 4, 3), normal(rng, 12), under=unchanged)
    assert plans[0].kernel.example_count == examples
