"""Loops with several products in turn: a world model, and a layer whose state is a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from benchmarks.recurrences.parts import (
    Program,
    draw_matrix,
    dreamer_update,
    mean_square,
    rms_norm,
)
from benchmarks.workload import normal

_BLOCKS = 8  # of the world model's state, each with weights of its own
_GROUPS = 32  # of its latent, each one sampled class


class _WorldModel(NamedTuple):
    from_state: Array
    from_latent: Array
    block_hidden: Array
    block_gates: Array
    posterior: Array
    logits: Array


class _Belief(NamedTuple):
    state: Array  # [batch, blocks * block]
    latent: Array  # [batch, groups * classes]


def _activation(x: Array) -> Array:
    return nn.silu(rms_norm(x))


def _block_gru(model: _WorldModel, belief: _Belief) -> Array:
    state = belief.state
    by_block = (len(state), _BLOCKS, -1)
    parts = [_activation(state @ model.from_state), _activation(belief.latent @ model.from_latent)]
    shared = jnp.repeat(jnp.concatenate(parts, -1)[:, None], _BLOCKS, 1)
    inputs = jnp.concatenate([state.reshape(by_block), shared], -1)
    hidden = jnp.einsum("bki,kio->bko", inputs, model.block_hidden)
    hidden = _activation(hidden.reshape(state.shape)).reshape(by_block)
    gates = jnp.split(jnp.einsum("bki,kio->bko", hidden, model.block_gates), 3, -1)
    return dreamer_update(state, *(gate.reshape(state.shape) for gate in gates))


def _sample_straight_through(key: Array, logits: Array) -> Array:
    sample = nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1])
    probabilities = nn.softmax(logits)
    return sample + probabilities - lax.stop_gradient(probabilities)


def rssm(time: int, batch: int, units: int, hidden: int, classes: int, features: int) -> Program:
    """DreamerV3's world model: normed layers, a block GRU and a sampled latent in each step."""
    block = units // _BLOCKS
    latents = _GROUPS * classes

    def loss(model: _WorldModel, x: Array) -> Array:
        model = jax.tree.map(lambda weights: weights.astype(jnp.bfloat16), model)

        def step(belief: _Belief, now: tuple[Array, Array]) -> tuple[_Belief, tuple[Array, Array]]:
            x, key = now
            state = _block_gru(model, belief)
            logits = _activation(jnp.concatenate([state, x], -1) @ model.posterior) @ model.logits
            logits = logits.reshape(batch, _GROUPS, classes).astype(jnp.float32)
            latent = _sample_straight_through(key, logits).reshape(batch, latents)
            return _Belief(state, latent.astype(jnp.bfloat16)), (state, logits)

        first = _Belief(
            state=jnp.zeros((batch, units), jnp.bfloat16),
            latent=jnp.zeros((batch, latents), jnp.bfloat16),
        )
        keys = jax.random.split(jax.random.key(0), time)
        states, logits = lax.scan(step, first, (x, keys))[1]
        return mean_square(states) + mean_square(logits)

    model = _WorldModel(
        from_state=draw_matrix(units, hidden, seed=1),
        from_latent=draw_matrix(latents, hidden, seed=2),
        block_hidden=draw_matrix(_BLOCKS, block + 2 * hidden, block, seed=3),
        block_gates=draw_matrix(_BLOCKS, block, 3 * block, seed=4),
        posterior=draw_matrix(units + features, hidden, seed=5),
        logits=draw_matrix(hidden, latents, seed=6),
    )
    return Program(loss, [model, normal((time, batch, features), jnp.bfloat16)])


class _Chunk(NamedTuple):
    """Each is [heads, steps, ...]."""

    queries: Array
    keys: Array
    values: Array  # as the chunk would write them into a state of zeros
    erasers: Array  # their product with the state is what the chunk overwrites
    log_decay: Array  # since the chunk's start
    decay_between: Array  # each pair of steps


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _delta_step(state: Array, chunk: _Chunk) -> tuple[Array, Array]:
    written = chunk.values - _dot(chunk.erasers, state)
    from_state = _dot(chunk.queries * jnp.exp(chunk.log_decay), state)
    attention = _dot(chunk.queries, chunk.keys.mT) * chunk.decay_between
    y = from_state + _dot(attention, written)
    whole_decay = chunk.log_decay[:, -1:]
    decayed_keys = chunk.keys * jnp.exp(whole_decay - chunk.log_decay)
    return jnp.exp(whole_decay) * state + _dot(decayed_keys.mT, written), y


def chunked_delta_rule(chunks: int, steps: int, heads: int, width: int) -> Program:
    """A gated delta net in chunks, as in MaxText's Qwen3-Next. `heads` counts all sequences'."""
    is_causal = np.tri(steps, dtype=bool)

    def loss(inputs: tuple[Array, Array]) -> Array:
        projections, gates = inputs
        queries, keys, values = projections.astype(jnp.float32)
        keys = rms_norm(keys) / width**0.5
        log_decay = jnp.cumsum(-0.1 * nn.softplus(gates[0]), -2)
        rate = nn.sigmoid(gates[1])
        decay_between = jnp.exp(jnp.where(is_causal, log_decay - log_decay.mT, -jnp.inf))
        system = _dot(rate * keys, keys.mT) * decay_between
        sides = jnp.concatenate([rate * values, rate * keys * jnp.exp(log_decay)], -1)
        solved = jax.scipy.linalg.solve_triangular(system, sides, lower=True, unit_diagonal=True)
        values, erasers = jnp.split(solved, 2, -1)
        every = _Chunk(queries, keys, values, erasers, log_decay, decay_between)
        _, y = lax.scan(_delta_step, jnp.zeros((heads, width, width)), every)
        return mean_square(y)

    projections = normal((3, chunks, heads, steps, width), jnp.bfloat16)
    gates = normal((2, chunks, heads, steps, 1), seed=1)
    return Program(loss, [(projections, gates)])
