"""What the NNX and Linen lookup modules share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.checkpoints.state_dicts import OP, Checkpoint
from jaxops._src.core import validate

default_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)  # Flax's


def table_shape(op: str, num_embeddings: Any, features: Any) -> tuple[int, int]:
    rows = validate.static_size(op, "num_embeddings", num_embeddings)
    return rows, validate.static_size(op, "features", features)


def without_padding(op: str, table: Any, padding_idx: int | None) -> Any:
    """A new table, in any box that Flax put it in, whose padding row is zero as in PyTorch."""

    def clear(array: Array) -> Array:
        size = array.shape[0]
        row = validate.static_index(op, "padding_idx", padding_idx, size, f"a table of {size} rows")
        return jnp.where((jnp.arange(size) == row)[:, None], jnp.zeros((), array.dtype), array)

    return table if padding_idx is None else jax.tree.map(clear, table)


def cast(result: Any, dtype: Any) -> Any:
    """The result is cast rather than the table, so that the cost follows the ids."""
    return result if dtype is None else jax.tree.map(lambda array: array.astype(dtype), result)


def attend(query: Array, table: Array, dtype: Any) -> Array:
    dtype = jnp.result_type(query, table) if dtype is None else dtype
    return jnp.dot(jnp.asarray(query, dtype), table.astype(dtype).T)


def tables_in(state_dict: Mapping[str, Any]) -> Checkpoint:
    # Any other suffix makes another name, such as weight_ih or weight_decay.
    return Checkpoint(state_dict, r"(weight)((?:_(?:raw|orig|mask|[guv]|scale\w*))*)")


def read_table(checkpoint: Checkpoint, prefix: str) -> np.ndarray:
    found = checkpoint.module(prefix, "weight")
    table = found.read("weight")
    validate.check_rank(OP, f"{found.owner}weight", table, ["rows", "width"])
    return table


def as_parameter(op: str, name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """A copy, so that later changes to the source do not reach it."""
    validate.check_shape(op, name, value, shape, "as this module has")
    return jnp.array(value, dtype)
