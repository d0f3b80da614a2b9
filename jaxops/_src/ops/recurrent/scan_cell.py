"""`scan_cell`: a recurrent layer of the user's own cell."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import native, notes, validate
from jaxops._src.core.dtypes import accumulation_dtype, inexact_dtype
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.core.sharding import axes_of, mesh_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.recurrent.arguments import check_lengths, check_precision, check_resets
from jaxops._src.ops.recurrent.cell_tracing import trace_cell
from jaxops._src.ops.recurrent.parsed_cell import parse_cell
from jaxops._src.ops.recurrent.plain_scan import plain_scan
from jaxops._src.ops.recurrent.stack import resolve_precision
from jaxops._src.ops.recurrent.unit_scan import unit_scan
from jaxops._src.ops.recurrent.without_weights import is_too_wide
from jaxops._src.primitives.cells.cell import Cell
from jaxops._src.primitives.cells.choice import why_none_on
from jaxops._src.primitives.cells.operands import CellOptions
from jaxops._src.primitives.cells.stages import with_one_stage
from jaxops._src.primitives.recurrence import State, choice, forced_path
from jaxops._src.primitives.recurrence.sweep import Precision, Size

_OP = "scan_cell"


def scan_cell(
    cell: Callable[[State, State, State], Sequence[Array]],
    inputs: Input,
    w_hh: Input | None,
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
            the next state. What it closes over gets gradients too. It may make further products
            with matrices that it closes over.
        inputs: `[batch, time, gates * hidden]`, gate after gate.
        w_hh: `[hidden, gates * hidden]`, or `None` for a cell without weights, whose `products`
            are then empty.
        initial_state: A tuple of `[batch, hidden]` arrays.
        lengths: As for `lstm`.
        resets: As for `lstm`. All of the state becomes zero.
        time_major: Whether time is the first axis of `inputs` and `y`.
        reverse: Runs from each sequence's end. `y` stays in input order.
        precision: As for `jnp.dot`.
        implementation: `"native"`, `"xla"`, or `None` to choose. The kernels are for CUDA.

    Returns:
        `y`, which is `state[0]` at every step, and the state at each sequence's end.
    """
    caller = validate.make_caller(_OP, implementation)
    if not callable(cell):
        raise TypeError(
            f"{_OP}: cell must be a function (state, inputs, products), got {cell!r:.60}"
        )
    inputs = validate.as_data(_OP, "inputs", inputs)
    weights = None if w_hh is None else validate.as_data(_OP, "w_hh", w_hh)
    axis = 0 if validate.static_flag(_OP, "time_major", time_major) else 1
    given = _check_shapes(inputs, weights, initial_state, axis)
    time, batch = inputs.shape[axis], (inputs.shape[1 - axis],)
    bounds = (
        None if lengths is None else check_lengths(_OP, lengths, time, batch),
        None if resets is None else check_resets(_OP, resets, inputs),
    )
    data = [inputs] if weights is None else [inputs, weights]
    with jax.numpy_dtype_promotion("standard"):
        dtype = inexact_dtype(jnp.result_type(*data))
    if any(map(jnp.iscomplexobj, given)) and dtype.kind != "c":
        raise TypeError(f"{_OP}: initial_state is complex, but inputs and w_hh are {dtype}")
    inputs, weights, state = _divided_by_sequence(inputs, weights, given, axis)
    like = jax.typeof(state[0]).update(dtype=accumulation_dtype(dtype), weak_type=False)
    hidden = like.shape[1]
    gates = inputs.shape[2] // hidden
    traced, constants = trace_cell(
        _OP, cell, like, len(state), gates, has_products=weights is not None
    )
    weights = None if weights is None else weights.astype(dtype)
    arrays = inputs.astype(dtype), weights, state, *bounds
    reverse = validate.static_flag(_OP, "reverse", reverse)
    precision = resolve_precision(_OP, check_precision(_OP, precision), dtype)
    parsed = parse_cell(traced, dtype)
    if not isinstance(parsed, str):
        parsed = parsed.why_not_at(precision) or parsed
    if not isinstance(parsed, str) and implementation != "native":
        size = Size(time * parsed.cell.stage_count, *batch, hidden, parsed.cell.gates, dtype)
        parsed = _why_plain_is_faster(parsed.cell, weights, size, precision, caller) or parsed
    if not isinstance(parsed, str):
        options = CellOptions(
            cell=parsed.cell,
            time_major=axis == 0,
            reverse=reverse,
            precision=precision,
            path=forced_path.value,
        )
        y, state = unit_scan(parsed.arrays_from(constants), *arrays, caller=caller, options=options)
    elif implementation == "native":
        raise ValueError(
            f"{_OP}: implementation='native' is not available: a kernel runs each unit apart, and "
            f"the cell has {parsed}. Pass implementation=None to run it as a lax.scan."
        )
    else:
        notes.add(_OP, data, notes.XLA, f"no kernel runs a cell that has {parsed}")
        y, state = plain_scan(
            constants, *arrays, cell=traced, axis=axis, reverse=reverse, precision=precision
        )
    return y, tuple(map(_sharded_as, state, given))


def _why_plain_is_faster(
    cell: Cell, w_hh: Array | None, size: Size, precision: Precision, caller: Caller
) -> str | None:
    """Where the kernels need spare products, their XLA form would make those too."""
    if w_hh is None and is_too_wide(cell, size.hidden):
        return f"a sum over {size.hidden} units, which are more than a cluster holds"
    if not cell.later_stages or caller.implementation == "xla":
        return None
    reason = why_none_on(native.default_platform(), with_one_stage(cell), size.hidden)
    reason = reason or choice.why_slower(size, precision, trains=True)
    return reason and f"a product of its own here: {reason}"


def _check_shapes(inputs: Array, w_hh: Array | None, state: Any, axis: int) -> State:
    validate.check_rank(
        _OP, "inputs", inputs, [*["time", "batch"][:: 1 - 2 * axis], "gates * hidden"]
    )
    if not isinstance(state, tuple | list) or not state:
        raise TypeError(
            f"{_OP}: initial_state must be a tuple, such as (h,), got {type(state).__name__}"
        )
    arrays = tuple(validate.as_data(_OP, f"initial_state[{i}]", one) for i, one in enumerate(state))
    hidden = _hidden_of_state(inputs, arrays[0]) if w_hh is None else _hidden_of_w_hh(inputs, w_hh)
    for i, array in enumerate(arrays):
        shape = (inputs.shape[1 - axis], hidden)
        validate.check_shape(_OP, f"initial_state[{i}]", array, shape, "that is [batch, hidden]")
    return arrays


def _is_whole_gates(hidden: int, width: int) -> bool:
    is_known = all(isinstance(size, int) and size > 0 for size in (hidden, width))
    return is_known and width % hidden == 0


def _hidden_of_w_hh(inputs: Array, w_hh: Array) -> int:
    validate.check_rank(_OP, "w_hh", w_hh, ["hidden", "gates * hidden"])
    hidden, width = w_hh.shape
    if not _is_whole_gates(hidden, width):
        raise ValueError(f"{_OP}: w_hh must be [hidden, gates * hidden], got shape {w_hh.shape}")
    validate.check_shape(_OP, "inputs", inputs, (*inputs.shape[:2], width), "as wide as w_hh")
    return hidden


def _hidden_of_state(inputs: Array, first: Array) -> int:
    validate.check_rank(_OP, "initial_state[0]", first, ["batch", "hidden"])
    hidden = first.shape[1]
    if not _is_whole_gates(hidden, inputs.shape[2]):
        raise ValueError(
            f"{_OP}: inputs must have gates * hidden columns, where hidden is the {hidden} of "
            f"initial_state[0], and both are positive and not symbolic. Got shape {inputs.shape}"
        )
    return hidden


def _resharded(array: Array, spec: jax.P, mesh: Any) -> Array:
    return (
        jax.sharding.reshard(array, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else array
    )


def _sharded_as(array: Array, given: Array) -> Array:
    return _resharded(array, spec_of(*axes_of(given)), mesh_of(array))


def _divided_by_sequence(
    inputs: Array, w_hh: Array | None, state: State, axis: int
) -> tuple[Array, Array | None, State]:
    """On a mesh, the state must have one type in all steps."""
    mesh, batch = mesh_of((inputs, w_hh, state)), axes_of(inputs)[1 - axis]
    arrays, structure = jax.tree.flatten((inputs, w_hh, state))
    inputs, w_hh, state = jax.tree.unflatten(structure, vary_together(arrays))
    return (
        _resharded(inputs, spec_of(*[(), batch][:: 1 - 2 * axis], ()), mesh),
        None if w_hh is None else _resharded(w_hh, jax.P(), mesh),
        tuple(_resharded(array, spec_of(batch, ()), mesh) for array in state),
    )
