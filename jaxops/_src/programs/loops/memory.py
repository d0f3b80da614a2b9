"""How many steps of a loop may run at once, within the promise on memory.

The promise is 1.5 times the program's temporary memory or 256 MB more. The figures here are
estimates, so the limits are lower. What a loop saves for its gradient adds up over a model's
layers, while its other arrays do not.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr
from jaxops._src.core.primitive import PRIMITIVES, with_moving
from jaxops._src.primitives.cells.custom_calls import traced_rule
from jaxops._src.programs.loops.hoisting import FUSED
from jaxops._src.programs.loops.runners.runner import bytes_of
from jaxops._src.programs.loops.schedule import Schedule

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
    held: int  # by the program as it stands: the scan's inputs that it computes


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


def step_bytes(schedule: Schedule) -> StepBytes:
    loop = schedule.loop
    runners = schedule.runners
    counted = {value for runner in runners for value in (*runner.needs, *runner.gives)}
    counted |= set(loop.slices)

    def hoisted_bytes(*, with_rules: bool) -> list[int]:
        return [
            bytes_of(_unfused(work.graph, loop.per_step, with_rules=with_rules) - counted)
            for work in schedule.work
        ]

    parts = [runner.step_bytes for runner in runners]
    d_work = hoisted_bytes(with_rules=True)
    phases = [
        max(part.backward, part.inputs + d_before, part.outputs + d_after)
        for part, (d_before, d_after) in zip(parts, itertools.pairwise(d_work), strict=True)
    ]
    of_parts = sum(part.inputs + part.outputs for part in parts)
    return StepBytes(
        forward=sum(hoisted_bytes(with_rules=False)) + of_parts,
        # An earlier part's cotangents may wait while a later one runs.
        backward=max(phases) + sum(part.outputs for part in parts[:-1]),
        copied=bytes_of([*loop.slices, *loop.outputs]),
        held=bytes_of(loop.temporary_slices),
    )


def saved_bytes(function: Function, avals: Sequence[ShapedArray], moving: Sequence[bool]) -> int:
    """Of the residuals of its gradient, in the operands that are `moving`."""

    def linearized(*operands: Array) -> tuple[Sequence[Array], list[Array]]:
        restricted, points = with_moving(function, operands, moving)
        results, pull_back = jax.vjp(restricted, *points)
        return results, jax.tree.leaves(pull_back)

    traced, (results, _) = jax.make_jaxpr(linearized, return_shape=True)(*avals)
    graph = from_jaxpr(traced)
    ours = [equation for equation in graph.equations if _needs_no_operand_again(equation)]
    held_anyway = {*graph.arguments, *graph.results[: len(results)]}
    held_anyway |= {operand for equation in ours for operand in equation.operands}
    return bytes_of(set(graph.results[len(results) :]) - held_anyway)


def _needs_no_operand_again(equation: Equation) -> bool:
    """Most of our primitives hold theirs only for higher derivatives, so XLA drops those."""
    return equation.traced.primitive in PRIMITIVES and not equation.name.startswith("jaxops_scan")


def steps_without_gradient(time: int, bytes_per_step: StepBytes, copies: int) -> int:
    spare = _spare(copies * time * bytes_per_step.held)
    if time * bytes_per_step.forward * copies <= spare:
        return time
    return min(spare // (copies * (bytes_per_step.forward + bytes_per_step.copied)), time)


def fits_whole(
    time: int, bytes_per_step: StepBytes, copies: int, *, saved: int, original: int
) -> bool:
    """Under a gradient. `saved` is what the whole loop would save, and `original` the scan."""
    is_lean = copies * saved <= copies * original * _SAVED_RATIO + _SPARE_SAVED_BYTES
    added = copies * (saved - original + time * bytes_per_step.backward)
    return is_lean and added <= _spare(copies * (original + time * bytes_per_step.held))


def steps_to_recompute(
    time: int, bytes_per_step: StepBytes, copies: int, *, saved: int, original: int
) -> int:
    in_step = _in_chunk(bytes_per_step, saved / time)
    # A `vmap` around the gradient comes too late to be counted, and would multiply spare bytes.
    lean = int(original * _PEAK_RATIO / in_step)
    allowed = copies * original + _spare(copies * original)
    steps = lean if lean >= _AMPLE_STEPS else int(allowed / (copies * in_step))
    return min(steps, max(math.ceil(time / _LEAST_CHUNKS), 2 * FEWEST_STEPS), time)


def fits_two_chunks(
    time: int, steps: int, bytes_per_step: StepBytes, copies: int, *, saved: int, original: int
) -> bool:
    """Whether the last chunk may keep what it saves. XLA gives its arrays memory of their own."""
    peak = 2 * steps * _in_chunk(bytes_per_step, saved / time)
    is_lean = saved * steps / time <= original
    return is_lean and copies * peak <= copies * original + _spare(copies * original)


def _in_chunk(bytes_per_step: StepBytes, saved: float) -> float:
    """For each step of a chunk under a gradient."""
    return saved + max(bytes_per_step.forward, bytes_per_step.backward) + 2 * bytes_per_step.copied


def _spare(held: int) -> int:
    """What may be added to a program that holds so many bytes."""
    return max(int(held * (_PEAK_RATIO - 1)), SPARE_BYTES)
