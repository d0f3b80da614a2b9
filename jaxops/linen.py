"""Flax Linen modules."""

from jaxops._src.core import pickles as _pickles
from jaxops._src.flax.extra import require_flax

require_flax(__name__)

from jaxops._src.flax.linen.lookups import Embed, EmbeddingBag, EmbeddingBagCollection
from jaxops._src.flax.linen.recurrent import GRU, LSTM, RNN
from jaxops._src.flax.linen.slstm import SLSTM
from jaxops._src.flax.linen.train_state import TrainState

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "Embed",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "TrainState",
]

_pickles.name_classes_after(__name__)
