"""Attention's `forward`, and its `tangent` and `backward` as in core/derivatives.py.

They mean what composed.py computes, which is also their plain form. The first and the last have
kernels. Each has all its operands at the batch's full size, and takes the caller again as `inner`,
for the row primitives in its lowering.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core.derivatives import (
    Backward,
    Cotangents,
    Linearized,
    Tangent,
    Transposed,
    only_wanted,
)
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, aval_of, push_forward
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.attention import composed, ffi
from jaxops._src.primitives.attention.composed import Inputs
from jaxops._src.primitives.rows import Entries
from jaxops._src.primitives.rows.meshes.division import Division


def attend(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """An entry with its source or its target out of range is absent."""
    dtype = inputs.value.dtype
    if caller.implementation == "xla" or caller.split is not None:
        return composed.attend(inputs, entries, scale, dtype, caller)
    operands = _Operands(inputs, entries)
    return _forward(operands, caller=caller, inner=caller, scale=scale, dtype=dtype)[0]


class _Operands(NamedTuple):
    inputs: Inputs
    entries: Entries


class _Residuals(NamedTuple):
    inputs: Inputs
    entries: Entries
    saved: list[Array]  # the result in the accumulation dtype, and the normalizers


_Tree = TypeVar("_Tree")
_TangentOperands = Linearized[_Residuals, Inputs]
_BackwardOperands = Linearized[_Residuals, Cotangents]


def _for_each_example(operands: _Tree, size: int) -> _Tree:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (size, *array.shape[1:])), operands)


def _composed(
    inputs: Inputs, entries: Entries, *, inner: Caller, scale: float, dtype: np.dtype
) -> Array:
    return composed.attend(inputs, entries, scale, dtype, inner)


def _node_specs(arrays: object, split: Split) -> Any:
    return jax.tree.map(lambda array: split.spec(array.shape, (), split.heads, ()), arrays)


def _input_specs(inputs: Inputs, split: Split) -> Inputs:
    nodes = _node_specs(dataclasses.replace(inputs, bias=None), split)
    bias = jax.tree.map(lambda array: split.spec(array.shape, (), split.heads), inputs.bias)
    return dataclasses.replace(nodes, bias=bias)


def _specs(inputs: Inputs, entries: Entries, split: Split) -> _Operands:
    """The fused kernels need whole graphs, so only examples and heads are divided."""
    graphs = Split(split.mesh, heads=split.heads, batch=split.batch)
    division = Division(graphs, entries, inputs.value.shape, inputs.out_shape)
    return _Operands(_input_specs(inputs, split), division.specs())


class _Forward(Primitive):
    name = "jaxops_attention"
    binds_primitives = True

    def dtype(self, operands: _Operands) -> np.dtype:
        return operands.inputs.value.dtype

    def results(
        self, operands: _Operands, *, dtype: np.dtype, **params: Any
    ) -> list[ShapeDtypeStruct]:
        shape = operands.inputs.out_shape
        normalizers = ShapeDtypeStruct((*shape[:-1], 2), accumulation_dtype(dtype))
        return [ShapeDtypeStruct(shape, dtype), normalizers]

    def compute(
        self, operands: _Operands, *, native: bool, inner: Caller, scale: float, dtype: np.dtype
    ) -> list[Array]:
        inputs, entries = operands
        if native and ffi.fits(inputs, entries):
            out, normalizers = ffi.forward(inputs, entries, scale, dtype)
            if inputs.masked_is_nan:
                return composed.with_nan_where_masked(out, normalizers, entries.target, inner)
            return [out, normalizers]
        out = composed.attend(inputs, entries, scale, dtype, inner)
        return [out, composed.normalizers(inputs, entries, scale, inner)]

    def on_shards(self, operands: _Operands, split: Split, **params: Any) -> OnShards:
        results = _node_specs(self.results(operands, **params), split)
        return OnShards(functools.partial(self, **params), _specs(*operands, split), results)

    def batch(self, operands: _Operands, size: int, **params: Any) -> list[Array]:
        return self(_for_each_example(operands, size), **params)

    def jvp(
        self, operands: _Operands, tangents: _Operands, *, dtype: np.dtype, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        out, normalizers = self(operands, dtype=accumulation_dtype(dtype), **params)
        residuals = _Residuals(*operands, saved=lax.stop_gradient([out, normalizers]))
        tangent = _tangent(Linearized(residuals, tangents.inputs), dtype=dtype, **params)
        return [out.astype(dtype), normalizers], tangent

    def transpose(
        self, operands: _Operands, cotangent: Array, _: Array, *, caller: Caller, **params: Any
    ) -> Transposed:
        """It is linear in the values."""
        inputs, entries = operands

        def attend(value: Array) -> Array:
            return _composed(dataclasses.replace(inputs, value=value), entries, **params)

        yield inputs.value, jax.linear_transpose(attend, aval_of(inputs.value))(cotangent)[0]


class _Tangent(Tangent[_Residuals, Inputs]):
    name = "jaxops_attention_tangent"

    def dtype(self, operands: _TangentOperands) -> np.dtype:
        return operands.residuals.inputs.value.dtype

    def results(self, operands: _TangentOperands, **params: Any) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct(operands.residuals.inputs.out_shape, params["dtype"])]

    def plain(self, operands: _TangentOperands, **params: Any) -> list[Array]:
        (inputs, entries, _), tangents = operands
        attend = functools.partial(_composed, entries=entries, **params)
        return [push_forward(attend, inputs, tangents)]

    def batch(self, operands: _TangentOperands, /, size: int, **params: Any) -> list[Array]:
        return self(_for_each_example(operands, size), **params)


class _Backward(Backward[_Residuals, Inputs]):
    name = "jaxops_attention_backward"
    binds_primitives = True

    def dtype(self, operands: _BackwardOperands) -> np.dtype:
        return operands.residuals.inputs.value.dtype

    def plain(self, operands: _BackwardOperands, *, wanted: Inputs, **params: Any) -> list[Array]:
        (inputs, entries, _), (cotangent,) = operands
        _, pull_back = jax.vjp(functools.partial(_composed, entries=entries, **params), inputs)
        return only_wanted(pull_back(cotangent)[0], wanted)

    def compute(self, operands: _BackwardOperands, *, native: bool, **params: Any) -> list[Array]:
        (inputs, entries, saved), (cotangent,) = operands
        if not (native and ffi.fits(inputs, entries) and params["dtype"] == inputs.value.dtype):
            return self.plain(operands, **params)
        if inputs.infinity_takes_all:
            out, normalizers = saved
            saved = [out, composed.with_finite_totals(normalizers)]
        arrays = ffi.backward(inputs, entries, saved, cotangent, params["scale"], params["inner"])
        return only_wanted(jax.tree.unflatten(jax.tree.structure(inputs), arrays), params["wanted"])

    def specs(
        self, operands: _BackwardOperands, split: Split, *, wanted: Inputs, **params: Any
    ) -> tuple[_BackwardOperands, Inputs]:
        (inputs, entries, saved), cotangents = operands
        residuals = _Residuals(*_specs(inputs, entries, split), _node_specs(saved, split))
        return Linearized(residuals, _node_specs(cotangents, split)), _input_specs(wanted, split)

    def batch(self, operands: _BackwardOperands, /, size: int, **params: Any) -> list[Array]:
        return super().batch(_for_each_example(operands, size), size, **params)


_forward = _Forward()
_tangent = _Tangent()
_backward = _Backward(_tangent)
