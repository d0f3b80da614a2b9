"""The loops over time as custom calls. The other end is src/ffi/recurrence.h.

Every array gets a first axis of models, which `vmap` over weights fills. `vmap` over anything else
adds to the batch.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core import custom_call
from jaxops._src.primitives.batching import join_axis, split_axis
from jaxops._src.primitives.recurrence.layer import Cell, Clip, Options, State
from jaxops._src.primitives.recurrence.sweep import Precision, SweepOptions

_Bounds = tuple[Array | None, Array | None]  # the lengths, and the packed cuts
# (weights, steps, state, lengths, cuts) -> (steps, state). Unused arrays are None.
_Call = Callable[[Any, Any, State, Array | None, Array | None], tuple[Any, State]]


def allows_tf32(precision: Precision) -> bool | None:
    """None for an algorithm that the kernels do not have."""
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST not in precision
    presets = lax.DotAlgorithmPreset
    known = {presets.DEFAULT: True, presets.TF32_TF32_F32: True, presets.F32_F32_F32: False}
    return known.get(precision)


def _compact(shape: tuple[int, ...]) -> tuple[int, ...]:
    """On a CPU, XLA copies the steps' gates just to place their axes of size 1. So they go as the
    matrix that its products take. The handlers read no sizes from them."""
    if len(shape) == 6 and custom_call.is_for_cpu():
        return math.prod(shape[:3]), math.prod(shape[3:])
    return shape


def room_to_align(
    weights: Array, first_message: Array | None, gates: int
) -> ShapeDtypeStruct | None:
    """These may reach a GPU as the user's own slices. Weights of several gates are rearranged."""
    arrays = jax.tree.leaves([first_message, weights if gates == 1 else None])
    if custom_call.is_for_cpu() or not arrays:
        return None
    return ShapeDtypeStruct((sum(a.size * a.dtype.itemsize + 256 for a in arrays),), np.uint8)


def loop_attributes(options: SweepOptions) -> dict[str, Any]:
    """What users' cells have too."""
    attributes = {
        "path": np.int32(options.path),
        "tf32": allows_tf32(options.precision),
        "time_major": options.time_major,
        "reverse": options.reverse,
    }
    if options.padded_units:
        attributes["padded_units"] = np.int32(options.padded_units)
    return attributes


def _call_kernel(
    target: str, operands: list[Any], results: list[Any], aliases: dict[int, int], options: Options
) -> list[Any]:
    clip = options.clip or Clip(-math.inf, math.inf, False)
    attributes = loop_attributes(options) | {
        "cell": np.int32(options.cell),
        "clip_low": np.float64(clip.low),
        "clip_high": np.float64(clip.high),
        "clip_nan": clip.nan,
    }
    arrays = custom_call.ffi_call(
        target,
        jax.tree.map(lambda array: array.reshape(_compact(array.shape)), operands),
        jax.tree.map(lambda like: ShapeDtypeStruct(_compact(like.shape), like.dtype), results),
        aliases,
        options=attributes,
    )
    return jax.tree.map(lambda array, like: array.reshape(like.shape), arrays, results)


def as_one_model(call: _Call, options: SweepOptions, *arguments: Any) -> tuple[Any, State]:
    @jax.custom_batching.custom_vmap
    def batchable(*arguments: Any) -> tuple[Any, State]:
        return call(*arguments)

    @batchable.def_vmap
    def batched(size: int, is_mapped: Any, *arguments: Any) -> Any:
        def broadcast(array: Array, mapped: bool) -> Array:
            return array if mapped else lax.broadcast(array, [size])

        rest = jax.tree.map(broadcast, arguments[1:], tuple(is_mapped[1:]))
        if any(jax.tree.leaves(is_mapped[0])):
            weights = join_axis(jax.tree.map(broadcast, arguments[0], is_mapped[0]), 0)
            axes = (0, 0, 0, 0)
        else:
            weights, axes = arguments[0], (2 if options.time_major else 1, 2, 1, 2)
        each = rest[1][0].shape[axes[1] + 1]  # models or sequences, of one example
        steps, state = batchable(weights, *map(join_axis, rest, axes))
        results = split_axis(steps, axes[0], size, each), split_axis(state, axes[1], size, each)
        return results, jax.tree.map(lambda _: True, results)

    results = batchable(*jax.tree.map(lambda array: array[None], arguments))
    return jax.tree.map(lambda array: array[0], results)


def _h_and_c(state: State) -> tuple[Array, Array | None]:
    return state[0], state[1] if len(state) == 2 else None


def forward(
    projected: Array,
    weights: Array,
    bias: Array,
    state: State,
    bounds: _Bounds,
    options: Options,
    *,
    save: bool,
) -> tuple[Array, Array | None, Array | None, State]:
    """`weights` is [d, h, g, h]. Returns y, the slopes and links, and the final state."""

    def call(
        constants: Any, projected: Array, state: State, lengths: Any, cuts: Any
    ) -> tuple[Any, State]:
        (h, c), units, dtype = _h_and_c(state), projected.shape[:-1], projected.dtype
        links = ShapeDtypeStruct((*units, 2), dtype) if save and options.cell.saved[1] else None
        message = h.astype(dtype)
        room = room_to_align(constants[0], message, options.cell.gates)
        *steps, h, c, _ = _call_kernel(
            "jaxops_recurrence_forward",
            [projected, *constants, lengths, message, h, c, cuts],
            [ShapeDtypeStruct(units, dtype), projected if save else None, links, h, c, room],
            {0: 1} if save else {},
            options,
        )
        return steps, (h, c)[: len(state)]

    (y, slopes, links), state = as_one_model(
        call, options, (weights, bias), projected, state, *bounds
    )
    return y, slopes, links, state


def backward(
    dy: Array,
    slopes: Array,
    links: Array | None,
    weights: Array,
    d_state: State,
    bounds: _Bounds,
    options: Options,
) -> tuple[Array, Array, State]:
    """Returns the gradients of x's product and of h's, and of the state apart from h's product."""

    def call(
        weights: Array, steps: Any, state: State, lengths: Any, cuts: Any
    ) -> tuple[Any, State]:
        gates, room = steps[1], room_to_align(weights, None, options.cell.gates)
        *gradients, dh, dc, _ = _call_kernel(
            "jaxops_recurrence_backward",
            [*steps, weights, lengths, *_h_and_c(state), cuts],
            [gates if options.cell is Cell.GRU else None, gates, *_h_and_c(state), room],
            {},
            options,
        )
        return gradients, (dh, dc)[: len(state)]

    (inputs, products), d_state = as_one_model(
        call, options, weights, (dy, slopes, links), d_state, *bounds
    )
    return products if inputs is None else inputs, products, d_state
