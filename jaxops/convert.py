"""Recurrent weights to and from PyTorch's and MXNet's layouts, without importing either.

Values keep their bits and their dtype. Float64 weights stay NumPy arrays without `jax_enable_x64`,
since JAX would round them.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.checkpoints.foreign import to_numpy
from jaxops._src.checkpoints.quantized import refuse_codes
from jaxops._src.checkpoints.state_dicts import Checkpoint, refuse_unread
from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.recurrent_params import (
    Architecture,
    Params,
    RNNWeights,
    architecture_of,
    map_params,
)

__all__ = ["from_mxnet", "from_torch", "to_mxnet", "to_torch"]

_TORCH_NAMES = RNNWeights("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")._asdict()
# A cell's names have no layer.
_TORCH_PARAMETER = rf"((?:{'|'.join(_TORCH_NAMES.values())})(?:_l\d+(?:_reverse)?)?)(_[^.]+|)"


def _to_jax(array: np.ndarray) -> Any:
    """A copy, so that later changes to the source do not reach it."""
    copy = np.array(array, array.dtype.newbyteorder("="), order="C")
    return jnp.asarray(copy) if jax.dtypes.canonicalize_dtype(copy.dtype) == copy.dtype else copy


def _torch_key(layer: int, direction: int, field: str) -> str:
    return f"{_TORCH_NAMES[field]}_l{layer}{'_reverse' if direction else ''}"


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> list[list[RNNWeights]]:
    """Reads the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of a cell as one layer.

    Args:
        state_dict: Tensors or arrays by name, or a checkpoint that holds them. Keys outside
            `prefix` are ignored. A tensor under it that the layer has no place for is an error.
        prefix: The module's name in its model, such as `"encoder"`.
    """
    op = "from_torch"
    found = Checkpoint(state_dict, _TORCH_PARAMETER).module(prefix, "weight_ih_l0")
    arrays = {name: found.read(name) for name in sorted(found.names())}
    places = [re.split(r"_l(?=\d)|_(?=reverse)", name) for name in arrays]
    is_cell = all(len(place) == 1 for place in places)
    places = [place for place in places if is_cell or len(place) > 1]
    layers = 1 if is_cell else 1 + max(int(place[1]) for place in places)
    directions = 2 if any("reverse" in place for place in places) else 1
    names = {"weight_ih", "weight_hh"} | {place[0] for place in places}
    if names & {"bias_ih", "bias_hh"}:
        names |= {"bias_ih", "bias_hh"}

    def name_of(layer: int, direction: int, field: str) -> str:
        return _TORCH_NAMES[field] if is_cell else _torch_key(layer, direction, field)

    positions = itertools.product(range(layers), range(directions), _TORCH_NAMES)
    refuse_unread(found.unread_keys({name_of(*position) for position in positions}))

    def read(layer: int, direction: int, field: str) -> Any:
        if _TORCH_NAMES[field] not in names:
            return None
        if (name := name_of(layer, direction, field)) not in arrays:
            raise ValueError(
                f"{op}: state_dict lacks the key {found.owner + name!r}. Its other keys call for "
                f"{sorted(names)} in each of {layers} layer(s) and {directions} direction(s)."
            )
        return _to_jax(arrays[name].T)

    params = [
        [RNNWeights(*(read(layer, d, field) for field in _TORCH_NAMES)) for d in range(directions)]
        for layer in range(layers)
    ]
    architecture_of(op, params, label=lambda *at: f"{found.owner}{name_of(*at)}, transposed,")
    return params


def _on_host(op: str, params: Params) -> tuple[list[list[RNNWeights]], Architecture]:
    params = map_params(op, params, lambda name, value: to_numpy(op, name, value))
    return params, architecture_of(op, params)


def _or_zeros(weights: RNNWeights, field: str) -> np.ndarray:
    array = getattr(weights, field)
    return np.zeros(weights.w_hh.shape[1], weights.w_hh.dtype) if array is None else array


def to_torch(params: Params) -> dict[str, np.ndarray]:
    """A state dict of NumPy arrays. If only some biases are there, the others are zeros."""
    params, architecture = _on_host("to_torch", params)
    has_bias = any(b is not None for layer in params for w in layer for b in (w.b_ih, w.b_hh))
    fields = ["w_ih", "w_hh", *["b_ih", "b_hh"] * has_bias]
    fields += ["w_hr"] * (architecture.projection_size is not None)
    return {
        _torch_key(layer, direction, field): _or_zeros(params[layer][direction], field).T.copy()
        for layer, direction in np.ndindex(architecture.layers, architecture.directions)
        for field in fields
    }


def _mxnet_order(architecture: Architecture) -> Iterator[tuple[int, int, str, tuple[int, ...]]]:
    for fields in (("w_ih", "w_hh", "w_hr"), ("b_ih", "b_hh")):
        for layer, direction in np.ndindex(architecture.layers, architecture.directions):
            for field in fields:
                if shape := getattr(architecture.shapes(layer), field):
                    yield layer, direction, field, shape


def from_mxnet(
    flat: Any,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    projection_size: int | None = None,
) -> list[list[RNNWeights]]:
    """Reads the flat parameter vector of MXNet's fused RNN. The sizes are those of `init_rnn`."""
    op = "from_mxnet"
    architecture = Architecture.of_arguments(
        op, cell, input_size, hidden_size, num_layers, bidirectional, projection_size
    )
    flat = to_numpy(op, "flat", flat)
    refuse_codes(op, "flat", flat)
    pieces = list(_mxnet_order(architecture))
    size = sum(math.prod(shape) for *_, shape in pieces)
    validate.check_shape(op, "flat", flat, (size,), f"for {architecture}")
    fields: Any = [[{} for _ in range(architecture.directions)] for _ in range(num_layers)]
    for layer, direction, field, shape in pieces:
        piece, flat = np.split(flat, [math.prod(shape)])
        fields[layer][direction][field] = _to_jax(piece.reshape(shape[::-1]).T)
    return [[RNNWeights(**weights) for weights in layer] for layer in fields]


def to_mxnet(params: Params) -> np.ndarray:
    """The flat vector. MXNet always has biases, so missing ones are zeros."""
    params, architecture = _on_host("to_mxnet", params)
    pieces = [_or_zeros(params[i][d], field).T for i, d, field, _ in _mxnet_order(architecture)]
    if len({piece.dtype for piece in pieces}) > 1:  # NumPy cannot promote bfloat16 with float16.
        pieces = [piece.astype(accumulation_dtype(piece.dtype)) for piece in pieces]
    return np.concatenate([piece.ravel() for piece in pieces])
