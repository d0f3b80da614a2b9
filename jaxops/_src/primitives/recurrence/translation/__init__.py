"""Turns a cell that is written in JAX into C++ for one unit, forward and backward."""

from jaxops._src.primitives.recurrence.translation.source import cell_source
from jaxops._src.primitives.recurrence.translation.statements import UntranslatableError
from jaxops._src.primitives.recurrence.translation.tracing import TracedCell, trace_cell

__all__ = ["TracedCell", "UntranslatableError", "cell_source", "trace_cell"]
