"""The C++ of a cell's two passes, where all that can has a gradient."""

import numpy as np

from jaxops._src.ops.recurrent.cell_tracing import trace_cell
from jaxops._src.ops.recurrent.parsed_cell import parse_cell
from jaxops._src.primitives.cells import derivative, source


def parsed(function, like, states, gates, dtype=None):
    """Or what is in the way."""
    traced, _ = trace_cell("test", function, like, states, gates)
    return parse_cell(traced, np.dtype(dtype or like.dtype))


def sources_of(cell, *, has_dy=True):
    moving = derivative.all_moving(cell)
    live = derivative.Live((has_dy,) * len(cell.streams_out), (True,) * len(cell.states))
    forward = derivative.forward(cell, moving)
    backward = derivative.backward(cell, moving, live)
    return source.forward_source(cell, forward), source.backward_source(cell, forward, backward)
