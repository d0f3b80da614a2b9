"""A stack of recurrent layers, from checked arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype
from jaxops._src.core.primitive import Caller
from jaxops._src.core.recurrent_params import Params, architecture_of
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.ops.recurrent.bounds import as_given, checked_lengths, nan_unless, split_resets
from jaxops._src.ops.recurrent.packing import pack_layer
from jaxops._src.primitives import recurrence
from jaxops._src.primitives.recurrence import Bounds, Cell, Clip, Options, State


def resolve_precision(op: str, precision: Any, dtype: np.dtype) -> Any:
    """As jnp.dot would here and now. The products are traced later, under other defaults."""
    matrix = jax.ShapeDtypeStruct((1, 1), dtype)
    try:
        product = jax.make_jaxpr(functools.partial(lax.dot, precision=precision))(matrix, matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: precision must be as for jnp.dot, got {precision!r}") from error
    return product.eqns[-1].params["precision"] or (lax.Precision.DEFAULT,) * 2


def _drop_out(y: Array, rate: float, key: Array, time_axis: int) -> Array:
    # Drawn batch-major, so that the layout does not change the result.
    shape = (y.shape[1 - time_axis], y.shape[time_axis], y.shape[2])
    is_kept = jax.random.bernoulli(key, np.float32(1 - rate), shape).swapaxes(0, 1 - time_axis)
    scale = 1 / (1 - rate) if rate < 1 else 0
    return jnp.where(is_kept, y.astype(accumulation_dtype(y.dtype)) * scale, 0).astype(y.dtype)


def _layout(
    x: Array, _: Params, given: State | None, *__: Any, cell: Cell, time_major: bool, **___: Any
) -> Layout:
    """A state keeps the sharding that it was given in, so that a `scan` can carry it."""
    steps = axes_of(x)[:-1]
    batch = [steps[time_major]] if x.ndim == 3 else []
    states = [spec_of((), *batch, ())] * (2 if cell is Cell.LSTM else 1)
    states = states if given is None else [spec_of(*axes_of(array)) for array in given]
    return (spec_of(*steps, ()), tuple(states)), {"entries": merged(batch)}


@jitted(_layout)
def run_stack(
    x: Array,
    params: Params,
    given: State | None,
    lengths: Array | None,
    resets: Array | None,
    key: Array | None,
    *,
    caller: Caller,
    cell: Cell,
    time_major: bool,
    reverse: bool,
    clip: Clip | None,
    dropout: float,
    precision: Any,
) -> tuple[Array, State]:
    with jax.numpy_dtype_promotion("standard"):
        dtype = inexact_dtype(jnp.result_type(x, *jax.tree.leaves(params)))
    wide, architecture = accumulation_dtype(dtype), architecture_of(caller.op, params, caller.op)
    is_batched, path = x.ndim == 3, recurrence.forced_path.value
    options = Options(
        cell=cell,
        clip=clip,
        time_major=time_major and is_batched,
        reverse=reverse,
        precision=resolve_precision(caller.op, precision, dtype),
        path=path,
    )
    if not is_batched:
        x, lengths, resets = jax.tree.map(lambda array: array[None], (x, lengths, resets))
        given = jax.tree.map(lambda array: array[:, None], given)

    time_axis, directions = options.time_axis, architecture.directions
    time, batch = x.shape[time_axis], x.shape[1 - time_axis]
    sizes = (architecture.output_size, architecture.hidden_size)[: 2 if cell is Cell.LSTM else 1]
    given = given or tuple(jnp.zeros((len(params) * directions, batch, n), wide) for n in sizes)
    if any(map(jnp.iscomplexobj, given)) and dtype.kind != "c":
        raise TypeError(f"{caller.op}: initial_state is complex, but x and params are {dtype}")
    x = x.astype(dtype)
    if lengths is not None:
        x, lengths, is_valid = checked_lengths(x, lengths, time_axis)

    is_discarded = None
    if resets is not None and time != 0:
        resets, is_discarded = split_resets(resets, lengths, options, directions)

    finals = []
    for index, weights in enumerate(params):
        if index and key is not None:
            x = _drop_out(x, dropout, jax.random.fold_in(key, index), time_axis)
        state = tuple(a[index * directions : (index + 1) * directions].astype(wide) for a in given)
        if is_discarded is not None:
            state = tuple(jnp.where(is_discarded, 0, array) for array in state)
        if time == 0 or architecture.hidden_size == 0:
            y = jnp.zeros((*x.shape[:2], directions, sizes[0]), dtype)
        else:
            layer = pack_layer(x, weights, state, Bounds(lengths, resets), cell)
            y, state = recurrence.run_layer(layer, options, caller)
        x = lax.collapse(y, 2)
        finals.append(state)

    final = tuple(
        as_given(jnp.concatenate(parts), array, lengths)
        for array, *parts in zip(given, *finals, strict=True)
    )
    if lengths is not None:
        x = nan_unless(is_valid, x, 1 - time_axis)
        final = tuple(nan_unless(is_valid, array, 1) for array in final)
    return (x, final) if is_batched else (x[0], tuple(array[:, 0] for array in final))
