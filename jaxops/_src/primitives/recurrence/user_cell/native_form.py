"""A user's cell through time, as custom calls. The other end is src/ffi/user_cells.h."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._src.core import custom_call
from jaxops._src.primitives.recurrence.ffi import as_one_model, loop_attributes, room_to_align
from jaxops._src.primitives.recurrence.layer import Layer, Options, Saved, State, SweepGradients
from jaxops._src.primitives.recurrence.timeline import Timeline
from jaxops._src.primitives.recurrence.user_cell.cell import UserCell


def _call(target: str, source: str, operands: Any, results: Any, options: Options) -> list[Any]:
    cell = cast(UserCell, options.cell)
    sizes = {"gates": np.int32(cell.gates), "has_sums": cell.has_sums}
    return custom_call.ffi_call(
        target, operands, results, options=loop_attributes(options), source=source, **sizes
    )


def _planes(arrays: State) -> Array | None:
    return jnp.stack(arrays) if arrays else None


def sweep_forward(
    layer: Layer, options: Options, *, save: bool
) -> tuple[Array, State, Saved | None]:
    cell = cast(UserCell, options.cell)

    def call(weights: Array, x: Array, state: State, lengths: Any, cuts: Any) -> tuple[Any, State]:
        units, first = (*x.shape[:3], 1, layer.hidden), state[0].astype(x.dtype)
        saved = [
            ShapeDtypeStruct((*units, n), layer.wide) if n else None
            for n in (cell.saved if save else (0, 0))
        ]
        initial, parameters = _planes(state[: cell.states]), state[cell.states :]
        y, slopes, links, final, _, others = _call(
            "jaxops_cell_forward",
            cell.forward_source(save=save),
            [x, weights, _planes(parameters), lengths, first, initial, cuts],
            [
                ShapeDtypeStruct(units, x.dtype),
                *saved,
                initial,
                room_to_align(weights, first, options),
                ShapeDtypeStruct((*units[:3], cell.others, layer.hidden), x.dtype)
                if cell.others
                else None,
            ],
            options,
        )
        y = y if others is None else jnp.concatenate([y, others], 3)
        return (y, slopes, links), (*jnp.unstack(final), *parameters)

    bounds = layer.bounds.lengths, Timeline(layer, options).packed_cuts()
    weights = jnp.moveaxis(layer.w_hh, 1, 3)
    (y, slopes, links), state = as_one_model(call, options, weights, layer.x, layer.state, *bounds)
    return y, state, Saved(y, slopes, links, None) if save else None


def sweep_backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options
) -> SweepGradients:
    cell, count = cast(UserCell, options.cell), len(d_state)

    def call(
        weights: Array, steps: Any, state: State, lengths: Any, cuts: Any
    ) -> tuple[Any, State]:
        (*rows, _, hidden), later, parameters = (
            steps[0].shape,
            _planes(state[:count]),
            state[count:],
        )
        y, others = steps[0][:, :, :, :1], steps[0][:, :, :, 1:] if cell.others else None
        shapes = (*rows, cell.gates * hidden), (*rows, 1, hidden, cell.gates)
        *gradients, earlier, _ = _call(
            "jaxops_cell_backward",
            cell.backward_source(),
            [y, *steps[1:], weights, _planes(parameters), lengths, later, cuts, others],
            [
                *(ShapeDtypeStruct(s, dy.dtype) for s in shapes),
                later,
                room_to_align(weights, None, options),
            ],
            options,
        )
        return gradients, jnp.unstack(earlier)

    bounds = layer.bounds.lengths, Timeline(layer, options, backward=True).packed_cuts()
    steps, state = (dy, saved.slopes, saved.links), d_state + layer.state[cell.states :]
    (inputs, products), (bypassed, *rest) = as_one_model(
        call, options, layer.w_hh, steps, state, *bounds
    )
    first = products.at[Timeline(layer, options).first_steps()].get(mode="promise_in_bounds")
    dh = options.einsum("dbhg,drhg->dbr", first, layer.w_hh, layer.wide)
    return SweepGradients(inputs, products, None, (dh + bypassed, *rest))
