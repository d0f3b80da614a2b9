"""A user's cell through time, as `lax.scan`."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.primitives.recurrence.layer import (
    Layer,
    Options,
    Saved,
    State,
    SweepGradients,
    by_gate,
)
from jaxops._src.primitives.recurrence.timeline import Timeline
from jaxops._src.primitives.recurrence.user_cell.cell import UserCell
from jaxops._src.primitives.recurrence.xla_form import stacked, sweep, unstacked


def _parts(layer: Layer, options: Options) -> tuple[UserCell, State, Array]:
    """The cell, its parameters, and `w_hh` as the caller gave it."""
    cell = cast(UserCell, options.cell)
    return cell, tuple(array[0] for array in layer.state[cell.states :]), by_gate(layer.w_hh)[0]


def sweep_forward(
    layer: Layer, options: Options, *, save: bool
) -> tuple[Array, State, Saved | None]:
    cell, parameters, w_hh = _parts(layer, options)

    def step(_: int, old: State, now: Any) -> tuple[State, Any]:
        inputs, is_active = now
        product = options.einsum("br,rk->bk", old[0], w_hh, layer.wide)
        gates = (tuple(jnp.split(a.astype(layer.wide), cell.gates, 1)) for a in (inputs, product))
        arguments = parameters, old, *gates
        if is_active is not None:  # The cell may be NaN in the padding, and so its derivatives.
            arguments = jax.tree.map(lambda a: jnp.where(is_active[:, None], a, 0), arguments)
        new, saved = cell.step_and_save(*arguments) if save else (cell(*arguments), ())
        count = cell.saved[0] if save else 0
        slopes, links = saved[:count], saved[count:]
        y = jnp.stack(new[: 1 + cell.others], 1).astype(layer.x.dtype)
        return new, Saved(y, stacked(slopes), stacked(links), None)

    is_active = None if layer.bounds.lengths is None else Timeline(layer, options).is_active()
    steps = jax.tree.map(lambda array: array[:, :, None], (layer.x, is_active))
    state, saved = sweep(step, layer, layer.state[: cell.states], steps, options, backward=False)
    saved = saved._replace(y=saved.y[:, :, 0])
    return saved.y, state + layer.state[cell.states :], saved if save else None


def sweep_backward(
    layer: Layer, saved: Saved, dy: Array, d_state: State, options: Options
) -> SweepGradients:
    (cell, parameters, w_hh), dtype = _parts(layer, options), layer.x.dtype

    def step(_: int, later: State, now: Any) -> tuple[State, Any]:
        dy, slopes, links = now
        own = map(jnp.add, later, jnp.unstack(dy.astype(layer.wide), axis=1))
        d_next = (*own, *later[1 + cell.others : cell.states])
        terms, direct, *gates = cell.step_back(
            parameters, unstacked(slopes) + unstacked(links), d_next
        )
        d_inputs, d_products = (lax.concatenate(arrays, 1).astype(dtype) for arrays in gates)
        dh = direct[0] + options.einsum("bk,rk->br", d_products, w_hh, layer.wide)
        totals = map(jnp.add, later[cell.states :], terms)
        return (dh, *direct[1:], *totals), (d_inputs, None if cell.shares_gradients else d_products)

    steps = dy[:, :, None], saved.slopes, saved.links
    state, (inputs, products) = sweep(step, layer, d_state, steps, options, backward=True)
    products = inputs if products is None else products
    by_unit = products.reshape(*products.shape[:3], cell.gates, layer.hidden).mT
    return SweepGradients(inputs[:, :, 0], by_unit, None, state)
