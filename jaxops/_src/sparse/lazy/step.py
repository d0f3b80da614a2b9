"""One step of an Optax optimizer, after which the rows that were not looked up are as they were."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxops._src.core import notes, validate
from jaxops._src.core.graph import Value
from jaxops._src.core.primitive import Caller
from jaxops._src.core.sharding import axes_of, merged, spec_of
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.sparse.gradient import RowGradient, as_term
from jaxops._src.sparse.keywords import Keywords
from jaxops._src.sparse.lazy import dense_step, rounding
from jaxops._src.sparse.lazy.delays import delayed_table
from jaxops._src.sparse.lazy.evaluation import evaluate
from jaxops._src.sparse.lazy.plan import SparsePlan, plan_table
from jaxops._src.sparse.lazy.tracing import Inputs, Outputs, TracedUpdate, trace_update
from jaxops._src.sparse.trees import PyTree, as_row_gradient, is_rows, with_leaves


class _Settings(NamedTuple):
    """All of a step that is no array."""

    init: Callable[[PyTree], PyTree]
    update: Callable[..., tuple[PyTree, PyTree]]
    table_leaves: tuple[tuple[str, int], ...]  # each table's place among the parameters' leaves
    keywords: Keywords
    table_axes: tuple[tuple[tuple[str, ...], ...], ...]  # the mesh's, for each table's axes


def lazy_step(
    op: str,
    tx: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    gradients: PyTree,
    table_leaves: Mapping[str, int],
    options: Mapping[str, object],
) -> Outputs:
    """All leaves of `params` are floats, and `table_leaves` gives the tables' places among them."""
    leaves = jax.tree.leaves(params)
    structure: Hashable = jax.tree.structure(gradients, is_rows)
    if structure != jax.tree.structure(params):
        raise ValueError(f"{op}: gradients must be a tree like the parameters, with one for each")
    gradient_leaves = jax.tree.leaves(gradients, is_rows)
    for name, index in table_leaves.items():
        gradient_leaves[index] = as_row_gradient(op, name, gradient_leaves[index], leaves[index])
        if leaves[index].size == 0:  # It has no rows to keep apart.
            gradient_leaves[index] = jnp.zeros_like(leaves[index])
    tables = tuple((name, index) for name, index in table_leaves.items() if leaves[index].size != 0)

    keywords, numbers = Keywords.split(options)
    table_axes = tuple(tuple(axes_of(leaves[index])) for _, index in tables)
    settings = _Settings(tx.init, tx.update, tables, keywords, table_axes)
    inputs = Inputs(with_leaves(params, gradient_leaves), state, params, numbers)
    return _step(inputs, settings=settings, caller=validate.make_caller(op, None))


def _without_tables(tree: PyTree, settings: _Settings) -> PyTree:
    leaves = jax.tree.leaves(tree)
    for _, index in settings.table_leaves:
        leaves[index] = None
    return with_leaves(tree, leaves)


def _has_half_table(params: PyTree, settings: _Settings) -> bool:
    leaves = jax.tree.leaves(params)
    return any(rounding.is_half(leaves[index].dtype) for _, index in settings.table_leaves)


def _dense_update(settings: _Settings, inputs: Inputs) -> Outputs:
    gradients, state, params, numbers = inputs
    options = settings.keywords.joined(numbers)
    if _has_half_table(params, settings):
        # All parameters are widened, since `tx` may give them one dtype of hyperparameters.
        gradients = rounding.widened(gradients)
        params = rounding.widened(params)
        state = rounding.widened_as(state, jax.eval_shape(settings.init, params))
    updates, state = settings.update(gradients, state, params, **options)
    return Outputs(optax.apply_updates(params, updates), state, _without_tables(updates, settings))


def _layout(inputs: Inputs, *, settings: _Settings, caller: Caller) -> Layout:
    params, state = jax.tree.map(
        lambda array: spec_of(*axes_of(array)), (inputs.params, inputs.state)
    )
    return Outputs(params, state, _without_tables(params, settings)), {}


@jitted(_layout)
def _step(inputs: Inputs, *, settings: _Settings, caller: Caller) -> Outputs:
    def stand_in(gradient: Array | RowGradient, param: Array) -> Array:
        """Only its type is used."""
        if isinstance(gradient, RowGradient):
            return jnp.zeros_like(rounding.widened(param))
        return gradient

    gradients = jax.tree.leaves(inputs.gradients, is_rows)
    terms = {name: as_term(caller.op, gradients[index]) for name, index in settings.table_leaves}
    inputs = inputs._replace(
        gradients=jax.tree.map(stand_in, inputs.gradients, inputs.params, is_leaf=is_rows)
    )
    update = functools.partial(_dense_update, settings)
    traced = trace_update(update, inputs, dict(settings.table_leaves))
    if table := delayed_table(traced):
        raise ValueError(
            f"{caller.op}: tx holds updates of {table.name} back for a later step, as "
            "optax.MultiSteps and apply_every do. A row that the later step does not look up "
            "would lose them. Add up the gradients of the small batches, and update once."
        )

    arguments = dict(zip(traced.graph.arguments, jax.tree.leaves(inputs), strict=True))
    callers = {}
    plans = {}
    unused = {}
    for table, axes in zip(traced.tables, settings.table_axes, strict=True):
        callers[table.name] = caller.resplit(rows=axes[0], width=merged(axes[1:2]))
        plan = plan_table(traced, table)
        if isinstance(plan, SparsePlan):
            plans[table.name] = plan
            continue
        notes.add(f"step of {table.name}", [table.old.aval], notes.DENSE, plan.reason)
        term = terms.pop(table.name)
        unused[table.name] = dense_step.unused_rows(term, table.rows)
        arguments[table.gradient] = dense_step.dense_gradient(
            term, table.gradient, callers[table.name]
        )
    if plans:
        results = evaluate(traced, plans, callers, arguments, terms)
    else:  # The optimizer's own branches are cheaper than the graph's selections.
        results = jax.tree.leaves(update(with_leaves(inputs, arguments.values())))
    return traced.output_tree.unflatten(_stored(traced, results, arguments, unused))


def _stored(
    traced: TracedUpdate,
    results: list[Array],
    arguments: Mapping[Value, Array],
    unused: Mapping[str, Array],
) -> list[Array]:
    """Gives the results their old dtypes, and the dense tables' unused rows their old bits."""
    stored = list(results)
    for position, old in traced.replaced.items():
        new = jnp.asarray(results[position])
        placements = [found for found in traced.placements.get(old, ()) if found.table in unused]
        if placements:
            stored[position] = dense_step.with_rows_put_back(
                new, arguments[old], placements, unused
            )
        elif rounding.is_half(old.aval.dtype):
            stored[position] = new.astype(old.aval.dtype)
    return stored
