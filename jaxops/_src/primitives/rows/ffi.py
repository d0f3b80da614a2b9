"""The row primitives as custom calls. They take flat entries; the other end is src/ffi/rows.h.

Workspace sizes are formulas, so that they work for symbolic shapes. An exported program keeps the
size it was given, so later kernels have to make do with what these formulas grant.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype, index_dtype
from jaxops._src.primitives.rows.entries import Addressing, Operation, Side
from jaxops._src.primitives.rows.flatten import FlatEntries, FlatSide
from jaxops._src.primitives.rows.terms import Term

_SLACK = 4096  # for rounding each piece up to the alignment


def _index(side: Side) -> Array | None:
    return side.index[0] if side.index else None


def _size(size: int) -> Array:
    """Passes a size that may be symbolic, as the shape of an empty array."""
    return jnp.zeros((size, 0), np.int32)


def _attributes(side: Side) -> dict[str, Any]:
    return {
        "addressing": np.int32(side.addressing),
        "skips": side.skip is not None,
        "skip": np.int64(side.skip or 0),
        "wrap": side.wrap,
    }


def _compact(shape: tuple[int, ...]) -> tuple[int, ...]:
    """On a CPU, XLA may copy an array just to place its axes of size 1. So those are left out."""
    examples, outer, rows, heads, width = shape
    is_matrix = (examples, outer, heads) == (1, 1, 1)
    return (rows, width) if is_matrix and custom_call.is_for_cpu() else shape


def _workspace(size: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((size,), np.uint8)


def _sort_bytes(entries: int, *rows: int, lists: int = 4) -> int:
    """Keys and payloads, twice each, and CUB's counters: under a byte a key, and its histograms."""
    return entries * (lists * index_dtype(entries, *rows).itemsize + 1) + 32768 + _SLACK


def _tile_bytes(steps: int, bytes_per_edge: int) -> int:
    """Room for tiles of 512 steps, and in small calls for the smaller ones that fill a GPU."""
    spare = jax.core.min_dim(steps // 32 * bytes_per_edge, 4 << 20)
    return steps // 512 * bytes_per_edge + spare + _SLACK


def _map_workspace(
    entries: FlatEntries, dtype: np.dtype, operation: Operation, keep_winners: bool
) -> int:
    source, target, edge = entries.source, entries.target, 24
    by_offsets = source.side.addressing is Addressing.OFFSETS
    if target.side.addressing is Addressing.POSITION or operation is Operation.OVERWRITE:
        return _tile_bytes(entries.count + source.rows, edge) if by_offsets else 0
    _, outer, _, heads, width = target.shape
    # Two partial rows at each edge: an element is a value, its share of flags, and its winner.
    element = accumulation_dtype(dtype).itemsize + 2 + 4 * keep_winners
    steps = entries.count + (0 if operation is Operation.ADD_TO else target.rows)
    size = _tile_bytes(steps, edge + 2 * outer * heads * width * element)
    if target.side.addressing is Addressing.INDICES or target.side.wrap:
        is_sorted = target.side.addressing is Addressing.SORTED_INDICES
        lists = (2 if is_sorted else 4) + by_offsets
        size += _sort_bytes(entries.count, source.rows, target.rows, lists=lists)
    return size


def _check_blocks(entries: FlatEntries, operation: Operation) -> None:
    """A block of src/rows/cuda/plan.cu takes up to 2,048 steps, and shares itself among heads and
    outer slices, except in two cases. Only those can outgrow a CUDA grid and still fit in memory.
    """
    (_, outer, _, heads, width), weights = entries.target.shape, entries.weights
    visits_rows = operation not in (Operation.ADD_TO, Operation.OVERWRITE)
    visits_rows &= entries.target.side.addressing is not Addressing.POSITION
    steps = entries.count + (entries.target.rows if visits_rows else 0)
    if not all(isinstance(size, int) for size in (outer, heads, width, steps)):
        return
    have_own_weights = weights is not None and weights.shape[0] * heads > 1
    are_scalars = heads * width == 1 and steps >= 256
    blocks = outer * heads * -(-steps // 2048)
    if (have_own_weights or are_scalars) and blocks > INT32_MAX:
        raise custom_call.refusal(
            f"{outer * heads} heads and batch slices need {blocks} blocks, and the native kernels "
            f"have at most {INT32_MAX}. Split the call, or pass implementation='xla'"
        )


def map_rows(
    x: Array,
    entries: FlatEntries,
    base: Array | None,
    *,
    operation: Operation,
    strict: bool,
    keep_winners: bool,
) -> tuple[Array, Array | None]:
    _check_blocks(entries, operation)
    source, target = entries.source.side, entries.target.side
    shape = entries.target.shape
    base = None if base is None else base.reshape(_compact(shape))
    operands = [
        x.reshape(_compact(x.shape)),
        *(_index(source), source.divisors, source.winners),
        *(_index(target), target.divisors, target.winners),
        *(entries.weights, entries.fill, base),
    ]
    results = [
        ShapeDtypeStruct(_compact(shape), x.dtype),
        ShapeDtypeStruct(shape, np.int32) if keep_winners else None,
        _workspace(_map_workspace(entries, x.dtype, operation, keep_winners)),
    ]
    out, winners, _ = custom_call.ffi_call(
        "jaxops_rows_map",
        operands,
        results,
        {} if base is None else {9: 0},
        source=_attributes(source),
        target=_attributes(target),
        operation=np.int32(operation),
        strict=strict,
    )
    return out.reshape(shape), winners


def dot_rows(x: Array, y: Array, entries: FlatEntries) -> Array:
    source, target = entries.source.side, entries.target.side
    _, outer, _, heads, _ = x.shape
    result = ShapeDtypeStruct((outer, entries.count, heads), accumulation_dtype(x.dtype))
    operands = [
        *(x.reshape(_compact(x.shape)), _index(source), source.divisors),
        *(y.reshape(_compact(y.shape)), _index(target), target.divisors),
    ]
    sides: dict[str, Any] = {"source": _attributes(source), "target": _attributes(target)}
    return custom_call.ffi_call("jaxops_rows_dot", operands, [result], **sides)[0]


def describe_duplicates(side: FlatSide, count: int, dtype: np.dtype) -> Array:
    results = [ShapeDtypeStruct((count,), dtype), _workspace(_sort_bytes(count, side.rows))]
    operands, attributes = [_index(side.side), _size(side.rows)], _attributes(side.side)
    return custom_call.ffi_call("jaxops_rows_duplicates", operands, results, side=attributes)[0]


def step_rows(
    term: Term,
    settings: Array,
    arrays: Sequence[Array | None],
    noise_origin: Array | None,
    rule: int,
) -> list[Array]:
    """`arrays` are the table, the means and the squares, which it updates in place."""
    count, width, wide = term.ids.size, term.values.shape[1], settings.dtype.itemsize
    # A scale for each entry, and a partial sum for each 32, each 32^2, and so on.
    size = _sort_bytes(count, lists=5) + count * wide + count // 31 * width * wide + _SLACK
    operands = [
        term.values,
        term.ids,
        term.sources,
        term.offsets,
        term.weights,
        term.divisors,
        settings,
        *arrays,
        noise_origin,
    ]
    results, aliases = (
        [*arrays, _workspace(size)],
        {7 + i: i for i, a in enumerate(arrays) if a is not None},
    )
    return custom_call.ffi_call(
        "jaxops_rows_step", operands, results, aliases, rule=np.int32(rule)
    )[:3]


def sum_counts(counts: Array, entries: int) -> Array:
    """For one example."""
    rows = counts.shape[-1]
    results = [
        ShapeDtypeStruct((*counts.shape[:-1], rows + 1), index_dtype(entries)),
        _workspace(rows // 8 + _SLACK),  # CUB keeps up to 40 bytes for each tile of 768 or more
    ]
    return custom_call.ffi_call("jaxops_rows_offsets", [counts, _size(entries)], results)[0]
