"""Recurrent layers written with `lax.scan`: the peer in speed, in memory and in error."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import RNNWeights

State = tuple[Array, ...]


def _biased(product: Array, *biases: Array | None) -> Array:
    return sum((jnp.broadcast_to(b, product.shape) for b in biases if b is not None), product)


def cell_step(cell: str, weights: RNNWeights, state: State, inputs: Array) -> State:
    product = state[0] @ weights.w_hh
    if cell == "lstm":
        i, f, g, o = jnp.split(inputs + product, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h if weights.w_hr is None else h @ weights.w_hr, c
    if cell == "gru":
        x_r, x_z, x_n = jnp.split(inputs, 3, -1)
        h_r, h_z, h_n = jnp.split(_biased(product, weights.b_hh), 3, -1)
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        return ((1 - z) * jnp.tanh(x_n + r * h_n) + z * state[0],)
    return (jnp.tanh(inputs + product) if cell == "tanh" else jax.nn.relu(inputs + product),)


def scan_layers(
    cell: str, x: Array, params: Any, state: State, lengths: Array | None = None, unroll: int = 1
) -> tuple[Array, State]:
    """`x` is time-major. `cell` is "lstm", "gru", "tanh" or "relu". All is in the dtype of `x`."""

    def run(x: Array, weights: RNNWeights, state: State, reverse: bool) -> tuple[State, Array]:
        def step(old: State, now: Any) -> tuple[State, Array]:
            inputs, is_active = now
            new = cell_step(cell, weights, old, inputs)
            if is_active is None:
                return new, new[0]
            kept = tuple(jnp.where(is_active, *pair) for pair in zip(new, old, strict=True))
            return kept, jnp.where(is_active, new[0], 0)

        hoisted = _biased(x @ weights.w_ih, weights.b_ih, None if cell == "gru" else weights.b_hh)
        return lax.scan(step, state, (hoisted, is_active), reverse=reverse, unroll=unroll)

    times = jnp.arange(len(x), dtype=jnp.int32)[:, None, None]
    is_active = None if lengths is None else times < lengths[None, :, None]
    finals: list[State] = []
    for layer in params:
        outputs = []
        for direction, weights in enumerate(layer):
            initial = tuple(array[len(finals)].astype(x.dtype) for array in state)
            final, y = run(x, weights, initial, reverse=direction == 1)
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, -1)
    pairs = zip(zip(*finals, strict=True), state, strict=True)
    return x, tuple(jnp.stack(parts).astype(given.dtype) for parts, given in pairs)
