"""A `while_loop` whose examples all step until the last is finished."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import jaxops
from jaxops._src.primitives.loop import forced_team, rounds
from tests.loops.checks import reason_of
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax

EXAMPLES = 12
MANY = jax.ShapeDtypeStruct((2**20, 3), np.int32)


@pytest.fixture
def in_rounds(monkeypatch, plans):
    """By the estimate, so few examples would share a block."""
    monkeypatch.setattr(rounds, "_OWN_MICROSECONDS", -math.inf)
    return plans


@pytest.fixture
def numbers(rng):
    return rng.integers(1, 300, (EXAMPLES, 3)).astype(np.int32)


def assert_same(plans, ours, plain, argument, *, examples=EXAMPLES, team=1):
    with forced_team(team):
        actual = jax.jit(ours)(argument)
    assert [plan.kernel.example_count for plan in plans] == [examples]
    jax.tree.map(assert_equal, actual, jax.jit(plain)(argument))


def collatz(is_going):
    """A finished example keeps changing, and is unfinished again in the next step."""

    def step(state):
        count, x, total, key = state
        key, other = random.split(key)
        x = jnp.roll(jnp.where(x % 2, 3 * x + 1, x // 2), 1, 1)
        return count + 1, x, total + (x * count).sum() + random.randint(other, (), 0, 9), key

    def loop(x):
        first = np.int32(0), x, np.int32(0), random.key(1)
        *results, key = lax.while_loop(lambda state: is_going(*state[:2]), step, first)
        return results, random.key_data(key)

    return loop


CONDITIONS = {
    "any": lambda count, x: (x > 4).any(),
    "not all": lambda count, x: ~(x.max(1) < 20).all(),
    "at most": lambda count, x: (count < 37) & (x > 4).any(),
    "at least": lambda count, x: (x > 2000).any() | (count < 9),
    "never": lambda count, x: (x < 0).any(),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_the_last_example_ends_the_loop(name, in_rounds, numbers):
    loop = collatz(CONDITIONS[name])
    assert_same(in_rounds, for_cuda(loop), loop, numbers)


@pytest.mark.sanitize
@pytest.mark.parametrize("team", [32, 64])
def test_native_rounds_of_a_team(team, in_rounds, numbers):
    loop = collatz(CONDITIONS["any"])
    assert_same(in_rounds, for_cuda(loop), loop, numbers, team=team)


def with_alarm(next_flags):
    """As in Diffrax, all examples take another step while any has its flag."""

    def step(state):
        x, flags = state
        x = jnp.roll(x, 1, 1) - jnp.where(flags.any(), 1, 7)
        return x, next_flags(flags, x[:, 0] % 4 > 0)

    first = lambda x: (x, jnp.ones(len(x), bool))  # noqa: E731
    return lambda x: lax.while_loop(lambda state: (state[0] > 0).any(), step, first(x))


def test_a_flag_that_stays_false_may_reach_all_examples(in_rounds, numbers):
    loop = with_alarm(lambda flags, stays: jnp.where(stays, flags, False))
    assert_same(in_rounds, for_cuda(loop), loop, numbers)


def test_a_flag_that_may_return_mixes_the_examples():
    assert "too much for a block" in reason_of(with_alarm(jnp.logical_xor), MANY)


def test_a_loop_that_the_first_example_ends_is_left():
    assert "too much for a block" in reason_of(collatz(lambda _, x: (x > 4).all()), MANY)


def test_a_loop_that_fills_a_buffer_is_left():
    def loop(x):
        def step(state):
            count, x, history = state
            return count + 1, x[:, ::-1] - 7, history.at[:, count].set(x)

        first = 0, x, jnp.zeros((len(x), 20, 3), x.dtype)
        return lax.while_loop(lambda state: (state[1] > 0).any(), step, first)

    assert "would copy a buffer that XLA fills in place" in reason_of(loop, jnp.ones((2**18, 3)))


def test_many_examples_take_rounds_and_few_share_a_block(numbers):
    def reason(x):
        rows = jaxops.explain(for_cuda(collatz(CONDITIONS["any"])), x).rows
        return next(row.reason for row in rows if row.op == "while")

    assert "each of 131,072 examples, in rounds" in reason(jnp.ones((2**17, 3), np.int32))
    assert reason(numbers).endswith("its one example")


def test_rounds_in_shard_map(in_rounds, numbers):
    devices = jax.devices()[:2]

    def on_shards(function):
        mesh = jax.sharding.Mesh(devices, ["batch"])
        return jax.shard_map(function, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))

    def loop(x):
        step = lambda state: (jnp.roll(state[0], 1, 1) - 7, state[1] & (state[0][:, 0] > 99))  # noqa: E731
        return lax.while_loop(lambda state: (state[0] > 0).any(), step, (x, x[:, 0] > 0))

    examples = EXAMPLES // len(devices)
    assert_same(in_rounds, on_shards(for_cuda(loop)), on_shards(loop), numbers, examples=examples)


@pytest.mark.parametrize("maps_outside", [False, True])
def test_equinox_s_loop_under_vmap(maps_outside, in_rounds, numbers):
    internal = pytest.importorskip("equinox.internal")

    def loop(x):
        step = lambda x: jnp.roll(x, 1) - 7  # noqa: E731
        return internal.while_loop(
            lambda x: x.max() > 0, step, x, max_steps=40, kind="checkpointed"
        )

    ours = jax.vmap(for_cuda(loop)) if maps_outside else for_cuda(jax.vmap(loop))
    assert_same(in_rounds, ours, jax.vmap(loop), numbers)
