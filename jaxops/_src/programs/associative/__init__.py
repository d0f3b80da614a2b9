"""Proves that the equations of a `lax.associative_scan` compute `h[t] = a[t] * h[t - 1] + b[t]`.

`sites` finds where a scan ends. `reading` follows its slices and pads, and shows which steps each
use of the operator joins. `laws` shows that each use composes affine maps. `sources` finds the
smallest arrays that hold `a` and `b`, and `recurrences` runs the scan engine on them. Where
those are too large to build, `chunked` runs the scan with its `neighbours`, a few steps at a time.
"""
