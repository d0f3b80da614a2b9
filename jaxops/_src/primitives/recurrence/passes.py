"""A layer's two passes: the large matrix products, which XLA does, around a loop over time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.primitives.recurrence import native_form, xla_form
from jaxops._src.primitives.recurrence.layer import (
    Cell,
    Layer,
    Options,
    Saved,
    State,
    by_gate,
)
from jaxops._src.primitives.recurrence.padding import Units, aligned
from jaxops._src.primitives.recurrence.step_sums import sum_outer_products, sum_steps
from jaxops._src.primitives.recurrence.sweep import has_few_steps
from jaxops._src.primitives.recurrence.timeline import Timeline


def _padded(layer: Layer, options: Options, native: bool) -> tuple[Units, Options]:
    hidden = layer.hidden
    size = aligned(hidden) if native else hidden
    return Units(layer, size), dataclasses.replace(options, padded_units=size - hidden)


def forward(
    layer: Layer, options: Options, *, native: bool, save: bool
) -> tuple[Array, State, Saved | None]:
    hidden = layer.hidden
    given = Units(layer, hidden)
    units, options = _padded(layer, options, native)
    layer = units.layer(layer)
    y, state, saved = (native_form if native else xla_form).sweep_forward(layer, options, save=save)
    return given.y(y), given.state(state), saved and Units(layer, aligned(hidden)).saved(saved)


def backward(
    layer: Layer,
    saved: Saved,
    dy: Array,
    d_state: State,
    options: Options,
    dw_dtype: np.dtype,
    *,
    native: bool,
) -> Layer:
    """Every gradient, and those of the matrices in `dw_dtype`. XLA drops those that are unused."""
    hidden = layer.hidden
    units, options = _padded(layer, options, native)
    arrays = units.layer(layer), units.saved(saved), units.y(dy), units.state(d_state)
    return Units(layer, hidden).layer(_gradients(*arrays, options, dw_dtype, native))


def _gradients(
    layer: Layer,
    saved: Saved,
    dy: Array,
    d_state: State,
    options: Options,
    dw_dtype: np.dtype,
    native: bool,
) -> Layer:
    if not has_few_steps(layer.x):
        # Else XLA folds their transposes into the products, and transposes the gates instead.
        w_ih, w_hh = lax.optimization_barrier((layer.w_ih, layer.w_hh))
        layer = layer._replace(w_ih=w_ih, w_hh=w_hh)
    d = (native_form if native else xla_form).sweep_backward(layer, saved, dy, d_state, options)
    previous = Timeline(layer, options).previous(saved.y, layer.state[0])
    dw_hh = sum_outer_products("dr,dhg->drhg", previous, d.products, options, dw_dtype)
    d_bias = sum_steps(d.inputs, layer.wide, options)
    if options.cell is Cell.GRU:
        # Fused into the concatenation, a sum would take XLA several times as long.
        sums = lax.optimization_barrier((d_bias, sum_steps(d.products, d_bias.dtype, options)))
        d_bias = jnp.concatenate([sums[0], sums[1][..., 2:]], -1)
    if layer.w_ih is None:
        return Layer(by_gate(d.inputs, 3), None, dw_hh, d_bias, None, d.state)
    if has_few_steps(layer.x):
        dx = options.einsum("tbk,fk->tbf", by_gate(d.inputs, 3), by_gate(layer.w_ih, 3))
    else:
        dx = options.einsum("tbdhg,fdhg->tbf", d.inputs, layer.w_ih)
    dw_hr = None
    if saved.unprojected is not None and d.outputs is not None:
        dw_hr = sum_outer_products("dh,dr->dhr", saved.unprojected, d.outputs, options, dw_dtype)
    return Layer(
        x=dx,
        w_ih=sum_outer_products("f,dhg->fdhg", layer.x, d.inputs, options, dw_dtype),
        w_hh=dw_hh,
        bias=d_bias,
        w_hr=dw_hr,
        state=d.state,
    )


def differentiable(layer: Layer, options: Options) -> list[Array]:
    """y and the final state as plain JAX. It is all wide, so that derivatives round only once."""
    wide = jax.tree.map(lambda array: array.astype(layer.wide), layer.floats())
    options = dataclasses.replace(options, may_unroll=False)
    y, state, _ = forward(wide._replace(bounds=layer.bounds), options, native=False, save=False)
    return [y.astype(layer.x.dtype), *state]


def plain_step(layer: Layer, options: Options) -> list[Array]:
    """The same for one step, where half precision has no sum over steps to round."""

    def narrow(layer: Layer) -> list[Array]:
        return jax.tree.leaves(forward(layer, options, native=False, save=False))

    if layer.x.dtype == layer.wide:
        return narrow(layer)
    return lax.platform_dependent(
        layer, cpu=functools.partial(differentiable, options=options), default=narrow
    )
