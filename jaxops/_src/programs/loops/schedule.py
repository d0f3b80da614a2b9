"""A split loop as it runs: its parts in turn, with the work between them for all steps at once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array, lax

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs.loops import hoisting
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.loops.runners.runner import Runner, Speed, Steps


class Work(NamedTuple):
    """Equations of the step that belong to no recurrence."""

    graph: Graph  # It also reads the loop's constants.
    obstacle: Equation | None  # to running all steps at once. They then run in a loop of their own.

    def run(self, steps: Steps) -> list[Array]:
        step = functools.partial(hoisting.one_step, self.graph, steps.constants)
        stacks = [steps.stacks[value] for value in self.graph.arguments]
        if not self.graph.results:
            return []
        if self.obstacle is None:
            return jax.vmap(step, axis_size=steps.time)(*stacks)
        return lax.map(lambda rows: step(*rows), stacks)


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    loop: Loop
    runners: list[Runner]
    kernels: list[Speed]  # of the parts for whose sake the loop is split

    @functools.cached_property
    def work(self) -> list[Work]:
        """What comes before each runner, and then what comes after the last.

        No equation is in two, since a custom VJP must see all of its cotangent at once.
        """
        loop = self.loop
        goals = [*(runner.needs for runner in self.runners), loop.outputs]
        gifts = [*(runner.gives for runner in self.runners), []]
        known = set(loop.slices)
        groups = []
        for goal, gift in zip(goals, gifts, strict=True):
            needed = loop.step.between(known, goal).equations
            groups.append([one for one in needed if not loop.per_step.isdisjoint(one.results)])
            known.update(gift, _results(groups[-1]))

        read_later = set[Value]()
        work = []
        for goal, equations in zip(reversed(goals), reversed(groups), strict=True):
            read_later.update(goal)
            computed = _results(equations)
            operands = {value: None for equation in equations for value in equation.operands}
            outside = loop.per_step.difference(computed)
            arguments = [value for value in operands if value in outside]
            graph = Graph(arguments, equations, [one for one in computed if one in read_later])
            obstacles = (equation for equation in equations if not hoisting.can_hoist(equation))
            work.append(Work(graph, next(obstacles, None)))
            read_later.update(arguments)
        return work[::-1]

    @property
    def description(self) -> str:
        *others, last = (runner.description for runner in self.runners)
        return f"split into {', '.join(others)} and {last}" if others else f"as {last}"

    @property
    def trains_faster_without_kernel(self) -> bool:
        return all(kernel.trains_faster_without_kernel for kernel in self.kernels)

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        return all(kernel.has_kernel(copies, trains=trains) for kernel in self.kernels)

    def carried(self, carries: Sequence[Array]) -> list[Array]:
        """The loop's carries, in the dtypes in which `run` takes and gives them."""
        runner_of = {carry: runner for runner in self.runners for carry in runner.part.carries}
        pairs = zip(self.loop.carries, carries, strict=True)
        return [runner_of[carry].carried(array) for carry, array in pairs]

    def run(
        self,
        time: int,
        constants: Sequence[Array],
        carries: Sequence[Array],
        slices: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        """The last carries and the outputs of `time` steps."""
        loop = self.loop
        stacks = dict(zip(loop.slices, slices, strict=True))
        steps = Steps(time, hoisting.constant_arrays(loop, constants), stacks)
        state = dict(zip(loop.carries, carries, strict=True))
        for work, runner in zip(self.work, [*self.runners, None], strict=True):
            stacks.update(zip(work.graph.results, work.run(steps), strict=True))
            if runner is not None:
                last, given = runner.run(steps, [state[carry] for carry in runner.part.carries])
                state.update(zip(runner.part.carries, last, strict=True))
                stacks.update(zip(runner.gives, given, strict=True))
        outputs = [hoisting.with_dtype_of(value, steps.stack(value)) for value in loop.outputs]
        return list(state.values()), outputs


def _results(equations: Sequence[Equation]) -> list[Value]:
    return [result for equation in equations for result in equation.results]
