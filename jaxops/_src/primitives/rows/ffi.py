"""The row primitives as custom calls. They take flat entries; the other end is src/ffi/rows.h.

Workspace sizes are formulas, so that they work for symbolic shapes. An exported program keeps the
size it was given, so later kernels have to make do with what these formulas grant.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core import custom_call
from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype, index_dtype
from jaxops._src.primitives.rows.entries import Addressing, Operation, Side
from jaxops._src.primitives.rows.flatten import FlatEntries, FlatSide, by_ids
from jaxops._src.primitives.rows.terms import Term

_SLACK = 4096  # for rounding each piece up to the alignment
SORT_SCOPE = "jaxops_sort"


def _call(target: str, /, *arguments: Any, sorts: bool, **attributes: Any) -> list[Any]:
    """A call that sorts is named so, for profilers and for `explain`."""
    with jax.named_scope(SORT_SCOPE) if sorts else contextlib.nullcontext():
        return custom_call.ffi_call(target, *arguments, **attributes)


def _index(side: Side) -> Array | None:
    return side.index[0] if side.index else None


def _size(size: int) -> Array:
    """Passes a size that may be symbolic, as the shape of an empty array."""
    return jnp.zeros((size, 0), np.int32)


def _attributes(side: Side, is_in_order: bool = False) -> dict[str, Any]:
    return {
        "addressing": np.int32(side.addressing),
        "skips": side.skip is not None,
        "skip": np.int64(side.skip or 0),
        "wrap": side.wrap and not is_in_order,
    }


def _compact(shape: tuple[int, ...]) -> tuple[int, ...]:
    """On a CPU, XLA may copy an array just to place its axes of size 1. So those are left out."""
    examples, outer, rows, heads, width = shape
    is_matrix = (examples, outer, heads) == (1, 1, 1)
    return (rows, width) if is_matrix and custom_call.is_for_cpu() else shape


def workspace(size: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((size,), np.uint8)


def _sort_bytes(entries: int, *rows: int, lists: int = 4) -> int:
    """Keys and payloads, twice each, and CUB's counters: under a byte a key, and its histograms."""
    return entries * (lists * index_dtype(entries, *rows).itemsize + 1) + 32768 + _SLACK


def tile_bytes(steps: int, bytes_per_edge: int) -> int:
    """Room for tiles of 512 steps, and in small calls for the smaller ones that fill a GPU."""
    spare = jax.core.min_dim(steps // 32 * bytes_per_edge, 4 << 20)
    return steps // 512 * bytes_per_edge + spare + _SLACK


def _map_workspace(
    entries: FlatEntries, dtype: np.dtype, operation: Operation, keep_winners: bool
) -> int:
    source, target, edge = entries.source, entries.target, 24
    by_offsets = source.side.addressing is Addressing.OFFSETS
    if target.side.addressing is Addressing.POSITION or operation is Operation.OVERWRITE:
        return tile_bytes(entries.count + source.rows, edge) if by_offsets else 0
    _, outer, _, heads, width = target.shape
    # Two partial rows at each edge: an element is a value, its share of flags, and its winner.
    element = accumulation_dtype(dtype).itemsize + 2 + 4 * keep_winners
    skips_rows = operation is Operation.ADD_TO and target.side.has_ids
    steps = entries.count + (0 if skips_rows else target.rows)
    size = tile_bytes(steps, edge + 2 * outer * heads * width * element)
    if target.side.order is None and (
        target.side.addressing is Addressing.INDICES or target.side.wrap
    ):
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


def _weights(entries: FlatEntries, dtype: np.dtype) -> Array | None:
    """Those for each feature are as large as the entries' rows, so the kernels convert them."""
    weights, (*_, heads, width) = entries.weights, entries.target.shape
    if weights is None:
        return None
    sizes = (entries.count, entries.source.rows, entries.target.rows)
    is_huge = any(isinstance(size, int) and size >= INT32_MAX for size in sizes)
    is_by_feature = width == 1 and isinstance(heads, int) and heads > 1 and not is_huge
    if is_by_feature and entries.target.side.addressing is Addressing.OFFSETS:
        return weights
    return weights.astype(accumulation_dtype(dtype))


def _needs_source_ids(entries: FlatEntries) -> bool:
    """A GPU reads sources by offsets only where it sorts the targets, and in a plain repeat."""
    source, target = entries.source.side, entries.target.side
    if source.addressing is not Addressing.OFFSETS or not custom_call.is_for_gpu():
        return False
    is_scaled = entries.weights is not None or source.divisors is not None
    is_plain_repeat = target.addressing is Addressing.POSITION and not is_scaled
    return not (is_plain_repeat or target.addressing is Addressing.INDICES)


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
    if _needs_source_ids(entries):
        entries = dataclasses.replace(entries, source=by_ids(entries.source, entries))
    source, target = entries.source.side, entries.target.side
    shape, order = entries.target.shape, None if operation is Operation.OVERWRITE else target.order
    base = None if base is None else base.reshape(_compact(shape))
    operands = [
        x.reshape(_compact(x.shape)),
        *(_index(source), source.divisors, source.winners),
        *(_index(target), target.divisors, target.winners),
        *(_weights(entries, x.dtype), entries.fill, base, order),
    ]
    results = [
        ShapeDtypeStruct(_compact(shape), x.dtype),
        ShapeDtypeStruct(shape, np.int32) if keep_winners else None,
        workspace(_map_workspace(entries, x.dtype, operation, keep_winners)),
    ]
    out, winners, _ = _call(
        "jaxops_rows_map",
        operands,
        results,
        {} if base is None else {9: 0},
        sorts=target.addressing is Addressing.INDICES and operation is not Operation.OVERWRITE,
        source=_attributes(source),
        target=_attributes(target, order is not None),
        operation=np.int32(operation),
        strict=strict,
        **({"order_wraps": True} if order is not None and target.wrap else {}),
    )
    return out.reshape(shape), winners


def sum_atomically(
    x: Array, entries: FlatEntries, base: Array, is_done: Array | None = None
) -> Array:
    """Adds to `base`, which has the accumulation dtype, unless the scalar `is_done` is true.

    The ids are int32. There is one example or one outer slice, so those axes need no transpose.
    """
    source, target = entries.source, entries.target
    _, outer, _, heads, width = target.shape
    start = base.reshape(outer, target.rows, heads, width)
    operands = [
        x.reshape(outer, source.rows, heads, width),
        *(_index(source.side), _index(target.side), start),
        None if entries.weights is None else entries.weights.astype(base.dtype),
        is_done,
    ]
    (out,) = custom_call.ffi_call(
        "jaxops_rows_atomic_sum",
        operands,
        [ShapeDtypeStruct(start.shape, start.dtype)],
        {3: 0},
        sources_wrap=source.side.wrap,
        targets_wrap=target.side.wrap,
    )
    return out.reshape(base.shape)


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


def sort_ids(ids: Array, rows: int, *, wrap: bool) -> tuple[Array, Array]:
    """The sorted rows and their order, as in `SortArgs` of src/rows/contract.h."""
    listed = ShapeDtypeStruct(ids.shape, index_dtype(ids.size, rows))
    results = [listed, listed, workspace(_sort_bytes(ids.size, rows, lists=2))]
    with custom_call.shared():
        found = _call("jaxops_rows_sort", [ids, _size(rows)], results, sorts=True, wrap=wrap)
    return found[0], found[1]


def find_starts(sorted_ids: Array, rows: int) -> Array:
    result = ShapeDtypeStruct((rows + 1,), index_dtype(sorted_ids.size))
    with custom_call.shared():
        return custom_call.ffi_call("jaxops_rows_starts", [sorted_ids], [result])[0]


def describe_duplicates(side: FlatSide, count: int, dtype: np.dtype) -> Array:
    """If the side has an order, its ids are the sorted rows."""
    order = side.side.order
    scratch = workspace(_sort_bytes(count, side.rows)) if order is None else None
    results = [ShapeDtypeStruct((count,), dtype), scratch]
    operands, attributes = [_index(side.side), _size(side.rows), order], _attributes(side.side)
    sorts = side.side.addressing is Addressing.INDICES
    return _call("jaxops_rows_duplicates", operands, results, sorts=sorts, side=attributes)[0]


def step_rows(
    term: Term,
    settings: Array,
    arrays: Sequence[Array | None],
    rule: int,
    noise_origin: Array | None = None,
    decay: Array | None = None,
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
        decay,
    ]
    results, aliases = (
        [*arrays, workspace(size)],
        {7 + i: i for i, a in enumerate(arrays) if a is not None},
    )
    return _call("jaxops_rows_step", operands, results, aliases, sorts=True, rule=np.int32(rule))[
        :3
    ]


def sum_counts(counts: Array, entries: int) -> Array:
    """For one example."""
    rows = counts.shape[-1]
    results = [
        ShapeDtypeStruct((*counts.shape[:-1], rows + 1), index_dtype(entries)),
        workspace(rows // 8 + _SLACK),  # CUB keeps up to 40 bytes for each tile of 768 or more
    ]
    return custom_call.ffi_call("jaxops_rows_offsets", [counts, _size(entries)], results)[0]
