"""Where a user's cell has no kernel."""

from jaxops._src.core import native
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell
from jaxops._src.primitives.recurrence.padding import aligned

_UNITS_OF_A_BLOCK = 32  # as in src/recurrence/cuda/plan.h


def why_none_on(platform: str, cell: Cell, hidden: int) -> str | None:
    has_sums = derivative.has_sums(cell)
    sums = "the cell sums over its units, with the operation reduce_sum"
    if platform != "cuda":
        return "users' cells have kernels only for CUDA" + (f", and {sums}" if has_sums else "")
    if not has_sums:
        return None
    itemsize = cell.dtype.itemsize
    most = 0 if itemsize > 4 else (1024 if cell.gates <= 4 else 512) // itemsize
    most = min(most, native.most_cluster_blocks() * _UNITS_OF_A_BLOCK)
    if aligned(hidden) > most:
        return f"{sums}. They must fit one cluster, which holds {most} in {cell.dtype} on this GPU"
    return None
