"""Reads PyTorch's and MXNet's arrays without importing either."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def is_tensor(value: object) -> bool:
    """False for what a checkpoint notes beside its weights, such as an epoch or a loss."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def to_numpy(op: str, name: str, value: Any) -> np.ndarray:
    if hasattr(value, "asnumpy"):  # MXNet
        value = value.asnumpy()
    elif hasattr(value, "detach"):  # PyTorch
        tensor = value.detach().cpu()
        dtype = str(tensor.dtype).removeprefix("torch.")
        # `Tensor.numpy` refuses these dtypes. Float32 holds each of their values exactly.
        is_narrow = dtype.startswith(("bfloat16", "float8"))
        value = tensor.float().numpy().astype(dtype) if is_narrow else tensor.numpy()
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{op}: {name} must be an array of numbers, got {value!r:.60}")
    return array
