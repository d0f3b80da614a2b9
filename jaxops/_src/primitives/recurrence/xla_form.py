"""The built-in cells' steps, for `lax.scan`.

The products have their gates one after another, so XLA cancels the transposition that packed the
weights, and fuses all else in a step.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.primitives.recurrence import cells
from jaxops._src.primitives.recurrence.layer import (
    Cell,
    Layer,
    Options,
    Saved,
    State,
    SweepGradients,
    by_gate,
)
from jaxops._src.primitives.recurrence.sweep import has_few_steps
from jaxops._src.primitives.recurrence.xla_sweep import stacked, sweep, unstacked


def _formulas(options: Options) -> tuple[cells.Formulas, cells.Option]:
    low, high, clips_nan = options.clip or (None, None, False)
    is_relu = True if options.cell is Cell.RELU else None
    return cells.FORMULAS[options.cell], cells.Option(
        low, high, low if clips_nan else math.nan, is_relu
    )


def sweep_forward(
    layer: Layer, options: Options, *, save: bool
) -> tuple[Array, State, Saved | None]:
    dtype, wide, gates = layer.x.dtype, layer.wide, options.cell.gates
    formulas, option = _formulas(options)
    projected = layer.x[:, :, None]
    if layer.w_ih is not None:
        projected = options.einsum("tbf,fdk->tbdk", layer.x, by_gate(layer.w_ih))
    w_hh, bias = jnp.unstack(by_gate(layer.w_hh)), jnp.unstack(by_gate(layer.bias)[:, None])
    w_hr = None if layer.w_hr is None else jnp.unstack(layer.w_hr)

    def step(direction: int, old: State, projected: Array) -> tuple[State, Any]:
        product = options.einsum("br,rk->bk", old[0], w_hh[direction], wide)
        inputs, products = (jnp.split(a.astype(wide), gates, 1) for a in (projected, product))
        biases = jnp.split(bias[direction], layer.bias.shape[-1], 1)
        inputs = [*map(jnp.add, inputs, biases), *biases[gates:]]
        new, slopes, links = formulas.forward(option, old, inputs, products)
        unprojected = None
        if w_hr is not None:
            unprojected = new[0]
            new = (options.einsum("bh,hr->br", unprojected, w_hr[direction], wide), new[1])
        outputs = Saved(new[0], stacked(slopes), stacked(links), unprojected) if save else new[0]
        return tuple(new), jax.tree.map(lambda array: array.astype(dtype), outputs)

    state, outputs = sweep(step, layer, layer.state, projected, options, backward=False)
    return (outputs.y, state, outputs) if save else (outputs, state, None)


def sweep_backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options
) -> SweepGradients:
    dtype, wide, is_gru = layer.x.dtype, layer.wide, options.cell is Cell.GRU
    # Over many steps it is the weights that are transposed, once.
    flat = by_gate if has_few_steps(layer.x) else lambda a: lax.collapse(a, a.ndim - 2)
    w_hh = jnp.unstack(flat(layer.w_hh))
    w_hr = None if layer.w_hr is None else jnp.unstack(layer.w_hr)

    def step(direction: int, later: State, now: Any) -> tuple[State, Any]:
        dy, derivatives = jax.tree.map(lambda array: array.astype(wide), now)
        dh, d_output = later[0] + dy, None
        if w_hr is not None:
            dh, d_output = options.einsum("br,hr->bh", dh, w_hr[direction], wide), dh
        slopes, links = map(unstacked, derivatives)
        direct, *gates = _formulas(options)[0].backward(slopes, links, (dh, *later[1:]))
        d_input, d_product = (jnp.stack(arrays, -1) for arrays in gates)
        dh = options.einsum("bk,rk->br", flat(d_product), w_hh[direction], wide)
        earlier = (dh + direct[0] if is_gru else dh, *direct[1:])
        outputs = (d_input, d_product if is_gru else None, d_output)
        return earlier, jax.tree.map(lambda array: array.astype(dtype), outputs)

    steps = (dy, (saved.slopes, saved.links))
    state, (inputs, products, outputs) = sweep(step, layer, d_state, steps, options, backward=True)
    return SweepGradients(inputs, products if is_gru else inputs, outputs, state)
