"""Tells equal loops, so that a model's equal layers are read and traced once."""

from collections.abc import Hashable

from jax.extend.core import JaxprEqn

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, number_in
from jaxops._src.primitives.cells.custom_calls import traced_rule
from jaxops._src.programs.loops.loop import Loop

# A rule may call its own function, so rules are compared only up to the second derivative.
_ORDERS = 2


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
            rule = _of_graph(traced_rule(equation), orders - 1) if orders else None
            params = _of_body(equation.traced, 0), rule
        parts.append((equation.name, equation.traced.primitive, params, *operands))
        return [(len(parts), i) for i in range(len(equation.results))]

    places: list[Hashable] = list(range(len(graph.arguments)))
    results = graph.interpret(places, apply, constant)
    return *parts, *results


def _of_body(equation: JaxprEqn, orders: int) -> Hashable:
    return _of_graph(from_jaxpr(jaxprs.body_of(equation), jaxprs.is_jit), orders)


def fingerprint(loop: Loop) -> Hashable:
    """Of the whole scan, dead work included, since one may run in the place of another."""
    types = *loop.operand_types, *loop.result_types
    options = loop.time, loop.is_reversed, loop.scan.params["unroll"]
    is_temporary = tuple(row in loop.temporary_slices for row in loop.slices)
    places = loop.carry_places, loop.output_places
    return _of_body(loop.scan, _ORDERS), types, options, places, is_temporary
