"""The C++ expression of each elementwise primitive, on its operands {0}, {1} and so on.

`Real` is the state's type, and {result} the expression's. `f` gives the functions that a kernel
chooses for itself. On a CPU, the built-in cells run with vectors for `Real`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxops._src.core.flat import Atom, Step


class UntranslatableError(Exception):
    """Its message names what is in the way."""


_INTEGERS = {np.dtype(name): f"{name}_t" for name in ("int32", "uint32", "int64", "uint64")}
_FUNCTIONS = (
    "exp2 expm1 log sqrt cbrt sin cos tan asin acos atan sinh cosh asinh acosh atanh "
    "erf erfc floor ceil"
)
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _integer_power(params: Mapping[str, Any]) -> str:
    power = int(params["y"])
    if abs(power) > 8:
        return f"pow({{0}}, Real({power}))"
    product = " * ".join(["{0}"] * abs(power)) or "Real(1)"
    return f"1 / ({product})" if power < 0 else product


_TABLE: dict[str, str | Callable[[Mapping[str, Any]], str]] = {
    **{name: f"{name}({{0}})" for name in _FUNCTIONS.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | _COMPARISONS).items()},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], "{result}({0})"),
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? Real(1) : {0} < 0 ? Real(-1) : {0}",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "fmuladd": "{0} * {1} + {2}",
    "rsqrt": "1 / sqrt({0})",
    "exp": "f.Exp({0})",
    "log1p": "f.Log1p({0})",
    "logistic": "f.Sigmoid({0})",
    "tanh": "f.Tanh({0})",
    "pow": "pow({0}, Real({1}))",
    "atan2": "atan2({0}, {1})",
    "rem": "fmod({0}, {1})",
    "integer_pow": _integer_power,
    "round": lambda params: "rint({0})" if params["rounding_method"] else "round({0})",
    "max": "f.Max({0}, {1})",
    "min": "f.Min({0}, {1})",
    "clamp": "f.Min(f.Max({1}, {0}), {2})",
    "is_finite": "{0} - {0} == 0",
    "select_n": "{0} ? {2} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "bitcast_convert_type": "f.template BitsAs<{result}>({0})",
    "not": "!{0}",
}
# For the integers and flags that a comparison, a power or a mask of bits may bring in.
_SAME = "bitcast_convert_type convert_element_type and or xor copy select_n pow add sub mul neg"
_FOR_INTEGERS = {
    **{name: _TABLE[name] for name in (*_SAME.split(), *_COMPARISONS)},
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}


ELEMENTWISE = frozenset({*_TABLE, "polynomial"})


def type_of(aval: Any, real: np.dtype) -> str:
    types = {real: "Real", np.dtype(bool): "bool", **_INTEGERS}
    if aval.dtype not in types and not (aval.weak_type and aval.dtype.kind == "f"):
        raise UntranslatableError(f"an array of {aval.dtype}")
    return types.get(aval.dtype, "Real")


def template(step: Step, real: np.dtype) -> str:
    name, count = step.name, len(step.operands)
    if name == "polynomial":  # by Horner's rule; the constant term comes first
        return " + {0} * (".join(f"{{{i}}}" for i in range(1, count)) + ")" * (count - 2)
    if name not in _TABLE or (name == "select_n" and count != 3):
        raise UntranslatableError(f"the operation {name}")
    atoms = [*step.operands, *step.results]
    if name == "bitcast_convert_type" and len({atom.aval.dtype.itemsize for atom in atoms}) > 1:
        raise UntranslatableError(f"the operation {name} between two widths")
    types = [type_of(atom.aval, real) for atom in atoms]
    has_integers = not set(types).isdisjoint(_INTEGERS.values())
    if has_integers and name not in _FOR_INTEGERS:
        raise UntranslatableError(f"the operation {name} on integers")
    is_exact = has_integers or (types[-1] == "bool" and name in _FOR_INTEGERS)
    entry = (_FOR_INTEGERS if is_exact else _TABLE)[name]
    return (entry(step.params) if callable(entry) else entry).replace("{result}", types[-1])


def literal(atom: Atom, real: np.dtype) -> str:
    """Exact, and safe as the operand of any operator."""
    number, kind = np.asarray(atom.value).item(), type_of(atom.aval, real)
    if kind != "Real":
        return f"{kind}({int(number) % 2**64}u)"
    if math.isnan(number):
        return "f.Constant(NAN)"
    return f"f.Constant({float(number)!r})".replace("inf", "INFINITY")
