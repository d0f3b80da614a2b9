"""Runs a loop whose examples step until the last is finished, in a few launches of one kernel.

In a first round each example stops when it is finished. The loop would have gone on for at least
the longest of their counts, so a second round takes that many steps for all, from the same start.
If an example is then unfinished again, more rounds follow. So the result is the loop's own,
whatever its step does to a finished example, and it costs at most twice the steps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.graph import Equation
from jaxops._src.core.primitive import varying_as
from jaxops._src.primitives.loop.plan import Plan, check_gain, choose_plan
from jaxops._src.primitives.loop.reading.axis_labels import SCATTERS
from jaxops._src.primitives.loop.reading.lockstep import Lockstep, read_round
from jaxops._src.primitives.loop.reading.program import Program
from jaxops._src.primitives.loop.refusal import NoKernelError

RunPlan = Callable[[Plan, Sequence[Array]], list[Array]]

_MOST_STEPS = 2**30  # of one round
# XLA's work between the rounds, and its waits for the condition.
_OWN_MICROSECONDS = 50
# A round's results lie beside its start.
_MOST_RESULT_BYTES = 128 * 2**20


class Rounds(NamedTuple):
    lockstep: Lockstep
    plan: Plan  # of one round

    def microseconds(self) -> float:
        return 2 * self.plan.microseconds() + _OWN_MICROSECONDS

    def run(self, operands: Sequence[Array], run_plan: RunPlan) -> list[Array]:
        lockstep = self.lockstep
        constants = operands[: lockstep.constant_count]
        types = [value.aval for value in lockstep.step.arguments]

        def is_going(state: tuple[list[Array], Array]) -> Array:
            condition = lockstep.condition
            return lockstep.evaluate(condition, condition.results, [*constants, *state[0]])[0]

        def one_round(state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            carries, least = state
            alarms = lockstep.evaluate(lockstep.step, lockstep.alarms, [*constants, *carries])
            # Until the alarms have settled, they hold for one step only.
            is_fixed = least > 1
            for place in lockstep.settling:
                is_fixed |= carries[place].any()
            most = jnp.where(is_fixed, least, _MOST_STEPS)
            *results, taken = run_plan(self.plan, [*constants, *carries, *alarms, least, most])
            is_even = taken.min() == taken.max()
            pairs = zip(map(varying_as, types, results), carries, strict=True)
            return [jnp.where(is_even, *pair) for pair in pairs], jnp.where(is_even, 1, taken.max())

        pairs = zip(operands[len(constants) :], types, strict=True)
        first = [jnp.asarray(array, aval.dtype) for array, aval in pairs]
        return lax.while_loop(is_going, one_round, (first, jnp.ones((), np.int32)))[0]


def _check_copies(program: Program) -> None:
    reason = "its examples wait for each other, and a kernel would copy"
    results = [value.aval for value in program.kernel.results]
    if sum(aval.size * aval.dtype.itemsize for aval in results) > _MOST_RESULT_BYTES:
        raise NoKernelError(f"{reason} a state of over {_MOST_RESULT_BYTES // 2**20} MiB")
    step = program.loop.body
    varying = step.reached_from(step.arguments)
    for write in step.equations:
        if (
            write.name in (*SCATTERS, "dynamic_update_slice")
            and write.operands[0] in step.arguments
        ):
            indices = write.operands[1:2] if write.name in SCATTERS else write.operands[2:]
            if not varying.isdisjoint(indices):
                raise NoKernelError(f"{reason} a buffer that XLA fills in place", write)


def choose_rounds(loop: Equation, lockstep: Lockstep, devices: int) -> Rounds:
    program = read_round(loop, lockstep)
    _check_copies(program)
    rounds = Rounds(lockstep, choose_plan(program, devices))
    check_gain(rounds.microseconds(), rounds.plan)
    return rounds
