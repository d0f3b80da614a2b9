"""`combine`: one optimizer for a pytree with sparse tables."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxops._src.sparse.optimizers import Optimizer, OptimizerState
from jaxops._src.sparse.trees import Parameters, is_rows

_OP = "combine"


class CombinedState(NamedTuple):
    """The state of what `combine` returns."""

    others: Any  # Optax's, for the parameters with None in place of each table
    tables: dict[str, OptimizerState]  # by their paths, such as "params/Embed_0/embedding"


jax.export.register_namedtuple_serialization(
    CombinedState, serialized_name="jaxops.sparse.CombinedState"
)


class _Combined(Optimizer):
    def __init__(self, tx: Any, optimizer: Optimizer, tables: Any, max_grad_norm: Any) -> None:
        from jaxops._src.sparse import training  # It imports Optax.

        if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
            raise TypeError(f"{_OP}: tx must be an Optax optimizer, got {type(tx).__name__}")
        training.check_optimizer(_OP, "optimizer", optimizer)
        super().__init__(
            **{f.name: getattr(optimizer, f.name) for f in dataclasses.fields(optimizer)}
        )
        self._tx, self._optimizer, self._tables = tx, optimizer, tables
        self._max_grad_norm = training.checked_limit(_OP, max_grad_norm)

    def init(self, params: Any) -> Any:
        from jaxops._src.sparse import training

        tables, others = Parameters(_OP, params, self._tables).split()
        state = self._tx.init(others)
        if tables:
            training.check_no_delay(_OP, state)
        return CombinedState(
            state, {name: self._optimizer.init(own) for name, own in tables.items()}
        )

    def step(self, params: Any, state: Any, gradients: Any, **options: Any) -> Any:  # type: ignore[override]
        from jaxops._src.sparse import training

        parameters = Parameters(_OP, params, self._tables)
        tables, others = parameters.split()
        if not isinstance(state, CombinedState) or set(state.tables) != set(tables):
            raise ValueError(f"{_OP}: state must be from init, for the tables {sorted(tables)}")
        try:
            of_tables, of_others = parameters.split(gradients)
        except ValueError as error:
            raise ValueError(
                f"{_OP}: gradients must be a tree like the parameters. {error}"
            ) from error
        if any(map(is_rows, jax.tree.leaves(of_others, is_rows))) or any(
            g is None for g in of_tables.values()
        ):
            raise ValueError(
                f"{_OP}: give it the same tables as value_and_grad. It has {sorted(tables)}"
            )
        trainer = training.Trainer(
            _OP, self._tx, self._optimizer, self._max_grad_norm, parameters.join
        )
        old = training.Model(others, state.others, tables, state.tables)
        new, *_ = trainer.step(old, of_others, of_tables, options)
        return parameters.replaced(new.others, new.tables), CombinedState(
            new.others_state, new.table_states
        )


def combine(
    tx: Any, optimizer: Optimizer, tables: Any, *, max_grad_norm: float | None = None
) -> Optimizer:
    """An optimizer for a whole pytree of parameters.

    It has `init(params)`, and `step(params, state, gradients)` for the next parameters and state.
    Keywords of `step` go to `tx`. Under a `jit` that donates both, the tables are updated in place.

    Args:
        tx: The Optax optimizer of all but the tables. Its `apply_if_finite` and `zero_nans` guard
            the tables too.
        optimizer: The tables' optimizer, such as `sparse.adagrad(0.1)`.
        tables: As for `value_and_grad`.
        max_grad_norm: Clips by the global norm of all gradients, the tables' included. It is
            needed if `tx` mixes its gradients, as a clip by their norm does: `inf` clips nothing.
    """
    return _Combined(tx, optimizer, tables, max_grad_norm)
