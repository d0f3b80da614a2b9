"""Attention over edges: what the row primitives compose, as one kernel for each pass."""

from jaxops._src.primitives.attention.composed import Inputs, has_entries
from jaxops._src.primitives.attention.rules import attend

__all__ = ["Inputs", "attend", "has_entries"]
