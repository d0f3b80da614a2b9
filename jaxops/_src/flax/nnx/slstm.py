"""The NNX sLSTM module."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.native import Implementation
from jaxops._src.core.validate import Input
from jaxops._src.flax import recurrent, slstm


class SLSTM(nnx.Module):
    """One sLSTM layer, with block-diagonal heads."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_heads: int = 1,
        time_major: bool = False,
        reverse: bool = False,
        use_bias: bool = True,
        precision: lax.PrecisionLike = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = recurrent.default_kernel_init,
        recurrent_kernel_init: nnx.Initializer = recurrent.default_recurrent_init,
        bias_init: nnx.Initializer = recurrent.default_bias_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        shapes = slstm.shapes(in_features, hidden_features, num_heads, use_bias)
        self.in_features, self.hidden_features, self.num_heads = (
            in_features,
            hidden_features,
            num_heads,
        )
        self.time_major, self.reverse, self.use_bias = time_major, reverse, use_bias
        self.precision, self.dtype, self.param_dtype = precision, dtype, param_dtype
        self.implementation = validate.make_caller("SLSTM", implementation).implementation
        initializers = kernel_init, slstm.for_each_head(recurrent_kernel_init), bias_init
        for (name, shape), initialize in zip(shapes.items(), initializers, strict=False):
            setattr(self, name, nnx.Param(initialize(rngs.params(), shape, param_dtype)))

    def __call__(
        self,
        x: Input,
        initial_state: Any = None,
        *,
        lengths: Input | None = None,
        resets: Input | None = None,
    ) -> tuple[Array, tuple[Array, ...]]:
        """Returns `y`, and the final `(h, c, n, m)`."""
        params = {
            name: getattr(self, name)[...] for name in ("w_ih", "w_hh", "bias")[: 2 + self.use_bias]
        }
        return slstm.run(self, params, x, initial_state, lengths=lengths, resets=resets)
