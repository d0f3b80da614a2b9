"""A layer's two passes: the large matrix products, which XLA does, around a loop over time."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.primitives.recurrence import native_form, xla_form
from jaxops._src.primitives.recurrence.layer import Cell, Layer, Options, Saved, State
from jaxops._src.primitives.recurrence.timeline import Timeline


def forward(
    layer: Layer, options: Options, *, native: bool, save: bool
) -> tuple[Array, State, Saved | None]:
    projected = options.einsum("tbf,fdhg->tbdhg", layer.x, layer.w_ih)
    return (native_form if native else xla_form).sweep_forward(layer, projected, options, save=save)


def backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options, *, native: bool
) -> Layer:
    """Every gradient. XLA drops the products of those that are not used."""
    d = (native_form if native else xla_form).sweep_backward(layer, saved, dy, d_state, options)
    previous = Timeline(layer, options).previous(saved.y, layer.state[0])
    d_bias = d.inputs.sum((0, 1), layer.bias.dtype)
    if options.cell is Cell.GRU:
        d_bias = jnp.concatenate([d_bias, d.products.sum((0, 1), d_bias.dtype)[..., 2:]], -1)
    dw_hr = None
    if saved.unprojected is not None and d.outputs is not None:
        dw_hr = options.einsum("tbdh,tbdr->dhr", saved.unprojected, d.outputs)
    return Layer(
        x=options.einsum("tbdhg,fdhg->tbf", d.inputs, layer.w_ih),
        w_ih=options.einsum("tbf,tbdhg->fdhg", layer.x, d.inputs),
        w_hh=options.einsum("tbdr,tbdhg->drhg", previous, d.products),
        bias=d_bias,
        w_hr=dw_hr,
        state=d.state,
        lengths=None,
    )


def differentiable(layer: Layer, options: Options) -> list[Array]:
    """y and the final state as plain JAX. It is all wide, so that derivatives round only once."""
    floats = layer._replace(lengths=None)
    wide = jax.tree.map(lambda array: array.astype(layer.bias.dtype), floats)
    y, state, _ = forward(wide._replace(lengths=layer.lengths), options, native=False, save=False)
    return [y.astype(layer.x.dtype), *state]
