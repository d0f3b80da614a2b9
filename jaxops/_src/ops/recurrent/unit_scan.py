"""`scan_cell` for a cell that could be translated, on the recurrence's primitives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.recurrent.bounds import as_given, checked_lengths, nan_unless, split_resets
from jaxops._src.primitives.recurrence import Bounds, Layer, Options, State, run_layer


def _layout(_: Any, inputs: Array, __: Any, given: State, *___: Any, **static: Any) -> Layout:
    steps, states = axes_of(inputs)[:-1], tuple(spec_of(*axes_of(array)) for array in given)
    return (spec_of(*steps, ()), states), {"entries": merged([steps[static["options"].time_major]])}


@jitted(_layout)
def unit_scan(
    parameters: list[Array],
    inputs: Array,
    w_hh: Array,
    given: State,
    lengths: Array | None,
    resets: Array | None,
    *,
    caller: Caller,
    options: Options,
) -> tuple[Array, State]:
    """`y` has the cell's outputs side by side."""
    wide, axis, hidden = accumulation_dtype(inputs.dtype), options.time_axis, len(w_hh)
    if lengths is not None:
        inputs, lengths, is_valid = checked_lengths(inputs, lengths, axis)
    state = tuple(array[None].astype(wide) for array in given)
    y = jnp.zeros((*inputs.shape[:2], 1, hidden), inputs.dtype)
    if inputs.shape[axis] != 0:
        if resets is not None:
            resets, is_discarded = split_resets(resets, lengths, options, 1)
            state = tuple(jnp.where(is_discarded, 0, array) for array in state)
        state += tuple(jnp.broadcast_to(array.astype(wide), state[0].shape) for array in parameters)
        by_unit = w_hh.reshape(1, hidden, options.cell.gates, hidden).mT
        layer = Layer(inputs, None, by_unit, None, None, state, Bounds(lengths, resets))
        y, state = run_layer(layer, options, caller)
    y, final = (
        jax.lax.collapse(y, 2),
        [as_given(a, b[None], lengths) for a, b in zip(state, given, strict=False)],
    )
    if lengths is not None:
        y, final = nan_unless(is_valid, y, 1 - axis), [nan_unless(is_valid, a, 1) for a in final]
    return y, tuple(array[0] for array in final)
