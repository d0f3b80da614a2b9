"""An Optax optimizer's update of dense arrays as a graph, with the tables' places in it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.sparse import branches
from jaxops._src.sparse.lazy.placement import Placement, Placements, find_placements
from jaxops._src.sparse.trees import PyTree, with_leaves


class Inputs(NamedTuple):
    gradients: PyTree
    state: PyTree
    params: PyTree
    options: PyTree


class Outputs(NamedTuple):
    params: PyTree
    state: PyTree
    updates: PyTree  # with None for each table


class Table(NamedTuple):
    name: str
    gradient: Value
    old: Value
    new: Value

    @property
    def rows(self) -> int:
        return self.old.aval.shape[0]


@dataclasses.dataclass(frozen=True)
class TracedUpdate:
    graph: Graph  # from the leaves of `Inputs` to those of `Outputs`
    may_run: bool  # The graph takes all branches of a `cond` on a table, which may do harm.
    output_tree: PyTreeDef
    tables: list[Table]
    # For each result that replaces a parameter or a leaf of the state: the argument that it does.
    replaced: dict[int, Value]
    next_state: dict[Value, Value]
    placements: Placements


def _placements_by_path(arguments: Inputs, tables: Sequence[Table]) -> Placements:
    """Optax keeps its state in trees like the parameters, or in stacks of them as L-BFGS does. That
    shows the rows of what a loop or an unknown operation computes."""
    by_value = {table.old: table for table in tables}
    params = dict(jax.tree.leaves_with_path(arguments.params))
    found = Placements()
    for path, leaf in jax.tree.leaves_with_path(arguments.state):
        suffixes = (path[start:] for start in range(len(path) + 1))
        param = next((params[suffix] for suffix in suffixes if suffix in params), None)
        if param is None or param not in by_value:
            continue
        if leaf.aval.shape[-param.aval.ndim :] == param.aval.shape:
            table = by_value[param]
            axis = leaf.aval.ndim - param.aval.ndim
            found[leaf] = frozenset({Placement(table.name, table.rows, axis)})
    return found


def _described(
    graph: Graph, may_run: bool, inputs: Inputs, outputs: Outputs, table_leaves: Mapping[str, int]
) -> TracedUpdate:
    output_tree = jax.tree.structure(outputs)
    arguments: Inputs = with_leaves(inputs, graph.arguments)
    results: Outputs = with_leaves(outputs, graph.results)
    gradients = jax.tree.leaves(arguments.gradients)
    old_params = jax.tree.leaves(arguments.params)
    new_params = jax.tree.leaves(results.params)
    tables = [
        Table(name, gradients[index], old_params[index], new_params[index])
        for name, index in table_leaves.items()
    ]

    old_by_path = dict(jax.tree.leaves_with_path(arguments))
    replaced = {}
    for position, (path, new) in enumerate(jax.tree.leaves_with_path(results)):
        if path in old_by_path and old_by_path[path].aval.shape == new.aval.shape:
            replaced[position] = old_by_path[path]
    in_state = set(jax.tree.leaves(arguments.state))
    next_state = {old: graph.results[place] for place, old in replaced.items() if old in in_state}

    known = Placements()
    for table in tables:
        known[table.gradient] = frozenset({Placement(table.name, table.rows)})
        known[table.old] = known[table.gradient]
    by_flow = find_placements(graph, known, next_state)
    by_path = _placements_by_path(arguments, tables)
    placements = find_placements(graph, by_path | by_flow, next_state)
    return TracedUpdate(graph, may_run, output_tree, tables, replaced, next_state, placements)


def trace_update(
    update: Callable[[Inputs], Outputs], inputs: Inputs, table_leaves: Mapping[str, int]
) -> TracedUpdate:
    """`table_leaves` gives each table's place among the parameters' leaves."""
    jaxpr, outputs = jax.make_jaxpr(update, return_shape=True)(inputs)
    graph = from_jaxpr(jaxpr).pruned()
    may_run = True
    while True:
        traced = _described(graph, may_run, inputs, outputs, table_leaves)
        # Other branches stay: they may save a costly step, such as a decomposition.
        on_rows = {
            cond
            for cond in branches.conds_in(graph)
            if any(operand in traced.placements for operand in cond.operands)
        }
        if not on_rows:
            return traced
        may_run &= all(map(branches.may_run_all_branches, on_rows))
        graph = branches.with_selections(graph, jax.tree.leaves(inputs), on_rows)
