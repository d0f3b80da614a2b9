"""Reads an operation on the two halves of a complex carry as one operation on the carry.

From jax 0.12 on, `z * y` with a real `y` is traced as `complex(real(z) * y, imag(z) * y)`, and a
sum, a difference and a quotient likewise.
"""

from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.programs.loops.splitting import Part


def whole_equations(part: Part) -> list[Equation]:
    """The part's equations, to be read and not bound: a joined one mixes real and complex."""
    equations = [_joined(equation, part) or equation for equation in part.equations]
    return Graph(list(part.carries), equations, part.next).pruned().equations


def _joined(equation: Equation, part: Part) -> Equation | None:
    if equation.name != "complex":
        return None
    real_half, imaginary_half = equation.operands
    operation = real_half.producer
    if operation is None or operation.name not in ("add", "sub", "mul", "div"):
        return None
    places = [i for i, value in enumerate(operation.operands) if value in part.recurring]
    if len(places) != 1:
        return None
    (place,) = places
    whole = _operand_of(operation.operands[place], "real")
    if whole is None or _imaginary_source(operation, place, imaginary_half) is not whole:
        return None
    operands = list(operation.operands)
    operands[place] = whole
    return Equation(operation.traced, operands, equation.results)


def _imaginary_source(operation: Equation, place: int, half: Value) -> Value | None:
    """The `z` for which `half` is the imaginary part of `operation` with `z` at `place`."""
    if operation.name == "add" or (operation.name, place) == ("sub", 0):
        return _operand_of(half, "imag")
    if operation.name == "sub":
        negated = _operand_of(half, "neg")
        return negated and _operand_of(negated, "imag")
    twin = half.producer
    if twin is None or (twin.name, twin.params) != (operation.name, operation.params):
        return None
    if not _is_same(twin.operands[1 - place], operation.operands[1 - place]):
        return None
    return _operand_of(twin.operands[place], "imag")


def _operand_of(value: Value, name: str) -> Value | None:
    producer = value.producer
    return producer.operands[0] if producer and producer.name == name else None


def _is_same(first: Value, second: Value) -> bool:
    """Each use of a literal is a value of its own."""
    number = number_in(first)
    return first is second or (number is not None and number == number_in(second))
