"""What the NNX and Linen recurrent modules share: their parameters' names, and their call."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.recurrent_params import Architecture, Params, RNNWeights, architecture_of
from jaxops._src.flax.tables import as_parameter
from jaxops._src.ops import recurrent

default_kernel_init = jax.nn.initializers.lecun_normal()
default_bias_init = jax.nn.initializers.zeros


def default_recurrent_init(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    """Orthogonal, as in Flax's cells. The factorisation needs float32 or wider."""
    return jax.nn.initializers.orthogonal()(key, shape, accumulation_dtype(dtype)).astype(dtype)


class Slot(NamedTuple):
    """A parameter of a module."""

    layer: int
    direction: int
    field: str  # of RNNWeights
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.field}_l{self.layer}{'_reverse' * self.direction}"

    @property
    def kind(self) -> str:
        """Which of a module's initialisers and metadata it takes."""
        return {"w_ih": "kernel", "b_ih": "bias", "b_hh": "bias"}.get(
            self.field, "recurrent_kernel"
        )


def slots(architecture: Architecture, use_bias: bool) -> Iterator[Slot]:
    for layer, direction in np.ndindex(architecture.layers, architecture.directions):
        for field, shape in architecture.shapes(layer)._asdict().items():
            if shape and (use_bias or field not in ("b_ih", "b_hh")):
                yield Slot(layer, direction, field, shape)


def nested(architecture: Architecture, arrays: Mapping[Slot, Any]) -> list[list[RNNWeights]]:
    def weights(*at: int) -> RNNWeights:
        return RNNWeights(**{slot.field: array for slot, array in arrays.items() if slot[:2] == at})

    directions = range(architecture.directions)
    return [[weights(layer, d) for d in directions] for layer in range(architecture.layers)]


def has_bias(params: Params) -> bool:
    return any(b is not None for layer in params for w in layer for b in (w.b_ih, w.b_hh))


def loaded(
    op: str, params: Params, architecture: Architecture, use_bias: bool, dtype: Any
) -> dict[str, Array]:
    """By name. A bias that `params` lack is zero."""
    if (given := architecture_of(op, params)) != architecture:
        raise ValueError(f"{op}: the module has {architecture}, but the weights have {given}")
    if has_bias(params) and not use_bias:
        raise ValueError(f"{op}: the module has use_bias=False, but the weights have biases")

    def read(slot: Slot) -> Array:
        array = getattr(params[slot.layer][slot.direction], slot.field)
        array = np.zeros(slot.shape) if array is None else array
        return as_parameter(op, slot.name, array, slot.shape, dtype)

    return {slot.name: read(slot) for slot in slots(architecture, use_bias)}


def run(
    module: Any, params: Params, x: Any, initial_state: Any, key: Array | None, **bounds: Any
) -> tuple[Array, Any]:
    """Takes the options from the module's attributes. Without a key there is no dropout."""
    if module.dtype is not None:
        x, params = (
            validate.as_data(module.cell, "x", x).astype(module.dtype),
            jax.tree.map(lambda w: w.astype(module.dtype), params),
        )
    names = ("time_major", "reverse", "precision", "implementation", *module.cell_options)
    options = {name: getattr(module, name) for name in names}
    dropout = 0.0 if key is None else module.dropout
    function = getattr(recurrent, module.cell)
    return function(x, params, initial_state, dropout=dropout, key=key, **bounds, **options)
