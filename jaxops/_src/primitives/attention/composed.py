"""Attention from the row primitives. It defines the kernels, and gives higher derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Entries, softmax
from jaxops._src.primitives.rows.flatten import is_in_range


class Inputs(NamedTuple):
    """The first three are [*batch, nodes, heads, width]. Queries and keys may have no width."""

    query: Array
    key: Array
    value: Array
    bias: Array | None  # [*batch, entries, heads], in the accumulation dtype

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.value.shape[-1])


def _logits(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, entries, heads, 1]. They are -inf where the source is absent."""
    logits = scale * rows.dot_rows(inputs.key, inputs.query, entries, caller)
    logits = logits if inputs.bias is None else logits + inputs.bias
    is_present = is_in_range(entries.source, inputs.key.shape[-3])
    return jnp.where(is_present[..., None], logits, -np.inf)[..., None]


def attend(
    inputs: Inputs, entries: Entries, scale: float, dtype: np.dtype, caller: Caller
) -> Array:
    logits = _logits(inputs, entries, scale, caller)
    weights = softmax.softmax(logits, entries.target, inputs.query.shape[-3], caller)
    weighted = entries._replace(weights=weights[..., 0])
    return rows.sum_rows(inputs.value.astype(dtype), weighted, inputs.out_shape, caller)


def normalizers(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, targets, heads, 2], as in src/rows/attention.h."""
    logits = _logits(inputs, entries, scale, caller)
    shifts, _, totals = softmax.normalizers(logits, entries.target, inputs.query.shape[-3], caller)
    return jnp.concatenate([shifts, totals], axis=-1)
