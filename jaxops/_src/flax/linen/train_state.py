"""A Linen train state for models with sparse tables."""

from collections.abc import Callable, Mapping
from typing import Self

from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jaxops._src.sparse.lazy.optimizer import LazyOptimizer
from jaxops._src.sparse.optimizers import Optimizer
from jaxops._src.sparse.trees import PyTree


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, whose `tx` is from `jaxops.sparse.lazy` or `jaxops.sparse.combine`.

    With `lazy` it has the leaves that Flax's has for the same Optax optimizer, so either restores
    the other's checkpoint.
    """

    tx: LazyOptimizer | Optimizer = struct.field(pytree_node=False)

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        """Takes the gradients of `jaxops.sparse.grad`. Keywords replace other fields, as in Flax.

        The tables are updated in place only under a `jit` that donates the state.
        """
        if not isinstance(self.tx, LazyOptimizer | Optimizer):
            raise TypeError(
                "TrainState: tx must be from jaxops.sparse.lazy or combine, got "
                f"{type(self.tx).__name__}"
            )
        step: Callable[..., tuple[PyTree, PyTree]] = self.tx.step
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:
            # Flax's float8 layers pass their next scales as gradients.
            trained, opt_state = step(self.params["params"], self.opt_state, grads["params"])
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(self.params, self.opt_state, grads)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
