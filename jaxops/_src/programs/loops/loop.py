"""A `scan`, with its step's values sorted into constant, varying and recurring ones."""

import dataclasses
import functools
from collections.abc import Sequence

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Graph, Value, from_jaxpr


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """It has only what the scan's used results need. A carry that never changes is a constant."""

    scan: JaxprEqn
    step: Graph  # takes all that the scan's body does, and gives `next` and then `outputs`
    carry_places: tuple[int, ...]  # among the scan's results
    output_places: tuple[int, ...]

    @property
    def time(self) -> int:
        return self.scan.params["length"]

    @property
    def is_reversed(self) -> bool:
        return self.scan.params["reverse"]

    @property
    def operand_types(self) -> list[ShapedArray]:
        return list(map(jaxprs.aval_of, self.scan.invars))

    @property
    def result_types(self) -> list[ShapedArray]:
        return list(map(jaxprs.aval_of, self.scan.outvars))

    @functools.cached_property
    def carries(self) -> list[Value]:
        constants, _ = jaxprs.scan_counts(self.scan)
        return [self.step.arguments[constants + place] for place in self.carry_places]

    @functools.cached_property
    def slices(self) -> list[Value]:
        return self.step.arguments[sum(jaxprs.scan_counts(self.scan)) :]

    @functools.cached_property
    def constants(self) -> list[Value]:
        whole = self.step.arguments[: sum(jaxprs.scan_counts(self.scan))]
        return [value for value in whole if value not in self.carries]

    @property
    def next(self) -> list[Value]:
        return self.step.results[: len(self.carry_places)]

    @property
    def outputs(self) -> list[Value]:
        return self.step.results[len(self.carry_places) :]

    @functools.cached_property
    def recurring(self) -> set[Value]:
        """What follows from a carry."""
        return self.step.reached_from(self.carries)

    @functools.cached_property
    def varying(self) -> set[Value]:
        """What follows from a slice of the inputs, but from no carry."""
        return self.step.reached_from(self.slices) - self.recurring

    @functools.cached_property
    def has_checkpoint(self) -> bool:
        step = from_jaxpr(jaxprs.body_of(self.scan), jaxprs.is_jit)
        return any(equation.name == "checkpoint" for equation in step.equations)


def read_loop(scan: JaxprEqn, is_used: Sequence[bool]) -> Loop:
    """`is_used` has a flag for each of the scan's results."""
    constants, count = jaxprs.scan_counts(scan)
    body = from_jaxpr(jaxprs.body_of(scan))
    carries = body.arguments[constants : constants + count]
    outputs = [place for place in range(count, len(is_used)) if is_used[place]]
    changing = [place for place in range(count) if body.results[place] is not carries[place]]
    live = [place for place in changing if is_used[place]]
    while True:
        step = body.between(body.arguments, [body.results[place] for place in live + outputs])
        operands = [value for equation in step.equations for value in equation.operands]
        read = {*step.results, *operands}
        needed = [place for place in changing if place in live or carries[place] in read]
        if needed == live:
            return Loop(scan, step, tuple(live), tuple(outputs))
        live = needed
