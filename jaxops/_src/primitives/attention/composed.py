"""Attention from the row primitives. It defines the kernels, and gives higher derivatives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Entries, Side, softmax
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
    # For a target that has entries, all with a logit of -inf: NaN as in plain JAX, and else 0.
    masked_is_nan: bool = dataclasses.field(default=False, metadata={"static": True})
    # Beside a logit of +inf, whose own weight is NaN, the others have the weight 0, and else NaN.
    infinity_takes_all: bool = dataclasses.field(default=False, metadata={"static": True})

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


def _largest_beside(logits: Array, target: Side, targets: int, caller: Caller) -> Array:
    """For each entry, the largest logit of its target."""
    by_target = Entries(BY_POSITION, target)
    shape = (*logits.shape[:-3], targets, *logits.shape[-2:])
    largest = rows.extremum_rows(lax.stop_gradient(logits), by_target, shape, caller, is_min=False)
    return softmax.spread(largest, target, caller)


def _logits(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, entries, heads, 1]. They are -inf where the source is absent."""
    query, key, _, _ = inputs.with_keys()
    logits = scale * rows.dot_rows(key, query, entries, caller)
    logits = logits if inputs.bias is None else logits + inputs.bias
    is_present = is_in_range(entries.source.reading(key), key.shape[-3])
    logits = jnp.where(is_present[..., None], logits, -np.inf)[..., None]
    if not inputs.masked_is_nan:
        return logits
    is_masked = _largest_beside(logits, entries.target, inputs.targets, caller) == -np.inf
    return logits + jnp.where(is_masked, np.array(np.nan, logits.dtype), 0)


def attend(
    inputs: Inputs, entries: Entries, scale: float, dtype: np.dtype, caller: Caller
) -> Array:
    logits = _logits(inputs, entries, scale, caller)
    weights = softmax.softmax(logits, entries.target, inputs.targets, caller)
    if inputs.infinity_takes_all:
        largest = _largest_beside(logits, entries.target, inputs.targets, caller)
        weights = jnp.where((largest == np.inf) & (logits < np.inf), 0, weights)
    weighted = entries._replace(weights=weights[..., 0])
    return rows.sum_rows(inputs.value.astype(dtype), weighted, inputs.out_shape, caller)


def normalizers(inputs: Inputs, entries: Entries, scale: float, caller: Caller) -> Array:
    """[*batch, targets, heads, 2], as in src/rows/attention.h."""
    logits = _logits(inputs, entries, scale, caller)
    shifts, _, totals = softmax.normalizers(logits, entries.target, inputs.targets, caller)
    return jnp.concatenate([shifts, totals], axis=-1)


def has_entries(target: Side, out_shape: tuple[int, ...], caller: Caller) -> Array:
    """[*batch, targets, 1, 1]"""
    ones = jnp.ones((*target.index[0].shape, 1, 1), np.int32)
    return rows.sum_rows(ones, Entries(BY_POSITION, target), (*out_shape[:-2], 1, 1), caller) > 0


def with_nan_where_masked(
    out: Array, normalizers: Array, target: Side, caller: Caller
) -> list[Array]:
    """From the kernel's results. A total of NaN makes the backward pass give NaN too."""
    is_masked = (normalizers[..., 1:] == 0) & has_entries(target, out.shape, caller)
    return [jnp.where(is_masked, np.array(np.nan, one.dtype), one) for one in (out, normalizers)]


def with_finite_totals(normalizers: Array) -> Array:
    """Under a shift of +inf, a total of 1 makes the backward kernel's other weights 0."""
    shifts, totals = jnp.split(normalizers, 2, axis=-1)
    return jnp.concatenate([shifts, jnp.where(shifts == np.inf, 1, totals)], axis=-1)
