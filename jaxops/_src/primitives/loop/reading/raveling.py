"""Gives back their axes to arrays that a step ravels only for elementwise work.

Raveling would mix the examples. Before jax 0.12, the derivative of `jax.random.gamma` does it.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Value
from jaxops._src.primitives.loop.reading.axis_labels import ELEMENTWISE
from jaxops._src.primitives.loop.reading.flattening import Repeat

# For each array, those that must have its shape. None says that it must stay as it is.
_Ties = Mapping[Value, Sequence[Value | None]]


def _is_reshape(equation: Equation) -> bool:
    return equation.name == "reshape" and equation.params["dimensions"] is None


def _is_for_any_shape(equation: Equation) -> bool:
    if equation.name == "broadcast_in_dim":
        return equation.operands[0].aval.ndim == 0
    if equation.name == "reduce_or":
        return not equation.params["axes"]
    return equation.name in ELEMENTWISE


def _groups(equation: Equation) -> Iterator[Sequence[Value | None]]:
    if isinstance(equation, Repeat):
        for link in equation.links:
            yield link if link.source.aval.shape == link.target.aval.shape else [*link, None]
        return
    values = [*equation.operands, *equation.results]
    if _is_reshape(equation):
        yield values
    elif _is_for_any_shape(equation):
        yield [value for value in values if value.aval.ndim]
    else:
        yield [*values, None]


def _region(start: Value, ties: _Ties) -> set[Value | None]:
    """The raveled arrays that are tied to `start`, and what they border on."""
    found: set[Value | None] = {start}
    waiting = [start]
    while waiting:
        for other in ties[waiting.pop()]:
            if other and other not in found and other.aval.shape == start.aval.shape:
                waiting.append(other)
            found.add(other)
    return found


def unravel(equations: Sequence[Equation], results: Collection[Value]) -> None:
    """Changes the values' types in place. `equations` are a kernel's, at any depth."""
    ties = collections.defaultdict[Value, list[Value | None]](list)
    for group in (group for equation in equations for group in _groups(equation)):
        for value in filter(None, group):
            ties[value] += group
    for reshape in filter(_is_reshape, equations):
        flat, whole = sorted((*reshape.operands, *reshape.results), key=lambda one: one.aval.ndim)
        if flat.aval.ndim != 1 or whole.aval.ndim == 1 or flat.aval.size == 1:
            continue
        region = _region(flat, ties)
        shapes = {value and value.aval.shape for value in region}
        raveled = [value for value in region if value and value.aval.ndim == 1]
        if shapes == {flat.aval.shape, whole.aval.shape} and not any(v in results for v in raveled):
            for value in raveled:
                value.aval = ShapedArray(whole.aval.shape, value.aval.dtype)
