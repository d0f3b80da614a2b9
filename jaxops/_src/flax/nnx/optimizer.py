"""An NNX optimizer for models with sparse tables."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxops._src.core import validate
from jaxops._src.flax.nnx.gradients import Gradients, is_sparse, name_of
from jaxops._src.primitives.rows.terms import term_of_dense
from jaxops._src.sparse import optimizers
from jaxops._src.sparse.gradient import RowGradient, from_terms

_OP = "Optimizer"


class Optimizer(nnx.Optimizer[Any]):
    """`nnx.Optimizer`, with an optimizer of `jaxops.sparse` for the tables that have `sparse=True`.

    The tables are updated in place only under a `jit` that donates the model and the optimizer.

    Args:
        model: An NNX module.
        tx: Any Optax optimizer. It sees only the other parameters.
        sparse: The tables' optimizer.
        wrt: Which of the model's variables are trained.
        max_grad_norm: Clips by the global norm of all that is trained, the tables included.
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
        if tables and any(map(_is_multi_steps, jax.tree.leaves(self.opt_state, _is_multi_steps))):
            raise ValueError(
                f"{_OP}: optax.MultiSteps would not hold back the sparse tables' updates. "
                "Add up the Gradients of the small batches, and update once."
            )
        self.sparse_state = nnx.data({name: self._init(table) for name, table in tables.items()})

    def _tables(self, model: Any) -> dict[str, nnx.Variable[Array]]:
        state = nnx.state(model, self.sparse_wrt)
        return {name_of(path): table for path, table in nnx.to_flat_state(state)}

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
        grads = Gradients(nnx.filter_state(state, nnx.Any(self.wrt, self.sparse_wrt)))
        if self.max_grad_norm is not None:
            grads *= jnp.minimum(self.max_grad_norm / grads.norm(), 1)
        given = {name_of(path): one for path, one in nnx.to_flat_state(grads.state)}
        tables = self._tables(model)
        if missing := tables.keys() - (given.keys() & self.sparse_state.keys()):
            raise ValueError(
                f"{_OP}: the tables {sorted(missing)} lack a gradient, or were not in the model "
                "that the optimizer was made for. Give value_and_grad the optimizer's wrt."
            )
        for name, table in tables.items():
            self._step(table, self.sparse_state[name], given[name].get_raw_value())
        return super().update(model, nnx.filter_state(grads.state, self.wrt), **kwargs)

    def _step(self, table: nnx.Variable[Array], variables: dict[str, Any], gradient: Any) -> None:
        if not isinstance(gradient, RowGradient):
            gradient = from_terms([term_of_dense(gradient)], jax.typeof(gradient))
        arrays = {field: variable[...] for field, variable in variables.items()}
        state = optimizers.OptimizerState(**arrays)
        new_table, state = self.sparse.step(table[...], state, gradient)
        table.set_value(new_table)
        for field, variable in variables.items():
            variable.set_value(getattr(state, field))


def _is_multi_steps(state: Any) -> bool:
    return isinstance(state, optax.MultiStepsState)
