"""Three primitives, which mean what composed.py computes.

`forward` has the derivative `tangent`, which transposes to `backward` and back. The first and the
last have kernels. Further derivatives differentiate the composed form, and ignore what was saved.
Each has all its operands at the batch's full size, and takes the caller again as `inner`, for the
row primitives in its lowering.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, aval_of, push_forward
from jaxops._src.primitives.attention import composed, ffi
from jaxops._src.primitives.attention.composed import Inputs
from jaxops._src.primitives.rows import Entries


def attend(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """An entry with its source or its target out of range is absent."""
    dtype = inputs.value.dtype
    if caller.implementation == "xla" or caller.split is not None:
        return composed.attend(inputs, entries, scale, dtype, caller)
    return _forward(
        _Operands(inputs, entries), caller=caller, inner=caller, scale=scale, dtype=dtype
    )[0]


class _Operands(NamedTuple):
    inputs: Inputs
    entries: Entries
    saved: list[Array] | None = None  # the result in the accumulation dtype, and the normalizers
    linear: Any = None  # tangents as `Inputs` with None for zeros, or the cotangent


class _Attention(Primitive):
    def dtype(self, operands: _Operands) -> np.dtype:
        return operands.inputs.value.dtype

    def batch(self, operands: _Operands, size: int, **params: Any) -> list[Array]:
        full = jax.tree.map(lambda one: jnp.broadcast_to(one, (size, *one.shape[1:])), operands)
        return self(full, **params)


class _Forward(_Attention):
    name = "jaxops_attention"

    def results(
        self, operands: _Operands, *, dtype: np.dtype, **_: Any
    ) -> list[jax.ShapeDtypeStruct]:
        shape = operands.inputs.out_shape
        normalizers = jax.ShapeDtypeStruct((*shape[:-1], 2), accumulation_dtype(dtype))
        return [jax.ShapeDtypeStruct(shape, dtype), normalizers]

    def compute(
        self, operands: _Operands, *, native: bool, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        inputs, entries, _, _ = operands
        if native and ffi.fits(inputs, entries):
            return ffi.forward(inputs, entries, scale, dtype)
        out = composed.attend(inputs, entries, scale, dtype, inner)
        return [out, composed.normalizers(inputs, entries, scale, inner)]

    def jvp(
        self, operands: _Operands, tangents: _Operands, *, dtype: np.dtype, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        out, normalizers = self(operands, dtype=accumulation_dtype(dtype), **params)
        saved = lax.stop_gradient([out, normalizers])
        tangent = _tangent(
            operands._replace(saved=saved, linear=tangents.inputs), dtype=dtype, **params
        )
        return [out.astype(dtype), normalizers], tangent

    def transpose(
        self,
        operands: _Operands,
        cotangent: Array,
        _: Array,
        *,
        caller: Caller,
        inner: Caller,
        **params: Any,
    ) -> Iterator[tuple[Any, Array]]:
        """It is linear in the values."""
        inputs, entries = operands.inputs, operands.entries

        def attend(value: Array) -> Array:
            return composed.attend(
                dataclasses.replace(inputs, value=value), entries, caller=inner, **params
            )

        yield inputs.value, jax.linear_transpose(attend, aval_of(inputs.value))(cotangent)[0]


class _Derivative(_Attention):
    def compose(
        self, operands: _Operands, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        raise NotImplementedError

    def jvp(
        self, operands: _Operands, tangents: _Operands, *, caller: Caller, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        derivatives = push_forward(lambda point: self.compose(point, **params), operands, tangents)
        return self(operands, caller=caller, **params), derivatives


class _Tangent(_Derivative):
    name = "jaxops_attention_tangent"

    def results(
        self, operands: _Operands, *, dtype: np.dtype, **_: Any
    ) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(operands.inputs.out_shape, dtype)]

    def compose(
        self, operands: _Operands, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        def attend(inputs: Inputs) -> Array:
            return composed.attend(inputs, operands.entries, scale, dtype, inner)

        return [push_forward(attend, operands.inputs, operands.linear)]

    def compute(self, operands: _Operands, *, native: bool, **params: Any) -> list[Array]:
        return self.compose(operands, **params)

    def transpose(
        self, operands: _Operands, cotangent: Array, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        gradients = _backward(operands._replace(linear=cotangent), **params)
        each = jax.tree.unflatten(jax.tree.structure(operands.inputs), gradients).arrays
        for tangent, gradient in zip(operands.linear.arrays, each, strict=True):
            if ad.is_undefined_primal(tangent):
                yield tangent, gradient


class _Backward(_Derivative):
    name = "jaxops_attention_backward"

    def results(self, operands: _Operands, **_: Any) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(one.shape, one.dtype) for one in jax.tree.leaves(operands.inputs)
        ]

    def compose(
        self, operands: _Operands, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        def attend(inputs: Inputs) -> Array:
            return composed.attend(inputs, operands.entries, scale, dtype, inner)

        return jax.tree.leaves(jax.vjp(attend, operands.inputs)[1](operands.linear))

    def compute(
        self, operands: _Operands, *, native: bool, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        inputs, entries, saved, cotangent = operands
        assert saved is not None
        if native and ffi.fits(inputs, entries) and dtype == inputs.value.dtype:
            return ffi.backward(inputs, entries, saved, cotangent, scale, inner)
        return self.compose(operands, inner, scale, dtype)

    def transpose(
        self, operands: _Operands, *cotangents: Array, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        tangents = jax.tree.unflatten(jax.tree.structure(operands.inputs), cotangents)
        yield operands.linear, _tangent(operands._replace(linear=tangents), **params)[0]


_forward, _tangent, _backward = _Forward(), _Tangent(), _Backward()
