"""`scan_cell`: a recurrent layer of the user's own cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import validate
from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype, is_inexact
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import vary_together
from jaxops._src.core.sharding import axes_of, mesh_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.recurrent.arguments import check_lengths, check_precision, check_resets
from jaxops._src.ops.recurrent.bounds import as_given, checked_lengths, nan_unless
from jaxops._src.ops.recurrent.stack import resolve_precision
from jaxops._src.primitives.recurrence import State
from jaxops._src.primitives.recurrence.translation import (
    TracedCell,
    UntranslatableError,
    cell_source,
    trace_cell,
)

_OP = "scan_cell"


def scan_cell(
    cell: Callable[[State, State, State], Sequence[Array]],
    inputs: Input,
    w_hh: Input,
    initial_state: Sequence[Input],
    *,
    lengths: Input | None = None,
    resets: Input | None = None,
    time_major: bool = False,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, State]:
    """Runs `state = cell(state, inputs, products)` over sequences.

    Args:
        cell: A JAX function of three tuples of `[batch, hidden]` arrays, in float32 or wider: the
            state, this step's inputs for each gate, and the gates of `state[0] @ w_hh`. It returns
            the next state. What it closes over gets gradients too.
        inputs: `[batch, time, gates * hidden]`, gate after gate.
        w_hh: `[hidden, gates * hidden]`.
        initial_state: A tuple of `[batch, hidden]` arrays.
        lengths: As for `lstm`.
        resets: As for `lstm`. All of the state becomes zero.
        time_major: Whether time is the first axis of `inputs` and `y`.
        reverse: Runs from each sequence's end. `y` stays in input order.
        precision: As for `jnp.dot`.
        implementation: `"xla"` or `None`. Both are a `lax.scan`.

    Returns:
        `y`, which is `state[0]` at every step, and the state at each sequence's end.
    """
    validate.make_caller(_OP, implementation)
    if not callable(cell):
        raise TypeError(
            f"{_OP}: cell must be a function (state, inputs, products), got {cell!r:.60}"
        )
    inputs, w_hh = validate.as_data(_OP, "inputs", inputs), validate.as_data(_OP, "w_hh", w_hh)
    axis = 0 if validate.static_flag(_OP, "time_major", time_major) else 1
    given = _check_shapes(inputs, w_hh, initial_state, axis)
    time, batch = inputs.shape[axis], (inputs.shape[1 - axis],)
    bounds = (
        None if lengths is None else check_lengths(_OP, lengths, time, batch),
        None if resets is None else check_resets(_OP, resets, inputs),
    )
    with jax.numpy_dtype_promotion("standard"):
        dtype = inexact_dtype(jnp.result_type(inputs, w_hh))
    if any(map(jnp.iscomplexobj, given)) and dtype.kind != "c":
        raise TypeError(f"{_OP}: initial_state is complex, but inputs and w_hh are {dtype}")
    inputs, w_hh, state = _divided_by_sequence(inputs, w_hh, given, axis)
    like = jax.typeof(state[0]).update(dtype=accumulation_dtype(dtype), weak_type=False)
    traced, constants = trace_cell(_OP, cell, like, len(state), w_hh.shape[1] // w_hh.shape[0])
    if implementation == "native":
        raise ValueError(
            f"{_OP}: implementation='native' is not available: {_why_no_kernel(traced)}."
        )
    y, state = _scan(
        constants,
        inputs.astype(dtype),
        w_hh.astype(dtype),
        state,
        *bounds,
        cell=traced,
        axis=axis,
        reverse=validate.static_flag(_OP, "reverse", reverse),
        precision=resolve_precision(_OP, check_precision(_OP, precision), dtype),
    )
    return y, tuple(map(_sharded_as, state, given))


def _why_no_kernel(cell: TracedCell) -> str:
    try:
        cell_source(cell)
    except UntranslatableError as error:
        return f"a kernel runs each unit apart, and the cell has {error}"
    return "this jaxops has no kernels for users' cells"


def _check_shapes(inputs: Array, w_hh: Array, state: Any, axis: int) -> State:
    validate.check_rank(
        _OP, "inputs", inputs, [*["time", "batch"][:: 1 - 2 * axis], "gates * hidden"]
    )
    validate.check_rank(_OP, "w_hh", w_hh, ["hidden", "gates * hidden"])
    hidden, width = w_hh.shape
    if not all(isinstance(size, int) and size > 0 for size in w_hh.shape) or width % hidden:
        raise ValueError(f"{_OP}: w_hh must be [hidden, gates * hidden], got shape {w_hh.shape}")
    validate.check_shape(_OP, "inputs", inputs, (*inputs.shape[:2], width), "as wide as w_hh")
    if not isinstance(state, tuple | list) or not state:
        raise TypeError(
            f"{_OP}: initial_state must be a tuple, such as (h,), got {type(state).__name__}"
        )
    arrays = tuple(validate.as_data(_OP, f"initial_state[{i}]", one) for i, one in enumerate(state))
    for i, array in enumerate(arrays):
        shape = (inputs.shape[1 - axis], hidden)
        validate.check_shape(_OP, f"initial_state[{i}]", array, shape, "that is [batch, hidden]")
    return arrays


def _resharded(array: Array, spec: jax.P, mesh: Any) -> Array:
    return (
        jax.sharding.reshard(array, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else array
    )


def _sharded_as(array: Array, given: Array) -> Array:
    return _resharded(array, spec_of(*axes_of(given)), mesh_of(array))


def _divided_by_sequence(
    inputs: Array, w_hh: Array, state: State, axis: int
) -> tuple[Array, Array, State]:
    """On a mesh, the state must have one type in all steps."""
    mesh, batch = mesh_of((inputs, w_hh, state)), axes_of(inputs)[1 - axis]
    inputs, w_hh, *arrays = vary_together([inputs, w_hh, *state])
    return (
        _resharded(inputs, spec_of(*[(), batch][:: 1 - 2 * axis], ()), mesh),
        _resharded(w_hh, jax.P(), mesh),
        tuple(_resharded(array, spec_of(batch, ()), mesh) for array in arrays),
    )


def _without_padding(arrays: Any, constants: list[Array], lengths: Array, time: Array) -> Any:
    """So that nothing in the padding can turn a gradient to NaN.

    Closed-over values have one gradient for all sequences, and zero times NaN would reach it. So
    the padding then repeats the longest sequence, as long as that lasts.
    """
    is_active, longest = (time < lengths)[:, None], lengths.max(initial=0)
    places = jnp.where(lengths == longest, lax.iota(np.int32, lengths.shape[0]), -1)
    is_longest = places == places.max(initial=0)

    def padded(array: Array) -> Array:
        filler = jnp.where(is_longest[:, None], array, 0).sum(0, keepdims=True) if constants else 0
        return jnp.where(is_active, array, lax.stop_gradient(filler))

    def while_any_lasts(constant: Array) -> Array:
        if not is_inexact(constant.dtype):
            return constant
        return jnp.where(time < longest, constant, lax.stop_gradient(constant))

    return jax.tree.map(padded, arrays), [*map(while_any_lasts, constants)]


@functools.partial(jax.jit, static_argnames=("cell", "axis", "reverse", "precision"))
def _scan(
    constants: list[Array],
    inputs: Array,
    w_hh: Array,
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
    w_hh, times = w_hh.astype(wide), jnp.arange(count, dtype=np.int32)
    cuts = None if resets is None else resets.swapaxes(0, axis)
    if cuts is not None and reverse:
        ends = count if lengths is None else lengths[None]
        cuts = jnp.roll(cuts, -1, 0) & (times[:, None] + 1 < ends)

    def step(old: State, now: Any) -> tuple[State, Array]:
        time, inputs, is_cut = now
        state, closure = old, constants
        if is_cut is not None:
            state = tuple(jnp.where(is_cut[:, None], 0, array) for array in state)
        if lengths is not None:
            (state, inputs), closure = _without_padding((state, inputs), constants, lengths, time)
        product = jnp.dot(state[0].astype(dtype).astype(wide), w_hh, precision=precision)
        gates = (tuple(jnp.split(array.astype(wide), cell.gates, 1)) for array in (inputs, product))
        new = cell(closure, state, *gates)
        if lengths is None:
            return new, new[0].astype(dtype)
        kept: Any = functools.partial(jnp.where, (time < lengths)[:, None])
        return tuple(map(kept, new, old)), kept(new[0], 0).astype(dtype)

    steps = times, inputs.swapaxes(0, axis), cuts
    initial = tuple(array.astype(wide) for array in given)
    final, y = lax.scan(step, initial, steps, reverse=reverse)
    y = y.swapaxes(0, axis)
    final = tuple(as_given(a[None], b[None], lengths) for a, b in zip(final, given, strict=True))
    if lengths is not None:
        y, final = (
            nan_unless(is_valid, y, 1 - axis),
            tuple(nan_unless(is_valid, a, 1) for a in final),
        )
    return y, tuple(array[0] for array in final)
