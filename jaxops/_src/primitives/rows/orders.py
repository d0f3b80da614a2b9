"""The order of a batch's entries, from that of each example and without a sort.

Both functions take `order`, [examples, entries], and `starts`, [examples, rows + 1]. They number
entries and rows across the examples. A negative entry is absent, as in src/rows/contract.h.
"""

import math

import jax.numpy as jnp
from jax import Array, lax


def _places(order: Array, starts: Array) -> tuple[Array, Array, Array]:
    """Each place, whether it belongs to a row, and its example's first entry."""
    examples, entries = order.shape
    places = lax.broadcasted_iota(order.dtype, order.shape, 1)
    firsts = lax.broadcasted_iota(order.dtype, (examples, 1), 0) * entries
    return places, (places >= starts[:, :1]) & (places < starts[:, -1:]), firsts


def joined(order: Array, starts: Array) -> tuple[Array, Array]:
    """Where each example has rows of its own. Its padding joins a row nearby."""
    _, is_used, firsts = _places(order, starts)
    numbers = jnp.where(is_used, order + firsts, order + firsts - order.size)
    end = jnp.full(1, order.size, order.dtype)
    return numbers.ravel(), jnp.append(starts[:, :-1] + firsts, end)


def merged(
    order: Array, starts: Array, rows: Array, examples: tuple[int, ...], arrays: tuple[int, ...]
) -> tuple[Array, Array]:
    """Where `examples` share an array along the axes that are 1 in `arrays`.

    `rows` is each entry's. A row lists its entries example by example, and padding comes last.
    """
    dtype, row_count = order.dtype, starts.shape[1] - 1
    shared = [axis for axis, size in enumerate(arrays) if size == 1]
    sharing = math.prod(examples[axis] for axis in shared)
    last = range(len(examples) + 1 - len(shared), len(examples) + 1)
    # [*arrays without the shared axes, rows, *shared axes] is the order of the result.
    counts = jnp.moveaxis(jnp.diff(starts).reshape(*examples, row_count), shared, last)
    ends = jnp.cumsum(counts.ravel(), dtype=dtype)
    begins = ends.reshape(counts.shape) - counts
    shifts = jnp.moveaxis(begins, last, shared).reshape(order.shape[0], row_count) - starts[:, :-1]

    places, is_used, firsts = _places(order, starts)
    row_at_place = jnp.take_along_axis(rows, order, 1, mode="clip")
    moved = places + jnp.take_along_axis(shifts, row_at_place, 1, mode="clip")
    numbers = jnp.full(order.size, -1, dtype).at[jnp.where(is_used, moved, order.size)]
    row_starts = begins.reshape(math.prod(arrays) * row_count, sharing)[:, 0]
    return numbers.set(order + firsts, mode="drop"), jnp.append(row_starts, ends[-1:])
