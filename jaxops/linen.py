"""Flax Linen modules."""

from jaxops._src.flax.extra import require_flax

require_flax(__name__)

from jaxops._src.flax.linen.lookups import Embed, EmbeddingBag, EmbeddingBagCollection
from jaxops._src.flax.linen.recurrent import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "Embed", "EmbeddingBag", "EmbeddingBagCollection"]
