"""Steps of half-precision tables: computed in float32, and rounded at random."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.primitives.rows.random_rounding import checksum, noise_for, rounded_at_random
from jaxops._src.sparse.trees import PyTree


def is_half(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(np.float32) if is_half(leaf.dtype) else leaf, tree)


def widened_as(state: PyTree, wide_state: PyTree) -> PyTree:
    """What is narrow in `wide_state` too stays so: the user asked for it, as with `mu_dtype`."""
    dtypes = {path: leaf.dtype for path, leaf in jax.tree.leaves_with_path(wide_state)}
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if is_half(dtypes.get(path, leaf.dtype)) else widened(leaf), state
    )


def stored_as(values: Array, dtype: np.dtype) -> Array:
    """Rows of a table or of its state, in the dtype that they are kept in.

    Optax's state need not count the steps, so the random bits are seeded by all of `values`: if any
    of them differs from the last step's, all get new bits.
    """
    if not is_half(dtype) or values.dtype == dtype:
        return values.astype(dtype)
    flat = values.astype(np.float32).reshape(values.shape[0], -1)
    rows = lax.iota(np.uint32, flat.shape[0])
    origin = jnp.pad(checksum(lax.stop_gradient(flat))[None], (0, 2))
    noise = noise_for(origin, rows, flat.shape[1])
    return rounded_at_random(flat, noise, dtype).reshape(values.shape)
