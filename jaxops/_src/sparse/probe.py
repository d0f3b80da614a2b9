"""Traces an Optax optimizer on abstract parameters, to ask what each one's update depends on."""

from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct

from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.sparse import branches
from jaxops._src.sparse.conditions import conditions_in, dependencies
from jaxops._src.sparse.keywords import Keywords
from jaxops._src.sparse.reads import Reads, find_reads, union
from jaxops._src.sparse.trees import PyTree, with_leaves


class Probe:
    """`tx.update`, traced for parameters with these names."""

    def __init__(
        self,
        tx: optax.GradientTransformation,
        params: PyTree,
        names: list[Hashable],
        options: Mapping[str, object],
    ) -> None:
        keywords, arrays = Keywords.split(options)

        def update(gradients: PyTree, state: PyTree, params: PyTree, arrays: PyTree) -> PyTree:
            return tx.update(gradients, state, params, **keywords.joined(arrays))

        inputs = params, jax.eval_shape(tx.init, params), params, abstract(arrays)
        jaxpr, outputs = jax.make_jaxpr(update, return_shape=True)(*inputs)
        graph = from_jaxpr(jaxpr)
        while conds := branches.conds_in(graph):
            graph = branches.with_selections(graph, jax.tree.leaves(inputs), set(conds))
        gradients, state, _, arrays = with_leaves(inputs, graph.arguments)
        updates, self.next_state = with_leaves(outputs, graph.results)

        self._graph = graph
        self._gradients = dict(zip(names, jax.tree.leaves(gradients), strict=True))
        self._updates = dict(zip(names, jax.tree.leaves(updates), strict=True))
        old = dict(jax.tree.leaves_with_path(state))
        new = dict(jax.tree.leaves_with_path(self.next_state))
        self._next_leaves = {old[path]: new[path] for path in old if path in new}
        known = {value: Reads(apart=frozenset({name})) for name, value in self._gradients.items()}
        known |= dict.fromkeys(jax.tree.leaves(arrays), Reads(options=True))
        self._reads = find_reads(graph, known, self._next_leaves)

    def reads(self, values: PyTree) -> Reads:
        return union(self._reads.get(value, Reads()) for value in jax.tree.leaves(values))

    def reads_of_update(self, name: Hashable) -> Reads:
        return self.reads(self._updates[name])

    def is_frozen(self, name: Hashable) -> bool:
        """A rate of zero for all parameters is only a rate."""
        if name not in self.reads_of_update(name).values:
            return True
        if self._is_taken(self._part_for(name), name, {}):
            return False
        return any(self._is_taken(self._part_for(other), other, {}) for other in self._updates)

    def is_skipped_at_times(self, name: Hashable) -> bool:
        """Other than for gradients that are not finite."""
        graph = self._part_for(name)
        return any(
            self._is_taken(graph, name, {condition: False})
            != self._is_taken(graph, name, {condition: True})
            for condition in conditions_in(graph)
            if not self.reads(condition).finiteness
        )

    def _state_of(self, name: Hashable) -> list[Value]:
        """The leaves that hold the elements of that gradient, as an average does."""
        size = self._gradients[name].aval.size
        leaves = (old for old in self._next_leaves if old.aval.size >= size)
        return [old for old in leaves if name in self._reads[old].values]

    def _part_for(self, name: Hashable) -> Graph:
        results = [self._updates[name], *(self._next_leaves[old] for old in self._state_of(name))]
        return self._graph.between(self._graph.arguments, results)

    def _is_taken(self, part: Graph, name: Hashable, assumed: Mapping[Value, bool]) -> bool:
        """Whether the gradient counts for anything, and the parameter can move."""
        gradient = self._gradients[name]
        found = dependencies(part, [gradient, *self._state_of(name)], assumed)
        counts = any(gradient in arguments for arguments in found.values())
        return counts and bool(found[self._updates[name]])


def abstract(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), tree)


def probe(
    tx: optax.GradientTransformation,
    params: PyTree,
    names: list[Hashable],
    options: Mapping[str, object],
) -> Probe:
    if len(names) == 1:  # It takes two gradients to see them mix.
        params = jax.tree.map(lambda leaf: (leaf, leaf), params)
        names = [*names, -1]
    return Probe(tx, params, names, options)
