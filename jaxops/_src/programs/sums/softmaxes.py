"""Reads a softmax over segments, from its weights back to its logits.

Every array here has a number for each entry and head, or for each row and head, in one order. So
reshapes do not matter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Value, number_in
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums.accesses import FLOATS, Grouped
from jaxops._src.programs.sums.lookups import before_widening, gather_behind, have_same_entries
from jaxops._src.programs.sums.namings import Naming, naming_of, row_access_of

# Gives what an optional operation was applied to, or None if the value is not its result.
_Undo = Callable[[Value], Value | None]
_KNOWN_PARAMETERS = {
    *("accuracy", "out_dtype", "out_sharding", "y", "axes"),
    *("dimension_numbers", "precision", "preferred_element_type"),
}


class Softmax(NamedTuple):
    logits: Value
    maxima: Value
    has_guard: bool  # against a maximum of -inf
    has_upper_guard: bool  # against one of +inf too
    has_floor: bool  # under the totals

    @property
    def gives_zeros(self) -> bool:
        """For a segment whose logits are all -inf. Otherwise its weights are NaN."""
        return self.has_guard and self.has_floor


def operands_of(value: Value, name: str) -> list[Value]:
    """Of the operation `name` that makes `value`. None, if another does or if it narrows them."""
    value = before_widening(value)
    equation = value.producer
    if equation is None or equation.name != name or why_pinned(equation):
        return []
    dtype = value.aval.dtype
    floats = [one.aval.dtype for one in equation.operands if one.aval.dtype in FLOATS]
    narrows = dtype in FLOATS and any(one.itemsize > dtype.itemsize for one in floats)
    return [] if narrows or not _KNOWN_PARAMETERS.issuperset(equation.params) else equation.operands


def both_orders(operands: Sequence[Value]) -> list[Sequence[Value]]:
    return [operands, operands[::-1]] if operands else []


def _before_stop(value: Value) -> Value | None:
    return next(iter(operands_of(value, "stop_gradient")), None)


def _before_reciprocal(value: Value) -> Value | None:
    if (quotient := operands_of(value, "div")) and number_in(quotient[0]) == 1:
        return quotient[1]
    power = before_widening(value).producer
    if power and operands_of(value, "integer_pow") and power.params["y"] == -1:
        return power.operands[0]
    return None


def _before_floor(value: Value) -> Value | None:
    """`total + epsilon` or `maximum(total, epsilon)`, if that changes no total of 1 or more."""
    limits = jnp.finfo(accumulation_dtype(value.aval.dtype))
    for name, most in (("add", limits.eps / 2), ("max", 1)):
        for total, floor in both_orders(operands_of(value, name)):
            number = number_in(floor)
            if isinstance(number, float) and jnp.finfo(floor.aval.dtype).tiny <= number < most:
                return total
    return None


def _is_plus_or_minus_infinity(test: Value, value: Value) -> bool:
    compared = operands_of(test, "eq")
    is_of_magnitude = compared and operands_of(compared[0], "abs") == [value]
    return bool(is_of_magnitude) and number_in(compared[1]) == math.inf


def _is_finite_number(value: Value) -> bool:
    number = number_in(value)
    return isinstance(number, float) and math.isfinite(number)


def _before_lower_guard(value: Value) -> Value | None:
    """`where(m == -inf, 0, m)`, with any finite number."""
    choice = operands_of(value, "select_n")
    if len(choice) != 3 or not (compared := operands_of(choice[0], "eq")):
        return None
    _, kept, replacement = choice
    is_guard = compared[0] is kept and number_in(compared[1]) == -math.inf
    return kept if is_guard and _is_finite_number(replacement) else None


def _before_full_guard(value: Value) -> Value | None:
    """`where(isfinite(m), m, 0)`, or by `isinf(m)`, with any finite number."""
    choice = operands_of(value, "select_n")
    if len(choice) != 3:
        return None
    test, if_false, if_true = choice
    if operands_of(test, "is_finite") == [if_true] and _is_finite_number(if_false):
        return if_true
    is_guard = _is_plus_or_minus_infinity(test, if_false)
    return if_false if is_guard and _is_finite_number(if_true) else None


class SoftmaxReader(NamedTuple):
    """For weights in a sum with this `naming`, whose values have this `layout`."""

    naming: Naming
    layout: Grouped

    def read(self, weights: Value) -> Softmax | None:
        readings = (self._read_powers(*quotient) for quotient in self._quotients(weights))
        return next(filter(None, readings), None)

    def read_undivided(self, powers: Value, divisor: Value) -> Softmax | None:
        """`divisor` has a number for each row and head, and divides the weighted sum."""
        floored = _before_floor(divisor)
        totals = before_widening(floored or divisor)
        if totals.aval.size != divisor.aval.size:
            return None
        return self._read_powers(powers, totals, has_floor=floored is not None)

    def _read_powers(self, powers: Value, totals: Value, has_floor: bool) -> Softmax | None:
        if self._scattered(totals, "scatter-add", 0) is not before_widening(powers):
            return None
        exponent = operands_of(powers, "exp")
        shifted = exponent and operands_of(exponent[0], "sub")
        if not shifted or any(one.aval.size != powers.aval.size for one in shifted):
            return None
        logits, shifts = shifted
        guards = _before_lower_guard, _before_full_guard
        maxima, undone = self._table_of(shifts, [_before_stop, *guards, _before_stop])
        compared = maxima and self._scattered(maxima, "scatter-max", -math.inf)
        if maxima is None or compared is None:
            return None
        unstopped = before_widening(_before_stop(compared) or compared)
        if before_widening(logits) not in (compared, unstopped):
            return None
        has_guard = not undone.isdisjoint(guards)
        return Softmax(logits, maxima, has_guard, _before_full_guard in undone, has_floor)

    def _quotients(self, weights: Value) -> Iterator[tuple[Value, Value, bool]]:
        """Each way to read them as `powers / totals[ids]`, and whether the totals have a floor."""
        readings = both_orders(operands_of(weights, "mul")) or [operands_of(weights, "div")]
        is_product = len(readings) == 2
        for reading in filter(None, readings):
            powers, scale = reading
            if powers.aval.size == scale.aval.size == weights.aval.size:
                totals, undone = self._table_of(scale, [_before_reciprocal, _before_floor])
                if totals and (_before_reciprocal in undone) == is_product:
                    yield powers, totals, _before_floor in undone

    def _table_of(self, value: Value, undos: Sequence[_Undo]) -> tuple[Value | None, set[_Undo]]:
        """What `value` gathers, and which of some operations it has, before or after the gather."""
        is_gathered = False
        undone = set()
        for undo in (*undos, None):
            if not is_gathered and (table := self._gathered(value)):
                value = table
                is_gathered = True
            if undo and (earlier := undo(value)) and earlier.aval.size == value.aval.size:
                value = earlier
                undone.add(undo)
        return before_widening(value) if is_gathered else None, undone

    def _gathered(self, value: Value) -> Value | None:
        if (found := gather_behind(value, self.layout)) is None:
            return None
        gather, access = found
        reads_own_row = naming_of(gather, access).reads_rows_of(self.naming)
        return gather.operands[0] if reads_own_row and not access.table.is_transposed else None

    def _scattered(self, table: Value, name: str, base: float) -> Value | None:
        scatter = table.producer
        if scatter is None or scatter.name != name or number_in(scatter.operands[0]) != base:
            return None
        access = row_access_of(scatter)
        if access is None or access.table.is_transposed:
            return None
        is_alike = have_same_entries(access.values, self.layout)
        is_alike &= naming_of(scatter, access).keeps_as(self.naming)
        return before_widening(scatter.operands[2]) if is_alike else None
