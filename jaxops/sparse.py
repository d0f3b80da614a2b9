"""Row-sparse gradients and optimizers: a step costs what its ids do, whatever the table's size."""

from jaxops._src.core import pickles as _pickles
from jaxops._src.sparse.combined import CombinedState, combine
from jaxops._src.sparse.gradient import RowGradient
from jaxops._src.sparse.lazy.optimizer import LazyOptimizer, lazy
from jaxops._src.sparse.lookups import embedding_bag_grad, embedding_grad
from jaxops._src.sparse.optimizers import (
    Optimizer,
    OptimizerState,
    adagrad,
    adam,
    rowwise_adagrad,
    sgd,
)
from jaxops._src.sparse.trees import global_norm, grad, value_and_grad

__all__ = [
    "CombinedState",
    "LazyOptimizer",
    "Optimizer",
    "OptimizerState",
    "RowGradient",
    "adagrad",
    "adam",
    "combine",
    "embedding_bag_grad",
    "embedding_grad",
    "global_norm",
    "grad",
    "lazy",
    "rowwise_adagrad",
    "sgd",
    "value_and_grad",
]

_pickles.name_classes_after(__name__)
