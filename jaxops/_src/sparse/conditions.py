"""What an optimizer's results depend on, once one of its conditions is taken as true or false."""

import operator
from collections.abc import Callable, Collection, Mapping

import numpy as np

from jaxops._src.core.graph import Equation, Graph, Number, Value, number_in
from jaxops._src.sparse.lazy.axes import IDENTITIES

# The number that fills a value, or else the followed arguments that it depends on.
_Meaning = Number | frozenset[Value]
_KEEP_A_NUMBER = IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "stop_gradient"}
_ARITHMETIC: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "eq": operator.eq,
    "ne": operator.ne,
}


def conditions_in(graph: Graph) -> list[Value]:
    """The single booleans that it computes."""
    results = (result for equation in graph.equations for result in equation.results)
    return [result for result in results if result.aval.size == 1 and result.aval.dtype == np.bool_]


def _meaning_of(equation: Equation, operands: list[_Meaning]) -> _Meaning:
    name = equation.name
    numbers = [operand for operand in operands if not isinstance(operand, frozenset)]
    if name == "select_n" and not isinstance(operands[0], frozenset):
        return operands[1 + int(operands[0].real)]
    if name in ("mul", "and") and 0 in numbers:
        return 0
    if numbers and len(numbers) == len(operands):
        dtype = equation.results[0].aval.dtype if equation.results else None
        if name in _KEEP_A_NUMBER or (name == "convert_element_type" and numbers[0] in (0, 1)):
            return numbers[0]
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*numbers)
        if name == "not" and dtype == np.bool_:
            return not numbers[0]
    if name == "div" and operands[0] == 0:
        return 0
    return frozenset().union(*(operand for operand in operands if isinstance(operand, frozenset)))


def dependencies(
    graph: Graph, followed: Collection[Value], assumed: Mapping[Value, bool]
) -> dict[Value, frozenset[Value]]:
    """For each result, the `followed` arguments that reach it. A factor of zero stops them."""

    def apply(equation: Equation, operands: list[_Meaning]) -> list[_Meaning]:
        meaning = _meaning_of(equation, operands)
        return [assumed.get(result, meaning) for result in equation.results]

    def constant(value: Value) -> _Meaning:
        number = number_in(value)
        return frozenset() if number is None else number

    wanted = set(followed)
    arguments: list[_Meaning] = [frozenset({value} & wanted) for value in graph.arguments]
    meanings = graph.interpret(arguments, apply, constant)
    return {
        result: meaning if isinstance(meaning, frozenset) else frozenset()
        for result, meaning in zip(graph.results, meanings, strict=True)
    }
