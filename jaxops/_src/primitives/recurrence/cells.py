"""One step of each cell and its transpose. The kernels' twin is src/recurrence/cells.h.

A forward step also yields its derivatives, which are what the backward pass is given:

    slopes  of the new state, in each gate's input
    link    of an LSTM's h in its c, or of a GRU's h in the candidate's recurrent product
    keep    of the new c or h in the old one
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.primitives.recurrence.layer import Cell, Clip, Options, State

Gates = Sequence[Array]  # each [b, h], or for biases [1, h]
Derivatives = tuple[Array, Array | None]  # the slopes, and the links: link and keep


def _links(link: Array, keep: Array) -> Array:
    """`keep` compounds over many steps, so near 1 what is stored is its distance from 1."""
    return jnp.stack([link, jnp.where((keep > 0.5) & (keep < 1), keep - 1, keep)], -1)


def _link_and_keep(links: Array) -> tuple[Array, Array]:
    link, stored = jnp.unstack(links, axis=-1)
    return link, jnp.where(stored < 0, stored + 1, stored)


def _clipped(c: Array, clip: Clip | None) -> tuple[Array, Array | bool]:
    if clip is None:
        return c, False
    is_low, is_high = ~(c >= clip.low) if clip.nan else c < clip.low, c > clip.high
    return jnp.where(is_low, clip.low, jnp.where(is_high, clip.high, c)), is_low | is_high


def _lstm(gates: Gates, old: Array, clip: Clip | None) -> tuple[State, Derivatives]:
    i, f, g, o = gates
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    c, is_clipped = _clipped(f * old + i * g, clip)
    squashed = jnp.tanh(c)
    h = o * squashed
    of_c = (g * i * (1 - i), old * f * (1 - f), i * (1 - g * g), f)
    *slopes, keep = (jnp.where(is_clipped, 0, slope) for slope in of_c)
    return (h, c), (jnp.stack([*slopes, h * (1 - o)], -1), _links(o * (1 - squashed**2), keep))


def _gru(inputs: Gates, product: Gates, b_hn: Array, old: Array) -> tuple[State, Derivatives]:
    r, z = (jax.nn.sigmoid(inputs[gate] + product[gate]) for gate in (0, 1))
    recurrent = product[2] + b_hn
    n = jnp.tanh(inputs[2] + r * recurrent)
    candidate = (1 - z) * (1 - n * n)
    slopes = [candidate * recurrent * r * (1 - r), (old - n) * z * (1 - z), candidate]
    return ((1 - z) * n + z * old,), (jnp.stack(slopes, -1), _links(candidate * r, z))


def _rnn(gate: Array, is_relu: bool) -> tuple[State, Derivatives]:
    h = jnp.where(gate <= 0, 0, gate) if is_relu else jnp.tanh(gate)
    slope = (gate > 0).astype(gate.dtype) if is_relu else 1 - h * h
    return (h,), (slope[..., None], None)


def step(
    projected: Gates, product: Gates, bias: Gates, state: State, options: Options
) -> tuple[State, Derivatives]:
    """`projected` is x's product, and `product` h's."""
    inputs = [*map(jnp.add, projected, bias)]
    if options.cell is Cell.GRU:
        return _gru(inputs, product, bias[3], state[0])
    gates = [*map(jnp.add, inputs, product)]
    if options.cell is Cell.LSTM:
        return _lstm(gates, state[1], options.clip)
    return _rnn(gates[0], options.cell is Cell.RELU)


def step_back(
    derivatives: Derivatives, dh: Array, dc: Array | None, cell: Cell
) -> tuple[Array, Array, Array | None]:
    """The gradients of x's product, of h's, and of an LSTM's old c or, directly, a GRU's old h."""
    slopes, links = derivatives
    if links is None:
        gates = dh[..., None] * slopes
        return gates, gates, None
    link, keep = _link_and_keep(links)
    if cell is Cell.GRU:
        inputs = dh[..., None] * slopes
        return inputs, jnp.concatenate([inputs[..., :2], (dh * link)[..., None]], -1), dh * keep
    assert dc is not None
    dc = dc + dh * link
    gates = jnp.stack([dc, dc, dc, dh], -1) * slopes
    return gates, gates, dc * keep
