"""Fast, exact, reproducible kernels for recurrences and sparse indexing in JAX."""

import importlib
import types

from jaxops import convert, sparse
from jaxops._src.core import pickles as _pickles
from jaxops._src.core.bags import Bags, pack_bags
from jaxops._src.core.groups import Groups
from jaxops._src.core.native import export_checks
from jaxops._src.core.recurrent_params import LSTMState, RNNWeights, init_rnn
from jaxops._src.core.value_checks import debug_checks
from jaxops._src.core.version import __version__
from jaxops._src.flax.registration import register_nnx as _register_nnx
from jaxops._src.ops.arithmetic import add, divide, multiply, subtract
from jaxops._src.ops.groups import group
from jaxops._src.ops.indexing import index_add, index_select, index_update
from jaxops._src.ops.linear_scan import linear_scan
from jaxops._src.ops.lookups import embedding, embedding_bag
from jaxops._src.ops.messages import gather_attention, gather_dot, gather_reduce
from jaxops._src.ops.recurrent import gru, lstm, rnn
from jaxops._src.ops.recurrent.scan_cell import scan_cell
from jaxops._src.ops.renorm import renorm_rows
from jaxops._src.ops.repeat import repeat_interleave
from jaxops._src.ops.segments import (
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_softmax,
    segment_sum,
    segment_var,
)
from jaxops._src.programs.accelerate import accelerate
from jaxops._src.programs.explain import explain
from jaxops._src.programs.report import Report

__all__ = [
    "Bags",
    "Groups",
    "LSTMState",
    "RNNWeights",
    "Report",
    "__version__",
    "accelerate",
    "add",
    "convert",
    "debug_checks",
    "divide",
    "embedding",
    "embedding_bag",
    "explain",
    "export_checks",
    "gather_attention",
    "gather_dot",
    "gather_reduce",
    "group",
    "gru",
    "index_add",
    "index_select",
    "index_update",
    "init_rnn",
    "linear_scan",
    "lstm",
    "multiply",
    "pack_bags",
    "renorm_rows",
    "repeat_interleave",
    "rnn",
    "scan_cell",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
    "segment_var",
    "sparse",
    "subtract",
]

_register_nnx()
_pickles.name_classes_after(__name__)
_pickles.alias_moved_modules()


def __getattr__(name: str) -> types.ModuleType:
    """`jaxops.nnx` and `jaxops.linen` import Flax, so they wait for their first use."""
    if name in ("nnx", "linen"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
