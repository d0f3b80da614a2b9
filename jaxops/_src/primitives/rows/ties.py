"""Maxima and minima with JAX's derivative, which the entries that tie share equally.

    out[t]  = the extremum of base[t] and of x[source[e]], over the entries e with target[e] = t
    dout[t] = ((base[t] == out[t]) * dbase[t] + tied_sum(dx, x, out)[t]) / sharers[t]

    tied_sum(v, x, y)[t] = sum of (x[source[e]] == y[t]) * v[source[e]] over the same entries

All of it is element by element. `tied_sum` is linear in `v` and piecewise constant in the rest, and
its transpose is itself with the sides swapped. The kernels' other end is src/ffi/ties.h.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype, extreme_value
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.rows import ffi, ordering, xla_form
from jaxops._src.primitives.rows.entries import BY_POSITION, Entries, Side
from jaxops._src.primitives.rows.extremum import extremum_rows
from jaxops._src.primitives.rows.flatten import (
    Batch,
    Shape,
    count_entries,
    flatten,
)
from jaxops._src.primitives.rows.map_and_dot import sum_rows
from jaxops._src.primitives.rows.meshes.division import Division


def shared_extremum_rows(
    x: Array,
    entries: Entries,
    base: Array | None,
    shape: Shape,
    caller: Caller,
    *,
    is_min: bool,
    is_small: bool,
) -> Array:
    """Of floats. Without a base, it is the infinity that loses, which also takes a tie's share.

    If it `is_small`, a sort pays only for a derivative, so the value alone is XLA's scatter.
    """
    params = {"inner": caller, "shape": shape, "is_min": is_min, "is_small": is_small}
    return _extremum(_ExtremumOperands(x, entries, base), caller=caller, **params)[0]


class _ExtremumOperands(NamedTuple):
    x: Array
    entries: Entries
    base: Array | None


class _SumOperands(NamedTuple):
    values: Array  # like `x`, in the accumulation dtype
    x: Array
    y: Array  # like the result
    entries: Entries


def _with_own_ids(entries: Entries, batch: Shape) -> Entries:
    """For each example, since the kernels have no outer slices."""
    return jax.tree.map(lambda ids: jnp.broadcast_to(ids, (*batch, ids.shape[-1])), entries)


def _fits_kernels(x: Array, entries: Entries, shape: Shape) -> bool:
    examples = math.prod(Batch(entries, x.shape, shape).shape)
    counts = [examples * count_entries(entries, x.shape, shape)]
    counts += [math.prod(x.shape[:-2]), math.prod(shape[:-2])]
    are_countable = all(isinstance(count, int) and 0 < count < INT32_MAX for count in counts)
    return are_countable and entries.target.has_ids


def _matrix(array: Array) -> Array:
    return array.reshape(-1, math.prod(array.shape[-2:]))


def _call(
    target: str,
    x: Array,
    entries: Entries,
    shape: Shape,
    more: list[Array],
    dtypes: list[np.dtype],
    **attributes: bool,
) -> list[Array]:
    """Its results have `shape` and `dtypes`."""
    entries = _with_own_ids(entries, Batch(entries, x.shape, shape).shape)
    flat = ordering.for_walk(entries, x, shape)
    source, targets = flat.source.side, flat.target.side
    sources = source.index[0] if source.has_ids else None
    width = math.prod(shape[-2:])
    # A piece of the entries leaves a partial row, of a value and a count for each element.
    workspace = ffi.tile_bytes(flat.count, width * 2 * accumulation_dtype(x.dtype).itemsize)
    results = [ShapeDtypeStruct((flat.target.rows, width), dtype) for dtype in dtypes]
    *arrays, _ = custom_call.ffi_call(
        target,
        [_matrix(x), sources, *targets.index, targets.order, *more],
        [*results, ffi.workspace(workspace)],
        **attributes,
    )
    return [array.reshape(shape) for array in arrays]


def _rows_of(array: Array, side: Side, entries_shape: Shape, caller: Caller) -> Array:
    """Each entry's, or 0. XLA fuses its own gather with the arithmetic around it."""
    if not side.has_ids:
        return jnp.broadcast_to(array, entries_shape)
    fused = dataclasses.replace(caller, implementation="xla")
    return sum_rows(array, Entries(side, BY_POSITION), entries_shape, fused)


def _composed_sum(operands: _SumOperands, caller: Caller) -> Array:
    """`tied_sum`, from the other row primitives."""
    values, x, y, entries = operands
    source, target = entries.source, entries.target
    count = count_entries(entries, x.shape, y.shape)
    shape = (*Batch(entries, x.shape, y.shape).shape, count, *x.shape[-2:])
    # Computed again inside this comparison, they might not be rounded as the extremum's were.
    x, y = lax.optimization_barrier((x, y))
    ties = _rows_of(x, source, shape, caller) == _rows_of(y, target, shape, caller)
    terms = _rows_of(values, source, shape, caller)
    # XLA would turn a product with a mask into a choice, and lose the NaN of 0 * inf.
    terms = jnp.where(ties, terms, 0 * terms)
    if not target.has_ids and shape == y.shape:
        return terms
    return sum_rows(terms, Entries(BY_POSITION, target), y.shape, caller)


def _best(x: Array, entries: Entries, shape: Shape, caller: Caller, is_min: bool) -> Array:
    rank = len(shape) - 2 - entries.target.row_axes
    fill = jnp.full((1,) * rank, extreme_value(x.dtype, highest=is_min))
    return extremum_rows(x, entries, shape, caller, is_min=is_min, fill=fill)


def _by_one_scatter(x: Array, entries: Entries, base: Array, is_min: bool) -> Array:
    flat = flatten(entries, x.shape, base.shape, Batch(entries, x.shape, base.shape))
    x, flat_base = x.reshape(flat.source.shape), base.reshape(flat.target.shape)
    return xla_form.scatter_rows("min" if is_min else "max", flat_base, x, flat).reshape(base.shape)


def _division(split: Split, entries: Entries, source: Shape, target: Shape) -> Division:
    """Ties are counted over all of a row's entries, so only examples and columns are divided."""
    sizes = target[: len(target) - 2 - entries.target.row_axes]
    batch = map(split.dividing, split.batch[len(split.batch) - len(sizes) :], sizes)
    apart = dataclasses.replace(split, rows=(), entries=(), batch=tuple(batch))
    return Division(apart, entries, source, target)


class _Extremum(Primitive):
    """With `counts_ties` it also gives each element's sharers, and whether the base is one."""

    name = "jaxops_shared_extremum_rows"
    binds_primitives = True

    def results(
        self, operands: _ExtremumOperands, *, shape: Shape, counts_ties: bool = False, **_: object
    ) -> list[ShapeDtypeStruct]:
        dtypes = [operands.x.dtype, np.int32, np.bool_] if counts_ties else [operands.x.dtype]
        return [ShapeDtypeStruct(shape, dtype) for dtype in dtypes]

    def dtype(self, operands: _ExtremumOperands) -> np.dtype:
        return operands.x.dtype

    def why_slower(
        self, operands: _ExtremumOperands, platform: str, **params: object
    ) -> str | None:
        is_slower = params["is_small"] and not params.get("counts_ties")
        return "only its gradient would gain, and none is taken" if is_slower else None

    def settled(self, operands: _ExtremumOperands) -> _ExtremumOperands:
        return operands._replace(entries=operands.entries.reading(operands.x))

    def compute(
        self,
        operands: _ExtremumOperands,
        *,
        native: bool,
        inner: Caller,
        shape: Shape,
        is_min: bool,
        is_small: bool,
        counts_ties: bool = False,
    ) -> list[Array]:
        x, entries, base = operands
        loser = extreme_value(x.dtype, highest=is_min)
        if is_small and not counts_ties:
            base = jnp.full(shape, loser) if base is None else base
            return [_by_one_scatter(x, entries, base, is_min)]
        counts = None
        if counts_ties and native and _fits_kernels(x, entries, shape):
            dtypes = [x.dtype, np.dtype(np.int32)]
            best, counts = _call(
                "jaxops_ties_extremum", x, entries, shape, [], dtypes, is_min=is_min
            )
        else:
            best = _best(x, entries, shape, inner, is_min)
        out = best if base is None else (lax.min if is_min else lax.max)(base, best)
        if not counts_ties:
            return [out]

        if counts is None:
            counts = _composed_sum(
                _SumOperands(jnp.ones(x.shape, np.int32), x, best, entries), inner
            )
        # A NaN in the base ties with nothing, but keeps its derivative if no entry comes.
        is_untouched = (counts == 0) & (best == loser)
        has_base = (out == (loser if base is None else base)) | is_untouched
        sharers = jnp.where(best == out, counts, 0) + has_base.astype(np.int32)
        return [out, jnp.maximum(sharers, 1), has_base]

    def on_shards(
        self, operands: _ExtremumOperands, split: Split, *, shape: Shape, **params: Any
    ) -> OnShards:
        x, entries, base = operands
        division = _division(split, entries, x.shape, shape)
        result = division.target.array_spec()
        specs = division.source.array_spec(), division.specs(), None if base is None else result
        bind = functools.partial(self, shape=split.local_shape(shape, result), **params)
        results = [result] * len(self.results(operands, shape=shape, **params))
        return OnShards(bind, _ExtremumOperands._make(specs), results)

    def batch(
        self,
        operands: _ExtremumOperands,
        size: int,
        *,
        shape: Shape,
        caller: Caller,
        **params: object,
    ) -> list[Array]:
        x, entries, base = operands
        shape = (size, *shape)
        base = None if base is None else jnp.broadcast_to(base, shape)
        return self(_ExtremumOperands(x, entries, base), caller=caller, shape=shape, **params)

    def jvp(
        self,
        operands: _ExtremumOperands,
        tangents: _ExtremumOperands,
        *,
        caller: Caller,
        counts_ties: bool = False,
        **params: object,
    ) -> tuple[list[Array], list[Array]]:
        x, entries, _ = operands
        results = self(operands, caller=caller, counts_ties=True, **params)
        out, sharers, has_base = results
        wide = accumulation_dtype(out.dtype)
        terms = []
        if tangents.x is not None:
            tied = _SumOperands(tangents.x.astype(wide), x, out, entries)
            terms += _tied_sum(tied, caller=caller, inner=params["inner"])
        if tangents.base is not None:
            terms.append(tangents.base.astype(wide) * has_base.astype(wide))
        tangent = sum(terms[1:], terms[0]) / sharers.astype(wide)
        return results if counts_ties else [out], [tangent.astype(out.dtype)]


class _TiedSum(Primitive):
    name = "jaxops_tied_sum_rows"
    binds_primitives = True

    def results(self, operands: _SumOperands, **_: object) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct(operands.y.shape, operands.values.dtype)]

    def dtype(self, operands: _SumOperands) -> np.dtype:
        return operands.x.dtype

    def why_slower(self, operands: _SumOperands, platform: str, **_: object) -> str | None:
        is_lookup = not operands.entries.target.has_ids
        return "it adds nothing up, so XLA fuses it into its next kernel" if is_lookup else None

    def settled(self, operands: _SumOperands) -> _SumOperands:
        return operands._replace(entries=operands.entries.reading(operands.x))

    def compute(self, operands: _SumOperands, *, native: bool, inner: Caller) -> list[Array]:
        values, x, y, entries = operands
        if not (native and _fits_kernels(x, entries, y.shape)):
            return [_composed_sum(operands, inner)]
        more = [_matrix(y), _matrix(values), jnp.isfinite(values).all()]
        return _call("jaxops_ties_sum", x, entries, y.shape, more, [values.dtype])

    def on_shards(self, operands: _SumOperands, split: Split, **params: Any) -> OnShards:
        division = _division(split, operands.entries, operands.x.shape, operands.y.shape)
        source, target = division.source.array_spec(), division.target.array_spec()
        specs = _SumOperands._make((source, source, target, division.specs()))
        return OnShards(functools.partial(self, **params), specs, [target])

    def batch(self, operands: _SumOperands, size: int, **params: Caller) -> list[Array]:
        values, x, y, entries = operands
        values, x = jnp.broadcast_arrays(values, x)
        y = jnp.broadcast_to(y, (size, *y.shape[1:]))
        return self(_SumOperands(values, x, y, entries), **params)

    def jvp(
        self, operands: _SumOperands, tangents: _SumOperands, **params: Caller
    ) -> tuple[list[Array], list[Array]]:
        if tangents.values is None:
            return self(operands, **params), []
        return self(operands, **params), self(operands._replace(values=tangents.values), **params)

    def transpose(
        self, operands: _SumOperands, cotangent: Array, **params: Caller
    ) -> Iterator[tuple[Array, Array]]:
        values, x, y, entries = operands
        yield values, self(_SumOperands(cotangent, y, x, entries.transposed()), **params)[0]


_extremum = _Extremum()
_tied_sum = _TiedSum()
