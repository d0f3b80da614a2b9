"""`combine`: one optimizer for a pytree with sparse tables."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax

from jaxops._src.sparse.optimizers import Optimizer, OptimizerState
from jaxops._src.sparse.trees import Parameters, PyTree, as_matrix, check_optax

if TYPE_CHECKING:
    import optax

_OP = "combine"


class CombinedState(NamedTuple):
    """The state of what `combine` returns."""

    others: PyTree  # Optax's, for the parameters with None in place of each table
    tables: dict[str, OptimizerState]  # by their paths, such as "params/Embed_0/embedding"


jax.export.register_namedtuple_serialization(
    CombinedState, serialized_name="jaxops.sparse.CombinedState"
)


class _Combined(Optimizer):
    def __init__(
        self,
        tx: "optax.GradientTransformation",
        optimizer: Optimizer,
        tables: PyTree,
        max_grad_norm: float | None,
    ) -> None:
        from jaxops._src.sparse import training  # It imports Optax.

        check_optax(_OP, tx)
        training.check_optimizer(_OP, "optimizer", optimizer)
        fields = dataclasses.fields(optimizer)
        super().__init__(**{field.name: getattr(optimizer, field.name) for field in fields})
        self._tx = tx
        self._optimizer = optimizer
        self._tables = tables
        self._max_grad_norm = training.checked_limit(_OP, max_grad_norm)

    def init(self, params: PyTree) -> CombinedState:  # type: ignore[override]
        from jaxops._src.sparse import training

        tables, others = Parameters(_OP, params, self._tables).split()
        state = self._tx.init(others)
        if tables:
            training.check_no_delay(_OP, state)
        of_tables = {name: self._optimizer.init(as_matrix(table)) for name, table in tables.items()}
        return CombinedState(state, of_tables)

    def step(  # type: ignore[override]
        self, params: PyTree, state: CombinedState, gradients: PyTree, **options: object
    ) -> tuple[PyTree, CombinedState]:
        from jaxops._src.sparse import training

        parameters = Parameters(_OP, params, self._tables)
        tables, others = parameters.split()
        if not isinstance(state, CombinedState) or set(state.tables) != set(tables):
            raise ValueError(f"{_OP}: state must be from init, for the tables {sorted(tables)}")
        of_tables, of_others = parameters.split_gradients(gradients)
        trainer = training.Trainer(
            _OP, self._tx, self._optimizer, self._max_grad_norm, parameters.join
        )
        old = training.Model(others, state.others, tables, state.tables)
        new, *_ = trainer.step(old, of_others, of_tables, options)
        params = parameters.replaced(new.others, new.tables)
        return params, CombinedState(new.others_state, new.table_states)


def combine(
    tx: "optax.GradientTransformation",
    optimizer: Optimizer,
    tables: PyTree,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """An optimizer for a whole pytree of parameters, with a fused one for its tables.

    It has `init(params)`, and `step(params, state, gradients)` for the next parameters and state.
    Keywords of `step` go to `tx`. Under a `jit` that donates both, the tables are updated in place.

    Args:
        tx: The Optax optimizer of all but the tables. Its `apply_if_finite` and `zero_nans` guard
            the tables too. A step raises if `tx` would otherwise freeze them, or skip or scale
            their steps: that takes `lazy`.
        optimizer: The tables' optimizer, such as `sparse.adagrad(0.1)`.
        tables: As for `value_and_grad`.
        max_grad_norm: Clips by the global norm of all gradients, the tables' included. It is
            needed if `tx` mixes its gradients, as a clip by their norm does: `inf` clips nothing.
    """
    return _Combined(tx, optimizer, tables, max_grad_norm)
