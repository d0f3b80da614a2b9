"""`scan_cell` for a cell that could be parsed, on the cells' primitives."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.recurrent.bounds import as_given, checked_lengths, nan_unless, split_resets
from jaxops._src.ops.recurrent.without_weights import run_without_weights
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions
from jaxops._src.primitives.cells.stages import run_stages
from jaxops._src.primitives.recurrence import Bounds, State


def _layout(
    closure: tuple[list[Array], list[Array]],
    inputs: Array,
    w_hh: Array | None,
    given: State,
    *bounds: Array | None,
    **static: Any,
) -> Layout:
    steps = axes_of(inputs)[:-1]
    states = tuple(spec_of(*axes_of(array)) for array in given)
    return (spec_of(*steps, ()), states), {"entries": merged([steps[static["options"].time_major]])}


@jitted(_layout)
def unit_scan(
    closure: tuple[list[Array], list[Array]],
    inputs: Array,
    w_hh: Array | None,
    given: State,
    lengths: Array | None,
    resets: Array | None,
    *,
    caller: Caller,
    options: CellOptions,
) -> tuple[Array, State]:
    """`closure` has the parameters, which broadcast to a state, and the later stages' weights."""
    parameters, later_weights = closure
    real = options.cell.real
    axis = options.time_axis
    if lengths is not None:
        inputs, lengths, is_valid = checked_lengths(inputs, lengths, axis)
    state = tuple(array.astype(real) for array in given)
    y = jnp.zeros((*inputs.shape[:2], state[0].shape[1]), inputs.dtype)
    if inputs.shape[axis] != 0:
        if resets is not None:
            resets, (is_discarded,) = split_resets(resets, lengths, options, 1)
            state = tuple(jnp.where(is_discarded, 0, array) for array in state)
        spread = tuple(jnp.broadcast_to(array.astype(real), state[0].shape) for array in parameters)
        bounds = Bounds(lengths, resets)
        if w_hh is None:
            y, state = run_without_weights(inputs, spread, state, bounds, options, caller)
        else:
            blocks = [w_hh, *(block.astype(w_hh.dtype) for block in later_weights)]
            operands = CellOperands((inputs,), lax.concatenate(blocks, 1), spread, state, bounds)
            (y,), state, _, _ = run_stages(operands, options, caller)
    final = [as_given(new[None], old[None], lengths) for new, old in zip(state, given, strict=True)]
    if lengths is not None:
        y = nan_unless(is_valid, y, 1 - axis)
        final = [nan_unless(is_valid, array, 1) for array in final]
    return y, tuple(array[0] for array in final)
