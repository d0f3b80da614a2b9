"""The loops over time on the native kernels, with the same results as in xla_form.py.

The kernels know no projection. Since (m @ w_hr) @ w_hh = m @ (w_hr @ w_hh), a projected LSTM is a
plain one in its unprojected output m, and y = m @ w_hr is one large product afterwards. That saves
every step a second exchange between blocks.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.primitives.recurrence import ffi
from jaxops._src.primitives.recurrence.layer import Layer, Options, Saved, State, SweepGradients
from jaxops._src.primitives.recurrence.timeline import Timeline


def _square_weights(layer: Layer, options: Options) -> Array:
    """[d, h, h, g]"""
    if layer.w_hr is None:
        return layer.w_hh
    exact = dataclasses.replace(options, precision=(lax.Precision.HIGHEST, lax.Precision.HIGHEST))
    return exact.einsum("dkr,drhg->dkhg", layer.w_hr, layer.w_hh)


def sweep_forward(
    layer: Layer, options: Options, *, save: bool
) -> tuple[Array, State, Saved | None]:
    if layer.w_ih is None:
        projected = layer.x.reshape(*layer.steps_shape, 1, options.cell.gates, layer.hidden).mT
    else:
        projected = options.product_with(layer.x)("tbf,fdhg->tbdhg", layer.x, layer.w_ih)
    timeline, wide, state = Timeline(layer, options), layer.wide, layer.state
    if layer.w_hr is not None:
        # No m stands behind the initial h, so its product joins the first step's input.
        product = options.einsum("dbr,drhg->dbhg", state[0], layer.w_hh)
        first = projected.at[timeline.first_steps()]
        projected = first.add(product, mode="promise_in_bounds", unique_indices=True)
        state = (jnp.zeros_like(state[1]), state[1])

    weights = jnp.moveaxis(_square_weights(layer, options), 1, 3)
    bounds = layer.bounds.lengths, timeline.packed_cuts()
    y, slopes, links, state = ffi.forward(
        projected, weights, layer.bias, state, bounds, options, save=save
    )
    unprojected = None
    if layer.w_hr is not None:
        unprojected, y = y, options.einsum("tbdh,dhr->tbdr", y, layer.w_hr)
        h = options.einsum("dbh,dhr->dbr", state[0], layer.w_hr, wide)
        state = (timeline.if_started(h, layer.state[0]), state[1])
    return y, state, None if slopes is None else Saved(y, slopes, links, unprojected)


def sweep_backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options
) -> SweepGradients:
    assert saved.slopes is not None
    timeline, wide = Timeline(layer, options), layer.wide
    dm, d_last = dy, d_state
    if layer.w_hr is not None:
        dm = options.einsum("tbdr,dhr->tbdh", dy, layer.w_hr)
        d_last = (options.einsum("dbr,dhr->dbh", d_state[0], layer.w_hr, wide), d_state[1])

    weights, backwards = _square_weights(layer, options), Timeline(layer, options, backward=True)
    bounds = layer.bounds.lengths, backwards.packed_cuts()
    inputs, products, (bypassed, *dc) = ffi.backward(
        dm, saved.slopes, saved.links, weights, d_last, bounds, options
    )
    first = products.at[timeline.first_steps()].get(mode="promise_in_bounds")
    dh = options.einsum("dbhg,drhg->dbr", first, layer.w_hh, wide)
    if layer.w_hr is None:
        return SweepGradients(inputs, products, None, (dh + bypassed, *dc))

    passed_back = options.einsum("tbdhg,drhg->tbdr", products, layer.w_hh, wide)
    later = backwards.previous(passed_back, d_state[0])
    outputs = timeline.without_padding(dy.astype(wide) + later).astype(dy.dtype)
    return SweepGradients(inputs, products, outputs, (timeline.if_started(dh, d_state[0]), *dc))
