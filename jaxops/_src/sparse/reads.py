"""Which gradients each value of an optimizer's update follows from, and how."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.sparse.lazy.axes import ELEMENTWISE

_MOVES = frozenset(
    {"broadcast_in_dim", "concatenate", "reshape", "slice", "split", "squeeze", "transpose"}
)


@dataclasses.dataclass(frozen=True)
class Reads:
    """Gradients go by their parameters' names."""

    apart: frozenset[Hashable] = frozenset()  # each element reads one of these, as in `flatten`
    together: frozenset[Hashable] = frozenset()  # each may read all of these, as a norm does
    finiteness: frozenset[Hashable] = frozenset()  # of these, only whether they are finite
    options: bool = False  # the arrays among the keywords of `tx.update`

    @property
    def values(self) -> frozenset[Hashable]:
        return self.apart | self.together

    @property
    def mixes(self) -> bool:
        return bool(self.together) and len(self.values) > 1


def union(parts: Iterable[Reads]) -> Reads:
    parts = list(parts)
    return Reads(
        frozenset().union(*(part.apart for part in parts)),
        frozenset().union(*(part.together for part in parts)),
        frozenset().union(*(part.finiteness for part in parts)),
        any(part.options for part in parts),
    )


def _of_results(equation: Equation, operands: list[Reads]) -> Reads:
    reads = union(operands)
    if equation.name == "is_finite":
        return Reads(finiteness=reads.finiteness | reads.values, options=reads.options)
    are_alike = len({operand.apart for operand in operands if operand.apart}) <= 1
    if equation.name in _MOVES or (equation.name in ELEMENTWISE and are_alike):
        return reads
    return dataclasses.replace(reads, apart=frozenset(), together=reads.values)


def find_reads(
    graph: Graph, known: Mapping[Value, Reads], next_state: Mapping[Value, Value]
) -> dict[Value, Reads]:
    """From the `known` arguments, through any number of steps."""
    found = {argument: known.get(argument, Reads()) for argument in graph.arguments}
    while True:
        for equation in graph.equations:
            operands = [found.get(operand, Reads()) for operand in equation.operands]
            found.update(dict.fromkeys(equation.results, _of_results(equation, operands)))
        state = {
            old: union([found[old], found.get(new, Reads())]) for old, new in next_state.items()
        }
        if all(found[old] == reads for old, reads in state.items()):
            return found
        found.update(state)
