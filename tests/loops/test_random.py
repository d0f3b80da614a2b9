"""Random numbers in a step have JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from jaxops._src.primitives.loop import forced_team
from tests.loops.checks import STEPS, reason_of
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
            # From jax 0.12 on, it is a primitive that we lack.
            random.poisson(first, 3.0) if jax.__version_info__ < (0, 12) else None,
        )

    keys = random.split(random.key(2), 4)
    compare(plans, jax.vmap(drawn(draws)), keys, 1, lambda a, b: assert_close(a, b, 256))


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
