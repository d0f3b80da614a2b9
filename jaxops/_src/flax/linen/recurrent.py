"""The Linen recurrent modules."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import linen
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops import convert
from jaxops._src.core import validate
from jaxops._src.core.native import Implementation
from jaxops._src.core.recurrent_params import Architecture, Params, architecture_of
from jaxops._src.core.validate import Input
from jaxops._src.flax import flax_cells, recurrent
from jaxops._src.ops.recurrent.arguments import check_rate


class _Recurrent(linen.Module):
    cell: ClassVar[str]
    cell_options: ClassVar[tuple[str, ...]] = ()

    hidden_features: int
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    deterministic: bool | None = None
    time_major: bool = False
    reverse: bool = False
    use_bias: bool = True
    projection_size: int | None = None
    precision: lax.PrecisionLike = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: linen.initializers.Initializer = recurrent.default_kernel_init
    recurrent_kernel_init: linen.initializers.Initializer = recurrent.default_recurrent_init
    bias_init: linen.initializers.Initializer = recurrent.default_bias_init
    implementation: Implementation = None

    @linen.nowrap
    def _architecture(self, in_features: int) -> Architecture:
        sizes = self.hidden_features, self.num_layers, self.bidirectional, self.projection_size
        return Architecture.of_arguments(type(self).__name__, self.cell, in_features, *sizes)

    @linen.compact
    def __call__(
        self,
        x: Input,
        initial_state: Any = None,
        *,
        lengths: Input | None = None,
        resets: Input | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Array, Any]:
        """Returns `y` and the final state. Dropout needs `deterministic`, here or as a field."""
        x = validate.as_data(op := type(self).__name__, "x", x)
        architecture, key = self._architecture(x.shape[-1] if x.ndim else 0), None
        arrays = {
            slot: self.param(
                slot.name, getattr(self, f"{slot.kind}_init"), slot.shape, self.param_dtype
            )
            for slot in recurrent.slots(architecture, self.use_bias)
        }
        has_dropout = check_rate(op, self.dropout) > 0 and self.num_layers > 1
        if has_dropout and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        ):
            key = self.make_rng("dropout")
        params = recurrent.nested(architecture, arrays)
        return recurrent.run(self, params, x, initial_state, key, lengths=lengths, resets=resets)

    @linen.nowrap
    def _variables(self, op: str, params: Params) -> dict[str, Any]:
        input_size = architecture_of(op, params, self.cell).input_size
        architecture = self._architecture(input_size)
        loaded = recurrent.loaded(op, params, architecture, self.use_bias, self.param_dtype)
        return {"params": loaded}

    @linen.nowrap
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The variables for `apply`, from a PyTorch layer's weights."""
        return self._variables("from_torch", convert.from_torch(state_dict, prefix))

    @linen.nowrap
    def from_flax(self, cell: Any, params: Any) -> dict[str, Any]:
        """The same from a Linen cell and its parameters.

        For a stack, both are lists of layers that are each one item or a pair.
        """
        cells, layers = flax_cells.as_layers(cell), flax_cells.as_layers(linen.meta.unbox(params))
        used = {flax_cells.nonlinearity_of(one, self.cell) for layer in cells for one in layer}
        flax_cells.check_nonlinearity(used, getattr(self, "nonlinearity", "tanh"))
        weights = [
            [flax_cells.weights_of(one.get("params", one), self.cell) for one in layer]
            for layer in layers
        ]
        return self._variables("from_flax", weights)


class LSTM(_Recurrent):
    """`jaxops.lstm` on its own parameters."""

    cell, cell_options = "lstm", ("cell_clip", "clip_nan")

    _: dataclasses.KW_ONLY
    cell_clip: tuple[float, float] | None = None
    clip_nan: bool = False


class GRU(_Recurrent):
    """`jaxops.gru` on its own parameters."""

    cell = "gru"


class RNN(_Recurrent):
    """`jaxops.rnn` on its own parameters."""

    cell, cell_options = "rnn", ("nonlinearity",)

    _: dataclasses.KW_ONLY
    nonlinearity: str = "tanh"
