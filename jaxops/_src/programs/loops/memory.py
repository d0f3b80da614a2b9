"""How many steps of a recurrence may run at once, within the promise on memory.

The promise is 1.5 times the program's temporary memory or 256 MB more. The figures here are
estimates, so the limits are lower. What a loop saves for its gradient adds up over a model's
layers, while its other arrays do not.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.core.primitive import PRIMITIVES, with_moving
from jaxops._src.primitives.cells.cell import Stream
from jaxops._src.primitives.recurrence.padding import aligned
from jaxops._src.programs.loops.hoisting import FUSED
from jaxops._src.programs.loops.recurrence import Recurrence

SPARE_BYTES = 192 * 2**20
_PEAK_RATIO = 1.4
_SAVED_RATIO = 1.15
_SPARE_SAVED_BYTES = 2**21
# A chunk pays for its launches and for laying out the weights from about 8 steps on, and from about
# 128 on they hardly count.
FEWEST_STEPS = 8
_AMPLE_STEPS = 128
# Recomputing saves memory only if there are several chunks.
_LEAST_CHUNKS = 4

Function = Callable[..., Sequence[Array]]


class StepBytes(NamedTuple):
    """The temporary memory of each step that runs at once."""

    forward: int
    backward: int  # besides what was saved
    copied: int  # more, in a chunk: its slices of the inputs and outputs


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in values)


def _unfused(graph: Graph) -> set[Value]:
    """What XLA would hold in memory: the operands and results of products, sums and the like."""
    equations = [equation for equation in graph.equations if equation.name not in FUSED]
    return {value for one in equations for value in (*one.operands, *one.results)}


def step_bytes(recurrence: Recurrence, *, copies_streams: bool) -> StepBytes:
    """With `copies_streams`, the engine holds them in a second layout too."""
    loop, layout, cell = recurrence.loop, recurrence.layout, recurrence.cell
    hidden = aligned(layout.hidden)
    piece = layout.sequences * hidden * (2 if copies_streams or hidden != layout.hidden else 1)

    def of_streams(streams: Iterable[Stream]) -> int:
        by_unit = [stream for stream in streams if not stream.is_by_sequence]
        return sum(len(stream.pieces) * stream.dtype.itemsize * piece for stream in by_unit)

    counted = {*loop.slices, *(hoisted.value for hoisted in recurrence.inputs)}
    counted |= {emitted.value for emitted in recurrence.emitted}
    before = _bytes((_unfused(recurrence.before) - counted) & loop.varying)
    after = _bytes((_unfused(recurrence.after) - counted) & loop.recurring)
    inputs = of_streams(cell.inputs)
    d_products = cell.gates * cell.dtype.itemsize * piece
    return StepBytes(
        forward=before + inputs + of_streams(cell.streams_out) + after,
        backward=max(inputs + d_products, inputs + before, of_streams(cell.streams_out) + after),
        copied=_bytes([*loop.slices, *loop.outputs]),
    )


def saved_bytes(function: Function, avals: Sequence[ShapedArray], moving: Sequence[bool]) -> int:
    """Of the residuals of its gradient, in the operands that are `moving`."""

    def linearized(*operands: Array) -> tuple[Sequence[Array], list[Array]]:
        restricted, points = with_moving(function, operands, moving)
        results, pull_back = jax.vjp(restricted, *points)
        return results, jax.tree.leaves(pull_back)

    traced, (results, _) = jax.make_jaxpr(linearized, return_shape=True)(*avals)
    graph = from_jaxpr(traced)
    # Our primitives hold their operands only for higher derivatives, so XLA drops those.
    ours = [equation for equation in graph.equations if equation.traced.primitive in PRIMITIVES]
    held_anyway = {*graph.arguments, *graph.results[: len(results)]}
    held_anyway |= {operand for equation in ours for operand in equation.operands}
    return _bytes(set(graph.results[len(results) :]) - held_anyway)


def steps_without_gradient(time: int, each: StepBytes, copies: int) -> int:
    if time * each.forward * copies <= SPARE_BYTES:
        return time
    return min(SPARE_BYTES // (copies * (each.forward + each.copied)), time)


def fits_whole(time: int, each: StepBytes, copies: int, *, saved: int, original: int) -> bool:
    """Under a gradient. `saved` is what the whole loop would save, and `original` the scan."""
    is_lean = copies * saved <= copies * original * _SAVED_RATIO + _SPARE_SAVED_BYTES
    return is_lean and copies * (saved + time * each.backward) <= _allowed(copies * original)


def steps_to_recompute(
    time: int, each: StepBytes, copies: int, *, saved: int, original: int
) -> int:
    in_step = saved / time + max(each.forward, each.backward) + 2 * each.copied
    # A `vmap` around the gradient comes too late to be counted, and would multiply spare bytes.
    lean = int(original * _PEAK_RATIO / in_step)
    steps = lean if lean >= _AMPLE_STEPS else int(_allowed(copies * original) / (copies * in_step))
    return min(steps, max(math.ceil(time / _LEAST_CHUNKS), 2 * FEWEST_STEPS), time)


def _allowed(original: int) -> float:
    return max(original * _PEAK_RATIO, original + SPARE_BYTES)
