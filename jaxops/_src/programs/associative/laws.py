"""Shows, by induction over the uses of an operator, what a scan's result is.

One step has each role of its element. A result of the operator has a role if its formula is that
role's law for joining two spans, whichever way their flags are set.
"""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxops._src.programs.associative import formulas
from jaxops._src.programs.associative.formulas import NOT_AFFINE, Formula, Polynomial, Quantity
from jaxops._src.programs.associative.reading import Composed, Element, Origin
from jaxops._src.programs.associative.sources import holds_flags
from jaxops._src.programs.rule import LeftAloneError


class Role(enum.IntEnum):
    """What a value is, for the span of steps that it composes."""

    STATE = enum.auto()  # the last h, from zero before the span and before each flagged step
    PRODUCT = enum.auto()  # of all a
    RESTARTED = enum.auto()  # the product of a from the last flagged step on
    FLAGGED = enum.auto()  # whether any step is
    FACTOR = enum.auto()  # the product of all a if no step is flagged, and else anything


class Parts(NamedTuple):
    """The elements that are the terms of a recurrence."""

    a: Element | None  # None for ones
    b: Element | None
    flags: Element | None


class _Input(NamedTuple):
    roles: frozenset[Role]
    is_late: bool
    dtype: np.dtype


_OF_A = frozenset({Role.PRODUCT, Role.RESTARTED, Role.FACTOR})


def prove(result: Origin) -> tuple[Role, Parts]:
    origins = _in_order(result)
    elements = [origin for origin in origins if isinstance(origin, Element)]
    refusals = []
    for parts in _candidates(elements):
        try:
            roles = _roles_of_last(origins, parts) - {Role.FACTOR}
        except LeftAloneError as refusal:
            refusals.append(refusal)
            continue
        if roles:
            return min(roles), parts
    raise _clearest(refusals, elements)


def _in_order(result: Origin) -> list[Origin]:
    """All that leads to `result`, each after its inputs."""
    done = dict[Origin, None]()
    pending = [result]
    while pending:
        origin = pending.pop()
        inputs = () if isinstance(origin, Element) else origin.inputs
        if missing := [one for one in inputs if one not in done]:
            pending += [origin, *missing]
        else:
            done[origin] = None
    return list(done)


def _candidates(elements: Sequence[Element]) -> Iterator[Parts]:
    """The ways to give every element a part. One array may be both `a` and `b`."""
    if len(elements) > len(Parts._fields):
        return
    floats = [one for one in elements if one.value.aval.dtype in formulas.DTYPES]
    flags = [one for one in elements if holds_flags(one.value)]
    for a, b, flag in itertools.product([*floats, None], [*floats, None], [None, *flags]):
        if {a, b, flag} >= set(elements) and (flag is None or flag not in (a, b)):
            yield Parts(a, b, flag)


def _clearest(refusals: Sequence[LeftAloneError], elements: Sequence[Element]) -> LeftAloneError:
    dtypes = [element.value.aval.dtype for element in elements]
    if not any(dtype in formulas.DTYPES for dtype in dtypes):
        return LeftAloneError(f"its elements are {dtypes[0]}, and the kernels scan floats")
    if len(elements) == 3 and not any(holds_flags(element.value) for element in elements):
        return LeftAloneError(
            "it has a third element, which is not seen to hold only 0 and 1; "
            "if those are resets, pass them as booleans"
        )
    specific = (refusal for refusal in refusals if str(refusal) != NOT_AFFINE)
    return next(specific, LeftAloneError(NOT_AFFINE))


def _roles_of_last(origins: Sequence[Origin], parts: Parts) -> frozenset[Role]:
    roles = dict[Origin, frozenset[Role]]()
    for origin in origins:
        if isinstance(origin, Element):
            found = _roles_of_element(origin, parts)
        elif isinstance(origin, Composed):
            pairs = zip(origin.inputs, origin.is_late, strict=True)
            inputs = tuple(_Input(roles[one], is_late, _dtype_of(one)) for one, is_late in pairs)
            has_flags = parts.flags is not None
            found = _roles_of_formula(origin.formula, inputs, parts.a is not None, has_flags)
        else:
            found = frozenset.intersection(*(roles[one] for one in origin.inputs))
        if not found:
            return found
        roles[origin] = found
    return roles[origins[-1]]


def _dtype_of(origin: Origin) -> np.dtype:
    return origin.value.aval.dtype if isinstance(origin, Element) else origin.dtype


def _roles_of_element(element: Element, parts: Parts) -> frozenset[Role]:
    if element is parts.flags:
        return frozenset({Role.FLAGGED})
    of_a = _OF_A if element is parts.a else frozenset()
    return of_a | {Role.STATE} if element is parts.b else of_a


@functools.lru_cache(maxsize=1024)
def _roles_of_formula(
    formula: Formula, inputs: tuple[_Input, ...], has_a: bool, has_flags: bool
) -> frozenset[Role]:
    roles = set(Role) if has_flags else set(Role) - {Role.FLAGGED}
    for flags in itertools.product((0, 1) if has_flags else (0,), repeat=2):
        variables: list[Quantity] = [
            flags[one.is_late] if Role.FLAGGED in one.roles else formulas.variable(place, one.dtype)
            for place, one in enumerate(inputs)
        ]
        early, late = dict[Role, Polynomial](), dict[Role, Polynomial]()
        for one, variable in zip(inputs, variables, strict=True):
            side = late if one.is_late else early
            side.update(dict.fromkeys(one.roles, formulas.as_polynomial(variable)))
        if not has_a:
            late[Role.FACTOR] = formulas.as_polynomial(1)
        value = formulas.evaluate(formula, variables)
        roles = {role for role in roles if _obeys(role, value, early, late, *flags)}
    return frozenset(roles)


def _obeys(
    role: Role,
    value: Quantity,
    early: dict[Role, Polynomial],
    late: dict[Role, Polynomial],
    early_flag: int,
    late_flag: int,
) -> bool:
    if role is Role.FLAGGED:
        return value == early_flag | late_flag
    if role is Role.FACTOR and (early_flag or late_flag):
        return True
    if role not in early or role not in late:
        return False
    if late_flag and role in (Role.STATE, Role.RESTARTED):
        return value == late[role]
    if role is Role.STATE:
        return Role.FACTOR in late and value == late[Role.FACTOR] * early[role] + late[role]
    return value == early[role] * late[role]
