"""A layer's two passes: the large matrix products, which XLA does, around a loop over time."""

import dataclasses
import functools
import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._src.primitives.recurrence import native_form, xla_form
from jaxops._src.primitives.recurrence.ffi import allows_tf32
from jaxops._src.primitives.recurrence.layer import (
    Cell,
    Layer,
    Options,
    Saved,
    State,
    by_gate,
    has_few_steps,
)
from jaxops._src.primitives.recurrence.padding import Units, aligned
from jaxops._src.primitives.recurrence.timeline import Timeline
from jaxops._src.primitives.recurrence.user_cell import native_form as user_native_form
from jaxops._src.primitives.recurrence.user_cell import xla_form as user_xla_form


def _form(options: Options, native: bool) -> ModuleType:
    if isinstance(options.cell, Cell):
        return native_form if native else xla_form
    return user_native_form if native else user_xla_form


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
    y, state, saved = _form(options, native).sweep_forward(layer, options, save=save)
    return given.y(y), given.state(state), saved and Units(layer, aligned(hidden)).saved(saved)


def _is_exact(array: Array, options: Options) -> bool:
    """Whether nothing is rounded to fewer bits than sums have, so that their errors show."""
    return array.dtype.itemsize > 4 or (
        array.dtype.itemsize == 4 and not allows_tf32(options.precision)
    )


def _sum_steps(gates: Array, wide: DTypeLike, options: Options) -> Array:
    if options.is_partitioned or not _is_exact(gates, options):
        return gates.sum((0, 1), wide)
    # In two levels, which the barrier keeps XLA from merging.
    return lax.optimization_barrier(gates.sum(options.time_axis, wide)).sum(0)


def _over_steps(formula: str, a: Array, b: Array, options: Options, dtype: np.dtype) -> Array:
    """Sums an outer product over time and batch, which `formula` leaves out, to `dtype`.

    With exact products, the rounding of that long sum is most of the error, so it is blocked. The
    partial sums take at most an eighth of the memory of `b`, or 2^16 elements.
    """
    product = options.product_with(a)
    if options.is_partitioned:
        return product("tb" + formula.replace(",", ",tb"), a, b)
    steps = a.shape[0] * a.shape[1]
    blocks = 1
    size = a.shape[-1] * math.prod(b.shape[2:])
    if _is_exact(b, options) and isinstance(steps * size, int) and size != 0:
        most = min(max(steps // (8 * a.shape[-1]), min(steps // 64, 2**16 // size)), 32)
        blocks = max((count for count in range(1, most + 1) if steps % count == 0), default=1)
    a, b = (array.reshape(blocks, steps // blocks, *array.shape[2:]) for array in (a, b))
    if blocks == 1:
        whole = functools.partial(product, "s" + formula.replace(",", ",s"))
        if dtype == b.dtype:
            return whole(a[0], b[0])
        return lax.platform_dependent(
            a[0],
            b[0],
            cpu=lambda a, b: whole(a, b.astype(dtype)),  # It lacks this product for bfloat16.
            default=lambda a, b: whole(a, b, dtype),
        )
    return options.einsum("ks" + formula.replace(",", ",ks").replace(">", ">k"), a, b).sum(0)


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
    d = _form(options, native).sweep_backward(layer, saved, dy, d_state, options)
    previous = Timeline(layer, options).previous(saved.y, layer.state[0])
    dw_hh = _over_steps("dr,dhg->drhg", previous, d.products, options, dw_dtype)
    if layer.w_ih is None:
        return Layer(d.inputs, None, dw_hh, None, None, d.state)
    d_bias = _sum_steps(d.inputs, layer.wide, options)
    if options.cell is Cell.GRU:
        # Fused into the concatenation, a sum would take XLA several times as long.
        sums = lax.optimization_barrier((d_bias, _sum_steps(d.products, d_bias.dtype, options)))
        d_bias = jnp.concatenate([sums[0], sums[1][..., 2:]], -1)
    if has_few_steps(layer.x):
        dx = options.einsum("tbk,fk->tbf", by_gate(d.inputs, 3), by_gate(layer.w_ih, 3))
    else:
        dx = options.einsum("tbdhg,fdhg->tbf", d.inputs, layer.w_ih)
    dw_hr = None
    if saved.unprojected is not None and d.outputs is not None:
        dw_hr = _over_steps("dh,dr->dhr", saved.unprojected, d.outputs, options, dw_dtype)
    return Layer(
        x=dx,
        w_ih=_over_steps("f,dhg->fdhg", layer.x, d.inputs, options, dw_dtype),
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
