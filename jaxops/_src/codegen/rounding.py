"""`round_to`: an explicit narrowing cast, for a value that then stays in its wide dtype.

Its derivative is the identity, so a cotangent passes it without being rounded or overflowing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import DTypeLike


def round_to(x: Array, narrow: DTypeLike) -> Array:
    return round_to_p.bind(x, narrow=np.dtype(narrow))


def _rounded(x: Array, *, narrow: np.dtype) -> Array:
    if narrow == jnp.bfloat16:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    # `reduce_precision` would flush float16's subnormals, and XLA may drop a bare pair of casts.
    return lax.optimization_barrier(x.astype(narrow)).astype(x.dtype)


def _abstract_eval(x: jax.core.ShapedArray, *, narrow: np.dtype) -> jax.core.ShapedArray:
    return x


round_to_p = Primitive("jaxops_round_to")
round_to_p.def_impl(functools.partial(xla.apply_primitive, round_to_p))
round_to_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(round_to_p, mlir.lower_fun(_rounded, multiple_results=False))
batching.defvectorized(round_to_p)
ad.defjvp(round_to_p, lambda tangent, x, *, narrow: tangent)
# A cast is linear to JAX, so `linear_transpose` may meet it.
ad.primitive_transposes[round_to_p] = lambda cotangent, x, *, narrow: [cotangent]
