"""Reads a `while` in which all examples step for as long as any of them is unfinished.

Its kernel cannot stop a finished example for good, since further steps may change it. But the loop
takes at least as many steps as any one example asks for. `rounds.py` finds its length from that.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.primitives.loop.reading import flattening
from jaxops._src.primitives.loop.reading.flattening import Flattener
from jaxops._src.primitives.loop.reading.program import Program, program_of, without_constant_work

_ANY = {"reduce_or", "unvmap_any"}
_ALL = {"reduce_and", "unvmap_all"}
# On flags, each keeps or moves its operand's.
_COPIES = {
    *("copy", "convert_element_type", "pvary", "stop_gradient", "nonbatchable"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
}


class Lockstep(NamedTuple):
    operands: list[Value]  # the loop's: its constants, and then its first carries
    # Both take the carries alone, and read the constants from `operands`.
    condition: Graph
    step: Graph
    vote: Equation  # the condition's reduction over the examples
    # The step's own reductions. Once the `settling` carries are all false, these stay false.
    alarms: list[Value]
    settling: list[int]

    @property
    def constant_count(self) -> int:
        return len(self.operands) - len(self.step.arguments)

    def evaluate(self, graph: Graph, results: list[Value], arrays: Sequence[Array]) -> list[Array]:
        """Values of the condition or the step. `arrays` are the constants and the carries."""
        arguments = [*self.operands[: self.constant_count], *graph.arguments]
        return graph.between(arguments, results).run(arrays)


def find_lockstep(loop: Equation) -> Lockstep | None:
    if loop.name != "while":
        return None
    operands = flattening.like(loop.operands)
    condition, step, _ = flattening.graphs_of_while(loop, operands)
    (going,) = condition.results
    vote = _vote_behind(going, condition.reached_from(condition.arguments), is_negated=False)
    if going.aval.ndim or vote is None:
        return None
    step = step.pruned()
    reductions = [one.results[0] for one in step.equations if _is_over_examples(one, _ANY)]
    found = {value: _settling_carries(step, value) for value in reductions}
    alarms = {value: places for value, places in found.items() if places is not None}
    settling = sorted({place for places in alarms.values() for place in places})
    return Lockstep(operands, condition, step, vote, list(alarms), settling)


def _is_over_examples(equation: Equation, names: set[str]) -> bool:
    if equation.name not in names:
        return False
    (flags,), (result,) = equation.operands, equation.results
    return flags.aval.dtype == np.bool_ and flags.aval.size > 1 and result.aval.ndim == 0


def _vote_behind(flag: Value, varying: set[Value], *, is_negated: bool) -> Equation | None:
    """A reduction in which one example's flag is enough to keep the loop going."""
    equation = flag.producer
    if equation is None or flag not in varying or flag.aval.dtype != np.bool_:
        return None
    if _is_over_examples(equation, _ALL if is_negated else _ANY):
        return equation
    if equation.name not in {"and", "or", "not", *_COPIES}:
        return None
    is_negated ^= equation.name == "not"
    votes = (_vote_behind(one, varying, is_negated=is_negated) for one in equation.operands)
    return next(filter(None, votes), None)


def _settling_carries(step: Graph, alarm: Value) -> list[int] | None:
    """The places of carries that, once all false, stay so and keep `alarm` false.

    Diffrax has such an alarm: all examples repeat a stage while any is at its first step.
    """
    sources = step.between(step.arguments, [alarm]).users
    carries = enumerate(step.arguments)
    places = [place for place, one in carries if sources[one] and one.aval.dtype == np.bool_]

    def apply(equation: Equation, are_false: list[bool]) -> list[bool]:
        if equation.name == "and":
            return [any(are_false)]
        if equation.name == "select_n":
            return [all(are_false[1:])]
        keeps_false = equation.name in {"or", *_ANY, *_COPIES}
        return [keeps_false and all(are_false)] * len(equation.results)

    claims = Graph(step.arguments, step.equations, [alarm, *(step.results[i] for i in places)])
    assumed = [place in places for place in range(len(step.arguments))]
    proved = claims.interpret(assumed, apply, lambda value: number_in(value) is False)
    return places if all(proved) else None


def read_round(loop: Equation, lockstep: Lockstep) -> Program:
    """An example takes a least count of steps, and more up to a most while it asks for them.

    The program takes the loop's operands, the alarms and those two counts. It gives the loop's
    results, and the steps that each example took. A carry that all examples share is the first's.
    """
    bounds = [Value(ShapedArray((), np.dtype(np.int32))) for _ in range(2)]
    add = functools.partial(_add_round, loop, lockstep, bounds)
    return program_of([*lockstep.operands, *lockstep.alarms, *bounds], add)


def _add_round(
    loop: Equation,
    lockstep: Lockstep,
    bounds: list[Value],
    flattener: Flattener,
    before: list[Equation],
) -> list[Value]:
    condition = without_constant_work(lockstep.condition, before)
    state, following = lockstep.step.arguments, lockstep.step.results
    without_alarms = lockstep.step.between([*state, *lockstep.alarms], following).equations
    step = without_constant_work(Graph(state, without_alarms, following), before)
    (ballots,), (outcome,) = lockstep.vote.operands, lockstep.vote.results
    is_any = lockstep.vote.name in _ANY

    def going(ballots: Array, if_won: Array, if_lost: Array, *counts: Array) -> Array:
        """An example's own ballot can win the vote. Otherwise, the loop must go on either way."""
        taken, least, most = counts
        asks = if_won & (if_lost | (ballots == is_any))
        return (taken < least) | (asks & (taken < most))

    def flags(flattener: Flattener, *carries: Value) -> list[Value]:
        *state, taken = carries
        own = flattener.add_graph(condition.between(condition.arguments, [ballots]), state)
        decision = condition.between([*condition.arguments, outcome], condition.results)
        for case in (is_any, not is_any):
            own += flattener.add_graph(decision, [*state, Value(outcome.aval, np.bool_(case))])
        return flattener.add_call(going, *own, taken, *bounds)

    first = lockstep.operands[lockstep.constant_count :]
    first += flattener.add_call(lambda: jnp.zeros(ballots.aval.shape, np.int32))
    first = flags(flattener, *first) + first
    carries = flattening.like(first)
    body = flattener.inner()
    following = body.add_graph(step, carries[1:-1])
    following += body.add_call(lambda taken: taken + 1, carries[-1])
    following = flags(body, *following) + following
    return flattener.add_repeat(loop, Graph(carries, body.equations, following), first)[1:]
