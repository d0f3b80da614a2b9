"""Draws, from a seed, the choices that make a recurrent program. `generated_loops` builds it.

To widen the draw, add an option to a table here. A new kind of choice needs a field in `Recipe`, a
line in `_OPTIONS`, and its effect in `generated_loops`.
"""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, nn

from tests.programs import custom_rules


class Dtypes(NamedTuple):
    state: str
    weights: str
    inputs: str
    product: str  # to which the step casts both operands


DTYPES = {
    "f32": Dtypes("float32", "float32", "float32", "float32"),
    "bf16": Dtypes("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    "f16": Dtypes("float16", "float16", "float16", "float16"),
    "bf16 product": Dtypes("float32", "float32", "float32", "bfloat16"),
    "f16 product": Dtypes("float32", "float32", "float32", "float16"),
    "bf16 weights": Dtypes("float32", "bfloat16", "float32", "float32"),
    "bf16 state": Dtypes("bfloat16", "float32", "float32", "float32"),
    "f16 inputs": Dtypes("float32", "float32", "float16", "float32"),
    "f16 but for the state": Dtypes("float32", "float16", "float16", "float16"),
    "f64": Dtypes("float64", "float64", "float64", "float64"),  # for the oracle alone
}


class Cell(NamedTuple):
    update: Callable  # from the states, the gates and an activation to the next states
    gates: int = 1
    states: int = 1
    magnitude: float = 1  # of the state, which the step divides by it before the product


def _leaky(states, gates, activation):
    return (0.75 * states[0] + 0.25 * activation(gates[0]),)


def _gated(states, gates, activation):
    kept = nn.sigmoid(gates[0])
    return (kept * states[0] + (1 - kept) * activation(gates[1]),)


def _lstm(states, gates, activation):
    i, f, g, o = gates
    c = nn.sigmoid(f) * states[1] + nn.sigmoid(i) * activation(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def _integrator(rate):
    return lambda states, gates, activation: (states[0] + rate * activation(gates[0]),)


CELLS = {
    "leaky": Cell(_leaky),
    "gated": Cell(_gated, gates=2),
    "lstm": Cell(_lstm, gates=4, states=2),
    "steps too fine for half precision": Cell(_integrator(0.01), magnitude=100),
    "state past float16": Cell(_integrator(1), magnitude=1e5),
}

# What is multiplied by the weights, from the states, the step's input and a dropout mask.
MESSAGES = {
    "state": lambda states, x, dropout: states[0],
    "tanh": lambda states, x, dropout: jnp.tanh(states[0]),
    "dropout": lambda states, x, dropout: states[0] * dropout,
    "stop_gradient": lambda states, x, dropout: lax.stop_gradient(states[0]),
    "gated by the input": lambda states, x, dropout: states[0] * nn.sigmoid(x),
    "first and last state": lambda states, x, dropout: states[0] * jnp.tanh(states[-1]),
    "spikes": lambda states, x, dropout: custom_rules.spike_with_jvp(states[0] - 0.125),
}

ACTIVATIONS = {
    "tanh": jnp.tanh,
    "custom_jvp": custom_rules.tanh_with_wide_jvp,
    "custom_vjp": custom_rules.tanh_with_halved_vjp,
    "nonlinear custom_vjp": custom_rules.tanh_with_clipped_vjp,
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults make the gradient of a plain LSTM."""

    cell: str = "lstm"
    dtypes: str = "f32"
    message: str = "state"
    activation: str = "tanh"
    of_input: str | None = None  # an activation, which is hoisted
    product: str = "one dot"
    has_second_product: bool = False
    norm: str | None = None
    reset: str | None = None
    is_masked: bool = False  # A masked step keeps the old states.
    has_large_inputs: bool = False  # near the largest float16
    nan_in: str | None = None  # always where the program discards it
    output: str | None = "first state"
    unused: str | None = None  # by the loss; its derivative is infinite at a masked step
    has_checkpoint: bool = False
    is_reversed: bool = False
    vmap: str | None = None  # over the sequences, inside or outside accelerate
    loss: str = "inside"  # or outside accelerate
    derivative: str = "reverse"
    obstacle: str | None = None  # for which the loop must be left

    @property
    def is_left(self):
        hoists_a_jvp = self.message == "spikes" or self.of_input == "custom_jvp"
        is_unsure = hoists_a_jvp and self.has_checkpoint and jax.__version_info__ < (0, 12)
        return is_unsure or bool(self.obstacle)


# A repeated option is drawn more often.
_OPTIONS = {
    "cell": [*CELLS, "lstm"],
    "dtypes": [name for name in DTYPES if name != "f64"],
    "message": [*MESSAGES, "state"],
    "activation": [*ACTIVATIONS, "tanh"],
    "of_input": [None, None, None, *ACTIVATIONS],
    "product": ["one dot", "one dot", "a dot for each gate", "joined with the input"],
    "has_second_product": [False, False, False, True],
    "norm": [None, None, None, None, "layer", "rms"],
    "reset": [None, None, "selected", "multiplied", "learned"],
    "is_masked": [False, False, True],
    "has_large_inputs": [False, False, True],
    "nan_in": [None, None, "first states", "zeroed inputs", "inputs of masked steps"],
    "output": [None, "first state", "all states", "intermediates"],
    "unused": [None, None, "carry", "output"],
    "has_checkpoint": [False, False, True],
    "is_reversed": [False, True],
    "vmap": [None, None, "inside", "outside"],
    "loss": ["inside", "outside"],
    "derivative": [*["reverse"] * 3, "forward", "forward over reverse", "reverse over reverse"],
    "obstacle": [*[None] * 14, "softmax", "custom_vjp on a weight"],
}


def _deal(field, seed):
    """Consecutive seeds go through a shuffled deck, so that a few of them meet every option."""
    deck = list(_OPTIONS[field])
    shuffles, place = divmod(seed, len(deck))
    random.Random(f"{field} {shuffles}").shuffle(deck)
    return deck[place]


def _corrections(recipe):
    """What must change for the choices to make sense together."""
    changes = {}
    dtypes = DTYPES[recipe.dtypes]
    if CELLS[recipe.cell].magnitude > 1 and dtypes.state != "float32":
        changes["dtypes"] = "f16 product" if dtypes.state == "float16" else "bf16 product"
    if recipe.message == "spikes":  # A coarser rounding would move spikes.
        changes["dtypes"] = "f32"
    if recipe.nan_in == "first states" and recipe.reset != "learned":
        changes["reset"] = "selected"
    if recipe.unused or recipe.nan_in == "inputs of masked steps":
        changes["is_masked"] = True
    has_custom_vjp = "custom_vjp" in f"{recipe.activation} {recipe.of_input} {recipe.obstacle}"
    if recipe.derivative == "forward" and has_custom_vjp:  # JAX refuses that.
        changes["derivative"] = "forward over reverse"
    return changes


def draw_recipe(seed):
    recipe = Recipe(**{field: _deal(field, seed) for field in _OPTIONS})
    return dataclasses.replace(recipe, **_corrections(recipe))


def options_missing_from(recipes):
    return [
        (field, option)
        for field, options in _OPTIONS.items()
        for option in options
        if all(getattr(recipe, field) != option for recipe in recipes)
    ]
