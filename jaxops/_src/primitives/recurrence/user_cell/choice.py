"""Where a user's cell has no kernel."""

from jaxops._src.core import native
from jaxops._src.primitives.recurrence.layer import Cell, Layer, Options
from jaxops._src.primitives.recurrence.padding import aligned

_UNITS_OF_A_BLOCK = 32  # as in src/recurrence/cuda/plan.h


def why_none_on(platform: str, layer: Layer, options: Options) -> str | None:
    if isinstance(cell := options.cell, Cell):
        return None
    sums = "the cell sums over its units, with the operation reduce_sum"
    if platform != "cuda":
        return f"users' cells have kernels only for CUDA{f', and {sums}' * cell.has_sums}"
    if not cell.has_sums:
        return None
    itemsize = layer.x.dtype.itemsize
    most = 0 if itemsize > 4 else (1024 if cell.gates <= 4 else 512) // itemsize
    most = min(most, native.most_cluster_blocks() * _UNITS_OF_A_BLOCK)
    if aligned(layer.hidden) > most:
        return (
            f"{sums}. They must fit one cluster, which holds {most} in {layer.x.dtype} on this GPU"
        )
    return None
