"""One step of a whole model: the tables on a fused optimizer, and the rest on Optax."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxops._src.core import validate
from jaxops._src.core.primitive import Caller
from jaxops._src.ops.jit import jitted
from jaxops._src.primitives.rows import optimizer as row_optimizer
from jaxops._src.primitives.rows.terms import Term, listed
from jaxops._src.sparse import guards, trees
from jaxops._src.sparse.gradient import RowGradient, as_term, from_terms, only_if
from jaxops._src.sparse.optimizers import Optimizer, OptimizerState
from jaxops._src.sparse.stand_ins import guarded_update
from jaxops._src.sparse.trees import PyTree


class Model(NamedTuple):
    others: PyTree
    others_state: PyTree
    tables: dict[str, Array]
    table_states: dict[str, OptimizerState]


def checked_limit(op: str, max_grad_norm: float | None) -> float | None:
    if max_grad_norm is None:
        return None
    if not (limit := validate.static_float(op, "max_grad_norm", max_grad_norm)) > 0:
        raise ValueError(f"{op}: max_grad_norm must be positive, got {limit}")
    return limit


def check_optimizer(op: str, name: str, optimizer: object) -> None:
    if type(optimizer) is not Optimizer:
        raise TypeError(
            f"{op}: {name} must be an optimizer of jaxops.sparse, such as "
            f"jaxops.sparse.adagrad(0.1), got {type(optimizer).__name__}"
        )


def check_no_delay(op: str, state: PyTree) -> None:
    """A step would refuse these too, but later and in more general words."""
    if guards.states_of(optax.MultiStepsState, state) or guards.states_of(optax.ApplyEvery, state):
        raise ValueError(
            f"{op}: optax.MultiSteps and apply_every would not hold back the sparse tables' "
            "updates. Add up the gradients of the small batches, and update once."
        )


@dataclasses.dataclass(frozen=True)
class Trainer:
    op: str
    tx: optax.GradientTransformation
    optimizer: Optimizer
    max_grad_norm: float | None
    join: guards.Join

    def step(
        self,
        old: Model,
        gradients: PyTree,
        of_tables: Mapping[str, Array | RowGradient],
        options: Mapping[str, object],
    ) -> tuple[Model, PyTree, Array | bool]:
        """Also gives the others' updates, and whether a guard accepted any table's step."""
        rows = {
            name: trees.as_row_gradient(self.op, name, of_tables[name], table)
            for name, table in old.tables.items()
        }
        found = guards.Guards([], frozenset())
        if rows:
            found = guards.find_guards(
                self.op, self.tx, self.join, old.others, old.tables, options, self.max_grad_norm
            )
        flaws = {}
        for name in sorted(found.without_nans):
            rows[name], flaws[name] = _without_nans(self.op, rows[name], old.tables[name])
        gradients, rows = self._clipped(gradients, rows, bool(found.without_nans))
        accepts: dict[str, Array] = {}
        if any(found.if_finite):
            flaws = {name: flaws[name] if name in flaws else _flaw(rows[name]) for name in rows}
            updates, state, accepts = guarded_update(
                self.tx, found, self.join, gradients, old.others_state, old.others, flaws, options
            )
        else:
            updates, state = self.tx.update(gradients, old.others_state, old.others, **options)
        new = Model(optax.apply_updates(old.others, updates), state, {}, {})
        for name, table in old.tables.items():
            stepped = self._step_table(table, old.table_states[name], rows[name], accepts.get(name))
            new.tables[name], new.table_states[name] = stepped
        return new, updates, jnp.array([*accepts.values()]).any() if accepts else True

    def _clipped(
        self, others: PyTree, rows: dict[str, RowGradient], ignores_nans: bool
    ) -> tuple[PyTree, dict[str, RowGradient]]:
        if self.max_grad_norm in (None, math.inf):
            return others, rows
        counted = jax.tree.map(_zero_nans, others) if ignores_nans else others
        scale = jnp.minimum(self.max_grad_norm / trees.global_norm((counted, rows)), 1)
        return trees.scaled((others, rows), scale)

    def _step_table(
        self, table: Array, old: OptimizerState, gradient: RowGradient, is_taken: Array | None
    ) -> tuple[Array, OptimizerState]:
        gradient = gradient if is_taken is None else only_if(is_taken, gradient)
        matrix, state = self.optimizer.step(trees.as_matrix(table), old, gradient)
        if is_taken is not None:
            state = state._replace(steps=jnp.where(is_taken, state.steps, old.steps))
        return matrix.reshape(table.shape), state


def _zero_nans(array: Array) -> Array:
    return jnp.where(jnp.isnan(array), 0, array)


def _flaw(gradient: RowGradient) -> Array:
    """Zero or NaN. The factor keeps finite squares from overflowing."""
    return (0 * gradient).norm()


def _without_nans(op: str, gradient: RowGradient, table: Array) -> tuple[RowGradient, Array]:
    """And its flaw. An infinity comes first, since `zero_nans` would hide a NaN from a guard."""
    term, flaw = _term_without_nans(gradient, caller=validate.make_caller(op, None))
    return from_terms([term], jax.typeof(trees.as_matrix(table))), flaw


@jitted(lambda *_, **__: (jax.P(), {}))
def _term_without_nans(gradient: RowGradient, *, caller: Caller) -> tuple[Term, Array]:
    term = as_term(caller.op, gradient)
    rows = gradient.shape[0]
    ids, sums = row_optimizer.coalesce(term, rows, caller)
    flaw = jnp.select([jnp.isinf(sums).any(), jnp.isnan(sums).any()], [math.inf, math.nan])
    if sums.dtype == gradient.dtype or sums.size == 0:
        return Term(_zero_nans(sums).astype(gradient.dtype), ids), flaw
    return _cleared_entries(listed(term, rows), ids, jnp.isnan(sums)), flaw


def _cleared_entries(term: Term, ids: Array, is_nan: Array) -> Term:
    """Half precision cannot hold the sums, so the entries stay apart, each with zeros where its
    row's sum is NaN."""
    assert term.sources is not None and term.weights is not None
    values = term.values[term.sources]
    # A weight that is not finite would make those zeros NaN again.
    is_finite = jnp.isfinite(term.weights)
    values *= jnp.where(is_finite, 1, term.weights).astype(values.dtype)[:, None]
    places = jnp.searchsorted(ids, term.ids)
    values = jnp.where(is_nan.at[places].get(mode="clip"), 0, values)
    return Term(values, term.ids, weights=jnp.where(is_finite, term.weights, 1))
