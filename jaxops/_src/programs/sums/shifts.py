"""Finds the maxima that only keep `exp` in range, as those of a softmax over segments do.

If `m` became `m + d`, then `logits - m[ids]` would lose `d`, its `exp` and the sums of that would
be divided by `exp(d)`, and their quotient would not change. Where `d` cancels so on every path, the
program's derivative in `m` is zero in every order, and nobody need count the maximum's ties. This
covers a softmax, its logarithm and a log-sum-exp, however they are spelled.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.core import ShapedArray

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.programs.sums.accesses import Access, Grouped
from jaxops._src.programs.sums.namings import Naming, naming_of, row_access_of

_MOST_EQUATIONS = 64  # from a maximum to where it has cancelled
_GUARDS = ("select_n", "max", "min")
_KEEPS_VALUES = ("convert_element_type", "copy", "name")


class _Through(NamedTuple):
    """Axis `place` of the entries, along which `d` is read from its axis `rows`."""

    rows: Hashable
    naming: Naming
    place: int


class _Change(NamedTuple):
    """A value becomes `value + times * d`, or if `is_factor`, `value * exp(times * d)`."""

    times: int
    is_factor: bool
    axes: tuple[Hashable, ...]  # for each of the value's: the axis of `d`, a `_Through`, or None


class _DoesNotCancelError(Exception):
    pass


def is_only_a_shift(maximum: Value, graph: Graph) -> bool:
    shift = _after_guards(maximum, graph)
    axes = tuple(axis if size != 1 else None for axis, size in enumerate(shift.aval.shape))
    changes = {shift: _Change(1, False, axes)}
    waiting = set(graph.users[shift])
    visited = 0
    for equation in graph.equations:
        if equation not in waiting:
            continue
        visited += 1
        try:
            change = _change_after(equation, [changes.get(value) for value in equation.operands])
        except _DoesNotCancelError:
            return False
        if visited > _MOST_EQUATIONS:
            return False
        if change and change.times != 0:
            changes[equation.results[0]] = change
            waiting.update(graph.users[equation.results[0]])
    has_powers = any(change.is_factor for change in changes.values())
    return has_powers and changes.keys().isdisjoint(graph.results)


def _has_derivative(equation: Equation) -> bool:
    """Whether one may pass through it. An effect may write its operand to a reference."""
    avals = [result.aval for result in equation.results]
    if equation.traced.effects or not all(isinstance(aval, ShapedArray) for aval in avals):
        return True
    return equation.name != "stop_gradient" and any(is_inexact(aval.dtype) for aval in avals)


def _only_tests(equation: Equation, graph: Graph) -> bool:
    """Whether it ends all derivatives, as `isfinite` does, or the `abs` in `isinf`."""
    if equation.name != "abs" or equation.results[0] in graph.results:
        return not _has_derivative(equation)
    return not any(map(_has_derivative, graph.users[equation.results[0]]))


def _after_guards(value: Value, graph: Graph) -> Value:
    """Such as `where(isfinite(m), m, 0)`. What cancels for any shift does so for that one too."""
    while value not in graph.results:
        users = [user for user in graph.users[value] if not _only_tests(user, graph)]
        if len(users) != 1 or users[0].name not in _GUARDS:
            break
        value = users[0].results[0]
    return value


def _change_after(equation: Equation, changes: Sequence[_Change | None]) -> _Change | None:
    name = equation.name
    if not _has_derivative(equation):
        return None
    given = [change for change in changes if change]
    first = given[0]
    if not first.axes or any(change[1:] != first[1:] for change in given):
        raise _DoesNotCancelError
    times = [change.times if change else 0 for change in changes]

    if name in _KEEPS_VALUES:
        return first
    if name in ("broadcast_in_dim", "reshape", "squeeze"):
        return first._replace(axes=_reshaped_axes(equation, first.axes))
    if name == "gather":
        return first._replace(axes=_gathered_axes(equation, first.axes))
    if name == "select_n" and _chooses_among_equals(equation, times, first):
        return first
    if not first.is_factor:
        if name == "exp":
            return first._replace(is_factor=True)
        if name in ("add", "sub", "neg"):
            last = times[-1] if name == "add" else -times[-1]
            return first._replace(times=sum(times[:-1]) + last)
    elif name == "log":
        return first._replace(is_factor=False)
    elif name in ("mul", "div"):
        return first._replace(times=times[0] + (times[1] if name == "mul" else -times[1]))
    elif name == "integer_pow":
        return first._replace(times=first.times * equation.params["y"])
    elif name == "scatter-add" and number_in(equation.operands[0]) == 0:
        return first._replace(axes=_scattered_axes(equation, first.axes))
    raise _DoesNotCancelError


def _chooses_among_equals(choice: Equation, times: Sequence[int], change: _Change) -> bool:
    """Whether all its cases change alike. 0 does under any factor, and -inf under any term."""
    fixed = 0 if change.is_factor else -math.inf
    cases = zip(choice.operands[1:], times[1:], strict=True)
    return all(count == change.times or number_in(case) == fixed for case, count in cases)


def _reshaped_axes(equation: Equation, axes: Sequence[Hashable]) -> tuple[Hashable, ...]:
    before, after = equation.operands[0].aval.shape, equation.results[0].aval.shape
    places: Sequence[int] | None = equation.params.get("broadcast_dimensions")
    if places is None:  # It may only add and remove axes of size 1.
        axes = [axis for axis, size in zip(axes, before, strict=True) if size != 1]
        places = [place for place, size in enumerate(after) if size != 1]
        keeps_axes = [size for size in before if size != 1] == [after[place] for place in places]
        if not keeps_axes or (equation.name == "reshape" and equation.params["dimensions"]):
            raise _DoesNotCancelError
    moved = dict(zip(places, axes, strict=True))
    return tuple(map(moved.get, range(len(after))))


def _access(equation: Equation) -> Access:
    """With one entry, no axis would say which ids a value was read by."""
    if (access := row_access_of(equation)) is None or access.entries == 1:
        raise _DoesNotCancelError
    return access


def _carried_over(axes: Sequence[Hashable], old: Grouped, new: Grouped) -> dict[int, Hashable]:
    """Those of the axes that a table and its values share."""

    def shared(groups: Grouped) -> list[int]:
        all_shared = (*groups.examples, *groups.outer, *groups.width)
        return [axis for axis in all_shared if groups.shape[axis] != 1]

    return {after: axes[before] for before, after in zip(shared(old), shared(new), strict=True)}


def _gathered_axes(gather: Equation, axes: Sequence[Hashable]) -> tuple[Hashable, ...]:
    access = _access(gather)
    (rows,) = access.table.rows
    naming = naming_of(gather, access)
    found = _carried_over(axes, access.table, access.values)
    for place, axis in enumerate(access.values.rows):
        found[axis] = _Through(axes[rows], naming, place)
    return tuple(map(found.get, range(len(access.values.shape))))


def _scattered_axes(scatter: Equation, axes: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """All terms of a row's sum must have that row's factor."""
    access = _access(scatter)
    (rows,) = access.table.rows
    naming = naming_of(scatter, access)
    found = _carried_over(axes, access.values, access.table)
    for place, axis in enumerate(access.values.rows):
        read = axes[axis]
        if not isinstance(read, _Through) or read.place != place:
            raise _DoesNotCancelError
        if not read.naming.reads_rows_of(naming):
            raise _DoesNotCancelError
        found[rows] = read.rows
    return tuple(map(found.get, range(len(access.table.shape))))
