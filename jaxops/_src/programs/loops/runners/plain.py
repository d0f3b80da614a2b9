"""A part that stays a loop of its own. The rules see it again, so it may get a loop kernel."""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._src.core.graph import Graph
from jaxops._src.programs.loops import hoisting
from jaxops._src.programs.loops.runners.runner import Runner, Steps
from jaxops._src.programs.loops.splitting import Part
from jaxops._src.programs.rule import LeftAloneError


class PlainRunner(Runner):
    description = "a loop of its own"

    def __init__(self, part: Part, refusal: LeftAloneError) -> None:
        super().__init__(part)
        self.refusal = refusal

    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        part = self.part
        arguments = [*part.carries, *self.needs]
        graph = Graph(arguments, part.equations, [*part.next, *self.gives])

        def step(carries: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            results = hoisting.one_step(graph, steps.constants, *carries, *rows)
            return results[: len(carries)], results[len(carries) :]

        return lax.scan(
            step,
            list(carries),
            [steps.stacks[value] for value in self.needs],
            length=steps.time,
            reverse=part.loop.is_reversed,
            unroll=part.loop.scan.params["unroll"],
        )
