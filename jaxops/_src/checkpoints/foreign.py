"""Reads PyTorch's and MXNet's arrays without importing either."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def to_numpy(op: str, name: str, value: Any) -> np.ndarray:
    if hasattr(value, "asnumpy"):  # MXNet
        value = value.asnumpy()
    elif hasattr(value, "detach"):  # PyTorch, whose bfloat16 NumPy does not know
        tensor = value.detach().cpu()
        is_bfloat16 = str(tensor.dtype).endswith("bfloat16")
        value = tensor.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{op}: {name} must be an array of numbers, got {value!r:.60}")
    return array
