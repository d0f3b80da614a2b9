"""The NNX recurrent modules."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops import convert
from jaxops._src.core import validate
from jaxops._src.core.native import Implementation
from jaxops._src.core.recurrent_params import Architecture, Params, RNNWeights, architecture_of
from jaxops._src.core.validate import Input
from jaxops._src.flax import flax_cells, recurrent
from jaxops._src.flax.nnx.loading import assign, build, loader
from jaxops._src.ops.recurrent.arguments import check_rate


class _Recurrent(nnx.Module):
    cell: ClassVar[str]
    cell_options: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        time_major: bool = False,
        reverse: bool = False,
        use_bias: bool = True,
        projection_size: int | None = None,
        precision: lax.PrecisionLike = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = recurrent.default_kernel_init,
        recurrent_kernel_init: nnx.Initializer = recurrent.default_recurrent_init,
        bias_init: nnx.Initializer = recurrent.default_bias_init,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        recurrent_kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        **unknown: Any,
    ) -> None:
        validate.refuse_keywords(op := type(self).__name__, unknown)
        self.architecture = Architecture.of_arguments(
            op, self.cell, in_features, hidden_features, num_layers, bidirectional, projection_size
        )
        self.in_features, self.hidden_features = in_features, hidden_features
        self.time_major, self.reverse, self.use_bias = time_major, reverse, use_bias
        self.precision, self.dtype, self.param_dtype = precision, dtype, param_dtype
        self.implementation = validate.make_caller(op, implementation).implementation
        self.dropout, self.deterministic = check_rate(op, dropout), False
        recipes = {
            "kernel": (kernel_init, kernel_metadata),
            "recurrent_kernel": (recurrent_kernel_init, recurrent_kernel_metadata),
            "bias": (bias_init, bias_metadata),
        }
        for slot in recurrent.slots(self.architecture, use_bias):
            init, metadata = recipes[slot.kind]
            value = init(rngs.params(), slot.shape, param_dtype)
            setattr(self, slot.name, nnx.Param(value, **metadata))
        self.rngs = rngs["dropout"].fork() if dropout and num_layers > 1 else nnx.data(None)

    @property
    def params(self) -> list[list[RNNWeights]]:
        """As the functions and `jaxops.convert` take them."""
        slots = recurrent.slots(self.architecture, self.use_bias)
        return recurrent.nested(self.architecture, {s: getattr(self, s.name)[...] for s in slots})

    def __call__(
        self,
        x: Input,
        initial_state: Any = None,
        *,
        lengths: Input | None = None,
        resets: Input | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Array, Any]:
        """Returns `y` and the final state. `eval()` turns dropout off, as `deterministic` does."""
        key = None
        if self.rngs is not None and not (
            self.deterministic if deterministic is None else deterministic
        ):
            key = self.rngs() if rngs is None else rngs["dropout"]()
        return recurrent.run(
            self, self.params, x, initial_state, key, lengths=lengths, resets=resets
        )

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @loader
    def from_torch(self, state_dict: Mapping[str, Any], prefix: str = "", **options: Any) -> Any:
        """Reads a PyTorch layer, into this module or, called on the class, into a new one.

        A state dict does not say `batch_first`, `dropout` or `nonlinearity`: pass those as options.
        """
        return _load(self, "from_torch", convert.from_torch(state_dict, prefix), {}, options)

    @loader
    def from_flax(self, cell: Any, **options: Any) -> Any:
        """The same for a cell of `flax.nnx`, or a list of layers that are each a cell or a pair."""
        layers = flax_cells.as_layers(cell)
        used = {flax_cells.nonlinearity_of(one, self.cell) for layer in layers for one in layer}
        params = [
            [
                flax_cells.weights_of(nnx.to_pure_dict(nnx.state(one, nnx.Param)), self.cell)
                for one in layer
            ]
            for layer in layers
        ]
        wanted = options.get("nonlinearity", getattr(self, "nonlinearity", min(used, default="")))
        flax_cells.check_nonlinearity(used, wanted)
        return _load(
            self,
            "from_flax",
            params,
            {"nonlinearity": wanted} if self.cell == "rnn" else {},
            options,
        )


def _load(target: Any, op: str, params: Params, found: dict[str, Any], options: Any) -> Any:
    sizes, zeros = architecture_of(op, params, target.cell), nnx.initializers.zeros
    found |= {
        "num_layers": sizes.layers,
        "bidirectional": sizes.directions == 2,
        "projection_size": sizes.projection_size,
        "use_bias": recurrent.has_bias(params),
        "param_dtype": jax.dtypes.canonicalize_dtype(params[0][0].w_hh.dtype),
        "kernel_init": zeros,
        "recurrent_kernel_init": zeros,
    }
    module = build(target, op, (sizes.input_size, sizes.hidden_size), found, options)
    arrays = recurrent.loaded(op, params, module.architecture, module.use_bias, module.param_dtype)
    for name, array in arrays.items():
        assign(getattr(module, name), array)
    return module


class LSTM(_Recurrent):
    """`jaxops.lstm` on its own parameters."""

    cell, cell_options = "lstm", ("cell_clip", "clip_nan")

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        cell_clip: tuple[float, float] | None = None,
        clip_nan: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, hidden_features, **options)
        self.cell_clip, self.clip_nan = cell_clip, clip_nan


class GRU(_Recurrent):
    """`jaxops.gru` on its own parameters."""

    cell = "gru"


class RNN(_Recurrent):
    """`jaxops.rnn` on its own parameters."""

    cell, cell_options = "rnn", ("nonlinearity",)

    def __init__(
        self, in_features: int, hidden_features: int, *, nonlinearity: str = "tanh", **options: Any
    ) -> None:
        validate.check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(in_features, hidden_features, **options)
        self.nonlinearity = nonlinearity
