"""Where a table's rows lie in the values of an optimizer's update, and so in its state."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.sparse.lazy.axes import operand_axes


class Placement(NamedTuple):
    """Along `axis`, row r of the table has the `run` elements from `start + r * run` on."""

    table: str
    rows: int
    axis: int = 0
    start: int = 0
    run: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.run

    def fills(self, value: Value) -> bool:
        """False where the table is one of several arrays that `value` joins."""
        return self.start == 0 and self.stop == value.aval.shape[self.axis]


Placements = dict[Value, frozenset[Placement]]


def _through_pieces(
    equation: Equation, position: int, placement: Placement
) -> Iterator[tuple[Value, Placement]]:
    """Through an equation that joins arrays or cuts one up, as `optax.flatten` does."""
    params = equation.params
    axis = placement.axis
    if equation.name == "concatenate":
        earlier = equation.operands[:position] if params["dimension"] == axis else []
        shift = sum(operand.aval.shape[axis] for operand in earlier)
        yield equation.results[0], placement._replace(start=placement.start + shift)
        return
    if equation.name == "slice":
        is_strided = params["strides"] is not None and params["strides"][axis] != 1
        firsts = [] if is_strided else [params["start_indices"][axis]]
    elif params["axis"] == axis:
        firsts = [0, *itertools.accumulate(map(int, params["sizes"]))]
    else:
        firsts = [0] * len(equation.results)
    for result, first in zip(equation.results, firsts, strict=False):
        if first <= placement.start and placement.stop <= first + result.aval.shape[axis]:
            yield result, placement._replace(start=placement.start - first)


def _through(
    equation: Equation, position: int, placement: Placement
) -> Iterator[tuple[Value, Placement]]:
    """The results that keep the rows of the operand at `position` apart."""
    if equation.name in ("concatenate", "slice", "split"):
        yield from _through_pieces(equation, position, placement)
        return
    if len(equation.results) != 1:
        return
    result = equation.results[0]
    old_size = equation.operands[position].aval.shape[placement.axis]
    for axis, size in enumerate(result.aval.shape):
        axes = operand_axes(equation, axis, placement.rows)
        if axes is not None and axes[position] == placement.axis:
            run = placement.run if size == old_size else size // placement.rows
            yield result, placement._replace(axis=axis, run=run)
            return


def find_placements(
    graph: Graph, known: Placements, next_values: Mapping[Value, Value]
) -> Placements:
    """Follows `known` arguments through the graph, and from step to step: a leaf of the state has
    the rows that its entry in `next_values` has."""
    placements = dict(known)
    while True:
        for equation in graph.equations:
            for position, operand in enumerate(equation.operands):
                for placement in placements.get(operand, ()):
                    for result, moved in _through(equation, position, placement):
                        placements[result] = placements.get(result, frozenset()) | {moved}
        found = {
            old: placements[new]
            for old, new in next_values.items()
            if new in placements and old not in placements
        }
        if not found:
            return placements
        placements.update(found)
