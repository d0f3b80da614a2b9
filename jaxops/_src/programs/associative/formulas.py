"""The elementwise work of a scan's operator, and its value as a polynomial.

All variables are real. A complex one is `x + 1j * y`, so it does not matter whether a product is
spelled with complex numbers or with their parts.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.core.dtypes import NATIVE_FLOATS, is_inexact
from jaxops._src.programs.rule import LeftAloneError

NOT_AFFINE = "its operator does not compose h = a * h + b, which is what jaxops.linear_scan runs"
DTYPES = (*NATIVE_FLOATS, np.dtype(np.complex64), np.dtype(np.complex128))
# Arithmetic on these is exact in every dtype, and they suffice for any formula of two flags.
_SMALL_NUMBERS = (-1, 0, 1, 2)
_MOST_PRODUCTS = 1024  # of monomials, in one multiplication


class Variable(NamedTuple):
    place: int


class Call(NamedTuple):
    name: str  # of a primitive
    operand_dtype: np.dtype  # of the last
    dtype: np.dtype
    operands: tuple["Formula", ...]


Formula = Call | Variable | complex


@dataclasses.dataclass
class Polynomial:
    """`{(0, 0, 3): 2}` is `2 * x0 * x0 * x3`."""

    coefficients: dict[tuple[int, ...], complex]

    def __post_init__(self) -> None:
        self.coefficients = {key: value for key, value in self.coefficients.items() if value != 0}

    def __add__(self, other: "Polynomial") -> "Polynomial":
        total = collections.defaultdict(complex, self.coefficients)
        for monomial, coefficient in other.coefficients.items():
            total[monomial] += coefficient
        return Polynomial(total)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        if len(self.coefficients) * len(other.coefficients) > _MOST_PRODUCTS:
            raise LeftAloneError(NOT_AFFINE)
        product = collections.defaultdict[tuple[int, ...], complex](complex)
        for ours, factor in self.coefficients.items():
            for theirs, other_factor in other.coefficients.items():
                product[tuple(sorted(ours + theirs))] += factor * other_factor
        return Polynomial(product)

    def mapped(self, function: Callable[[complex], complex]) -> "Polynomial":
        return Polynomial({key: function(value) for key, value in self.coefficients.items()})


# A number depends on flags alone. `x - x` stays a polynomial, since it is not 0 for every float.
Quantity = Polynomial | complex

_OF_POLYNOMIALS: dict[str, Callable[..., Polynomial]] = {
    "add": operator.add,
    "add_any": operator.add,
    "mul": operator.mul,
    "sub": lambda x, y: x + y.mapped(operator.neg),
    "neg": lambda x: x.mapped(operator.neg),
    "real": lambda x: x.mapped(lambda number: number.real),
    "imag": lambda x: x.mapped(lambda number: number.imag),
    "complex": lambda x, y: x + y.mapped(lambda number: 1j * number),
}
_OF_NUMBERS: dict[str, Callable[..., complex]] = {
    "max": max,
    "min": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
PRIMITIVES = frozenset({*_OF_POLYNOMIALS, *_OF_NUMBERS, "not", "select_n", "convert_element_type"})


def is_widening(old: np.dtype, new: np.dtype) -> bool:
    """Whether both are floats or complex, and `new` has every number of `old`."""
    if old not in DTYPES or new not in DTYPES or (old.kind == "c" and new.kind != "c"):
        return False
    before, after = jnp.finfo(old), jnp.finfo(new)
    return after.nmant >= before.nmant and after.nexp >= before.nexp


def variable(place: int, dtype: np.dtype) -> Polynomial:
    return Polynomial({(2 * place,): 1, (2 * place + 1,): 1j if dtype.kind == "c" else 0})


def as_polynomial(quantity: Quantity) -> Polynomial:
    return quantity if isinstance(quantity, Polynomial) else Polynomial({(): quantity})


def evaluate(formula: Formula, variables: Sequence[Quantity]) -> Quantity:
    if isinstance(formula, Variable):
        return variables[formula.place]
    if not isinstance(formula, Call):
        return _small(formula)
    operands = [evaluate(operand, variables) for operand in formula.operands]
    if formula.name == "select_n":
        return operands[1 + _choice(operands[0], len(operands) - 1)]
    numbers = [_small(operand) for operand in operands if not isinstance(operand, Polynomial)]
    if len(numbers) == len(operands):
        return _on_numbers(formula, numbers)
    if formula.name in _OF_NUMBERS or formula.name == "not":
        raise LeftAloneError(f"{NOT_AFFINE}: it has a {formula.name} of values that are no flags")
    takes_part = formula.name in ("real", "imag")
    if not takes_part and not is_widening(formula.operand_dtype, formula.dtype):
        raise LeftAloneError(f"its operator narrows {formula.operand_dtype} to {formula.dtype}")
    if formula.name == "convert_element_type":
        return operands[0]
    return _OF_POLYNOMIALS[formula.name](*map(as_polynomial, operands))


def _small(number: complex) -> int:
    if number not in _SMALL_NUMBERS:
        raise LeftAloneError(NOT_AFFINE)
    return int(number.real)


def _choice(which: Quantity, cases: int) -> int:
    if isinstance(which, Polynomial) or which not in range(cases):
        raise LeftAloneError(NOT_AFFINE)
    return _small(which)


def _on_numbers(call: Call, numbers: Sequence[int]) -> int:
    result: complex
    if call.name == "convert_element_type":
        result = bool(numbers[0]) if call.dtype == np.bool_ else numbers[0]
    elif call.name == "not":
        result = not numbers[0] if call.dtype == np.bool_ else ~numbers[0]
    elif call.name in _OF_NUMBERS:
        result = _OF_NUMBERS[call.name](*numbers)
    else:
        constant = _OF_POLYNOMIALS[call.name](*map(as_polynomial, numbers))
        result = constant.coefficients.get((), 0)
    number = _small(result)
    has_room = is_inexact(call.dtype) or np.array(number).astype(call.dtype).item() == number
    if not has_room:  # It would wrap around.
        raise LeftAloneError(NOT_AFFINE)
    return number
