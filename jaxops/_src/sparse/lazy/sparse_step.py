"""Runs a `SparsePlan`: a table's reductions and writes, on the rows that were looked up."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import extreme_value
from jaxops._src.core.graph import Equation, Value, bind
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.primitives.rows import (
    BY_POSITION,
    Addressing,
    Entries,
    Side,
    overwrite_rows,
    sum_rows,
)
from jaxops._src.sparse.lazy.axes import bind_resized, operand_axes
from jaxops._src.sparse.lazy.blocks import Block, Blocks
from jaxops._src.sparse.lazy.plan import RowProgram, RowsOf, SparsePlan
from jaxops._src.sparse.lazy.rounding import is_half, stored_as
from jaxops._src.sparse.lazy.tracing import Table

# How two parts of a reduction join. Sums and products of arrays add up.
_JOINS = {
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
}


def _identity(name: str, dtype: np.dtype) -> np.ndarray:
    if name in ("reduce_max", "reduce_min"):
        return extreme_value(dtype, highest=name == "reduce_min")
    zero = np.zeros((), dtype)
    return ~zero if name == "reduce_and" else zero


def _as_rows(array: Array) -> Array:
    return array.reshape(array.shape[0], 1, math.prod(array.shape[1:]))


@dataclasses.dataclass(frozen=True)
class SparseStep:
    table: Table
    plan: SparsePlan
    blocks: Blocks
    caller: Caller
    whole: Callable[[Value], Array]  # gives what has been computed of the rest of the graph

    def reduce(self, equation: Equation) -> Array:
        """One of the plan's reductions."""
        program = self.plan.reductions[equation]
        result = equation.results[0].aval
        join = _JOINS.get(equation.name, jnp.add)
        identity = jnp.full(result.shape, _identity(equation.name, result.dtype))

        def over(block: Block, is_counted: Array) -> Array:
            operands = []
            for array, (_, axis) in zip(self._run(program, block), program.results, strict=True):
                mask = jnp.repeat(is_counted, array.shape[axis] // is_counted.size)
                mask = lax.broadcast_in_dim(mask, array.shape, [axis])
                operands.append(jnp.where(mask, array, _identity(equation.name, array.dtype)))
            return bind(equation, vary_together(operands))[0]

        def add_block(total: Array, block: Block) -> Array:
            return join(total, over(block, block.ids < self.table.rows))

        # All other rows have a gradient of zeros, so one row stands for them.
        gradient = self.table.gradient.aval
        zeros = jnp.zeros((1, math.prod(gradient.shape[1:])), gradient.dtype)
        others = self.table.rows - self.blocks.distinct_rows
        rest = over(Block(jnp.zeros(1, np.int32), zeros), (others > 0)[None])
        if equation.name not in _JOINS:
            rest *= others.astype(rest.dtype)
        return join(self.blocks.fold(add_block, identity), rest)

    def write(self) -> dict[int, Array]:
        """The next table and state, by their places among the graph's results."""
        writes = self.plan.writes
        increments = self.plan.increments

        def write_block(arrays: list[Array], block: Block) -> list[Array]:
            if increments is None:
                return self._overwrite(arrays, block)
            return self._add(arrays, block, increments)

        arrays = [self.whole(write.old) for write in writes]
        arrays = self.blocks.fold(write_block, arrays, keeps_rows=increments is None)
        return {write.position: array for write, array in zip(writes, arrays, strict=True)}

    def _add(self, arrays: list[Array], block: Block, increments: list[RowProgram]) -> list[Array]:
        written: dict[Value, Array] = {}
        for write, array, program in zip(self.plan.writes, arrays, increments, strict=True):
            (increment,) = self._run(program, block, written)
            written[write.new] = array.at[block.ids].add(
                increment, mode="drop", indices_are_sorted=True, unique_indices=True
            )
        return [written[write.new] for write in self.plan.writes]

    def _overwrite(self, arrays: list[Array], block: Block) -> list[Array]:
        current = {write.old: array for write, array in zip(self.plan.writes, arrays, strict=True)}
        new_rows = self._run(self.plan.program, block, current)
        new_rows = [stored_as(new, old.dtype) for new, old in zip(new_rows, arrays, strict=True)]
        # Else XLA fuses the reads into the writes, and copies a whole array to keep them apart.
        arrays, new_rows = lax.optimization_barrier((arrays, new_rows))
        entries = Entries(BY_POSITION, Side(Addressing.INDICES, (block.ids,)))
        return [
            overwrite_rows(_as_rows(old), _as_rows(new), entries, self.caller).reshape(old.shape)
            for old, new in zip(arrays, new_rows, strict=True)
        ]

    def _run(
        self, program: RowProgram, block: Block, current: Mapping[Value, Array] | None = None
    ) -> list[Array]:
        """`current` has the arrays that are being written."""
        count = block.ids.size
        rows: dict[RowsOf, Array] = {}
        for value, axis in program.sources:
            if value is self.table.gradient:
                sums = block.sums.astype(value.aval.dtype)
                rows[value, axis] = sums.reshape(count, *value.aval.shape[1:])
            else:
                array = current[value] if current and value in current else self.whole(value)
                rows[value, axis] = self._read(jnp.asarray(array), axis, block.ids)
        for equation, axis in program.equations:
            axes = operand_axes(equation, axis, self.table.rows)
            assert axes is not None
            operands = [
                self.whole(operand) if operand_axis is None else rows[operand, operand_axis]
                for operand, operand_axis in zip(equation.operands, axes, strict=True)
            ]
            result = equation.results[0]
            size = result.aval.shape[axis] // self.table.rows * count
            rows[result, axis] = bind_resized(equation, operands, axis, size)
        return [rows[result] for result in program.results]

    def _read(self, array: Array, axis: int, ids: Array) -> Array:
        """The padding reads a real row, since a root of zeros would put NaN into derivatives."""
        before = array.shape[:axis]
        after = array.shape[axis + 1 :]
        run = array.shape[axis] // self.table.rows
        ids = jnp.minimum(ids, self.table.rows - 1)
        if axis == 0 and run == 1 and is_half(array.dtype):
            # On a CPU, XLA converts a whole array of half precision before it reads any row.
            entries = Entries(Side(Addressing.INDICES, (ids,)), BY_POSITION)
            found = sum_rows(_as_rows(array), entries, (ids.size, 1, math.prod(after)), self.caller)
        else:
            by_rows = array.reshape(*before, self.table.rows, run, *after) if run != 1 else array
            found = jnp.take(by_rows, ids, axis, mode="clip", indices_are_sorted=True)
        return found.reshape(*before, ids.size * run, *after)
