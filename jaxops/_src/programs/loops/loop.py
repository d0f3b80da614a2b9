"""A `scan`, with its step's values sorted into constant ones and those of each step."""

import dataclasses
import functools

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr

_VIEWS = {
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "rev"),
    *("convert_element_type", "copy", "name", "pvary", "stop_gradient"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """It has only what the scan's used results need. A carry that never changes is a constant."""

    scan: JaxprEqn
    step: Graph  # takes all that the scan's body does, and gives `next` and then `outputs`
    carry_places: tuple[int, ...]  # among the scan's results
    output_places: tuple[int, ...]
    # The slices of arrays that the program computes, and so holds while the scan runs.
    temporary_slices: frozenset[Value]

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
    def per_step(self) -> set[Value]:
        """What follows from a carry or a slice of the inputs. All else is constant."""
        return self.step.reached_from([*self.carries, *self.slices])

    @functools.cached_property
    def has_checkpoint(self) -> bool:
        step = from_jaxpr(jaxprs.body_of(self.scan), jaxprs.is_jit)
        return any(equation.name == "checkpoint" for equation in step.equations)


def read_loop(site: Equation, graph: Graph) -> Loop:
    """`graph` holds the scan."""
    scan = site.traced
    is_used = [bool(graph.users[value]) or value in graph.results for value in site.results]
    constants, count = jaxprs.scan_counts(scan)
    body = from_jaxpr(jaxprs.body_of(scan))
    sliced = list(zip(body.arguments, site.operands, strict=True))[constants + count :]
    temporary = frozenset(row for row, array in sliced if is_temporary(array, graph))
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
            return Loop(scan, step, tuple(live), tuple(outputs), temporary)
        live = needed


def is_temporary(array: Value, graph: Graph) -> bool:
    """XLA need not build a view of an argument or a constant. It does build a transposition."""
    while array.producer and array.producer.name in _VIEWS and array not in graph.results:
        array = array.producer.operands[0]
    return array.producer is not None and array not in graph.results
