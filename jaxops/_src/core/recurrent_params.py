"""The weights and states of recurrent layers: their types, shapes and initial values."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


class RNNWeights(NamedTuple):
    """One direction of one layer. Gates are i, f, g, o in an LSTM and r, z, n in a GRU."""

    w_ih: Any  # [in, gates * hidden]
    w_hh: Any  # [hidden, gates * hidden], or with a projection [projection, gates * hidden]
    b_ih: Any = None  # [gates * hidden]
    b_hh: Any = None
    w_hr: Any = None  # [hidden, projection]


class LSTMState(NamedTuple):
    """Each is [layers * directions, batch, size]."""

    h: Any
    c: Any


jax.export.register_namedtuple_serialization(RNNWeights, serialized_name="jaxops.RNNWeights")
jax.export.register_namedtuple_serialization(LSTMState, serialized_name="jaxops.LSTMState")

Params = Sequence[Sequence[RNNWeights]]  # by layer, then direction


@dataclasses.dataclass(frozen=True)
class Architecture:
    cell: str
    input_size: int
    hidden_size: int
    layers: int
    directions: int
    projection_size: int | None

    @classmethod
    def of_arguments(
        cls,
        op: str,
        cell: str,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bidirectional: bool,
        projection_size: int | None,
    ) -> "Architecture":
        def positive(name: str, value: int) -> int:
            if (size := validate.static_int(op, name, value)) < 1:
                raise ValueError(f"{op}: {name} must be at least 1, got {size}")
            return size

        validate.check_choice(op, "cell", cell, list(GATES))
        if projection_size is not None and cell != "lstm":
            raise ValueError(f"{op}: projection_size is for an LSTM only, but cell is {cell!r}")
        return cls(
            cell,
            validate.static_size(op, "input_size", input_size),
            positive("hidden_size", hidden_size),
            positive("num_layers", num_layers),
            2 if validate.static_flag(op, "bidirectional", bidirectional) else 1,
            None if projection_size is None else positive("projection_size", projection_size),
        )

    @property
    def output_size(self) -> int:
        """Of one direction."""
        return self.hidden_size if self.projection_size is None else self.projection_size

    def shapes(self, layer: int) -> RNNWeights:
        inputs = self.directions * self.output_size if layer else self.input_size
        columns = GATES[self.cell] * self.hidden_size
        w_hr = None if self.projection_size is None else (self.hidden_size, self.projection_size)
        return RNNWeights(
            (inputs, columns), (self.output_size, columns), (columns,), (columns,), w_hr
        )

    def __str__(self) -> str:
        projection = "" if self.projection_size is None else f", projection {self.projection_size}"
        return (
            f"cell {self.cell!r}, {self.layers} layer(s), {self.directions} direction(s), "
            f"input size {self.input_size}, hidden size {self.hidden_size}{projection}"
        )


def label_in_params(layer: int, direction: int, field: str) -> str:
    return f"params[{layer}][{direction}].{field}"


def map_params(
    op: str, params: Params, convert: Callable[[str, Any], Any]
) -> list[list[RNNWeights]]:
    """Checks the nesting, and calls `convert(label, array)` on each array."""

    def is_list(value: Any) -> bool:
        return isinstance(value, Sequence) and not isinstance(value, RNNWeights) and len(value) > 0

    if not is_list(params) or not all(
        is_list(layer) and all(isinstance(weights, RNNWeights) for weights in layer)
        for layer in params
    ):
        raise TypeError(
            f"{op}: params must hold an RNNWeights at params[layer][direction], as [[weights]] "
            f"does and as init_rnn returns, got {jax.tree.structure(params)!s:.120}"
        )
    directions = [len(layer) for layer in params]
    if set(directions) not in ({1}, {2}):
        raise ValueError(f"{op}: all layers must have 1 direction or all 2, got {directions}")

    def converted(layer: int, direction: int) -> RNNWeights:
        fields = params[layer][direction]._asdict().items()
        return RNNWeights(
            *(
                None
                if array is None and field not in ("w_ih", "w_hh")
                else convert(label_in_params(layer, direction, field), array)
                for field, array in fields
            )
        )

    return [[converted(i, d) for d in range(count)] for i, count in enumerate(directions)]


def _infer(op: str, params: Params, cell: str | None, label: Callable[..., str]) -> Architecture:
    first = params[0][0]
    for field in ("w_ih", "w_hh", "w_hr"):
        if (array := getattr(first, field)) is not None:
            validate.check_rank(op, label(0, 0, field), array, ["rows", "columns"])
    hidden, projection = (first.w_hh.shape[0], None) if first.w_hr is None else first.w_hr.shape
    columns, name = first.w_hh.shape[1], label(0, 0, "w_hh")
    fitting = [other for other, gates in GATES.items() if gates * hidden == columns]
    if not fitting or cell not in (None, *fitting):
        gates = "4, 3 or 1" if cell is None else GATES[cell]
        hint = "Weights are [in, gates * hidden]; convert.from_torch transposes PyTorch's."
        raise ValueError(
            f"{op}: {name} must have {gates} gate(s) for each of {hidden} hidden units, got shape "
            f"{first.w_hh.shape}. {f'That fits {fitting[0]}.' if fitting else hint}"
        )
    cell = cell or fitting[0]
    if projection is not None and cell != "lstm":
        raise ValueError(f"{op}: only an LSTM has a projection, but got {label(0, 0, 'w_hr')}")
    return Architecture(cell, first.w_ih.shape[0], hidden, len(params), len(params[0]), projection)


def architecture_of(
    op: str,
    params: Params,
    cell: str | None = None,
    label: Callable[[int, int, str], str] = label_in_params,
) -> Architecture:
    """Reads the sizes from the first weights, and checks all others against them."""
    architecture = _infer(op, params, cell, label)
    for layer, direction in np.ndindex(architecture.layers, architecture.directions):
        for field, shape in architecture.shapes(layer)._asdict().items():
            array = getattr(params[layer][direction], field)
            actual = None if array is None else array.shape
            if actual != shape and not (array is None and field in ("b_ih", "b_hh")):
                raise ValueError(
                    f"{op}: {label(layer, direction, field)} must have shape {shape}, "
                    f"got {actual}. The first weights are for {architecture}."
                )
    return architecture


def init_rnn(
    key: Array,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_size: int | None = None,
    bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> list[list[RNNWeights]]:
    """Draws parameters as PyTorch does: uniformly, within 1 / sqrt(hidden_size) of zero.

    Args:
        key: A JAX random key.
        cell: `"lstm"`, `"gru"` or `"rnn"`.
        input_size: The features of `x`.
        hidden_size: The units of each direction.
        num_layers: Each layer after the first reads the outputs of the one before.
        bidirectional: Whether each layer has two directions.
        projection_size: For an LSTM, the size that `h` is projected to.
        bias: Whether there are `b_ih` and `b_hh`.
        dtype: A floating dtype.

    Returns:
        `RNNWeights` at `params[layer][direction]`.
    """
    op = "init_rnn"
    architecture = Architecture.of_arguments(
        op, cell, input_size, hidden_size, num_layers, bidirectional, projection_size
    )
    validate.check_key(op, key)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{op}: dtype must be a floating dtype, got {dtype}")
    bound, wide = 1 / math.sqrt(hidden_size), accumulation_dtype(dtype)

    def draw(layer: int, direction: int) -> RNNWeights:
        shapes = architecture.shapes(layer)
        if not validate.static_flag(op, "bias", bias):
            shapes = shapes._replace(b_ih=None, b_hh=None)
        keys = jax.random.split(jax.random.fold_in(key, 2 * layer + direction), len(shapes))
        return RNNWeights(
            *(
                shape and jax.random.uniform(subkey, shape, wide, -bound, bound).astype(dtype)
                for subkey, shape in zip(keys, shapes, strict=True)
            )
        )

    return [[draw(i, d) for d in range(architecture.directions)] for i in range(num_layers)]
