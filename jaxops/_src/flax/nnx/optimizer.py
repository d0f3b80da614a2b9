"""An NNX optimizer for models with sparse tables."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxops._src.core import validate
from jaxops._src.flax.nnx import guards
from jaxops._src.flax.nnx.gradients import Gradients, is_sparse, name_of
from jaxops._src.flax.nnx.guards import Path
from jaxops._src.primitives.rows.terms import term_of_dense
from jaxops._src.sparse import optimizers
from jaxops._src.sparse.gradient import RowGradient, from_terms, only_if, with_rows

_OP = "Optimizer"


class Optimizer(nnx.Optimizer[Any]):
    """`nnx.Optimizer`, with an optimizer of `jaxops.sparse` for the tables that have `sparse=True`.

    The tables are updated in place only under a `jit` that donates the model and the optimizer.

    Args:
        model: An NNX module.
        tx: Any Optax optimizer. It updates the other parameters, and its `apply_if_finite` and
            `zero_nans` guard the tables too.
        sparse: The tables' optimizer.
        wrt: Which of the model's variables are trained.
        max_grad_norm: Clips by the global norm of all that is trained, the tables included. It is
            needed if `tx` mixes its gradients, as a clip by their norm does: `inf` clips nothing.
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        sparse: optimizers.Optimizer,
        wrt: nnx.filterlib.Filter = nnx.Param,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(sparse, optimizers.Optimizer):
            raise TypeError(
                f"{_OP}: sparse must be an optimizer of jaxops.sparse, such as "
                f"jaxops.sparse.adagrad(0.1), got {type(sparse).__name__}"
            )
        if max_grad_norm is not None:
            max_grad_norm = validate.static_float(_OP, "max_grad_norm", max_grad_norm)
            if not max_grad_norm > 0:
                raise ValueError(f"{_OP}: max_grad_norm must be positive, got {max_grad_norm}")
        super().__init__(model, tx, wrt=nnx.All(wrt, nnx.Not(is_sparse)))
        self.sparse, self.max_grad_norm = sparse, max_grad_norm
        self.sparse_wrt = nnx.All(wrt, is_sparse)
        tables = self._tables(model)
        if tables and guards.states_of(optax.MultiStepsState | optax.ApplyEvery, self.opt_state):
            raise ValueError(
                f"{_OP}: optax.MultiSteps and apply_every would not hold back the sparse tables' "
                "updates. Add up the Gradients of the small batches, and update once."
            )
        self.sparse_state = nnx.data({name_of(p): self._init(table) for p, table in tables.items()})

    def _tables(self, model: Any) -> dict[Path, nnx.Variable[Array]]:
        return dict(nnx.to_flat_state(nnx.state(model, self.sparse_wrt)))

    def _init(self, table: nnx.Variable[Array]) -> dict[str, nnx.OptState]:
        def variable(array: Array) -> nnx.OptState:
            metadata = {k: v for k, v in table.get_metadata().items() if k != "sparse"}
            if axes := metadata.get("out_sharding"):
                metadata["out_sharding"] = tuple(axes)[: array.ndim]
            return nnx.OptState(array, **metadata)

        state = self.sparse.init(table[...])._asdict()
        return {field: variable(array) for field, array in state.items() if array is not None}

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Takes `Gradients`, or the dense ones of `nnx.grad`. Keywords go to `tx`."""
        state = grads.state if isinstance(grads, Gradients) else nnx.state(grads)
        dense, tables = nnx.filter_state(state, self.wrt), self._tables(model)
        rows = self._row_gradients(state, tables)
        if not tables:
            return super().update(model, self._clipped(dense, rows, False)[0], **kwargs)

        params, kwargs = nnx.as_pure(nnx.state(model, self.wrt)), nnx.as_pure(kwargs)
        stand_ins = {path: jnp.ones((1, 1), table.dtype) for path, table in tables.items()}
        found = guards.find_guards(self.tx, params, stand_ins, kwargs)
        self._check_guards(found)
        flaws = {}
        for path in found.without_nans:
            rows[path], flaws[path] = _without_nans(rows[path])
        dense, rows = self._clipped(dense, rows, bool(found.without_nans))
        accepts: Mapping[Path, Array] = {}
        if any(found.if_finite):
            flaws = {path: flaws[path] if path in flaws else _flaw(rows[path]) for path in rows}
            updates, accepts = self._update_if_finite(model, found, params, dense, flaws, kwargs)
        else:
            updates = super().update(model, dense, **kwargs)
        for path, table in tables.items():
            self._step(table, self.sparse_state[name_of(path)], rows[path], accepts.get(path))
        return updates

    def _row_gradients(self, state: Any, tables: Mapping[Path, Any]) -> dict[Path, RowGradient]:
        given = dict(nnx.to_flat_state(nnx.filter_state(state, self.sparse_wrt)))
        if missing := [
            name_of(p) for p in tables if p not in given or name_of(p) not in self.sparse_state
        ]:
            raise ValueError(
                f"{_OP}: the tables {sorted(missing)} lack a gradient, or were not in the model "
                "that the optimizer was made for. Give value_and_grad the optimizer's wrt."
            )
        return {path: _as_rows(given[path].get_raw_value()) for path in tables}

    def _check_guards(self, found: guards.Guards) -> None:
        if found.mixes_values and self.max_grad_norm is None:
            raise ValueError(
                f"{_OP}: tx mixes the gradients of several parameters, as clip_by_global_norm "
                "does, and would leave out the sparse tables. To clip them all, pass "
                "max_grad_norm. If tx is meant for the others alone, pass max_grad_norm=math.inf."
            )
        if found.mixes_finiteness:
            raise ValueError(
                f"{_OP}: tx checks that gradients are finite, and would leave out the sparse "
                "tables. Use optax.apply_if_finite, which guards them too."
            )
        if any(found.if_finite) and not found.takes_tables:
            raise ValueError(
                f"{_OP}: for optax.apply_if_finite to guard the sparse tables, tx must accept a "
                "tree that has them. Give its masks and labels as functions of the parameters."
            )

    def _clipped(self, dense: Any, rows: dict[Path, RowGradient], ignores_nans: bool) -> Any:
        if self.max_grad_norm in (None, math.inf):
            return dense, rows
        counted = jax.tree.map(_zero_nans, dense) if ignores_nans else dense
        scale = jnp.minimum(self.max_grad_norm / Gradients((counted, [*rows.values()])).norm(), 1)  # type: ignore[arg-type]
        return (Gradients(dense) * scale).state, {path: own * scale for path, own in rows.items()}

    def _update_if_finite(
        self, model: Any, found: guards.Guards, params: Any, dense: Any, flaws: Any, kwargs: Any
    ) -> tuple[Any, dict[Path, Array]]:
        state, gradients = nnx.as_pure(self.opt_state), nnx.as_pure(dense)
        updates, state, accepts = guards.guarded_update(
            self.tx, found, gradients, state, params, flaws, **kwargs
        )
        nnx.update(model, optax.apply_updates(params, updates))
        nnx.update(self.opt_state, nnx.state(state))
        self.step[...] += jnp.array([*accepts.values()]).any().astype(self.step.dtype)
        return updates, accepts

    def _step(
        self,
        table: nnx.Variable[Array],
        variables: Any,
        gradient: RowGradient,
        is_taken: Array | None,
    ) -> None:
        old = optimizers.OptimizerState(**{field: own[...] for field, own in variables.items()})
        gradient = gradient if is_taken is None else only_if(is_taken, gradient)
        new_table, state = self.sparse.step(table[...], old, gradient)
        if is_taken is not None:
            state = state._replace(steps=jnp.where(is_taken, state.steps, old.steps))
        table.set_value(new_table)
        for field, variable in variables.items():
            variable.set_value(getattr(state, field))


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
