"""The recurrence engine: one recurrent layer, in one or both directions, and its derivatives."""

from jaxops._src.primitives.recurrence.choice import path_on_gpu, plan_on_gpu
from jaxops._src.primitives.recurrence.layer import (
    Cell,
    Clip,
    Layer,
    Options,
    State,
)
from jaxops._src.primitives.recurrence.rules import run_layer
from jaxops._src.primitives.recurrence.sweep import Bounds, Path, SweepOptions, forced_path

__all__ = [
    "Bounds",
    "Cell",
    "Clip",
    "Layer",
    "Options",
    "Path",
    "State",
    "SweepOptions",
    "forced_path",
    "path_on_gpu",
    "plan_on_gpu",
    "run_layer",
]
