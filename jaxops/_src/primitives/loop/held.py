"""A function with a loop in it, as the primitives hold it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, bind, from_jaxpr
from jaxops._src.core.held_functions import Function
from jaxops._src.core.primitive import varying_as
from jaxops._src.core.sharding import device_count
from jaxops._src.primitives.loop import ffi, shards
from jaxops._src.primitives.loop.plan import Plan, choose_plan, forced_team
from jaxops._src.primitives.loop.reading.lockstep import find_lockstep
from jaxops._src.primitives.loop.reading.program import LOOPS, read_program
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.rounds import Rounds, choose_rounds

_Verdict = Plan | Rounds | NoKernelError
# With more examples that wait for each other, one block for all is slow, and slow to write.
_MOST_FOR_ONE_BLOCK = 8192
_RANDOM_OPTIONS = (
    "jax_threefry_partitionable",
    "jax_legacy_random_uniform",
    "jax_random_normal_mode",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HeldLoop:
    """Besides the loop it has what JAX's rules put around one, such as transpositions and zeros."""

    jaxpr: ClosedJaxpr
    # If it is a JVP: the same function, as a forward pass and a linear rest.
    linearized: Function | None = None
    _plans: dict[Hashable, dict[Equation, _Verdict]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def __repr__(self) -> str:
        return " and ".join(loop.name for loop in self.loops)

    def as_written(self, *operands: Array) -> list[Array]:
        return jaxpr_as_fun(self.jaxpr)(*operands)

    @functools.cached_property
    def graph(self) -> Graph:
        return from_jaxpr(self.jaxpr, lambda _: False).pruned()

    @property
    def loops(self) -> list[Equation]:
        return [equation for equation in self.graph.equations if equation.name in LOOPS]

    @property
    def plans(self) -> dict[Equation, _Verdict]:
        """On a mesh, for one shard of a batch that all devices share."""
        return self._plans_among(device_count(self.jaxpr.in_avals))

    def _plans_among(self, devices: int) -> dict[Equation, _Verdict]:
        # JAX, too, chooses its random bits only when it lowers.
        key = devices, forced_team.value, *map(jax.config.values.get, _RANDOM_OPTIONS)
        if key not in self._plans:
            self._plans[key] = {loop: self._plan_or_refusal(loop, devices) for loop in self.loops}
        return self._plans[key]

    def _plan_or_refusal(self, loop: Equation, devices: int) -> _Verdict:
        def at_once() -> Plan:
            return choose_plan(read_program(loop, self.graph), devices)

        if (lockstep := find_lockstep(loop)) is None:
            return _verdict_of(at_once)
        rounds = _verdict_of(functools.partial(choose_rounds, loop, lockstep, devices))
        if isinstance(rounds, Rounds):
            examples = rounds.plan.examples
            if examples.shards or examples.count > _MOST_FOR_ONE_BLOCK:
                return rounds
        plans = [one for one in (_verdict_of(at_once), rounds) if isinstance(one, Plan | Rounds)]
        return min(plans, key=lambda plan: plan.microseconds()) if plans else rounds

    @property
    def refusal(self) -> NoKernelError | None:
        """None if a kernel runs."""
        refusals = [plan for plan in self.plans.values() if isinstance(plan, NoKernelError)]
        if len(refusals) < len(self.plans):
            return None
        return refusals[0] if refusals else NoKernelError("nothing needs its loop")

    def on_kernels(self, *operands: Array) -> list[Array]:
        plans = self._plans_among(1)

        def apply(equation: Equation, arrays: Sequence[Array]) -> Sequence[Array]:
            if (plan := plans.get(equation)) is None or isinstance(plan, NoKernelError):
                return bind(equation, arrays)
            if isinstance(plan, Rounds):
                results = plan.run(arrays, ffi.run_plan)
            else:
                results = ffi.run_plan(plan, arrays)
            pairs = zip(equation.results, results, strict=True)
            return [varying_as(value.aval, array) for value, array in pairs]

        return self.graph.run(operands, apply)

    def on_auto_axes(self, operands: Sequence[Array], devices: Sequence[jax.Device]) -> list[Array]:
        plans = self._plans_among(len(devices))

        def apply(equation: Equation, arrays: Sequence[Array]) -> Sequence[Array]:
            if isinstance(plan := plans.get(equation), Rounds):
                return plan.run(arrays, functools.partial(shards.run_round, devices=devices))
            results = bind(equation, arrays)
            if not isinstance(plan, Plan):
                return results
            return shards.run_on_auto_axes(plan, arrays, results, devices)

        return self.graph.run(operands, apply)


def _verdict_of(choose: Callable[[], Plan | Rounds]) -> _Verdict:
    try:
        return choose()
    except NoKernelError as refusal:
        return refusal


def traced(function: Function, types: Sequence[AbstractValue]) -> ClosedJaxpr:
    """Without dead work, also within its loops."""
    whole = jax.make_jaxpr(lambda *operands: list(function(*operands)))(*types)
    return pruned(whole, [True] * len(whole.out_avals), keeps_operands=True)[0]


def pruned(
    jaxpr: ClosedJaxpr, is_used: Sequence[bool], *, keeps_operands: bool
) -> tuple[ClosedJaxpr, list[bool]]:
    """With only the results that are used, and which operands it still takes."""
    constants = jaxprs.constants_of(jaxpr)
    kept = [True] * len(constants) + [keeps_operands] * len(jaxpr.in_avals)
    live, is_read = partial_eval.dce_jaxpr(jaxprs.opened(jaxpr), list(is_used), kept)
    types = [variable.aval for variable in live.invars[len(constants) :]]
    function = functools.partial(jax.core.eval_jaxpr, live, [], *constants)
    return jax.make_jaxpr(function)(*types), list(is_read[len(constants) :])
