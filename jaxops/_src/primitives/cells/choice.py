"""Where a user's cell has no kernel."""

from jaxops._src.core import native
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell
from jaxops._src.primitives.recurrence.padding import aligned

# As in src/recurrence/cuda/plan.h.
_UNITS_OF_A_BLOCK = 32
_FEWEST_UNITS = 16
# The GPUs that have such clusters also have 227 KiB of shared memory for a block.
_CLUSTER_OF_LARGE_GPU = 16
_WEIGHT_BYTES_OF_A_BLOCK = 192 * 1024


def why_none_on(platform: str, cell: Cell, hidden: int) -> str | None:
    has_sums = derivative.has_sums(cell)
    sums = "the cell sums over its units, with the operation reduce_sum"
    if platform != "cuda":
        return "users' cells have kernels only for CUDA" + (f", and {sums}" if has_sums else "")
    if not has_sums:
        return None
    if aligned(hidden) > (most := max(most_units_in_cluster(cell), _most_units_on_grid(cell))):
        return f"{sums}. They must stay on chip, and this GPU holds {most} in {cell.dtype}"
    return None


def most_units_in_cluster(cell: Cell) -> int:
    itemsize = cell.dtype.itemsize
    most = 0 if itemsize > 4 else (1024 if cell.gates <= 4 else 512) // itemsize
    return min(most, native.most_cluster_blocks() * _UNITS_OF_A_BLOCK)


def _most_units_on_grid(cell: Cell) -> int:
    """With a block for every 16 units. No path is left to fall back on, so it must surely fit."""
    if cell.dtype.itemsize > 4 or native.most_cluster_blocks() < _CLUSTER_OF_LARGE_GPU:
        return 0
    by_weights = _WEIGHT_BYTES_OF_A_BLOCK // (_FEWEST_UNITS * cell.gates * cell.dtype.itemsize)
    return min(by_weights // _FEWEST_UNITS, native.fewest_multiprocessors()) * _FEWEST_UNITS
