"""The Linen sLSTM module."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._src.core import validate
from jaxops._src.core.native import Implementation
from jaxops._src.core.validate import Input
from jaxops._src.flax import recurrent, slstm


class SLSTM(linen.Module):
    """One sLSTM layer, with block-diagonal heads."""

    hidden_features: int
    _: dataclasses.KW_ONLY
    num_heads: int = 1
    time_major: bool = False
    reverse: bool = False
    use_bias: bool = True
    precision: lax.PrecisionLike = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: linen.initializers.Initializer = recurrent.default_kernel_init
    recurrent_kernel_init: linen.initializers.Initializer = recurrent.default_recurrent_init
    bias_init: linen.initializers.Initializer = recurrent.default_bias_init
    implementation: Implementation = None

    @linen.compact
    def __call__(
        self,
        x: Input,
        initial_state: Any = None,
        *,
        lengths: Input | None = None,
        resets: Input | None = None,
    ) -> tuple[Array, tuple[Array, ...]]:
        """Returns `y`, and the final `(h, c, n, m)`."""
        x = validate.as_data("SLSTM", "x", x)
        shapes = slstm.shapes(
            x.shape[-1] if x.ndim else 0, self.hidden_features, self.num_heads, self.use_bias
        )
        initializers = (
            self.kernel_init,
            slstm.for_each_head(self.recurrent_kernel_init),
            self.bias_init,
        )
        params = {
            name: self.param(name, initialize, shape, self.param_dtype)
            for (name, shape), initialize in zip(shapes.items(), initializers, strict=False)
        }
        return slstm.run(self, params, x, initial_state, lengths=lengths, resets=resets)
