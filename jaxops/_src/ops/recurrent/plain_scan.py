"""`scan_cell` for any cell at all, as a `lax.scan` that JAX differentiates."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.ops.recurrent.bounds import as_given, checked_lengths, nan_unless
from jaxops._src.ops.recurrent.cell_tracing import TracedCell
from jaxops._src.primitives.recurrence import State


def _without_padding(arrays: Any, constants: list[Array], lengths: Array, time: Array) -> Any:
    """So that nothing in the padding can turn a gradient to NaN.

    Closed-over values have one gradient for all sequences, and zero times NaN would reach it. So
    the padding then repeats the longest sequence, as long as that lasts.
    """
    # In `shard_map`, a shared value's gradient is summed over the devices inside the cell.
    varying = [jax.typeof(array).mat.varying for array in constants]
    shared = tuple({axis for axes in varying for axis in jax.typeof(lengths).mat.varying - axes})
    is_active, longest = (time < lengths)[:, None], lax.pmax(lengths.max(initial=0), shared)
    places = lax.iota(np.int32, lengths.shape[0])
    places += lax.axis_index(shared) * lengths.shape[0] if shared else 0
    places = jnp.where(lengths == longest, places, -1)
    is_longest = places == lax.pmax(places.max(initial=0), shared)

    def padded(array: Array) -> Array:
        filler = jnp.where(is_longest[:, None], array, 0).sum(0, keepdims=True) if constants else 0
        return jnp.where(is_active, array, lax.psum(lax.stop_gradient(filler), shared))

    def while_any_lasts(constant: Array) -> Array:
        if not is_inexact(constant.dtype):
            return constant
        return jnp.where(time < longest, constant, lax.stop_gradient(constant))

    return jax.tree.map(padded, arrays), [*map(while_any_lasts, constants)]


@functools.partial(jax.jit, static_argnames=("cell", "axis", "reverse", "precision"))
def plain_scan(
    constants: list[Array],
    inputs: Array,
    w_hh: Array | None,
    given: State,
    lengths: Array | None,
    resets: Array | None,
    *,
    cell: TracedCell,
    axis: int,
    reverse: bool,
    precision: Any,
) -> tuple[Array, State]:
    dtype, wide, count = inputs.dtype, accumulation_dtype(inputs.dtype), inputs.shape[axis]
    if lengths is not None:
        inputs, lengths, is_valid = checked_lengths(inputs, lengths, axis)
    # Wide, so that its gradient is summed so.
    w_hh = None if w_hh is None else w_hh.astype(wide)
    times = jnp.arange(count, dtype=np.int32)
    cuts = None if resets is None else resets.swapaxes(0, axis)
    if cuts is not None and reverse:
        ends = count if lengths is None else lengths[None]
        cuts = jnp.roll(cuts, -1, 0) & (times[:, None] + 1 < ends)

    def gates_of(array: Array) -> State:
        return tuple(jnp.split(array.astype(wide), cell.gates, 1))

    def step(old: State, now: Any) -> tuple[State, Array]:
        time, inputs, is_cut = now
        state, closure = old, constants
        if is_cut is not None:
            state = tuple(jnp.where(is_cut[:, None], 0, array) for array in state)
        if lengths is not None:
            (state, inputs), closure = _without_padding((state, inputs), constants, lengths, time)
        products: State = ()
        if w_hh is not None:
            message = state[0].astype(dtype).astype(wide)
            products = gates_of(jnp.dot(message, w_hh, precision=precision))
        new = cell(closure, state, gates_of(inputs), products)
        if lengths is None:
            return new, new[0].astype(dtype)
        kept: Any = functools.partial(jnp.where, (time < lengths)[:, None])
        return tuple(map(kept, new, old)), kept(new[0], 0).astype(dtype)

    steps = times, inputs.swapaxes(0, axis), cuts
    initial = tuple(array.astype(wide) for array in given)
    unroll = 4 if isinstance(count, int) and jax.default_backend() == "gpu" else 1
    final, y = lax.scan(step, initial, steps, reverse=reverse, unroll=unroll)
    y = y.swapaxes(0, axis)
    final = tuple(as_given(a[None], b[None], lengths) for a, b in zip(final, given, strict=True))
    if lengths is not None:
        y, final = (
            nan_unless(is_valid, y, 1 - axis),
            tuple(nan_unless(is_valid, a, 1) for a in final),
        )
    return y, tuple(array[0] for array in final)
