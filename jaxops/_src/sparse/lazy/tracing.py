"""An Optax optimizer's update of dense arrays as a graph, with the tables' places in it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef

from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.sparse import branches
from jaxops._src.sparse.lazy.placement import Placement, Placements, find_placements
from jaxops._src.sparse.trees import PyTree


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


def _by_path(tree: PyTree, values: Sequence[Value]) -> dict[KeyPath, Value]:
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return dict(zip(paths, values, strict=True))


def _field(values: Mapping[KeyPath, Value], name: str) -> dict[KeyPath, Value]:
    key = jax.tree_util.GetAttrKey(name)
    return {path[1:]: value for path, value in values.items() if path[0] == key}


def _placements_by_path(
    state: Mapping[KeyPath, Value], params: Mapping[KeyPath, Value], tables: Sequence[Table]
) -> Placements:
    """Optax keeps its state in trees like the parameters, or in stacks of them as L-BFGS does. That
    shows the rows of what a loop or an unknown operation computes."""
    by_value = {table.old: table for table in tables}
    found = Placements()
    for path, leaf in state.items():
        suffixes = (path[start:] for start in range(len(path) + 1))
        param = next((params[suffix] for suffix in suffixes if suffix in params), None)
        if param in by_value and leaf.aval.shape[-param.aval.ndim :] == param.aval.shape:
            table = by_value[param]
            axis = leaf.aval.ndim - param.aval.ndim
            found[leaf] = frozenset({Placement(table.name, table.rows, axis)})
    return found


def trace_update(
    update: Callable[[Inputs], Outputs], inputs: Inputs, table_leaves: Mapping[str, int]
) -> TracedUpdate:
    """`table_leaves` gives each table's place among the parameters' leaves."""
    jaxpr, outputs = jax.make_jaxpr(update, return_shape=True)(inputs)
    leaves: list[Array] = jax.tree.leaves(inputs.params)
    shapes = {leaves[index].shape for index in table_leaves.values()}
    branching = from_jaxpr(jaxpr).pruned()
    graph = branches.with_selections(branching, jax.tree.leaves(inputs), shapes)

    arguments = _by_path(inputs, graph.arguments)
    results = _by_path(outputs, graph.results)
    gradients = list(_field(arguments, "gradients").values())
    params = _field(arguments, "params")
    old_params = list(params.values())
    tables = [
        Table(name, gradients[index], old_params[index], graph.results[index])
        for name, index in table_leaves.items()
    ]
    replaced = {
        position: arguments[path]
        for position, (path, result) in enumerate(results.items())
        if path in arguments and arguments[path].aval.shape == result.aval.shape
    }
    state = _field(arguments, "state")
    in_state = set(state.values())
    next_state = {old: graph.results[place] for place, old in replaced.items() if old in in_state}

    known = Placements()
    for table in tables:
        known[table.gradient] = known[table.old] = frozenset({Placement(table.name, table.rows)})
    by_flow = find_placements(graph, known, next_state)
    placements = find_placements(
        graph, _placements_by_path(state, params, tables) | by_flow, next_state
    )
    may_run = branches.may_run_all_branches(branching, shapes)
    output_tree = jax.tree.structure(outputs)
    return TracedUpdate(graph, may_run, output_tree, tables, replaced, next_state, placements)
