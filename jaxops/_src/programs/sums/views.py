"""Follows the axes of one array back through reshapes, transpositions and broadcasts.

An axis is described by what it walks over in that array's flat index. If `a` is [6, 4] and was
reshaped from `b` of [2, 12], then `b`'s axes are one span each: stride 12 with size 2, and stride 1
with size 12. Cutting at all strides gives the shape [2, 3, 4], in which both are groups of axes.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxops._src.core.graph import Equation, Value
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums.accesses import Axes, Shape

MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"})


class Span(NamedTuple):
    stride: int
    size: int


# For each axis, its spans from the slowest to the fastest. An axis of size 1 has none.
View = tuple[tuple[Span, ...], ...]


class Viewed(NamedTuple):
    value: Value
    view: View


def whole(shape: Shape) -> View:
    """Of the array itself."""
    return tuple(
        (Span(math.prod(shape[axis + 1 :]), size),) if size != 1 else ()
        for axis, size in enumerate(shape)
    )


def placed(value: Value, view: View, axes: Iterable[int]) -> Viewed:
    """`value`, whose axes are broadcast to `axes` of an array with that view."""
    pairs = zip(axes, value.aval.shape, strict=True)
    return Viewed(value, tuple(view[axis] if size != 1 else () for axis, size in pairs))


def _reshaped(view: View, shape: Shape) -> View | None:
    """None if an axis would end inside a span that it does not divide."""
    spans = list[Span]()
    for span in itertools.chain(*view):
        if spans and spans[-1].stride == span.stride * span.size:
            span = Span(span.stride, spans.pop().size * span.size)
        spans.append(span)
    axes = []
    for size in shape:
        taken = []
        while size != 1:
            span = spans.pop(0)
            if size % span.size != 0:
                if span.size % size != 0:
                    return None
                spans.insert(0, Span(span.stride, span.size // size))
                span = Span(span.stride * span.size // size, size)
            taken.append(span)
            size //= span.size
        axes.append(tuple(taken))
    return tuple(axes)


def before(move: Equation, view: View) -> Viewed | None:
    """The operand of one of the MOVES, given the view of its result."""
    operand = move.operands[0]
    if move.name == "broadcast_in_dim":
        return placed(operand, view, move.params["broadcast_dimensions"])
    if move.name == "transpose":
        return placed(operand, view, np.argsort(move.params["permutation"]))
    if move.params.get("dimensions") is not None and move.name == "reshape":
        return None
    reshaped = _reshaped(view, operand.aval.shape)
    return None if reshaped is None else Viewed(operand, reshaped)


def source_of(array: Viewed) -> Viewed:
    """What it is before all moves."""
    while (move := array.value.producer) and not why_pinned(move):
        if move.name == "pvary":
            array = array._replace(value=move.operands[0])
        elif move.name in MOVES and (earlier := before(move, array.view)):
            array = earlier
        else:
            break
    return array


class Cuts(NamedTuple):
    """The coarsest shape in which each of some spans is a run of whole axes."""

    strides: tuple[int, ...]  # from the array's size down to 1

    @property
    def shape(self) -> Shape:
        return tuple(outer // inner for outer, inner in itertools.pairwise(self.strides))

    def axes_of(self, view: View) -> tuple[Axes, ...]:
        """For each axis of the view."""
        place = self.strides.index

        def run(span: Span) -> range:
            return range(place(span.stride * span.size), place(span.stride))

        return tuple(tuple(axis for span in spans for axis in run(span)) for spans in view)


def cuts_for(views: Iterable[View]) -> Cuts | None:
    """None if there is no such shape, as for [6, 4] and [4, 6]."""
    spans = [span for view in views for spans in view for span in spans]
    ends = {1, *(span.stride for span in spans), *(span.stride * span.size for span in spans)}
    strides = tuple(sorted(ends, reverse=True))
    is_nested = all(outer % inner == 0 for outer, inner in itertools.pairwise(strides))
    return Cuts(strides) if is_nested else None
