"""What sums and extrema share: both map the rows of `x` to a new array of `shape`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import invalid_value
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.core.sharding import OnShards, Split
from jaxops._src.primitives.rows import atomics, choice, ffi, ordering, xla_form
from jaxops._src.primitives.rows.entries import Addressing, MapOperands, Operation, Side
from jaxops._src.primitives.rows.flatten import Batch, Shape, count_entries, flatten
from jaxops._src.primitives.rows.meshes import auto, explicit


def cover_batch(array: Array, side: Side, size: int) -> Array:
    """Gives `array` the new batch axis if its side's divisors or winners have it."""
    if all(extra is None or extra.shape[0] == 1 for extra in (side.divisors, side.winners)):
        return array
    return jnp.broadcast_to(array, (size, *array.shape[1:]))


class RowMap(Primitive):
    """With `strict`, a source out of range makes its target invalid, and invalid offsets or counts
    make all targets so. Derivatives ignore that."""

    def results(
        self, operands: MapOperands, *, shape: Shape, keep_winners: bool = False, **_: Any
    ) -> list[jax.ShapeDtypeStruct]:
        dtypes = [operands.x.dtype, np.int32] if keep_winners else [operands.x.dtype]
        return [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]

    def dtype(self, operands: MapOperands) -> np.dtype:
        return operands.x.dtype

    def why_slower(self, operands: MapOperands, platform: str, **params: Any) -> str | None:
        return choice.why_slower(operands, platform, params["shape"], params["operation"])

    def settled(self, operands: MapOperands) -> MapOperands:
        return operands._replace(entries=operands.entries.reading(operands.x))

    def always_gathers(self, operands: MapOperands, **params: Any) -> bool:
        return explicit.has_few_updates(operands)

    def on_shards(
        self, operands: MapOperands, split: Split, *, caller: Caller, **params: Any
    ) -> OnShards:
        return explicit.map_on_shards(
            functools.partial(self, caller=caller), operands, split, **params
        )

    def compute_partitioned(self, operands: MapOperands, **params: Any) -> list[Array]:
        return auto.map_by_example(
            functools.partial(self.compute, native=False), operands, **params
        )

    def compute(
        self,
        operands: MapOperands,
        *,
        native: bool,
        shape: Shape,
        operation: Operation,
        strict: bool,
        keep_winners: bool = False,
    ) -> list[Array]:
        x, entries, base, fill = operands
        batch = Batch(entries, x.shape, shape, fill)
        sizes = (x.size, math.prod(shape), batch.examples, count_entries(entries, x.shape, shape))
        native = native and 0 not in sizes
        invalid, scan = (
            invalid_value(x.dtype) if strict else None,
            ffi.sum_counts if native else None,
        )
        for_order = native and operation is not Operation.OVERWRITE
        flat = flatten(
            entries,
            x.shape,
            shape,
            batch,
            fill=fill,
            invalid=invalid,
            scan=scan,
            for_order=for_order,
        )
        x = x.reshape(flat.source.shape)
        base = None if base is None else base.reshape(flat.target.shape)
        if native and atomics.can_sum(flat, x.dtype, operation, strict):
            return [atomics.sum_rows(x, flat, base, operation).reshape(shape)]
        if for_order:
            has_bags = entries.source.addressing is Addressing.OFFSETS
            flat = ordering.for_reduction(flat, x.dtype, operation, keep_winners, has_bags)
        results = (ffi if native else xla_form).map_rows(
            x,
            flat,
            base,
            operation=operation,
            strict=strict,
            keep_winners=keep_winners,
        )
        return [result.reshape(shape) for result in results if result is not None]

    def batch(
        self, operands: MapOperands, size: int, *, shape: Shape, **params: Any
    ) -> list[Array]:
        x, entries, base, fill = operands
        shape = (size, *shape)
        base = None if base is None else jnp.broadcast_to(base, shape)
        x = cover_batch(x, entries.source, size)
        return self(MapOperands(x, entries, base, fill), shape=shape, **params)
