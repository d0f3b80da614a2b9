"""Chooses what a cell's forward pass saves: the fewest values from which the rest follows.

That is a minimum cut between the cell's arguments and the values that meet a cotangent. Of equal
cuts it takes the last, which leaves the backward pass least to compute again.
"""

from collections.abc import Sequence

import numpy as np

from jaxops._src.core.jaxprs import Atom, Step, reached_from


def is_integer(atom: Atom) -> bool:
    return atom.aval.dtype.kind in "iu"


def fewest_to_save(
    sources: Sequence[Atom], steps: Sequence[Step], needed: Sequence[Atom]
) -> list[Atom]:
    """`steps` lead to `needed`. What they read besides `sources` costs nothing."""
    from scipy import sparse  # JAX depends on it, but does not import it.

    # An exchange between blocks is never repeated.
    sources = [*sources, *(step.results[0] for step in steps if step.name == "reduce_sum")]
    costly = reached_from(sources, steps)
    atoms = [*dict.fromkeys([*sources, *(s.results[0] for s in steps if s.results[0] in costly)])]
    # Vertex 0 is the source and 1 the sink. An atom is an edge from an even vertex to the next.
    entry, wide = {atom: 2 * i + 2 for i, atom in enumerate(atoms)}, len(atoms) + 1
    edges = {(at, at + 1): wide if is_integer(atom) else 1 for atom, at in entry.items()}
    edges |= {(0, entry[atom]): wide for atom in sources}
    edges |= {(entry[atom] + 1, 1): wide for atom in needed if atom in entry}
    for step in steps:
        edges |= {(entry[a] + 1, entry[step.results[0]]): wide for a in step.operands if a in entry}
    vertices = np.array([*edges], np.int32).T
    graph = sparse.csr_array(
        (np.array([*edges.values()], np.int32), tuple(vertices)), (2 * wide,) * 2
    )
    spare = (graph - sparse.csgraph.maximum_flow(graph, 0, 1).flow) > 0
    near_sink = set(sparse.csgraph.breadth_first_order(spare.T, 1, return_predecessors=False))
    return [atom for atom, at in entry.items() if at not in near_sink and at + 1 in near_sink]
