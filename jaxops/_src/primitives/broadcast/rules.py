"""The `tangent` and `backward` of core/derivatives.py for `x + y`, `x - y`, `x * y` and `x / y`.

Their residuals are those of `x` and `y` that they read. `backward` has a kernel.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxops._src.core.derivatives import (
    Backward,
    Linearized,
    Tangent,
    Transposed,
    shape_and_dtype,
    undefined_shapes,
)
from jaxops._src.core.primitive import Caller, register_dce_rule
from jaxops._src.primitives.broadcast import choice, ffi, xla_form
from jaxops._src.primitives.broadcast.operands import (
    Arithmetic,
    BackwardOperands,
    Pair,
    TangentOperands,
    full_shape,
    needed_values,
)


def tangent_of(
    arithmetic: Arithmetic, values: Pair, tangents: Pair, result: Array, caller: Caller
) -> Array:
    operands = Linearized(needed_values(arithmetic, values, tangents), tangents)
    return _tangent(operands, caller=caller, arithmetic=arithmetic, like=shape_and_dtype(result))[0]


class _Tangent(Tangent[Pair, Pair]):
    """`like` is the result's shape and dtype."""

    name = "jaxops_broadcast_tangent"
    why_plain = "its tangent is plain arithmetic"
    plain = staticmethod(xla_form.tangent)

    def results(self, operands: TangentOperands, **params: Any) -> list[ShapeDtypeStruct]:
        return [params["like"]]

    def batch(self, operands: TangentOperands, /, size: int, **params: Any) -> list[Array]:
        like = params["like"]
        return self(operands, **params | {"like": like.update(shape=(size, *like.shape))})

    def transpose(self, operands: TangentOperands, *cotangents: Array, **params: Any) -> Transposed:
        """A gradient that is the cotangent itself needs no kernel."""
        like = params.pop("like")
        arithmetic = params["arithmetic"]
        has_slope_1 = Pair(arithmetic <= Arithmetic.SUBTRACT, arithmetic is Arithmetic.ADD)
        remaining: list[Array | None] = []
        for tangent, is_plain in zip(operands.linear, has_slope_1, strict=True):
            if is_plain and ad.is_undefined_primal(tangent) and shape_and_dtype(tangent) == like:
                yield tangent, cotangents[0]
                remaining.append(None)
            else:
                remaining.append(tangent)
        tangents = Pair(*remaining)
        wanted = undefined_shapes(tangents)
        if jax.tree.leaves(wanted):
            operands = Linearized(needed_values(arithmetic, operands.residuals, wanted), tangents)
            yield from self.backward.pull_back(operands, cotangents, wanted=wanted, **params)


class _Backward(Backward[Pair, Pair]):
    name = "jaxops_broadcast_gradients"
    plain = staticmethod(xla_form.gradients)

    def dtype(self, operands: BackwardOperands) -> np.dtype:
        return operands.linear[0].dtype

    def why_no_kernel(self, operands: BackwardOperands, **params: Any) -> str | None:
        return choice.why_no_kernel(operands, params["wanted"])

    def why_slower(self, operands: BackwardOperands, platform: str, **params: Any) -> str | None:
        return choice.why_slower(operands, params["wanted"], platform)

    def compute(self, operands: BackwardOperands, *, native: bool, **params: Any) -> list[Array]:
        return (ffi if native else xla_form).gradients(operands, **params)

    def transpose(self, operands: BackwardOperands, *tangents: Array, **params: Any) -> Transposed:
        cotangent = shape_and_dtype(operands.linear[0])
        like = cotangent.update(shape=full_shape(operands.residuals, tangents, cotangent))
        return super().transpose(operands, *tangents, like=like, **params)


def _drop_unused_gradient(equation: JaxprEqn, used: list[bool]) -> JaxprEqn:
    """And with it the values that only it reads."""
    params = equation.params
    pairs = zip(params["wanted"], used, strict=True)
    wanted = Pair(*(like if is_used else None for like, is_used in pairs))
    values, cotangents = params["tree"].unflatten(equation.invars)
    values = needed_values(params["arithmetic"], values, wanted)
    invars, tree = jax.tree.flatten(Linearized(values, cotangents))
    return equation.replace(
        invars=invars,
        outvars=list(itertools.compress(equation.outvars, used)),
        params={**params, "wanted": wanted, "tree": tree},
    )


_tangent = _Tangent()
_backward = _Backward(_tangent)
register_dce_rule(_backward, _drop_unused_gradient)
