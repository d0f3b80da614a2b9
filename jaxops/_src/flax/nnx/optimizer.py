"""An NNX optimizer for models with sparse tables."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxops._src.flax.nnx.gradients import Gradients, is_sparse, name_of
from jaxops._src.sparse import optimizers, training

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
        training.check_optimizer(_OP, "sparse", sparse)
        max_grad_norm = training.checked_limit(_OP, max_grad_norm)
        super().__init__(model, tx, wrt=nnx.All(wrt, nnx.Not(is_sparse)))
        self.sparse, self.max_grad_norm = sparse, max_grad_norm
        self.sparse_wrt = nnx.All(wrt, is_sparse)
        if tables := self._tables(model):
            training.check_no_delay(_OP, self.opt_state)
        self.sparse_state = nnx.data({name_of(p): self._init(table) for p, table in tables.items()})

    def _tables(self, model: Any) -> dict[Any, nnx.Variable[Array]]:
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
        tables = self._tables(model)
        paths, of_tables = {name_of(path): path for path in tables}, self._of_tables(state, tables)

        def join(others: Any, named: Mapping[str, Any]) -> Any:
            return nnx.merge_state(others, nnx.from_flat_state({paths[n]: named[n] for n in named}))

        old = training.Model(
            nnx.as_pure(nnx.state(model, self.wrt)),
            nnx.as_pure(self.opt_state),
            {name: tables[path][...] for name, path in paths.items()},
            {
                name: optimizers.OptimizerState(
                    **{k: own[...] for k, own in self.sparse_state[name].items()}
                )
                for name in paths
            },
        )
        trainer = training.Trainer(_OP, self.tx, self.sparse, self.max_grad_norm, join)
        gradients = nnx.as_pure(nnx.filter_state(state, self.wrt))
        new, updates, is_counted = trainer.step(old, gradients, of_tables, nnx.as_pure(kwargs))
        nnx.update(model, new.others)
        nnx.update(self.opt_state, nnx.state(new.others_state))
        self.step[...] += jnp.asarray(is_counted, self.step.dtype)
        for name, path in paths.items():
            tables[path].set_value(new.tables[name])
            for field, variable in self.sparse_state[name].items():
                variable.set_value(getattr(new.table_states[name], field))
        return updates

    def _of_tables(self, state: Any, tables: Mapping[Any, Any]) -> dict[str, Any]:
        given = dict(nnx.to_flat_state(nnx.filter_state(state, self.sparse_wrt)))
        if missing := [
            name_of(p) for p in tables if p not in given or name_of(p) not in self.sparse_state
        ]:
            raise ValueError(
                f"{_OP}: the tables {sorted(missing)} lack a gradient, or were not in the model "
                "that the optimizer was made for. Give value_and_grad the optimizer's wrt."
            )
        return {name_of(path): given[path].get_raw_value() for path in tables}
