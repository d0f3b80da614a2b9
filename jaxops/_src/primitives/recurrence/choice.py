"""Which layers the native kernels do not serve, or should leave to XLA."""

import math
from typing import Any, cast

import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core import native
from jaxops._src.core.dtypes import INT32_MAX, NATIVE_DTYPES
from jaxops._src.primitives.recurrence.ffi import allows_tf32
from jaxops._src.primitives.recurrence.layer import Cell, Layer, Options
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.primitives.recurrence.sweep import Path, Precision, Size

FEWEST_STEPS = 6  # for which a kernel pays on a GPU
# The most units whose weights an H100 keeps on chip, by an element's bytes and the gates.
_MOST_ON_CHIP = {
    2: (4224, 2304, 2112, 2112, 1792, 1280, 1152, 1024),
    4: (2304, 2112, 1536, 1152, 896, 640, 576, 512),
}


def sweep_to_plan(
    cell: Cell,
    dtype: DTypeLike,
    batch: int,
    hidden: int,
    backward: bool = False,
    tf32: bool = True,
    models: int = 1,
    directions: int = 1,
    path: Path = Path.AUTO,
    has_cuts: bool = False,
) -> Any:
    """For tests and benchmarks: a call as the probes of src/ffi/cuda_probes.cc take it."""
    assert native.cuda.module is not None, native.cuda.problem
    code, sizes = NATIVE_DTYPES.index(np.dtype(dtype)), (models, batch, directions, aligned(hidden))
    probes = native.cuda.module.probes
    return probes.sweep(int(cell), backward, code, tf32, *sizes, int(path), has_cuts)


def plan_on_gpu(*sizes: Any, gpu: Any = None, **options: Any) -> Any:
    """The kernels' layout on the first GPU, or on one that `gpu` describes."""
    sweep, module = sweep_to_plan(*sizes, **options), cast(Any, native.cuda.module)
    return module.probes.recurrence_plan(sweep, **gpu or {})


def path_on_gpu(*sizes: Any, **options: Any) -> Path:
    return Path(plan_on_gpu(*sizes, **options).path)


def why_no_kernel(size: Size, precision: Precision) -> str | None:
    is_algorithm = not isinstance(precision, tuple)
    if is_algorithm and (size.dtype != np.float32 or allows_tf32(precision) is None):
        return f"there are no native kernels for {size.dtype} with precision {precision}"
    rows = size.time * size.sequences * size.directions
    if isinstance(rows, int) and rows > INT32_MAX:
        return f"time x batch x directions is {rows}, and the kernels count to {INT32_MAX}"
    return None


def is_one_plain_step(layer: Layer, options: Options) -> bool:
    """Whether to bind no primitive, so that XLA fuses the step and its derivatives."""
    return layer.x.shape[options.time_axis] == 1 and layer.bounds.lengths is None


def why_slower(size: Size, precision: Precision, *, trains: bool) -> str | None:
    """On a GPU, by estimates in microseconds, which are fitted to an H100 and an H200."""
    time, sequences, hidden, gates, dtype, directions = size
    weight_bytes = gates * hidden * hidden * dtype.itemsize
    if dtype.itemsize not in _MOST_ON_CHIP:
        return f"the kernels cannot keep {dtype} weights on chip"
    if hidden > (most := _MOST_ON_CHIP[dtype.itemsize][gates - 1]):
        return f"the weights of only {most} such units fit on chip"
    if not isinstance(time, int) or not isinstance(sequences, int):
        return None
    # The kernels pass over the weights for every 8 sequences, at times without tensor cores.
    has_tensor_cores = dtype.itemsize == 2 or allows_tf32(precision)
    native = max((7e-9 if has_tensor_cores else 14e-9) * sequences * weight_bytes, 1)
    # XLA has two launches a step, reads the weights, and passes over the gates several times.
    xla = 5 + weight_bytes / 2.5e6 + (7e-6 if trains else 4e-6) * sequences * gates * hidden
    packing = 10 + directions * weight_bytes / 2.6e5
    if xla <= native:
        return "with so many sequences and weights, XLA's one product for each step is faster"
    if time < (least := max(math.ceil(packing / (directions * (xla - native))), FEWEST_STEPS)):
        return f"laying out these weights pays from {least} steps on"
    return None


def why_slower_for_models(size: Size, models: int) -> str | None:
    """On a GPU, where the sequences are those of several models with weights of their own.

    A block holds 32 units of one model. An H100 runs 132 blocks at once, in about 0.7 us a step.
    """
    waves = math.ceil(models * math.ceil(size.hidden / 32) / 132)
    weight_bytes = size.gates * size.hidden**2 * size.dtype.itemsize
    if 0.7 * waves > 5 + models * weight_bytes / 2.5e6:
        return f"by an estimate, XLA's one product for all {models} sets of weights is faster"
    return None


def why_slower_on_cpu(size: Size) -> str | None:
    uses = size.time * size.sequences
    if isinstance(uses, int) and (size.time <= 8 or uses < size.hidden // 4):
        return (
            "packing the weights pays from 9 steps on, and a time x batch of a quarter of the units"
        )
    return None
