"""Random numbers in a step have JAX's own bits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from jaxops._src.primitives.loop import forced_team
from jaxops._src.primitives.loop.reading import random_numbers
from tests.loops.checks import STEPS, assert_exact_in_float64, reason_of
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_close, assert_equal

pytestmark = pytest.mark.every_jax


def drawn(draws):
    def loop(key):
        def step(key, time):
            key, *others = random.split(key, 3)
            return key, draws(random.fold_in(others[0], time), others[1])

        key, results = lax.scan(step, key, jnp.arange(STEPS))
        return random.key_data(key), results

    return loop


def exact(first, second):
    return (
        random.bits(first, (7,)),
        random.bits(second, (2, 3), np.uint8),
        random.uniform(first, (5,)),
        random.uniform(second, (), jnp.bfloat16),
        random.randint(first, (3,), -5, 1000),
        random.bernoulli(second, 0.3, (9,)),
        random.permutation(first, 5),
        random.key_data(random.key(random.bits(second))),
    )


def compare(plans, function, argument, team, check):
    with forced_team(team):
        actual = jax.jit(for_cuda(function))(argument)
    assert len(plans) == 1
    jax.tree.map(check, actual, jax.jit(function)(argument))


@pytest.mark.parametrize("team", [1, 32])
@pytest.mark.parametrize("partitionable", [True, False])
def test_bits(team, partitionable, plans):
    with jax.threefry_partitionable(partitionable):
        keys = random.split(random.key(1), 3)
        compare(plans, jax.vmap(drawn(exact)), keys, team, assert_equal)


def test_raw_keys(plans):
    keys = random.split(random.PRNGKey(1), 3)
    compare(plans, jax.vmap(drawn(lambda a, b: (random.bits(a), b))), keys, None, assert_equal)


def test_distributions(plans):
    def draws(first, second):
        return (
            random.normal(first, (3,)),
            random.truncated_normal(second, -1, 2),
            random.exponential(first),
            random.categorical(second, jnp.arange(6) / 3),
            # Apart, since before jax 0.12 a small rate makes the others' draws hang on rounding.
            random.poisson(first, jnp.array([0, 3, 9.5])),
            random.poisson(second, jnp.array([10.0, 42])),
            random.choice(second, 5, (3,), p=jnp.arange(5) / 10),
            random.choice(first, 5, (3,), replace=False, p=jnp.arange(5) / 10),
            random.orthogonal(second, 2),
        )

    keys = random.split(random.key(2), 4)
    compare(plans, jax.vmap(drawn(draws)), keys, 1, lambda a, b: assert_close(a, b, 256))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX has one stream only")
@pytest.mark.parametrize("partitionable", [True, False])
def test_several_streams(partitionable, plans, x64):
    def draws(first, second):
        kinds = itertools.product([np.uint8, np.uint32, np.uint64], [2, 4])
        return [random.bits(first, (3,), dtype, num_streams=count) for dtype, count in kinds]

    def check(actual, expected):
        np.testing.assert_array_equal(actual, expected, strict=True)

    with jax.threefry_partitionable(partitionable):
        compare(plans, jax.vmap(drawn(draws)), random.split(random.key(1), 3), 1, check)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="JAX has one order only")
@pytest.mark.parametrize("partitionable", [True, False])
def test_unordered_bits(partitionable, plans):
    loop = drawn(lambda first, second: random.bits(second, (2,), np.uint32, order="unordered"))
    with jax.threefry_partitionable(partitionable):
        compare(plans, jax.vmap(loop), random.split(random.key(1), 3), 1, assert_equal)


@pytest.mark.parametrize("partitionable", [True, False])
def test_gamma_variates(partitionable, plans, x64):
    shapes = np.array([[0.05, 0.7, 1], [2.5, 300, np.inf]])

    def draws(first, second):
        return random.gamma(first, shapes), random.loggamma(second, shapes[0])

    with jax.threefry_partitionable(partitionable):
        keys = random.split(random.key(4), 5)
        compare(plans, jax.vmap(drawn(draws)), keys, 32, lambda a, b: assert_close(a, b, 2**16))


def test_the_gradient_of_gamma_variates_keeps_the_examples_apart(plans, rng, x64):
    def loop(shapes):
        def step(h, key):
            h = jnp.sqrt(random.gamma(key, h + shapes))
            return h, h

        return lax.scan(step, shapes, random.split(random.key(5), STEPS))

    shapes = rng.uniform(0.1, 4, (5, 3))
    assert_exact_in_float64(plans, loop, shapes, team=1)
    assert [plan.kernel.example_count for plan in plans] == [shapes.size] * 2


def test_a_later_jax_keeps_its_own_samplers(monkeypatch):
    monkeypatch.setattr(random_numbers, "_NEWEST_KNOWN_JAX", (0, 9))
    loop = drawn(lambda first, second: random.gamma(second, 1.25))
    assert "may draw gamma variates in another way" in reason_of(loop, random.key(0))


def test_one_key_for_a_whole_batch(plans):
    """Each example counts from its own place in the batch."""

    def loop(key):
        def step(walk, key):
            return jnp.maximum(walk, random.uniform(key, walk.shape)), walk

        return lax.scan(step, jnp.zeros((37, 3)), random.split(key, STEPS))

    compare(plans, loop, random.key(3), None, assert_equal)
    assert plans[0].kernel.example_count == 37 * 3


def test_another_generator_is_left():
    assert "key<rbg>" in reason_of(drawn(lambda a, b: random.bits(a)), random.key(0, impl="rbg"))
