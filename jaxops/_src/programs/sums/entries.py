"""Turns an access or a chain into the row engine's operands, and sums them."""

import functools
import math
import operator
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Entries, Side
from jaxops._src.programs.rule import Settings
from jaxops._src.programs.sums.accesses import Access, Axes, Grouped, Shape
from jaxops._src.programs.sums.chains import Chain


def caller_for(op: str, settings: Settings) -> Caller:
    """On a GPU only the kernels are reproducible, so then nothing may choose the XLA form."""
    needs_kernel = settings.reproducible and settings.platform == "cuda"
    return settings.caller(op, "native" if needs_kernel else None)


def shown_to_checkify(access: Access, ids: Array) -> Array:
    """The ids, after a gather that has the site's bounds, for `checkify` to check.

    A choice that is always false reads the gather. So JAX keeps it, and XLA removes it.
    """
    ids = ids.reshape(access.id_shape)
    shape = access.table.shape
    whole_axes = set(access.id_axes) - set(access.table.rows)
    window = [size if axis in whole_axes else 1 for axis, size in enumerate(shape)]
    offset_axes = tuple(range(ids.ndim - 1, ids.ndim - 1 + len(shape)))
    numbers = lax.GatherDimensionNumbers(offset_axes, (), access.id_axes)
    wrapped = jnp.where(ids < 0, ids + access.row_sizes[0], ids) if access.wraps else ids
    zeros = lax.gather(jnp.zeros(shape, ids.dtype), wrapped, numbers, window, mode="clip")
    return jnp.where(False, zeros.ravel()[0], ids)


def spread(array: Array, axes: Axes, shape: Sequence[int]) -> Array:
    """To `shape`, from an array that runs over those of its `axes`, in their order."""
    array = array.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
    return lax.broadcast_in_dim(array, shape, sorted(axes))


def _by_entry(array: Array, axes: Axes, access: Access, heads: int) -> Array:
    """[*batch, entries, heads], from an array that runs over `axes` of the values."""
    values = access.values
    is_shared = set(axes).isdisjoint(values.outer)
    kept = {*values.examples, *values.rows, *(() if is_shared else values.outer)}
    for count, axis in enumerate(values.width, 1):
        if values.size(values.width[:count]) <= heads:
            kept.add(axis)
    shape = [size if axis in kept else 1 for axis, size in enumerate(values.shape)]
    grouped = spread(array, axes, shape).transpose(values.order)
    return grouped.reshape(*access.batch(shared=is_shared), access.entries, heads)


def product_of(factors: Sequence[Array], divisors: Collection[int]) -> Array:
    """Those at the places `divisors` divide."""
    multipliers = [factor for place, factor in enumerate(factors) if place not in divisors]
    product = functools.reduce(operator.mul, multipliers or [jnp.ones_like(factors[0])])
    return functools.reduce(operator.truediv, (factors[place] for place in divisors), product)


def _joined_weights(chain: Chain, weights: Sequence[Array], dtype: np.dtype) -> Array | None:
    if not weights:
        return None
    # The engine reads a weight for each feature in any dtype. A converted one would be a copy.
    is_whole = weights[0].size == math.prod(chain.access.values.shape)
    is_alone = len(weights) == 1 and not chain.divisors
    if not (is_whole and is_alone and 1 < chain.heads == chain.access.width):
        weights = [weight.astype(accumulation_dtype(dtype)) for weight in weights]
    pairs = zip(weights, chain.weights, strict=True)
    parts = [_by_entry(weight, axes, chain.access, chain.heads) for weight, axes in pairs]
    return product_of(parts, chain.divisors)


def _joined_masks(chain: Chain, masks: Sequence[Array]) -> Array | None:
    parts = [
        _by_entry(mask if keeps else ~mask, axes, chain.access, 1)[..., 0]
        for mask, (axes, keeps) in zip(masks, chain.masks, strict=True)
    ]
    return functools.reduce(operator.and_, parts) if parts else None


def _positions(values: Grouped) -> Array:
    """[*examples, *entries, coordinates]: each entry's place among its example's."""
    shape = [values.shape[axis] for axis in values.examples + values.rows]
    return jnp.stack(list(jnp.indices(shape, np.int32)[len(values.examples) :]), axis=-1)


def read_rows(chain: Chain, operands: Sequence[Array], dtype: np.dtype) -> tuple[Array, Side]:
    """The table in `dtype`, and how the entries meet it."""
    access = chain.access
    if chain.has_ids:
        table = operands[0]
        ids = shown_to_checkify(access, operands[1])
    else:
        table = operands[0].reshape(access.table.shape)
        ids = _positions(access.values)
    return access.as_table(table.astype(dtype), chain.heads), access.side(ids)


def read_chain(
    chain: Chain, operands: Sequence[Array], target: Side, dtype: np.dtype
) -> tuple[Array, Entries]:
    """The table in `dtype`, and the entries that lead from it to `target`."""
    table, source = read_rows(chain, operands, dtype)
    factors = operands[1 + chain.has_ids :]
    weights = _joined_weights(chain, factors[: len(chain.weights)], dtype)
    keep = _joined_masks(chain, factors[len(chain.weights) :])
    return table, Entries(source, target, weights, keep)


def sum_of_fills(chain: Chain, entries: Entries, like: Array, caller: Caller) -> Array:
    """What the ids out of range add to the sum `like`. All columns of a head get the same.

    The kernels drop such entries. As a sum of its own, a fill gives its weight JAX's gradient.
    """
    is_filled = chain.access.is_out_of_range(entries.source)[..., None]
    fill = np.array(chain.fill, accumulation_dtype(like.dtype))
    terms = jnp.where(is_filled, fill, 0)
    if entries.weights is not None:
        terms *= jnp.where(is_filled, entries.weights.astype(terms.dtype), 0)
    batch = terms.shape[:-2]
    shape: Shape = (*batch, *like.shape[len(batch) : -1], 1)
    in_order = Entries(BY_POSITION, entries.target, keep=entries.keep)
    return rows.sum_rows(terms[..., None], in_order, shape, caller).astype(like.dtype)
