"""Tells equal loops, so that a model's equal layers are read and traced once."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import TypeVar, cast

from jax.extend.core import JaxprEqn

from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, number_in
from jaxops._src.primitives.cells.custom_calls import traced_rule
from jaxops._src.programs.loops.loop import Loop

# A rule may call its own function, so rules are compared only up to the second derivative.
_ORDERS = 2
_CONTROL_FLOW = {"scan", "while", "cond"}
_BODIES = {"jaxpr", "cond_jaxpr", "body_jaxpr", "branches"}

Kind = TypeVar("Kind")


class _Same:
    """Equal only to one of the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _of_graph(graph: Graph, orders: int) -> Hashable:
    parts: list[Hashable] = [value.aval for value in graph.arguments]

    def constant(value: Value) -> Hashable:
        number = number_in(value)
        return value.aval, _Same(value.constant) if number is None else repr(number)

    def apply(equation: Equation, operands: list[Hashable]) -> list[Hashable]:
        params: Hashable = tuple(equation.params.items())
        if equation.name == "checkpoint":
            params = _of_body(equation.traced, orders), jaxprs.policy_of(equation.traced)
        if equation.name in jaxprs.CUSTOM_CALLS:
            params = _of_body(equation.traced, 0), orders and _of_rule(equation, orders)
        if equation.name in _CONTROL_FLOW:
            options = [item for item in equation.params.items() if item[0] not in _BODIES]
            bodies = jaxprs.bodies_of(equation.traced)
            params = *options, *(fingerprint_of(body, orders) for body in bodies)
        parts.append((equation.name, equation.traced.primitive, params, *operands))
        return [(len(parts), i) for i in range(len(equation.results))]

    places: list[Hashable] = list(range(len(graph.arguments)))
    results = graph.interpret(places, apply, constant)
    return *parts, *results


def _of_rule(call: Equation, orders: int) -> Hashable:
    try:
        return _of_graph(traced_rule(call), orders - 1)
    except UntranslatableError:  # The rule raises, so there is nothing to compare.
        return _Same(call)


def _of_body(equation: JaxprEqn, orders: int) -> Hashable:
    return fingerprint_of(jaxprs.body_of(equation), orders)


def fingerprint_of(jaxpr: jaxprs.AnyJaxpr, orders: int = _ORDERS) -> Hashable:
    return _of_graph(from_jaxpr(jaxpr, jaxprs.is_jit), orders)


def fingerprint(loop: Loop) -> Hashable:
    """Of the whole scan, dead work included, since one may run in the place of another."""
    types = *loop.operand_types, *loop.result_types
    options = loop.time, loop.is_reversed, loop.scan.params["unroll"]
    is_temporary = tuple(row in loop.temporary_slices for row in loop.slices)
    places = loop.carry_places, loop.output_places
    return _of_body(loop.scan, _ORDERS), types, options, places, is_temporary


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    thing: object = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _first_with(keyed: _Keyed) -> object:
    return keyed.thing


def first_of_its_kind(key: Hashable, thing: Kind) -> Kind:
    """One object for all with that key."""
    return cast(Kind, _first_with(_Keyed((type(thing).__name__, key), thing)))
