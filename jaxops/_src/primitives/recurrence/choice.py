"""Which layers the native kernels do not serve, or should leave to XLA."""

import math

import numpy as np
from jax.typing import DTypeLike

from jaxops._src import native
from jaxops._src.dtypes import INT32_MAX, NATIVE_DTYPES
from jaxops._src.primitives.recurrence.ffi import allows_tf32
from jaxops._src.primitives.recurrence.layer import UNIT_ALIGNMENT, Cell, Layer, Options, Path


def path_on_gpu(
    cell: Cell,
    dtype: DTypeLike,
    batch: int,
    hidden: int,
    *,
    backward: bool = False,
    tf32: bool = True,
    directions: int = 1,
) -> Path:
    """The path that the kernels take on the first GPU, for tests and benchmarks."""
    assert native.cuda.module is not None, native.cuda.problem
    code, padded = NATIVE_DTYPES.index(np.dtype(dtype)), hidden + -hidden % UNIT_ALIGNMENT
    ask = native.cuda.module.recurrence_path
    return Path(ask(int(cell), backward, code, tf32, batch, directions, padded))


def why_no_kernel(layer: Layer, options: Options) -> str | None:
    is_algorithm = not isinstance(options.precision, tuple)
    if is_algorithm and (layer.x.dtype != np.float32 or allows_tf32(options.precision) is None):
        return f"there are no native kernels for {layer.x.dtype} with precision {options.precision}"
    rows = math.prod(layer.x.shape[:-1]) * layer.w_hh.shape[-4]
    if isinstance(rows, int) and rows > INT32_MAX:
        return f"time x batch x directions is {rows}, and the kernels count to {INT32_MAX}"
    return None


def is_slower(layer: Layer, options: Options, *, backward: bool) -> bool:
    return False
