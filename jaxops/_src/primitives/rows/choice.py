"""Which maps to leave to XLA. The limits are from an AMD EPYC and an H200."""

import math

from jaxops._src.primitives.rows.entries import Addressing, MapOperands, Operation, Route
from jaxops._src.primitives.rows.flatten import Shape


def _is_slower_on_cpu(operands: MapOperands, shape: Shape, operation: Operation) -> bool:
    """On short rows, XLA's one loop is done before the kernels have arranged the entries."""
    x, entries, _, _ = operands
    source, target = entries.source, entries.target
    # XLA converts a whole array of half precision before it reads any row.
    if x.dtype.itemsize < 4 or not isinstance(size := math.prod(shape[-2:]), int):
        return False
    if target.addressing is Addressing.POSITION:
        return source.has_ids and size <= 16
    is_scatter = (
        target.addressing is Addressing.INDICES and source.addressing is Addressing.POSITION
    )
    return is_scatter and operation >= Operation.MAX and size <= 8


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
    # Atomics may only keep up with XLA's own, and then their gradient must not fall behind.
    if is_lookup and source.route is Route.ATOMICS:
        return "the gradient of a sum without a sort is faster fused into XLA's next kernel"
    return None
