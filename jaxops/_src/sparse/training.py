"""One step of a whole model: the tables on their optimizer, and the rest on Optax."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxops._src.core import validate
from jaxops._src.primitives.rows.terms import term_of_dense
from jaxops._src.sparse import guards, trees
from jaxops._src.sparse.gradient import RowGradient, from_terms, only_if, with_rows
from jaxops._src.sparse.optimizers import Optimizer, OptimizerState


class Model(NamedTuple):
    others: Any
    others_state: Any
    tables: dict[str, Array]
    table_states: dict[str, OptimizerState]


def checked_limit(op: str, max_grad_norm: Any) -> float | None:
    if max_grad_norm is None:
        return None
    if not (limit := validate.static_float(op, "max_grad_norm", max_grad_norm)) > 0:
        raise ValueError(f"{op}: max_grad_norm must be positive, got {limit}")
    return limit


def check_optimizer(op: str, name: str, optimizer: Any) -> None:
    if type(optimizer) is not Optimizer:
        raise TypeError(
            f"{op}: {name} must be an optimizer of jaxops.sparse, such as "
            f"jaxops.sparse.adagrad(0.1), got {type(optimizer).__name__}"
        )


def check_no_delay(op: str, state: Any) -> None:
    if guards.states_of(optax.MultiStepsState | optax.ApplyEvery, state):
        raise ValueError(
            f"{op}: optax.MultiSteps and apply_every would not hold back the sparse tables' "
            "updates. Add up the gradients of the small batches, and update once."
        )


@dataclasses.dataclass(frozen=True)
class Trainer:
    op: str
    tx: Any
    optimizer: Optimizer
    max_grad_norm: float | None
    join: guards.Join

    def step(
        self, old: Model, gradients: Any, of_tables: dict[str, Any], options: dict[str, Any]
    ) -> tuple[Model, Any, Array | bool]:
        """Also gives the others' updates, and whether a guard accepted any table's step."""
        rows, flaws = {name: _as_rows(own) for name, own in of_tables.items()}, {}
        found = guards.Guards([], set(), False, False, True)
        if rows:
            stand_ins = {name: jnp.ones((1, 1), table.dtype) for name, table in old.tables.items()}
            self._check_guards(
                found := guards.find_guards(self.tx, self.join, old.others, stand_ins, options)
            )
        for name in sorted(found.without_nans):
            rows[name], flaws[name] = _without_nans(rows[name])
        gradients, rows = self._clipped(gradients, rows, bool(found.without_nans))
        accepts: dict[str, Array] = {}
        if any(found.if_finite):
            flaws = {name: flaws[name] if name in flaws else _flaw(rows[name]) for name in rows}
            arguments = self.join, gradients, old.others_state, old.others, flaws
            updates, state, accepts = guards.guarded_update(self.tx, found, *arguments, **options)
        else:
            updates, state = self.tx.update(gradients, old.others_state, old.others, **options)
        new = Model(optax.apply_updates(old.others, updates), state, {}, {})
        for name, table in old.tables.items():
            stepped = self._step_table(table, old.table_states[name], rows[name], accepts.get(name))
            new.tables[name], new.table_states[name] = stepped
        return new, updates, jnp.array([*accepts.values()]).any() if accepts else True

    def _check_guards(self, found: guards.Guards) -> None:
        if found.mixes_values and self.max_grad_norm is None:
            raise ValueError(
                f"{self.op}: tx mixes the gradients of several parameters, as clip_by_global_norm "
                "does, and would leave out the sparse tables. To clip them all, pass "
                "max_grad_norm. If tx is meant for the others alone, pass max_grad_norm=math.inf."
            )
        if found.mixes_finiteness:
            raise ValueError(
                f"{self.op}: tx checks that gradients are finite, and would leave out the sparse "
                "tables. Use optax.apply_if_finite, which guards them too."
            )
        if any(found.if_finite) and not found.takes_tables:
            raise ValueError(
                f"{self.op}: for optax.apply_if_finite to guard the sparse tables, tx must accept "
                "a tree that has them. Give its masks and labels as functions of the parameters."
            )

    def _clipped(self, others: Any, rows: dict[str, RowGradient], ignores_nans: bool) -> Any:
        if self.max_grad_norm in (None, math.inf):
            return others, rows
        counted = jax.tree.map(_zero_nans, others) if ignores_nans else others
        scale = jnp.minimum(self.max_grad_norm / trees.global_norm((counted, rows)), 1)
        return trees.scaled((others, rows), scale)

    def _step_table(
        self, table: Array, old: OptimizerState, gradient: RowGradient, is_taken: Array | None
    ) -> tuple[Array, OptimizerState]:
        if is_taken is None:
            return self.optimizer.step(table, old, gradient)
        table, state = self.optimizer.step(table, old, only_if(is_taken, gradient))
        return table, state._replace(steps=jnp.where(is_taken, state.steps, old.steps))


def _as_rows(gradient: Any) -> RowGradient:
    if isinstance(gradient, RowGradient):
        return gradient
    return from_terms([term_of_dense(gradient)], jax.typeof(gradient))


def _zero_nans(array: Array) -> Array:
    return jnp.where(jnp.isnan(array), 0, array)


def _flaw(gradient: RowGradient) -> Array:
    """Zero or NaN. The factor keeps finite squares from overflowing."""
    return jnp.full((1, 1), (0 * gradient).norm(), gradient.dtype)


def _without_nans(gradient: RowGradient) -> tuple[RowGradient, Array]:
    """And its flaw. An infinity comes first, since `zero_nans` would hide a NaN from a guard."""
    rows, values = gradient.coalesce()
    flaw = jnp.select([jnp.isinf(values).any(), jnp.isnan(values).any()], [math.inf, math.nan])
    return with_rows(gradient, rows, _zero_nans(values)), jnp.full((1, 1), flaw, gradient.dtype)
