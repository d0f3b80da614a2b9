"""`lazy`: one Optax optimizer for a pytree with sparse tables."""

import dataclasses
from typing import TYPE_CHECKING

from jaxops._src.sparse.trees import Parameters, PyTree, check_optax

if TYPE_CHECKING:
    import optax

_OP = "lazy"


@dataclasses.dataclass(frozen=True, eq=False)
class LazyOptimizer:
    """What `lazy` returns."""

    tx: "optax.GradientTransformation"
    tables: PyTree

    def init(self, params: PyTree) -> PyTree:
        """`tx.init(params)`. A leaf that is no float array counts as None."""
        return self.tx.init(Parameters(_OP, params, self.tables).floats())

    def step(
        self, params: PyTree, state: PyTree, gradients: PyTree, **options: object
    ) -> tuple[PyTree, PyTree]:
        """The next parameters and state. Under a `jit` that donates both, the tables are updated
        in place. Keywords go to `tx.update`."""
        from jaxops._src.sparse.lazy.step import lazy_step  # It imports Optax.

        parameters = Parameters(_OP, params, self.tables)
        of_tables, of_others = parameters.split_gradients(gradients)
        gradients = parameters.join(of_others, of_tables)
        new = lazy_step(
            _OP, self.tx, parameters.floats(), state, gradients, parameters.table_leaves(), options
        )
        return parameters.replaced(new.params, {}), new.state


def lazy(tx: "optax.GradientTransformation", tables: PyTree) -> LazyOptimizer:
    """Makes any Optax optimizer take the `RowGradient`s of `value_and_grad`.

    A step is that of `tx` on the dense gradients, after which each row that was not looked up gets
    its old bits back, in the table and in the state.

    Args:
        tx: The optimizer of all parameters, the tables included.
        tables: As for `value_and_grad`.
    """
    check_optax(_OP, tx)
    return LazyOptimizer(tx, tables)
