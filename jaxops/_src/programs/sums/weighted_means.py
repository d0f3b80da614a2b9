"""Reads a sum of gathered rows that a softmax weighs, divided before the sum or after it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxops._src.core.graph import Equation, Value, number_in
from jaxops._src.programs.sums.accesses import FLOATS, Access, Shape
from jaxops._src.programs.sums.ids import before_reshapes
from jaxops._src.programs.sums.lookups import Gathered, before_widening, gather_behind, leading_axes
from jaxops._src.programs.sums.namings import naming_of, row_access_of
from jaxops._src.programs.sums.softmaxes import Softmax, SoftmaxReader, both_orders, operands_of


class WeightedMean(NamedTuple):
    scatter: Equation
    target: Access
    rows: Gathered
    softmax: Softmax
    reader: SoftmaxReader
    # A target without entries is 0 / 0, if its sum is divided by a total that has no floor.
    empty_is_nan: bool = False


def find_weighted_mean(site: Equation) -> WeightedMean | None:
    """The site is the scatter-add, or the division of its result by the softmax's totals."""
    if site.name == "scatter-add":
        return _read_sum(site, SoftmaxReader.read)
    if not (quotient := operands_of(site.results[0], "div")):
        return None
    sums, divisor = quotient
    scatter = before_reshapes(sums).producer
    if scatter is None or scatter.name != "scatter-add" or number_in(scatter.operands[0]) != 0:
        return None
    if sums.aval.shape != site.results[0].aval.shape or not _spans_in_place(divisor, sums):
        return None
    divisor = _before_repeats(divisor)
    found = _read_sum(scatter, lambda reader, powers: reader.read_undivided(powers, divisor))
    if found is None or found.target.table.is_transposed:
        return None
    return found._replace(empty_is_nan=not found.softmax.has_floor)


def _read_sum(
    scatter: Equation, read: Callable[[SoftmaxReader, Value], Softmax | None]
) -> WeightedMean | None:
    messages = scatter.operands[2]
    target = row_access_of(scatter)
    if target is None or messages.aval.dtype not in FLOATS or not leading_axes(target.values):
        return None
    reader = SoftmaxReader(naming_of(scatter, target), target.values)
    for weights, rows in _weighted_rows(messages):
        if (gathered := gather_behind(rows, reader.layout)) and (softmax := read(reader, weights)):
            return WeightedMean(scatter, target, gathered, softmax, reader)
    return None


def _repeats_in_place(small: Shape, axes: Sequence[int], large: Shape) -> bool:
    """Whether a broadcast only repeats each element next to itself."""
    varying = [axis for axis, size in zip(axes, small, strict=True) if size != 1]
    count = max(varying, default=-1) + 1
    return varying == sorted(varying) and math.prod(large[:count]) == math.prod(small)


def _spans_in_place(operand: Value, result: Value) -> bool:
    """Whether each element of an operand serves neighbouring elements of an elementwise result."""
    return _repeats_in_place(operand.aval.shape, range(operand.aval.ndim), result.aval.shape)


def _before_repeats(value: Value) -> Value:
    value = before_widening(value)
    while (broadcast := value.producer) and broadcast.name == "broadcast_in_dim":
        source = broadcast.operands[0]
        axes = broadcast.params["broadcast_dimensions"]
        if not _repeats_in_place(source.aval.shape, axes, value.aval.shape):
            break
        value = before_widening(source)
    return value


def _weighted_rows(messages: Value) -> Iterator[tuple[Value, Value]]:
    """Each way to read them as weights and rows, where a weight serves neighbouring elements."""
    product = before_widening(messages)
    factors = operands_of(product, "mul")
    if product.producer and (pair := operands_of(product, "dot_general")):
        leading = tuple(range(min(factor.aval.ndim for factor in pair)))
        if product.producer.params["dimension_numbers"] == (((), ()), (leading, leading)):
            factors = pair
    for weights, rows in both_orders(factors):
        if _spans_in_place(weights, product) and rows.aval.size == product.aval.size:
            yield _before_repeats(weights), rows
