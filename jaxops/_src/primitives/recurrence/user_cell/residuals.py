"""Chooses what a cell's forward pass saves: the fewest values from which the rest follows.

That is a minimum cut between the cell's arguments and the values that meet a cotangent. Of equal
cuts it takes the last, which leaves the backward pass least to compute again.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

from jaxops._src.core.flat import Atom, Step, reached_from


def is_integer(atom: Atom) -> bool:
    return atom.aval.dtype.kind in "iu"


def _paths_to(sink: Any, spare: dict[Any, dict[Any, float]]) -> dict[Any, Any]:
    """For each vertex that can still send to `sink`, its next one on a shortest path."""
    after, queue = {sink: None}, [sink]
    for vertex in queue:
        found = [
            other for other in spare[vertex] if other not in after and spare[other][vertex] > 0
        ]
        after |= dict.fromkeys(found, vertex)
        queue += found
    return after


def fewest_to_save(
    sources: Sequence[Atom], steps: Sequence[Step], needed: Sequence[Atom]
) -> list[Atom]:
    """`steps` lead to `needed`. What they read besides `sources` costs nothing."""
    # An exchange between blocks is never repeated.
    sources = [*sources, *(step.results[0] for step in steps if step.name == "reduce_sum")]
    costly = reached_from(sources, steps)
    atoms = dict.fromkeys([*sources, *(s.results[0] for s in steps if s.results[0] in costly)])
    # An atom is an edge from itself to (atom,). The flow is found here, since importing SciPy's
    # would take longer than tracing a layer.
    edges: list[Any] = [(atom, (atom,), math.inf if is_integer(atom) else 1) for atom in atoms]
    edges += [("source", atom, math.inf) for atom in sources]
    edges += [((atom,), "sink", math.inf) for atom in needed]
    edges += [((atom,), step.results[0], math.inf) for step in steps for atom in step.operands]
    spare = collections.defaultdict[Any, dict[Any, float]](dict)
    for start, end, capacity in edges:
        spare[start][end], spare[end][start] = capacity, 0
    while (vertex := "source") in (after := _paths_to("sink", spare)):
        while following := after[vertex]:
            spare[vertex][following] -= 1
            spare[following][vertex] += 1
            vertex = following
    return [atom for atom in atoms if atom not in after and (atom,) in after]
