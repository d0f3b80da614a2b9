"""What the NNX and Linen lookup modules share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import validate

default_init = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)  # Flax's


def table_shape(op: str, num_embeddings: Any, features: Any) -> tuple[int, int]:
    rows = validate.static_size(op, "num_embeddings", num_embeddings)
    return rows, validate.static_size(op, "features", features)


def padding_row(op: str, padding_idx: int | None, rows: int) -> int | None:
    """Counted from the start."""
    if padding_idx is None:
        return None
    return validate.static_index(op, "padding_idx", padding_idx, rows, f"a table of {rows} rows")


def without_padding(op: str, table: Any, padding_idx: int | None) -> Any:
    """A new table, in any box that Flax put it in, whose padding row is zero as in PyTorch."""

    def clear(array: Array) -> Array:
        size = array.shape[0]
        row = padding_row(op, padding_idx, size)
        is_padding = jnp.arange(size)[:, None] == row
        return jnp.where(is_padding, jnp.zeros((), array.dtype), array)

    return table if padding_idx is None else jax.tree.map(clear, table)


def cast(result: Any, dtype: Any) -> Any:
    """The result is cast rather than the table, so that the cost follows the ids."""
    return result if dtype is None else jax.tree.map(lambda array: array.astype(dtype), result)


def attend(query: Array, table: Array, dtype: Any) -> Array:
    dtype = jnp.result_type(query, table) if dtype is None else dtype
    return jnp.dot(jnp.asarray(query, dtype), table.astype(dtype).T)


def as_parameter(op: str, name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """A copy, so that later changes to the source do not reach it."""
    validate.check_shape(op, name, value, shape, "as this module has")
    return jnp.array(value, dtype)
