"""Reads logits as `scale * (left * right).sum(-1) + bias`."""

import math
from typing import NamedTuple

from jaxops._src.core.graph import Value, broadcast_source, number_in
from jaxops._src.programs.sums.lookups import before_widening
from jaxops._src.programs.sums.softmaxes import both_orders, operands_of

_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}
_MOST_SCALES = 3


class Products(NamedTuple):
    factors: tuple[Value, Value]  # each with a row for each logit, in their order
    sums: Value
    scale: float
    bias: Value | None
    shape: tuple[int, ...]  # to which the bias broadcasts


def find_products(logits: Value) -> Products | None:
    readings: list[tuple[Value, Value | None]] = [(logits, None)]
    readings += [(scaled, bias) for scaled, bias in both_orders(operands_of(logits, "add"))]
    for scaled, bias in readings:
        sums, scale = _before_scales(scaled)
        if sums.aval.size == logits.aval.size and (factors := _factors_of(sums)):
            shape = before_widening(logits).aval.shape
            return Products(factors, before_widening(sums), scale, bias, shape)
    return None


def _constant_in(value: Value) -> float | None:
    """Also of such as `1 / jnp.sqrt(width)`, which JAX leaves to XLA to work out."""
    if (number := number_in(value)) is not None:
        return number if isinstance(number, float) and 0 < abs(number) < math.inf else None
    value, _ = broadcast_source(before_widening(value))
    if value.aval.size != 1:
        return None
    for name, power in _ROOTS.items():
        if (root := operands_of(value, name)) and (number := number_in(root[0])):
            return number**power if isinstance(number, float) and 0 < number < math.inf else None
    quotient = operands_of(value, "div")
    if quotient and number_in(quotient[0]) == 1 and not operands_of(quotient[1], "div"):
        divisor = _constant_in(quotient[1])
        return divisor and 1 / divisor
    return None


def _before_scales(value: Value) -> tuple[Value, float]:
    scale = 1.0
    for _ in range(_MOST_SCALES):
        for earlier, factor in both_orders(operands_of(value, "mul")):
            if constant := _constant_in(factor):
                value, scale = earlier, scale * constant
                break
        quotient = operands_of(value, "div")
        if quotient and (constant := _constant_in(quotient[1])):
            value, scale = quotient[0], scale / constant
    return value, scale


def _factors_of(sums: Value) -> tuple[Value, Value] | None:
    total = _before_rounding(before_widening(sums))
    if total.producer is None:
        return None
    params = total.producer.params
    if factors := operands_of(total, "dot_general"):
        axes = tuple(range(factors[0].aval.ndim))
        kept, summed = axes[: total.aval.ndim], axes[total.aval.ndim :]
        sums_last_axes = params["dimension_numbers"] == ((summed, summed), (kept, kept))
        size = factors[0].aval.size
    elif terms := operands_of(total, "reduce_sum"):
        axes = tuple(range(terms[0].aval.ndim))
        sums_last_axes = tuple(sorted(params["axes"])) == axes[total.aval.ndim :]
        factors = operands_of(terms[0], "mul")
        size = terms[0].aval.size
    else:
        return None
    if not factors or not sums_last_axes or any(one.aval.size != size for one in factors):
        return None
    return factors[0], factors[1]


def _before_rounding(value: Value) -> Value:
    """`jnp.sum` of half precision widens, sums and rounds."""
    cast = value.producer
    if cast and cast.name == "convert_element_type":
        terms = operands_of(cast.operands[0], "reduce_sum")
        if terms and before_widening(terms[0]).aval.dtype == value.aval.dtype:
            return before_widening(cast.operands[0])
    return value
