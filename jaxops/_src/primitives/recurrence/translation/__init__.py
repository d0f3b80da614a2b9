"""Turns a cell that is written in JAX into C++ for one unit."""

from jaxops._src.primitives.recurrence.translation.expressions import UntranslatableError
from jaxops._src.primitives.recurrence.translation.program import evaluate, trace_program
from jaxops._src.primitives.recurrence.translation.source import function_source, struct_source

__all__ = ["UntranslatableError", "evaluate", "function_source", "struct_source", "trace_program"]
