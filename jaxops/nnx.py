"""Flax NNX modules, and training with row-sparse tables."""

from jaxops._src.core import pickles as _pickles
from jaxops._src.flax.extra import require_flax

require_flax(__name__)

from jaxops._src.flax.nnx.gradients import Gradients, grad, value_and_grad
from jaxops._src.flax.nnx.lookups import Embed, EmbeddingBag, EmbeddingBagCollection
from jaxops._src.flax.nnx.optimizer import Optimizer
from jaxops._src.flax.nnx.recurrent import GRU, LSTM, RNN
from jaxops._src.flax.nnx.slstm import SLSTM

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "Embed",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Gradients",
    "Optimizer",
    "grad",
    "value_and_grad",
]

_pickles.name_classes_after(__name__)
