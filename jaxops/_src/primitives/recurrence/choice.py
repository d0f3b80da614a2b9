"""Which layers the native kernels do not serve, or should leave to XLA."""

import math
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core import native
from jaxops._src.core.dtypes import INT32_MAX, NATIVE_DTYPES
from jaxops._src.primitives.batching import leading_shape
from jaxops._src.primitives.recurrence.ffi import allows_tf32
from jaxops._src.primitives.recurrence.layer import Cell, Layer, Options, Path
from jaxops._src.primitives.recurrence.padding import aligned


def plan_on_gpu(
    cell: Cell,
    dtype: DTypeLike,
    batch: int,
    hidden: int,
    *,
    backward: bool = False,
    tf32: bool = True,
    models: int = 1,
    directions: int = 1,
    **gpu: Any,
) -> Any:
    """For tests and benchmarks: the kernels' layout on the first GPU, or on one that `gpu`
    describes. See src/ffi/cuda_probes.cc."""
    assert native.cuda.module is not None, native.cuda.problem
    code, sizes = NATIVE_DTYPES.index(np.dtype(dtype)), (models, batch, directions, aligned(hidden))
    return native.cuda.module.probes.recurrence_plan(int(cell), backward, code, tf32, *sizes, **gpu)


def path_on_gpu(*sizes: Any, **options: Any) -> Path:
    return Path(plan_on_gpu(*sizes, **options).path)


def _sequences(layer: Layer) -> int:
    return math.prod(leading_shape(layer, layer.x.ndim - 3)) * layer.state[0].shape[-2]


def why_no_kernel(layer: Layer, options: Options) -> str | None:
    is_algorithm = not isinstance(options.precision, tuple)
    if is_algorithm and (layer.x.dtype != np.float32 or allows_tf32(options.precision) is None):
        return f"there are no native kernels for {layer.x.dtype} with precision {options.precision}"
    rows = _sequences(layer) * layer.x.shape[options.time_axis - 3] * layer.w_hh.shape[-4]
    if isinstance(rows, int) and rows > INT32_MAX:
        return f"time x batch x directions is {rows}, and the kernels count to {INT32_MAX}"
    return None


def is_slower(layer: Layer) -> bool:
    """Whether a step is a product so large that XLA's matrix library does it sooner.

    The kernels pass over the weights for every 8 sequences. The limits are from an H100.
    """
    directions, _, hidden, gates = layer.w_hh.shape[-4:]
    if not isinstance(sequences := _sequences(layer), int):
        return False
    weight_bytes = gates * hidden * hidden * layer.x.dtype.itemsize
    # Below 32 sequences, reading the weights from memory is what costs.
    work = directions * max(sequences, 32) * weight_bytes
    if layer.x.dtype == np.float64:  # The kernels use no tensor cores for it.
        return work > 6e8
    # Off the chip, the square weights that stand for a projection are more to read than the two.
    if layer.w_hr is not None and weight_bytes > 36e6:
        return True
    # In narrower layers, XLA's separate passes for the cell cost more than its product saves.
    return hidden > 640 and work > 2.5e9


def is_slower_on_cpu(layer: Layer) -> bool:
    """Whether wide weights are used too seldom to pay for packing them."""
    uses, hidden = math.prod(layer.x.shape[:-1]), layer.w_hh.shape[-2]
    return isinstance(uses, int) and hidden > 256 and uses < hidden // 8
