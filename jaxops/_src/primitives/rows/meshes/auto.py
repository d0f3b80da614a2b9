"""The XLA form, rearranged so that XLA can divide it along any axis, where no kernel runs.

Numbering rows across examples would hide from XLA that they are independent, and a sort or an
overwrite would make it gather the entries.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.primitives.batching import over_leading_axes
from jaxops._src.primitives.rows.entries import (
    BY_POSITION,
    Addressing,
    Entries,
    MapOperands,
    Operation,
)
from jaxops._src.primitives.rows.flatten import Batch, Shape, count_entries
from jaxops._src.primitives.rows.meshes.explicit import LocalMap, are_few, overwrite_by_sums


def map_by_example(
    run: LocalMap, operands: MapOperands, *, shape: Shape, **params: Any
) -> list[Array]:
    x, entries, _, fill = operands
    batch, count = Batch(entries, x.shape, shape, fill), count_entries(entries, x.shape, shape)

    def again(operands: MapOperands, **params: Any) -> list[Array]:
        return map_by_example(run, operands, **params)

    # Ids without `keep` are unique because a sort made them so, which has gathered them already.
    is_update = params["operation"] is Operation.OVERWRITE and entries.keep is not None
    if is_update and not are_few(count, math.prod(shape[batch.rank : -2])):
        return [overwrite_by_sums(again, operands, shape, lambda total: total)]
    if shape[: batch.split] == batch.example_shape:
        target_shape = shape[batch.split :]
        results = over_leading_axes(
            lambda example: run(example, shape=target_shape, **params), operands, batch.split
        )
        return [jnp.broadcast_to(result, shape) for result in results]

    # The examples share a target: each lists what its entries add, and one sum takes them all.
    if entries.source.addressing is Addressing.POSITION:
        return run(operands, shape=shape, **params)
    listing = Entries(entries.source, BY_POSITION, entries.weights, entries.keep)
    wide = MapOperands(x.astype(accumulation_dtype(x.dtype)), listing)
    (terms,) = again(wide, shape=(*batch.shape, count, *shape[-2:]), **params)
    if entries.target.addressing is Addressing.POSITION:
        shared = [axis for axis in range(batch.split) if shape[axis] == 1]
        return [terms.sum(shared, terms.dtype, keepdims=True).astype(x.dtype)]
    (total,) = run(MapOperands(terms, Entries(BY_POSITION, entries.target)), shape=shape, **params)
    return [total.astype(x.dtype)]
