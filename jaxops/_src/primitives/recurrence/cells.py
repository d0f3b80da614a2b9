"""One step of each built-in cell and its transpose. The XLA form runs these, and the kernels their
translation: after a change, run `python -m tools.write_cells`.

A forward step also yields its derivatives. Saving those, rather than the gates, leaves the backward
step a few multiplications, and in half precision a saturated gate keeps its slope.

    slopes  of the new state, in each gate's input
    link    of an LSTM's h in its c, or of a GRU's h in the candidate's recurrent product
    keep    of the new c or h in the old one

Exported programs hold their shapes, so they are frozen.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.primitives.recurrence.layer import Cell

Arrays = Sequence[Array]


class Option(NamedTuple):
    """Arrays in the kernels, as `Sweep::Option` gives them. The XLA form has numbers or None."""

    low: Any
    high: Any
    for_nan: Any  # what a c of NaN becomes
    is_relu: Any


class Formulas(NamedTuple):
    # (option, state, inputs, products) -> (state, slopes, links). `inputs` has the biases.
    forward: Callable[[Option, Arrays, Arrays, Arrays], tuple[Arrays, Arrays, Arrays]]
    # (slopes, links, the new state's gradient) -> those of the state, inputs and products.
    backward: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays, Arrays]]


def _stored(keep: Array) -> Array:
    """`keep` compounds over many steps, so near 1 what is stored is its distance from 1."""
    return jnp.where((keep > 0.5) & (keep < 1), keep - 1, keep)


def _keep(stored: Array) -> Array:
    return jnp.where(stored < 0, stored + 1, stored)


@jax.custom_jvp
def _clipped(c: Array, low: Array, high: Array, for_nan: Array) -> Array:
    return jnp.where(c == c, jnp.minimum(jnp.maximum(c, low), high), for_nan)


@_clipped.defjvp
def _clipped_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """A c that is on a bound keeps its whole derivative, which `maximum` would halve."""
    clipped = _clipped(*primals)
    return clipped, jnp.where(clipped != primals[0], 0, tangents[0])


def _lstm(option: Option, state: Arrays, inputs: Arrays, products: Arrays) -> Any:
    i, f, g, o = map(jnp.add, inputs, products)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    c = f * state[1] + i * g
    of_c = [g * i * (1 - i), state[1] * f * (1 - f), i * (1 - g * g), f]
    if option.low is not None:
        given, c = c, _clipped(c, *(jnp.full_like(c, value) for value in option[:3]))
        of_c = [jnp.where(c != given, 0, slope) for slope in of_c]
    squashed = jnp.tanh(c)
    h = o * squashed
    return (h, c), (*of_c[:3], h * (1 - o)), (o * (1 - squashed * squashed), _stored(of_c[3]))


def _lstm_back(slopes: Arrays, links: Arrays, later: Arrays) -> Any:
    dh, dc = later[0], later[1] + later[0] * links[0]
    gates = [*map(jnp.multiply, (dc, dc, dc, dh), slopes)]
    return (jnp.zeros_like(dh), dc * _keep(links[1])), gates, gates


def _gru(option: Option, state: Arrays, inputs: Arrays, products: Arrays) -> Any:
    """The last input is the candidate's recurrent bias, which the reset gate multiplies."""
    r, z = (jax.nn.sigmoid(inputs[gate] + products[gate]) for gate in (0, 1))
    recurrent = products[2] + inputs[3]
    n = jnp.tanh(inputs[2] + r * recurrent)
    candidate = (1 - z) * (1 - n * n)
    slopes = candidate * recurrent * r * (1 - r), (state[0] - n) * z * (1 - z), candidate
    return ((1 - z) * n + z * state[0],), slopes, (candidate * r, _stored(z))


def _gru_back(slopes: Arrays, links: Arrays, later: Arrays) -> Any:
    inputs = [later[0] * slope for slope in slopes]
    return (later[0] * _keep(links[1]),), inputs, (*inputs[:2], later[0] * links[0])


def _rnn(option: Option, state: Arrays, inputs: Arrays, products: Arrays) -> Any:
    gate = inputs[0] + products[0]
    squashed = jnp.tanh(gate)
    h, slope = squashed, 1 - squashed * squashed
    if option.is_relu is not None:
        h = jnp.where(option.is_relu != 0, jnp.where(gate <= 0, 0, gate), h)
        slope = jnp.where(option.is_relu != 0, jnp.where(gate > 0, jnp.ones_like(h), 0), slope)
    return (h,), (slope,), ()


def _rnn_back(slopes: Arrays, links: Arrays, later: Arrays) -> Any:
    gates = (later[0] * slopes[0],)
    return (jnp.zeros_like(later[0]),), gates, gates


FORMULAS = {
    Cell.LSTM: Formulas(_lstm, _lstm_back),
    Cell.GRU: Formulas(_gru, _gru_back),
    Cell.TANH: Formulas(_rnn, _rnn_back),
    Cell.RELU: Formulas(_rnn, _rnn_back),
}
