"""The two primitives that are closed under differentiation.

    map(x, w)[t] = sum of w[e] * x[source[e]] over the entries e with target[e] = t
    dot(x, y)[e] = <x[source[e]], y[target[e]]>

Both are partial derivatives of one trilinear form, sum_e w[e] * <x[source[e]], y[target[e]]>. So
transposing either, in any argument, gives map, map with its sides swapped, or dot.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller, Primitive, aval_of, shape_of
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.batching import over_leading_axes
from jaxops._src.primitives.rows import ffi, xla_form
from jaxops._src.primitives.rows.entries import (
    Addressing,
    DotOperands,
    Entries,
    MapOperands,
    Operation,
    Side,
)
from jaxops._src.primitives.rows.flatten import Batch, Shape, count_entries, flatten
from jaxops._src.primitives.rows.map_base import RowMap, cover_batch
from jaxops._src.primitives.rows.meshes import explicit


def sum_rows(
    x: Array,
    entries: Entries,
    shape: Shape,
    caller: Caller,
    *,
    fill: Array | None = None,
    strict: bool = False,
) -> Array:
    """A new array of `shape`, in which each row is the sum of its entries."""
    operands = MapOperands(x, entries, fill=fill)
    return map_rows(operands, caller=caller, shape=shape, operation=Operation.SUM, strict=strict)[0]


def _update(operation: Operation, base: Array, x: Array, entries: Entries, caller: Caller) -> Array:
    operands = MapOperands(x, entries, base)
    return map_rows(operands, caller=caller, shape=base.shape, operation=operation, strict=False)[0]


def add_rows(base: Array, x: Array, entries: Entries, caller: Caller) -> Array:
    """`base` plus the entries, whose targets are addressed by ids."""
    return _update(Operation.ADD_TO, base, x, entries, caller)


def overwrite_rows(base: Array, x: Array, entries: Entries, caller: Caller) -> Array:
    """`base` with rows replaced. No two entries that are present may have the same target."""
    return _update(Operation.OVERWRITE, base, x, entries, caller)


def _clear_targets(base: Array, entries: Entries, caller: Caller) -> Array:
    """`base` with zeros where `overwrite_rows` writes, all read from one row."""
    ids = entries.target.index[0]
    zeros = jnp.zeros((1,) * ids.ndim + base.shape[-2:], base.dtype)
    first_row = Side(Addressing.INDICES, (jnp.zeros_like(ids, np.int32),))
    return overwrite_rows(base, zeros, entries._replace(source=first_row), caller)


def dot_rows(x: Array, y: Array, entries: Entries, caller: Caller) -> Array:
    """[*batch, entries, heads], in the accumulation dtype. An absent entry gives 0."""
    return _dot(DotOperands(x, y, entries._replace(weights=None)), caller=caller)[0]


def _total(terms: list[Array]) -> Array:
    return functools.reduce(operator.add, terms)


class _Map(RowMap):
    name = "jaxops_map_rows"

    def jvp(
        self, operands: MapOperands, tangents: MapOperands, **params: Any
    ) -> tuple[list[Array], list[Array]]:
        x, entries, _, _ = operands
        caller, shape, operation = params["caller"], params["shape"], params["operation"]
        terms = []
        if tangents.base is not None and tangents.x is not None:
            terms.append(_update(operation, tangents.base, tangents.x, entries, caller))
        elif tangents.base is not None:
            overwrites = operation is Operation.OVERWRITE
            terms.append(
                _clear_targets(tangents.base, entries, caller) if overwrites else tangents.base
            )
        elif tangents.x is not None:
            terms.append(sum_rows(tangents.x, entries, shape, caller))
        if (weights := tangents.entries.weights) is not None:
            terms.append(sum_rows(x, entries._replace(weights=weights), shape, caller))
        return self(operands, **params), [_total(terms)] if terms else []

    def transpose(
        self, operands: MapOperands, cotangent: Array, *, caller: Caller, **params: Any
    ) -> Iterator[tuple[Any, Array]]:
        x, entries, base, _ = operands
        if ad.is_undefined_primal(base):
            overwrites = params["operation"] is Operation.OVERWRITE
            yield base, _clear_targets(cotangent, entries, caller) if overwrites else cotangent
        if ad.is_undefined_primal(x):
            yield x, sum_rows(cotangent, entries.transposed(), shape_of(x), caller)
        if ad.is_undefined_primal(entries.weights):
            products = dot_rows(x, cotangent, entries, caller)
            shared = [axis for axis, size in enumerate(shape_of(entries.weights)) if size == 1]
            yield (
                entries.weights,
                products.sum(shared, keepdims=True).astype(aval_of(entries.weights).dtype),
            )


class _Dot(Primitive):
    """Its result is [*batch, entries, heads], with every batch axis at its full size."""

    name = "jaxops_dot_rows"

    def results(self, operands: DotOperands) -> list[jax.ShapeDtypeStruct]:
        x, y, entries = operands
        batch = Batch(entries, x.shape, y.shape)
        shape = (*batch.shape, count_entries(entries, x.shape, y.shape), x.shape[-2])
        return [jax.ShapeDtypeStruct(shape, accumulation_dtype(x.dtype))]

    def dtype(self, operands: DotOperands) -> np.dtype:
        return operands.x.dtype

    def settled(self, operands: DotOperands) -> DotOperands:
        x, y, entries = operands
        sides = entries._replace(source=entries.source.reading(x), target=entries.target.reading(y))
        return DotOperands(x, y, sides)

    def compute(self, operands: DotOperands, *, native: bool) -> list[Array]:
        x, y, entries = operands
        batch = Batch(entries, x.shape, y.shape)
        flat = flatten(entries, x.shape, y.shape, batch)
        # With nothing to sum it is two gathers, which XLA fuses with whatever uses their product.
        is_product = x.shape[-1] == 1 and x.shape[-2] != 1
        native = native and not is_product and 0 not in (x.size, y.size, flat.count)
        form = ffi if native else xla_form
        products = form.dot_rows(x.reshape(flat.source.shape), y.reshape(flat.target.shape), flat)
        return [batch.unflatten_weights(products, flat.example_entries)]

    def on_shards(self, operands: DotOperands, split: Split, *, caller: Caller) -> OnShards:
        run = functools.partial(self, caller=caller)
        return explicit.dot_on_shards(run, operands, split, self.results(operands)[0].shape)

    def compute_partitioned(self, operands: DotOperands) -> list[Array]:
        x, y, entries = operands
        compute = functools.partial(self.compute, native=False)
        return over_leading_axes(compute, operands, Batch(entries, x.shape, y.shape).split)

    def batch(self, operands: DotOperands, size: int, *, caller: Caller) -> list[Array]:
        x, y, entries = operands
        x, y = cover_batch(x, entries.source, size), cover_batch(y, entries.target, size)
        return [dot_rows(x, y, entries, caller)]

    def jvp(
        self, operands: DotOperands, tangents: DotOperands, *, caller: Caller
    ) -> tuple[list[Array], list[Array]]:
        x, y, entries = operands
        pairs = [
            (a, b) for a, b in ((tangents.x, y), (x, tangents.y)) if a is not None and b is not None
        ]
        terms = [dot_rows(a, b, entries, caller) for a, b in pairs]
        return self(operands, caller=caller), [_total(terms)] if terms else []

    def transpose(
        self, operands: DotOperands, cotangent: Array, *, caller: Caller
    ) -> Iterator[tuple[Any, Array]]:
        x, y, entries = operands
        entries = entries._replace(weights=cotangent)
        if ad.is_undefined_primal(x):
            yield x, sum_rows(y, entries.transposed(), shape_of(x), caller)
        else:
            yield y, sum_rows(x, entries, shape_of(y), caller)


map_rows, _dot = _Map(), _Dot()
