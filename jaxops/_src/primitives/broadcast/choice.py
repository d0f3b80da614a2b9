"""Which gradients the native kernel does not serve, or should leave to XLA."""

import itertools
import math
from typing import Any, NamedTuple

import jax

from jaxops._src.primitives.broadcast.ffi import MAX_AXES
from jaxops._src.primitives.broadcast.operands import BackwardOperands, Pair, full_shape


class _Axis(NamedTuple):
    size: Any
    is_summed: tuple[bool, ...]  # by each gradient


def _merged_axes(operands: BackwardOperands, wanted: Pair) -> list[_Axis]:
    """As the kernel sees them: neighbours along which the same arrays are broadcast are one."""
    shape, arrays = full_shape(operands, wanted), jax.tree.leaves((wanted, operands))
    groups = itertools.groupby(
        (axis for axis, size in enumerate(shape) if size != 1),
        lambda axis: tuple(array.shape[axis] == 1 for array in arrays),
    )
    return [
        _Axis(math.prod(shape[axis] for axis in axes), is_broadcast[: len(jax.tree.leaves(wanted))])
        for is_broadcast, axes in groups
    ]


def why_no_kernel(operands: BackwardOperands, wanted: Pair) -> str | None:
    if (count := len(_merged_axes(operands, wanted))) > MAX_AXES:
        return f"the broadcast alternates over {count} axes, and the kernel counts to {MAX_AXES}"
    return None


def _is_slower_on_gpu(operands: BackwardOperands, wanted: Pair) -> bool:
    """Inside an expression, where XLA would fuse the cotangent's arithmetic into its reductions.

    That outweighs all but XLA's slow sums down many short rows. The limits are from an H100.
    """
    axes = _merged_axes(operands, wanted)
    if len(axes) < 2 or not all(isinstance(axis.size, int) for axis in axes):
        return True
    rows, columns = axes[-2:]
    is_one_sided = len({axis.is_summed for axis in axes}) == 2 and not any(columns.is_summed)
    is_long = rows.is_summed.count(True) == 1 and rows.size >= 1024
    is_awkward = 2 < columns.size < 64 and columns.size % 4 != 0
    is_large = math.prod(axis.size for axis in axes) >= 1 << 23
    return not (is_one_sided and is_long and is_awkward and is_large)


def _is_slower_on_cpu(operands: BackwardOperands, wanted: Pair) -> bool:
    """The kernel wins on large sums, unless XLA has only float32 or float64 numbers to add up."""
    axes = _merged_axes(operands, wanted)
    terms = math.prod(axis.size for axis in axes)
    is_large = isinstance(terms, int) and terms >= 1 << 16
    only_adds = not jax.tree.leaves(operands.residuals) and operands.linear[0].dtype.itemsize > 2
    return only_adds or not is_large or not any(any(axis.is_summed) for axis in axes)


def why_slower(operands: BackwardOperands, wanted: Pair, platform: str) -> str | None:
    if platform == "cpu":
        wins = "on sums of 65,536 terms or more, unless they only add float32 or float64 numbers"
    else:
        wins = (
            "from 2^23 elements, in 1,024 or more rows whose length is 3 to 63 and no multiple of 4"
        )
    is_slower = (_is_slower_on_cpu if platform == "cpu" else _is_slower_on_gpu)(operands, wanted)
    return f"the kernel wins only {wins}" if is_slower else None
