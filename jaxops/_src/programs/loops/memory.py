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

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr
from jaxops._src.core.primitive import PRIMITIVES, with_moving
from jaxops._src.primitives.cells.cell import Stream
from jaxops._src.primitives.cells.custom_calls import traced_rule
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


def _unfused(graph: Graph, per_step: set[Value], *, with_rules: bool) -> set[Value]:
    """What XLA would hold for each step: the operands and results of products, sums and the like.

    `per_step` has the values that differ from step to step.
    """
    held = set[Value]()
    for equation in graph.equations:
        if equation.name in FUSED or per_step.isdisjoint(equation.results):
            continue
        held |= per_step.intersection([*equation.operands, *equation.results])
        if equation.name in jaxprs.CUSTOM_CALLS:
            held |= _inside(equation, per_step, with_rules=with_rules)
    return held


def _inside(call: Equation, per_step: set[Value], *, with_rules: bool) -> set[Value]:
    """The same for a custom call. Its VJP gives even a weight a cotangent for each step."""
    inner = traced_rule(call) if with_rules else from_jaxpr(jaxprs.body_of(call.traced))
    pairs = zip(inner.arguments, call.operands, strict=False)
    given = [argument for argument, operand in pairs if operand in per_step]
    if with_rules and call.name == "custom_vjp_call":
        given += inner.arguments[len(call.operands) :]
    return _unfused(inner, inner.reached_from(given), with_rules=False)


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
    per_step = loop.varying | loop.recurring

    def hoisted_bytes(graph: Graph, *, with_rules: bool) -> int:
        return _bytes(_unfused(graph, per_step, with_rules=with_rules) - counted)

    before = hoisted_bytes(recurrence.before, with_rules=False)
    after = hoisted_bytes(recurrence.after, with_rules=False)
    d_before = hoisted_bytes(recurrence.before, with_rules=True)
    d_after = hoisted_bytes(recurrence.after, with_rules=True)
    inputs = of_streams(cell.inputs)
    d_products = cell.gates * cell.dtype.itemsize * piece
    outputs = of_streams(cell.streams_out)
    return StepBytes(
        forward=before + inputs + outputs + after,
        backward=max(inputs + d_products, inputs + d_before, outputs + d_after),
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


def steps_without_gradient(time: int, bytes_per_step: StepBytes, copies: int) -> int:
    if time * bytes_per_step.forward * copies <= SPARE_BYTES:
        return time
    return min(SPARE_BYTES // (copies * (bytes_per_step.forward + bytes_per_step.copied)), time)


def fits_whole(
    time: int, bytes_per_step: StepBytes, copies: int, *, saved: int, original: int
) -> bool:
    """Under a gradient. `saved` is what the whole loop would save, and `original` the scan."""
    is_lean = copies * saved <= copies * original * _SAVED_RATIO + _SPARE_SAVED_BYTES
    peak = copies * (saved + time * bytes_per_step.backward)
    return is_lean and peak <= _allowed(copies * original)


def steps_to_recompute(
    time: int, bytes_per_step: StepBytes, copies: int, *, saved: int, original: int
) -> int:
    larger_pass = max(bytes_per_step.forward, bytes_per_step.backward)
    in_step = saved / time + larger_pass + 2 * bytes_per_step.copied
    # A `vmap` around the gradient comes too late to be counted, and would multiply spare bytes.
    lean = int(original * _PEAK_RATIO / in_step)
    steps = lean if lean >= _AMPLE_STEPS else int(_allowed(copies * original) / (copies * in_step))
    return min(steps, max(math.ceil(time / _LEAST_CHUNKS), 2 * FEWEST_STEPS), time)


def _allowed(original: int) -> float:
    return max(original * _PEAK_RATIO, original + SPARE_BYTES)
