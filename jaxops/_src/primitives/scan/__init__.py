"""The scan engine: `h[t] = a[t] * h[t - 1] + b[t]`, and its derivatives."""

from jaxops._src.primitives.scan.operands import Terms, Time
from jaxops._src.primitives.scan.rules import run_scan, with_cuts

__all__ = ["Terms", "Time", "run_scan", "with_cuts"]
