"""Looks behind a scan's elements, for the smaller arrays that they repeat and for booleans."""

from typing import NamedTuple

import numpy as np

from jaxops._src.core.graph import Equation, Value, number_in
from jaxops._src.programs.associative import axes
from jaxops._src.programs.associative.formulas import is_widening
from jaxops._src.programs.placement import why_pinned

# Given only zeros and ones, these give only zeros and ones.
_KEEP_FLAGS = axes.LAYOUTS.union(
    {"concatenate", "slice", "rev", "pad", "pvary"}, {"convert_element_type", "mul", "select_n"}
)


class Source(NamedTuple):
    """An element is `value`, with its axes moved, and then broadcast and widened."""

    value: Value
    places: tuple[int | None, ...]  # of its axes among the element's. None for one of size 1.
    is_flipped: bool  # in time


def source_of(element: Value, time_axis: int) -> Source:
    places = tuple(None if size == 1 else axis for axis, size in enumerate(element.aval.shape))
    return _earliest(Source(element, places, is_flipped=False), time_axis)


def holds_flags(value: Value) -> bool:
    """Whether the jaxpr shows that it has only zeros and ones, and no derivative."""
    seen = {value}
    pending = [value]
    while pending:
        value = pending.pop()
        if value.aval.dtype == np.bool_ or number_in(value) in (0, 1):
            continue
        if value.producer is None or value.producer.name not in _KEEP_FLAGS:
            return False
        pending += set(value.producer.operands) - seen
        seen.update(value.producer.operands)
    return True


def _earliest(source: Source, time_axis: int) -> Source:
    while (producer := source.value.producer) and not why_pinned(producer):
        if (earlier := _before(producer, source, time_axis)) is None:
            break
        source = earlier
    return source


def _before(producer: Equation, source: Source, time_axis: int) -> Source | None:
    if producer.name in axes.LAYOUTS:
        return _before_layout(producer, source)
    if producer.name == "rev":
        flipped = {source.places[axis] for axis in producer.params["dimensions"]} - {None}
        if flipped <= {time_axis}:
            return Source(producer.operands[0], source.places, source.is_flipped != bool(flipped))
    if producer.name == "convert_element_type":
        return _as_operand(producer.operands[0], source)
    if producer.name == "mul":  # `a * jnp.ones(shape)` is a common way to broadcast.
        for kept, other in (producer.operands, producer.operands[::-1]):
            if number_in(other) == 1:
                return _as_operand(kept, source)
    if producer.name == "complex":
        return _before_parts(producer, source, time_axis)
    return None


def _before_layout(layout: Equation, source: Source) -> Source | None:
    if (moved := axes.places_in_result(layout)) is None:
        return None
    operand = layout.operands[0]
    places = [source.places[moved[i]] if i in moved else None for i in range(operand.aval.ndim)]
    return Source(operand, tuple(places), source.is_flipped)


def _as_operand(operand: Value, source: Source) -> Source | None:
    """Of an elementwise equation that changes no number, unless it narrows them."""
    if not is_widening(operand.aval.dtype, source.value.aval.dtype):
        return None
    pairs = zip(operand.aval.shape, source.places, strict=False)  # It may be a scalar.
    places = tuple(None if size == 1 else place for size, place in pairs)
    return Source(operand, places, source.is_flipped)


def _before_parts(join: Equation, source: Source, time_axis: int) -> Source | None:
    """From jax 0.12 on, a complex `z` times real ones is `complex(z.real * 1, z.imag * 1)`."""
    wholes = set()
    for name, operand in zip(("real", "imag"), join.operands, strict=True):
        if (start := _as_operand(operand, source)) is None:
            return None
        part = _earliest(start, time_axis)
        if part.value.producer is None or part.value.producer.name != name:
            return None
        wholes.add(part._replace(value=part.value.producer.operands[0]))
    return wholes.pop() if len(wholes) == 1 else None
