"""The loops over time as `lax.scan`, one for each direction.

The products have their gates one after another, so XLA cancels the transposition that packed the
weights, and fuses all else in a step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.primitives.recurrence import cells
from jaxops._src.primitives.recurrence.layer import (
    Cell,
    Layer,
    Options,
    Saved,
    State,
    SweepGradients,
    by_gate,
    has_few_steps,
)
from jaxops._src.primitives.recurrence.timeline import Timeline


def _steps_to_unroll(time: int, options: Options) -> int:
    """Each turn of a loop has kernels and copies of its own. But unrolling costs compilation."""
    if not options.may_unroll or not isinstance(time, int):
        return 1
    return time if time <= 16 else 4 if custom_call.is_for_gpu() else 1


def _sweep(
    step: Any, layer: Layer, state: State, steps: Any, options: Options, *, backward: bool
) -> tuple[State, Any]:
    """Scans `step(direction, state, slice of steps)`. The padding is skipped, and yields 0."""

    timeline, lengths = Timeline(layer, options, backward=backward), layer.bounds.lengths

    def scan(direction: int) -> tuple[State, Any]:
        def masked_step(old: State, now: Any) -> tuple[State, Any]:
            time, (is_cut, inputs) = now
            if is_cut is not None:
                old = tuple(jnp.where(is_cut[:, None], 0, array) for array in old)
            new, outputs = step(direction, old, inputs)
            if lengths is None:
                return new, outputs

            def if_active(array: Array, otherwise: Any = 0) -> Array:
                is_active = jnp.expand_dims(time < lengths, range(1, array.ndim))
                return jnp.where(is_active, array, otherwise)

            return jax.tree.map(if_active, new, old), jax.tree.map(if_active, outputs)

        times = jnp.arange(timeline.time, dtype=jnp.int32)
        own = timeline.cuts(direction), jax.tree.map(lambda array: array[:, :, direction], steps)
        own = jax.tree.map(lambda array: array.swapaxes(0, options.time_axis), own)
        initial = tuple(array[direction] for array in state)
        reverse, unroll = timeline.is_reversed[direction], _steps_to_unroll(timeline.time, options)
        return lax.scan(masked_step, initial, (times, own), reverse=reverse, unroll=unroll)

    finals, outputs = zip(*map(scan, range(len(layer.w_hh))), strict=True)
    return (
        jax.tree.map(lambda *parts: jnp.stack(parts), *finals),
        jax.tree.map(lambda *parts: jnp.stack(parts, 2).swapaxes(0, options.time_axis), *outputs),
    )


def sweep_forward(
    layer: Layer, options: Options, *, save: bool
) -> tuple[Array, State, Saved | None]:
    dtype, wide, gates = layer.x.dtype, layer.bias.dtype, options.cell.gates
    projected = options.einsum("tbf,fdk->tbdk", layer.x, by_gate(layer.w_ih))
    w_hh, bias = jnp.unstack(by_gate(layer.w_hh)), jnp.unstack(by_gate(layer.bias)[:, None])
    w_hr = None if layer.w_hr is None else jnp.unstack(layer.w_hr)

    def step(direction: int, old: State, projected: Array) -> tuple[State, Any]:
        product = options.einsum("br,rk->bk", old[0], w_hh[direction], wide)
        terms = (jnp.split(array.astype(wide), gates, 1) for array in (projected, product))
        biases = jnp.split(bias[direction], layer.bias.shape[-1], 1)
        new, derivatives = cells.step(next(terms), next(terms), biases, old, options)
        unprojected = None
        if w_hr is not None:
            unprojected = new[0]
            new = (options.einsum("bh,hr->br", unprojected, w_hr[direction], wide), new[1])
        outputs = Saved(new[0], *derivatives, unprojected) if save else new[0]
        return new, jax.tree.map(lambda array: array.astype(dtype), outputs)

    state, outputs = _sweep(step, layer, layer.state, projected, options, backward=False)
    return (outputs.y, state, outputs) if save else (outputs, state, None)


def sweep_backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options
) -> SweepGradients:
    dtype, wide, is_gru = layer.x.dtype, layer.bias.dtype, options.cell is Cell.GRU
    # Over many steps it is the weights that are transposed, once.
    flat = by_gate if has_few_steps(layer.x) else lambda a: lax.collapse(a, a.ndim - 2)
    w_hh = jnp.unstack(flat(layer.w_hh))
    w_hr = None if layer.w_hr is None else jnp.unstack(layer.w_hr)

    def step(direction: int, later: State, now: Any) -> tuple[State, Any]:
        dy, derivatives = jax.tree.map(lambda array: array.astype(wide), now)
        dh, d_output = later[0] + dy, None
        if w_hr is not None:
            dh, d_output = options.einsum("br,hr->bh", dh, w_hr[direction], wide), dh
        dc = later[1] if options.cell is Cell.LSTM else None
        d_input, d_product, d_kept = cells.step_back(derivatives, dh, dc, options.cell)
        dh = options.einsum("bk,rk->br", flat(d_product), w_hh[direction], wide)
        earlier = (dh,) if d_kept is None else (dh + d_kept,) if is_gru else (dh, d_kept)
        outputs = (d_input, d_product if is_gru else None, d_output)
        return earlier, jax.tree.map(lambda array: array.astype(dtype), outputs)

    steps = (dy, (saved.slopes, saved.links))
    state, (inputs, products, outputs) = _sweep(step, layer, d_state, steps, options, backward=True)
    return SweepGradients(inputs, products if is_gru else inputs, outputs, state)
