"""A recurrent PPO agent that learns to remember a cue.

An episode shows one of four cues, then a few steps of other cues, and then asks for the first.
The same GRU acts one step at a time, and trains on whole rollouts with `resets` where episodes
start. The advantages are a `linear_scan`.
"""

import argparse
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxops
import jaxops.nnx

CUES, SHORTEST, LONGEST = 4, 4, 10
WORLDS, STEPS, HIDDEN = 128, 32, 32
DISCOUNT, TRACE, CLIP, EPOCHS, RATE = 0.99, 0.95, 0.2, 4, 0.005


class Worlds(NamedTuple):
    cue: Array
    shown: Array
    steps_left: Array  # before the question
    is_new: Array

    def observation(self) -> Array:
        flags = jnp.stack([self.is_new, self.steps_left == 0], -1)
        return jnp.concatenate([jax.nn.one_hot(self.shown, CUES), flags], -1)


def new_worlds(key: Array) -> Worlds:
    cue_key, length_key = jax.random.split(key)
    cue = jax.random.randint(cue_key, [WORLDS], 0, CUES)
    length = jax.random.randint(length_key, [WORLDS], SHORTEST, LONGEST + 1)
    return Worlds(cue, cue, length, jnp.ones(WORLDS, bool))


def advance(worlds: Worlds, action: Array, key: Array) -> tuple[Worlds, Array]:
    """The next worlds, and the reward. An episode that ends gives way to a new one."""
    fresh, ends = new_worlds(key), worlds.steps_left == 0
    going = Worlds(worlds.cue, fresh.cue, worlds.steps_left - 1, jnp.zeros(WORLDS, bool))
    reward = (ends & (action == worlds.cue)).astype(jnp.float32)
    return jax.tree.map(lambda new, old: jnp.where(ends, new, old), fresh, going), reward


class Agent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.memory = jaxops.nnx.GRU(CUES + 2, HIDDEN, time_major=True, rngs=rngs)
        self.policy = nnx.Linear(HIDDEN, CUES, rngs=rngs)
        self.value = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, worlds: Worlds, state: Array) -> tuple[Array, Array, Array]:
        """The actions' log-probabilities, the values and the state, for [time, worlds]."""
        y, state = self.memory(worlds.observation(), state, resets=worlds.is_new)
        return nnx.log_softmax(self.policy(y)), self.value(y)[..., 0], state

    def act(self, worlds: Worlds, state: Array) -> tuple[Array, Array, Array]:
        log_probabilities, values, state = self(jax.tree.map(lambda a: a[None], worlds), state)
        return log_probabilities[0], values[0], state


def chosen(log_probabilities: Array, actions: Array) -> Array:
    return jnp.take_along_axis(log_probabilities, actions[..., None], -1)[..., 0]


@nnx.jit
def iterate(
    agent: Agent, optimizer: nnx.Optimizer, worlds: Worlds, first_state: Array, key: Array
) -> tuple[Worlds, Array, Array]:
    """One rollout and its updates. Returns where it ended, and the share of right answers."""

    def step(carry: Any, key: Array) -> Any:
        (worlds, state), keys = carry, jax.random.split(key)
        log_probabilities, value, state = agent.act(worlds, state)
        action = jax.random.categorical(keys[0], log_probabilities)
        later, reward = advance(worlds, action, keys[1])
        return (later, state), (worlds, action, chosen(log_probabilities, action), value, reward)

    (worlds, state), rollout = jax.lax.scan(
        step, (worlds, first_state), jax.random.split(key, STEPS)
    )
    seen, actions, old, values, rewards = rollout
    discounts = jnp.where(seen.steps_left == 0, 0, DISCOUNT)
    next_values = jnp.concatenate([values[1:], agent.act(worlds, state)[1][None]])
    surprises = rewards + discounts * next_values - values
    advantages = jaxops.linear_scan(TRACE * discounts, surprises, reverse=True)
    returns, advantages = advantages + values, jax.nn.standardize(advantages, axis=(0, 1))

    def loss(agent: Agent) -> Array:
        log_probabilities, values, _ = agent(seen, first_state)
        ratio = jnp.exp(chosen(log_probabilities, actions) - old)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)
        return jnp.mean(0.5 * (values - returns) ** 2 - gain - 0.01 * entropy)

    @nnx.scan(in_axes=nnx.Carry, out_axes=nnx.Carry, length=EPOCHS)
    def update(learner: tuple[Agent, nnx.Optimizer]) -> tuple[Agent, nnx.Optimizer]:
        learner[1].update(learner[0], nnx.grad(loss)(learner[0]))
        return learner

    update((agent, optimizer))
    return worlds, state, rewards.sum() / (seen.steps_left == 0).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=200)
    if (rollouts := parser.parse_args().rollouts) < 1:
        parser.error("--rollouts must be at least 1")

    rngs, start = nnx.Rngs(0), time.perf_counter()
    agent = Agent(rngs)
    optimizer = nnx.Optimizer(agent, optax.adam(RATE), wrt=nnx.Param)
    worlds, state = new_worlds(rngs()), jnp.zeros((1, WORLDS, HIDDEN))
    print(f"{WORLDS} worlds, {STEPS} steps a rollout, on {jax.devices()[0].device_kind}")
    for number in range(1, rollouts + 1):
        worlds, state, right = iterate(agent, optimizer, worlds, state, rngs())
        if number % 20 == 0:
            seconds = time.perf_counter() - start
            print(f"rollout {number:3}/{rollouts}  right {right:.1%}  {seconds:.0f} s", flush=True)
    _, _, right = iterate(agent, optimizer, worlds, state, rngs())
    print(f"Held-out right answers: {right:.1%}")
    print(f"Memoryless baseline: {1 / CUES:.1%}")


if __name__ == "__main__":
    main()
