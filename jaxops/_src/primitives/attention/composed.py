"""Attention from the row primitives. It defines the kernels, and gives higher derivatives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Entries, softmax
from jaxops._src.primitives.rows.flatten import is_in_range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """The first three are [*batch, nodes, heads, width]. Without keys, `bias` is the logits."""

    query: Array | None
    key: Array | None
    value: Array
    bias: Array | None  # [*batch, entries, heads], in the accumulation dtype
    targets: int = dataclasses.field(metadata={"static": True})

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.value.shape[:-3], self.targets, *self.value.shape[-2:])

    def with_keys(self) -> tuple[Array, Array, Array, Array | None]:
        """Of no width, if there are none. As residuals of a `shard_map` those would crash XLA."""
        if self.query is not None and self.key is not None:
            return self.query, self.key, self.value, self.bias
        query, key = (
            jnp.zeros((*shape[:-1], 0), self.value.dtype)
            for shape in (self.out_shape, self.value.shape)
        )
        return query, key, self.value, self.bias


def _logits(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, entries, heads, 1]. They are -inf where the source is absent."""
    query, key, _, _ = inputs.with_keys()
    logits = scale * rows.dot_rows(key, query, entries, caller)
    logits = logits if inputs.bias is None else logits + inputs.bias
    is_present = is_in_range(entries.source, key.shape[-3])
    return jnp.where(is_present[..., None], logits, -np.inf)[..., None]


def attend(
    inputs: Inputs, entries: Entries, scale: float, dtype: np.dtype, caller: Caller
) -> Array:
    logits = _logits(inputs, entries, scale, caller)
    weights = softmax.softmax(logits, entries.target, inputs.targets, caller)
    weighted = entries._replace(weights=weights[..., 0])
    return rows.sum_rows(inputs.value.astype(dtype), weighted, inputs.out_shape, caller)


def normalizers(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, targets, heads, 2], as in src/rows/attention.h."""
    logits = _logits(inputs, entries, scale, caller)
    shifts, _, totals = softmax.normalizers(logits, entries.target, inputs.targets, caller)
    return jnp.concatenate([shifts, totals], axis=-1)
