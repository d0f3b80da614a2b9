"""Runs a cell without weights on the cells' primitives, which always have a product.

The cell gets one that nothing reads, with zeros for its weights. Those are [hidden, hidden], so
where its units do not meet, each sequence is cut into several of a few units each.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import CustomFunction, Expression, UntranslatableError
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives.cells import choice, derivative
from jaxops._src.primitives.cells.cell import Cell
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions
from jaxops._src.primitives.cells.rules import run_cell
from jaxops._src.primitives.recurrence import Bounds, State

_WIDTH = 32  # The units of one block, which then waits for no other.
# A custom rule may call its own function, so a search through the rules must stop somewhere.
_HIGHEST_ORDER = 4


def _mix_units(results: Sequence[Expression], order: int = _HIGHEST_ORDER) -> bool:
    """Whether there is a sum over units in them, or in their custom rules up to that order."""
    for expression in ex.in_order(results):
        if expression.operation == "row_sum":
            return True
        function = expression.detail
        if not isinstance(function, CustomFunction):
            continue
        if _mix_units(function.results, order) or (order and _rule_mixes_units(function, order)):
            return True
    return False


def _rule_mixes_units(function: CustomFunction, order: int) -> bool:
    try:
        rule = function.rule()
    except UntranslatableError:
        return False  # The derivative that needs this rule raises the error again.
    return _mix_units([*rule.results, *rule.derivatives], order - 1)


def is_too_wide(cell: Cell, hidden: int) -> bool:
    """Whether its units must stay together and no kernel holds them, so that zeros only cost."""
    return derivative.has_sums(cell) and hidden > max(_WIDTH, choice.most_units_in_cluster(cell))


@dataclasses.dataclass(frozen=True)
class _Folding:
    """Sequence `i` of `hidden` units becomes those from `i * parts` on, of `width` units each."""

    batch: int
    hidden: int
    width: int

    @property
    def parts(self) -> int:
        return -(-self.hidden // self.width)

    def fold(self, array: Array, batch_axis: int = 0) -> Array:
        """From [..., gates * hidden] to [..., gates * width]."""
        *leading, columns = array.shape
        gates = columns // self.hidden
        by_gate = self._padded(array.reshape(*leading, gates, self.hidden))
        by_part = by_gate.reshape(*leading, gates, self.parts, self.width)
        leading[batch_axis] *= self.parts
        return jnp.moveaxis(by_part, -2, batch_axis + 1).reshape(*leading, gates * self.width)

    def unfold(self, array: Array, batch_axis: int = 0) -> Array:
        """Undoes `fold` for one gate."""
        before, after = array.shape[:batch_axis], array.shape[batch_axis + 1 :]
        by_part = array.reshape(*before, self.batch, self.parts, *after)
        units_last = jnp.moveaxis(by_part, batch_axis + 1, -2)
        return lax.collapse(units_last, array.ndim - 1)[..., : self.hidden]

    def repeat(self, array: Array | None, batch_axis: int = 0) -> Array | None:
        """For what all units of a sequence share."""
        if array is None:
            return None
        shape = (*array.shape[: batch_axis + 1], self.parts, *array.shape[batch_axis + 1 :])
        repeated = jnp.broadcast_to(jnp.expand_dims(array, batch_axis + 1), shape)
        return lax.collapse(repeated, batch_axis, batch_axis + 2)

    def _padded(self, array: Array) -> Array:
        """With copies of the last unit. On zeros a cell may be NaN, and trip `jax_debug_nans`."""
        missing = self.parts * self.width - self.hidden
        if not missing:
            return array
        copies = jnp.broadcast_to(lax.stop_gradient(array[..., -1:]), (*array.shape[:-1], missing))
        return jnp.concatenate([array, copies], -1)


def run_without_weights(
    inputs: Array,
    parameters: tuple[Array, ...],
    state: State,
    bounds: Bounds,
    options: CellOptions,
    caller: Caller,
) -> tuple[Array, State]:
    """`y` and the final state. `parameters` have the shape of a state."""
    batch, hidden = state[0].shape
    is_folded = hidden > _WIDTH and not _mix_units(options.cell.results)
    folding = _Folding(batch, hidden, _WIDTH if is_folded else hidden)
    batch_axis = 1 - options.time_axis
    operands = CellOperands(
        inputs=(folding.fold(inputs, batch_axis),),
        weights=jnp.zeros((folding.width, folding.width), inputs.dtype),
        parameters=jax.tree.map(folding.fold, parameters),
        state=jax.tree.map(folding.fold, state),
        bounds=Bounds(folding.repeat(bounds.lengths), folding.repeat(bounds.resets, batch_axis)),
    )
    (y,), state, _, _ = run_cell(operands, options, caller)
    return folding.unfold(y, batch_axis), jax.tree.map(folding.unfold, state)
