"""An NNX optimizer for models with sparse tables."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.typing import PathParts
from jax import Array

from jaxops._src.flax.nnx.gradients import Gradients, is_sparse, name_of
from jaxops._src.sparse import optimizers, training
from jaxops._src.sparse.gradient import RowGradient
from jaxops._src.sparse.lazy.step import lazy_step
from jaxops._src.sparse.trees import PyTree, as_matrix

_OP = "Optimizer"


class Optimizer(nnx.Optimizer[nnx.Module]):
    """`nnx.Optimizer`, for a model whose tables have `sparse=True`.

    The tables are updated in place only under a `jit` that donates the model and the optimizer.

    Args:
        model: An NNX module.
        tx: Any Optax optimizer. It updates all parameters, as under `jaxops.sparse.lazy`, and the
            state is that of `nnx.Optimizer`.
        sparse: A fused optimizer for the tables, as in `jaxops.sparse.combine`. `tx` then updates
            the other parameters.
        wrt: Which of the model's variables are trained.
        max_grad_norm: With `sparse`, as for `combine`. Without it, clip in `tx`.
    """

    def __init__(
        self,
        model: nnx.Module,
        tx: optax.GradientTransformation,
        *,
        sparse: optimizers.Optimizer | None = None,
        wrt: nnx.filterlib.Filter = nnx.Param,
        max_grad_norm: float | None = None,
    ) -> None:
        if sparse is not None:
            training.check_optimizer(_OP, "sparse", sparse)
        elif max_grad_norm is not None:
            raise ValueError(
                f"{_OP}: max_grad_norm goes with `sparse`. Without that, tx updates the tables "
                "too, so chain optax.clip_by_global_norm into it."
            )
        max_grad_norm = training.checked_limit(_OP, max_grad_norm)
        super().__init__(model, tx, wrt=wrt if sparse is None else nnx.All(wrt, nnx.Not(is_sparse)))
        self.sparse = sparse
        self.max_grad_norm = max_grad_norm
        self.sparse_wrt = nnx.All(wrt, is_sparse)
        if sparse is None:
            return
        tables = self._tables(model)
        if tables:
            training.check_no_delay(_OP, self.opt_state)
        self.sparse_state = nnx.data(
            {name_of(path): _fused_state(sparse, table) for path, table in tables.items()}
        )

    def update(self, model: nnx.Module, grads: PyTree, /, **kwargs: object) -> PyTree:
        """Takes `Gradients`, or the dense ones of `nnx.grad`. Keywords go to `tx`.

        Returns the updates of all but the sparse tables.
        """
        gradients = grads.state if isinstance(grads, Gradients) else nnx.state(grads)
        options = nnx.as_pure(kwargs)
        if self.sparse is None:
            return self._update_lazily(model, gradients, options)
        return self._update_fused(self.sparse, model, gradients, options)

    def _update_lazily(
        self, model: nnx.Module, gradients: nnx.State, options: Mapping[str, object]
    ) -> PyTree:
        tables = self._tables(model)
        of_tables = self._of_tables(gradients, tables)
        params = nnx.as_pure(nnx.state(model, self.wrt))
        of_others = nnx.as_pure(nnx.filter_state(gradients, nnx.All(self.wrt, nnx.Not(is_sparse))))
        labels = _joined(params, {path: name_of(path) for path in tables})
        table_leaves = {
            label: index
            for index, label in enumerate(jax.tree.leaves(labels))
            if isinstance(label, str)
        }
        whole = _joined(of_others, {path: of_tables[name_of(path)] for path in tables})
        state = nnx.as_pure(self.opt_state)
        new = lazy_step(_OP, self.tx, params, state, whole, table_leaves, options)
        nnx.update(model, new.params)
        nnx.update(self.opt_state, nnx.state(new.state))
        self.step[...] += 1
        return nnx.filter_state(new.updates, lambda path, _: path not in tables)

    def _update_fused(
        self,
        sparse: optimizers.Optimizer,
        model: nnx.Module,
        gradients: nnx.State,
        options: Mapping[str, object],
    ) -> PyTree:
        tables = self._tables(model)
        of_tables = self._of_tables(gradients, tables)
        paths = {name_of(path): path for path in tables}
        if unknown := sorted(paths.keys() - self.sparse_state.keys()):
            raise ValueError(
                f"{_OP}: the tables {unknown} were not in the model that the optimizer was made for"
            )

        def join(others: PyTree, named: Mapping[str, PyTree]) -> PyTree:
            return _joined(others, {paths[name]: leaf for name, leaf in named.items()})

        old = training.Model(
            nnx.as_pure(nnx.state(model, self.wrt)),
            nnx.as_pure(self.opt_state),
            {name: tables[path][...] for name, path in paths.items()},
            {name: _as_state(self.sparse_state[name]) for name in paths},
        )
        trainer = training.Trainer(_OP, self.tx, sparse, self.max_grad_norm, join)
        of_others = nnx.as_pure(nnx.filter_state(gradients, self.wrt))
        new, updates, is_counted = trainer.step(old, of_others, of_tables, options)
        nnx.update(model, new.others)
        nnx.update(self.opt_state, nnx.state(new.others_state))
        self.step[...] += jnp.asarray(is_counted, self.step.dtype)
        for name, path in paths.items():
            tables[path].set_value(new.tables[name])
            for field, variable in self.sparse_state[name].items():
                variable.set_value(getattr(new.table_states[name], field))
        return updates

    def _tables(self, model: nnx.Module) -> dict[PathParts, nnx.Variable[Array]]:
        return dict(nnx.to_flat_state(nnx.state(model, self.sparse_wrt)))

    def _of_tables(
        self, gradients: nnx.State, tables: Mapping[PathParts, nnx.Variable[Array]]
    ) -> dict[str, Array | RowGradient]:
        given = dict(nnx.to_flat_state(nnx.filter_state(gradients, self.sparse_wrt)))
        if missing := sorted(name_of(path) for path in tables if path not in given):
            raise ValueError(
                f"{_OP}: the tables {missing} lack a gradient. Give value_and_grad the optimizer's "
                "wrt."
            )
        return {name_of(path): given[path].get_raw_value() for path in tables}


def _joined(state: nnx.State, leaves: Mapping[PathParts, PyTree]) -> nnx.State:
    return nnx.merge_state(state, nnx.from_flat_state(leaves))


def _fused_state(
    optimizer: optimizers.Optimizer, table: nnx.Variable[Array]
) -> dict[str, nnx.OptState]:
    def variable(array: Array) -> nnx.OptState:
        metadata = {key: value for key, value in table.get_metadata().items() if key != "sparse"}
        if axes := metadata.get("out_sharding"):
            metadata["out_sharding"] = tuple(axes)[: array.ndim]
        return nnx.OptState(array, **metadata)

    state = optimizer.init(as_matrix(table[...]))._asdict()
    return {field: variable(array) for field, array in state.items() if array is not None}


def _as_state(variables: Mapping[str, nnx.OptState]) -> optimizers.OptimizerState:
    return optimizers.OptimizerState(**{field: array[...] for field, array in variables.items()})
