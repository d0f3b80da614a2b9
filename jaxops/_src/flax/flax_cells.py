"""Reads the weights of Flax's own recurrent cells, of NNX or Linen."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.core.recurrent_params import RNNWeights

_OP = "from_flax"
# For each cell of ours: Flax's classes, and the letters of their gates in our order.
_CELLS = {
    "lstm": (("LSTMCell", "OptimizedLSTMCell"), ("i", "f", "g", "o")),
    "gru": (("GRUCell",), ("r", "z", "n")),
    "rnn": (("SimpleCell",), ("",)),
}


def as_layers(cells: Any) -> list[list[Any]]:
    """From one cell, or a list of layers that are each a cell or a pair of them."""
    layers = cells if isinstance(cells, Sequence) else [cells]
    return [list(layer) if isinstance(layer, Sequence) else [layer] for layer in layers]


def nonlinearity_of(cell: Any, kind: str) -> str:
    """Refuses a cell that computes what ours cannot."""
    classes = _CELLS[kind][0]
    cell_type = type(cell)
    if cell_type.__name__ not in classes or not cell_type.__module__.startswith("flax."):
        raise TypeError(
            f"{_OP}: {kind.upper()} reads Flax's {' or '.join(classes)}, "
            f"got {cell_type.__name__}. "
            "Of an RNN pass its cell, and of a Bidirectional [(forward cell, backward cell)]."
        )
    known: dict[Any, str] = {jnp.tanh: "tanh"}
    if kind == "rnn":
        known[jax.nn.relu] = "relu"
    has_usual_gates = getattr(cell, "gate_fn", jax.nn.sigmoid) is jax.nn.sigmoid
    if cell.activation_fn not in known or not has_usual_gates or getattr(cell, "residual", False):
        raise ValueError(
            f"{_OP}: the cell must have sigmoid gates, no residual, and an activation_fn of "
            f"{' or '.join(known.values())}"
        )
    return known[cell.activation_fn]


def weights_of(params: Mapping[str, Any], kind: str) -> RNNWeights:
    """Some cells have a dense layer for each gate, and some one for all."""

    def read(side: str) -> tuple[Any, Any]:
        names = (
            [f"dense_{side}"] if f"dense_{side}" in params else [side + g for g in _CELLS[kind][1]]
        )
        layers = [params.get(name, params.get(f"{name}_")) for name in names]  # NNX has `if_`.
        if not all(isinstance(layer, Mapping) and "kernel" in layer for layer in layers):
            raise ValueError(f"{_OP}: the cell's parameters must hold {names}, got {list(params)}")
        biases = [layer.get("bias", jnp.zeros_like(layer["kernel"][0])) for layer in layers]
        return jnp.concatenate([layer["kernel"] for layer in layers], 1), jnp.concatenate(biases)

    (w_ih, b_ih), (w_hh, b_hh) = read("i"), read("h")
    return RNNWeights(w_ih, w_hh, b_ih, b_hh)


def check_nonlinearity(used: set[str], wanted: str) -> None:
    if used - {wanted}:
        raise ValueError(
            f"{_OP}: the module's nonlinearity is {wanted!r}, but the cells' {sorted(used)}"
        )
