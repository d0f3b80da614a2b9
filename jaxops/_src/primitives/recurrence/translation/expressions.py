"""The C++ expression of each elementwise primitive, on its operands {0}, {1} and so on.

`Real` is the state's type, and {result} the expression's. `F` gives the functions that a kernel
chooses for itself.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_FUNCTIONS = (
    "exp exp2 expm1 log log1p sqrt cbrt sin cos tan asin acos atan sinh cosh asinh acosh atanh "
    "erf erfc floor ceil"
)
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LARGER, _SMALLER = (f"{{0}} {sign} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}" for sign in "><")


def _integer_power(params: Mapping[str, Any]) -> str:
    power = int(params["y"])
    if abs(power) > 8:
        return f"pow({{0}}, Real({power}))"
    product = " * ".join(["{0}"] * abs(power)) or "Real(1)"
    return f"1 / ({product})" if power < 0 else product


_TABLE: dict[str, str | Callable[[Mapping[str, Any]], str]] = {
    **{name: f"{name}({{0}})" for name in _FUNCTIONS.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | _COMPARISONS).items()},
    # A conversion is in the type of the variable that takes the value.
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient", "name", "pvary"], "{0}"),
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? Real(1) : {0} < 0 ? Real(-1) : {0}",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "fmuladd": "{0} * {1} + {2}",
    "rsqrt": "1 / sqrt({0})",
    "logistic": "F::Sigmoid({0})",
    "tanh": "F::Tanh({0})",
    "pow": "pow({0}, Real({1}))",
    "atan2": "atan2({0}, {1})",
    "rem": "fmod({0}, {1})",
    "integer_pow": _integer_power,
    "round": lambda params: "rint({0})" if params["rounding_method"] else "round({0})",
    "max": _LARGER,
    "min": _SMALLER,
    "clamp": "{0} != {0} ? {0} : {2} != {2} || {1} > {2} || ({0} > {2} && {1} == {1}) ? {2} "
    ": {1} < {0} ? {0} : {1}",
    "is_finite": "{0} - {0} == 0",
    "select_n": "{0} ? {2} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "bitcast_convert_type": "F::template BitsAs<{result}>({0})",
    "not": "!{0}",
}
# These mean the same for the integers that a comparison, a power or a mask of bits may bring in.
FOR_INTEGERS = {
    "bitcast_convert_type",
    "and",
    "or",
    "xor",
    "convert_element_type",
    "copy",
    "select_n",
    "max",
    "min",
    "pow",
    "add",
    "sub",
    "mul",
    "neg",
    *_COMPARISONS,
}


def template(primitive: str, params: Mapping[str, Any], operands: int) -> str | None:
    if primitive == "polynomial":  # by Horner's rule; the constant term comes first
        return " + {0} * (".join(f"{{{i}}}" for i in range(1, operands)) + ")" * (operands - 2)
    if primitive == "select_n" and operands != 3:
        return None
    entry = _TABLE.get(primitive)
    return entry(params) if callable(entry) else entry


def literal(value: Any) -> str:
    """Exact, and safe as the operand of any operator."""
    number = np.asarray(value).item()
    if isinstance(number, bool):
        return "true" if number else "false"
    if isinstance(number, int):
        return f"({number}{'u' * (np.asarray(value).dtype.kind == 'u')})"
    if math.isfinite(number):
        return f"Real({number.hex()})"
    return "Real(NAN)" if math.isnan(number) else f"Real({'-' * (number < 0)}INFINITY)"
