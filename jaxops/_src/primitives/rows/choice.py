"""Which maps to leave to XLA. The limits are from an AMD EPYC and an H200."""

import math

from jaxops._src.primitives.rows.entries import Addressing, MapOperands, Operation
from jaxops._src.primitives.rows.flatten import Shape, count_entries

NARROW_SUM = 4  # as in src/rows/cpu/narrow.h


def _is_slower_on_cpu(operands: MapOperands, shape: Shape, operation: Operation) -> bool:
    """On short rows, XLA's one loop is done before the kernels have arranged the entries."""
    x, entries, _, _ = operands
    source, target = entries.source, entries.target
    size, rows = math.prod(shape[-2:]), math.prod(shape[-2 - target.row_axes : -2])
    count = count_entries(entries, x.shape, shape)
    # XLA converts a whole array of half precision before it reads any row.
    if x.dtype.itemsize < 4 or not all(isinstance(one, int) for one in (size, rows, count)):
        return False
    if target.addressing is Addressing.POSITION:
        return source.has_ids and size <= 16
    if target.addressing is not Addressing.INDICES or source.addressing is not Addressing.POSITION:
        return False
    if operation >= Operation.MAX:
        return size <= 8
    # The XLA form counts each row's terms, to block long sums. The kernels' sort costs more only
    # where XLA's arrays stay in the cache.
    is_cached = 2**15 <= count <= min(2**18, 64 * rows)
    return operation is not Operation.OVERWRITE and NARROW_SUM < size <= 8 and is_cached


def why_slower(
    operands: MapOperands, platform: str, shape: Shape, operation: Operation
) -> str | None:
    if platform == "cpu":
        is_slower = _is_slower_on_cpu(operands, shape, operation)
        return "on a CPU, XLA's one loop is faster for rows this short" if is_slower else None
    source, target = operands.entries.source, operands.entries.target
    is_lookup = target.addressing is Addressing.POSITION and source.has_ids
    if is_lookup and isinstance(size := math.prod(shape), int) and size <= 2**20:
        return "a lookup of up to 2^20 elements is faster fused into XLA's next kernel"
    return None
