"""Lets `optax.apply_if_finite` decide for the sparse tables too, by its own rules.

Optax cannot read a `RowGradient`, so each table gets a 1 x 1 gradient, its *flaw*: 0 if the real
one is finite, else inf or NaN. The stand-ins' state starts afresh, and is dropped afterwards.
"""

from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from jaxops._src.sparse.guards import Guards, Join, leaf_names, stand_in_dtype, states_of
from jaxops._src.sparse.lazy.tracing import Inputs, Outputs, trace_update
from jaxops._src.sparse.trees import PyTree, with_leaves

_Index = tuple[slice | np.ndarray, ...]


def _parts_of_others(
    tx: optax.GradientTransformation,
    inputs: Inputs,
    names: list[Hashable],
    options: Mapping[str, object],
) -> dict[KeyPath, _Index]:
    """In each leaf of the state that joins stand-ins to other parameters, as `optax.flatten` does:
    the index of the others' part."""

    def update(inputs: Inputs) -> Outputs:
        updates, state = tx.update(inputs.gradients, inputs.state, inputs.params, **options)
        return Outputs(updates, state, None)

    table_leaves = {name: index for index, name in enumerate(names) if isinstance(name, str)}
    traced = trace_update(update, inputs, table_leaves)
    state = with_leaves(inputs, traced.graph.arguments).state
    parts = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if placements := traced.placements.get(leaf):
            axis = min(placements).axis
            of_tables = [placement.start for placement in placements]
            index: list[slice | np.ndarray] = [slice(None)] * leaf.aval.ndim
            index[axis] = np.delete(np.arange(leaf.aval.shape[axis]), of_tables)
            parts[path] = tuple(index)
    return parts


def guarded_update(
    tx: optax.GradientTransformation,
    guards: Guards,
    join: Join,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    flaws: Mapping[str, Array],
    options: Mapping[str, object],
) -> tuple[PyTree, PyTree, dict[str, Array]]:
    """`tx.update`, and whether it accepts each table's step."""
    dtype = stand_in_dtype(params)
    stand_ins = {name: jnp.full((1, 1), flaw, dtype) for name, flaw in flaws.items()}
    names = leaf_names(join, params, flaws)
    whole = join(params, jax.tree.map(jnp.ones_like, stand_ins))
    inputs = Inputs(join(gradients, stand_ins), tx.init(whole), whole, None)

    old_leaves = dict(jax.tree.leaves_with_path(state))
    joined_leaves = [
        path
        for path, leaf in jax.tree.leaves_with_path(inputs.state)
        if jnp.shape(leaf) != jnp.shape(old_leaves.get(path, leaf))
    ]
    parts = _parts_of_others(tx, inputs, names, options) if joined_leaves else {}

    def filled(path: KeyPath, fresh: Array) -> Array:
        old = old_leaves.get(path, fresh)
        return fresh.at[parts[path]].set(old) if path in joined_leaves else old

    whole_state = jax.tree.map_with_path(filled, inputs.state)
    updates, whole_state = tx.update(inputs.gradients, whole_state, whole, **options)
    new_leaves = dict(jax.tree.leaves_with_path(whole_state))
    new_leaves |= {path: new_leaves[path][parts[path]] for path in joined_leaves}
    state = jax.tree.map_with_path(lambda path, old: new_leaves.get(path, old), state)

    verdicts = [guard.last_finite for guard in states_of(optax.ApplyIfFiniteState, whole_state)]
    by_name = dict(zip(names, jax.tree.leaves(updates), strict=True))

    def accepts(name: str) -> Array:
        pairs = zip(verdicts, guards.if_finite, strict=True)
        is_finite = jnp.array([verdict for verdict, tables in pairs if name in tables], bool).all()
        # After too many errors in a row a guard gives up, so that the user sees them.
        return is_finite | ~jnp.isfinite(by_name[name]).all()

    of_others = [update for name, update in by_name.items() if name not in flaws]
    updates = with_leaves(params, of_others)
    return updates, state, {name: accepts(name) for name in flaws}
