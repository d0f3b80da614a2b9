"""What lengths, resets and a given state's dtype mean, for layers and for users' cells alike."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.primitives.recurrence import SweepOptions


def as_given(final: Array, given: Array, lengths: Array | None) -> Array:
    """In the dtype of `given`, if that is of the same kind."""
    if not is_inexact(given.dtype) or jnp.iscomplexobj(final) != jnp.iscomplexobj(given):
        return final
    if given.dtype.itemsize > final.dtype.itemsize and lengths is not None:
        return jnp.where(lengths[None, :, None] == 0, given, final.astype(given.dtype))
    return final.astype(given.dtype)


def nan_unless(is_valid: Array, array: Array, batch_axis: int) -> Array:
    is_valid = jnp.expand_dims(is_valid, [axis for axis in range(3) if axis != batch_axis])
    # A NaN constant would trip jax_debug_nans on valid input.
    fill = jnp.sqrt(is_valid.astype(np.float32) - 1).astype(array.dtype)
    return jnp.where(is_valid, array, fill)


def checked_lengths(x: Array, lengths: Array, time_axis: int) -> tuple[Array, Array, Array]:
    """`x` with zeros in the padding, the lengths with 0 for invalid ones, and which are valid."""
    is_valid = (lengths >= 0) & (lengths <= x.shape[time_axis])
    lengths = jnp.where(is_valid, lengths, 0).astype(np.int32)
    times = lax.broadcasted_iota(np.int32, x.shape, time_axis)
    return jnp.where(times < jnp.expand_dims(lengths, (time_axis, 2)), x, 0), lengths, is_valid


def split_resets(
    resets: Array, lengths: Array | None, options: SweepOptions, directions: int
) -> tuple[Array, Array]:
    """Those between two steps of a sequence; and as [d, b, 1], those of the initial state."""
    axis = options.time_axis
    times = lax.broadcasted_iota(np.int32, resets.shape, axis)
    if lengths is not None:
        resets &= times < jnp.expand_dims(lengths, axis)
    first = lax.index_in_dim(resets, 0, axis, keepdims=False)
    of_state = jnp.stack([first & (not options.is_reversed(d)) for d in range(directions)])
    return resets & (times > 0), of_state[..., None]
