"""The recurrence engine: one recurrent layer, in one or both directions, and its derivatives."""

from jaxops._src.primitives.recurrence.choice import path_on_gpu, plan_on_gpu
from jaxops._src.primitives.recurrence.layer import (
    Bounds,
    Cell,
    Clip,
    Layer,
    Options,
    Path,
    State,
    forced_path,
)
from jaxops._src.primitives.recurrence.rules import run_layer

__all__ = [
    "Bounds",
    "Cell",
    "Clip",
    "Layer",
    "Options",
    "Path",
    "State",
    "forced_path",
    "path_on_gpu",
    "plan_on_gpu",
    "run_layer",
]
