"""Checks the arguments that the recurrent ops share."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.primitive import Caller
from jaxops._src.core.recurrent_params import (
    Architecture,
    LSTMState,
    Params,
    architecture_of,
    map_params,
)
from jaxops._src.core.validate import Checkable, Input
from jaxops._src.core.value_checks import check_range, checked
from jaxops._src.ops.recurrent.stack import run_stack
from jaxops._src.primitives.recurrence import Cell, Clip, State


def check_clip(op: str, cell_clip: Any, clip_nan: Any) -> Clip | None:
    clip_nan = validate.static_flag(op, "clip_nan", clip_nan)
    if cell_clip is None:
        if clip_nan:
            raise ValueError(f"{op}: clip_nan needs cell_clip=(low, high): NaN becomes low")
        return None
    if not isinstance(cell_clip, tuple | list) or len(cell_clip) != 2:
        raise TypeError(f"{op}: cell_clip must be a pair (low, high), got {cell_clip!r}")
    low, high = (validate.static_float(op, "cell_clip", bound) for bound in cell_clip)
    if not low <= high:
        raise ValueError(f"{op}: cell_clip must have low <= high, got {(low, high)}")
    return Clip(low, high, clip_nan)


def check_rate(op: str, dropout: Any) -> float:
    rate = validate.static_float(op, "dropout", dropout)
    if not 0 <= rate <= 1:
        raise ValueError(f"{op}: dropout must be in [0, 1], got {rate}")
    return rate


def _check_dropout(op: str, dropout: Any, key: Any) -> float:
    rate = check_rate(op, dropout)
    if rate > 0 and key is None:
        raise ValueError(f"{op}: dropout={rate} needs key, a JAX random key. To evaluate, pass 0.")
    if rate > 0:
        validate.check_key(op, key)
    return rate


def check_precision(op: str, precision: Any) -> Any:
    """Makes it hashable. It is resolved under jit, which notices a change of the default."""
    precision = tuple(precision) if isinstance(precision, list) else precision
    if not isinstance(precision, Hashable):
        raise TypeError(f"{op}: precision must be as for jnp.dot, got {precision!r}")
    return precision


def _time_and_batch(
    op: str, x: Array, architecture: Architecture, time_major: bool
) -> tuple[int, tuple[int, ...]]:
    if x.ndim not in (2, 3):
        layout = "[time, batch, features]" if time_major else "[batch, time, features]"
        raise ValueError(f"{op}: x must be {layout} or [time, features], got shape {x.shape}")
    if x.shape[-1] != architecture.input_size:
        raise ValueError(
            f"{op}: x must have {architecture.input_size} features, one for each row of "
            f"params[0][0].w_ih, got shape {x.shape}"
        )
    if x.ndim == 3 and not time_major:
        return x.shape[1], x.shape[:1]
    return x.shape[0], x.shape[1:-1]


def _check_state(
    op: str, given: dict[str, Any], architecture: Architecture, batch: tuple[int, ...]
) -> State:
    arrays = []
    sizes = architecture.output_size, architecture.hidden_size
    for (name, value), size in zip(given.items(), sizes, strict=False):
        if isinstance(value, LSTMState):
            raise TypeError(f"{op}: {name} must be one array, got an LSTMState")
        arrays.append(validate.as_data(op, name, value))
        shape = (architecture.layers * architecture.directions, *batch, size)
        layout = f"[layers * directions, {'batch, ' if batch else ''}size]"
        validate.check_shape(op, name, arrays[-1], shape, layout)
    return tuple(arrays)


def check_lengths(op: str, given: Input, time: int, batch: tuple[int, ...]) -> Checkable:
    lengths = validate.as_indices(op, "lengths", given)
    validate.check_shape(op, "lengths", lengths, batch, "one for each sequence")
    return checked(functools.partial(check_range, op, "lengths", 0, time + 1), lengths)


def check_resets(op: str, given: Input, x: Array) -> Array:
    resets = validate.as_resets(op, given)
    validate.check_shape(op, "resets", resets, x.shape[:-1], "that of x without its features")
    return resets


def check_and_run(
    caller: Caller,
    cell: Cell,
    x: Input,
    params: Params,
    state: dict[str, Any] | None,
    *,
    lengths: Input | None,
    resets: Input | None,
    time_major: bool,
    reverse: bool,
    dropout: float,
    key: Array | None,
    precision: Any,
    clip: Clip | None = None,
) -> tuple[Array, State]:
    """`state` has the initial state's arrays by their names."""
    op = caller.op
    x = validate.as_data(op, "x", x)
    params = map_params(op, params, functools.partial(validate.as_data, op))
    architecture = architecture_of(op, params, cell=op)
    if jax.export.is_symbolic_dim(architecture.hidden_size):
        raise ValueError(f"{op}: the hidden size must not be symbolic, got {architecture}")
    time_major = validate.static_flag(op, "time_major", time_major)
    time, batch = _time_and_batch(op, x, architecture, time_major)
    reverse = validate.static_flag(op, "reverse", reverse)
    if reverse and architecture.directions == 2:
        raise ValueError(f"{op}: reverse is for layers of one direction, but params has two")
    dropout = _check_dropout(op, dropout, key)
    return run_stack(
        x,
        params,
        None if state is None else _check_state(op, state, architecture, batch),
        None if lengths is None else check_lengths(op, lengths, time, batch),
        None if resets is None else check_resets(op, resets, x),
        key if dropout else None,
        caller=caller,
        cell=cell,
        time_major=time_major,
        reverse=reverse,
        clip=clip,
        dropout=dropout,
        precision=check_precision(op, precision),
    )
