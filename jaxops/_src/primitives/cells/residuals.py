"""Chooses what a cell's forward pass saves: the fewest values from which the rest follows.

That is a minimum cut between the cell's arguments and the values that meet a cotangent. Of equal
cuts it takes the last, which leaves the backward pass least to compute again. The flow is found
here, since importing SciPy's would take longer than tracing a layer.
"""

import collections
import math
from collections.abc import Hashable, Sequence

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression

Capacities = dict[Hashable, dict[Hashable, float]]
_SOURCE, _SINK = "source", "sink"


def _paths_to_sink(spare: Capacities) -> dict[Hashable, Hashable]:
    """For each vertex that can still send to the sink, its next one on a shortest path."""
    following: dict[Hashable, Hashable] = {_SINK: _SINK}
    queue: list[Hashable] = [_SINK]
    for vertex in queue:
        for neighbour in spare[vertex]:
            if neighbour not in following and spare[neighbour][vertex] > 0:
                following[neighbour] = vertex
                queue.append(neighbour)
    return following


def fewest_to_save(sources: Sequence[Expression], needed: Sequence[Expression]) -> list[Expression]:
    """Other symbols than `sources` cost nothing, as the backward pass has them too."""
    # A sum is an exchange between blocks, which is never repeated.
    sums = [value for value in ex.in_order(needed) if value.operation == "row_sum"]
    sources = [*sources, *sums]
    computed = ex.in_order(needed, set(sources))
    costly = ex.depending_on(sources, computed)
    candidates = [*sources, *(value for value in computed if value in costly)]

    spare: Capacities = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        spare[start][end] = capacity
        spare[end][start] = 0

    # To save a value is to cut its edge from ("in", value) to ("out", value).
    for value in candidates:
        is_integer = value.dtype.kind in "iu"  # which an array of floats cannot hold
        connect(("in", value), ("out", value), math.inf if is_integer else 1)
    for source in sources:
        connect(_SOURCE, ("in", source))
    for value in computed:
        for operand in value.operands:
            connect(("out", operand), ("in", value))
    for value in needed:
        connect(("out", value), _SINK)

    while _SOURCE in (following := _paths_to_sink(spare)):
        vertex: Hashable = _SOURCE
        while vertex != _SINK:
            spare[vertex][following[vertex]] -= 1
            spare[following[vertex]][vertex] += 1
            vertex = following[vertex]

    def is_cut(value: Expression) -> bool:
        return ("in", value) not in following and ("out", value) in following

    return [value for value in candidates if is_cut(value)]
