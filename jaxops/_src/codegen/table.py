"""The C++ of each elementwise operation, on its operands {0}, {1} and so on.

`Real` is the type of all floats, and {result} that of the expression. `f` gives the functions that
a kernel chooses for itself. On a CPU, the built-in cells run with vectors for `Real`.
"""

import math
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from jax import lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression, PrimitiveCall, UntranslatableError

_INTEGERS = {np.dtype(name): f"{name}_t" for name in ("int32", "uint32", "int64", "uint64")}
_FUNCTIONS = (
    "exp2 expm1 log log2 sqrt cbrt sin cos tan asin acos atan sinh cosh asinh acosh atanh "
    "erf erfc floor ceil"
)
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}


def _params(expression: Expression) -> Mapping[str, object]:
    detail = expression.detail
    return dict(detail.params) if isinstance(detail, PrimitiveCall) else {}


def _integer_power(expression: Expression) -> str:
    power = int(cast(int, _params(expression)["y"]))
    if abs(power) > 8:
        return f"pow({{0}}, Real({power}))"
    product = " * ".join(["{0}"] * abs(power)) or "Real(1)"
    return f"1 / ({product})" if power < 0 else product


def _polynomial(expression: Expression) -> str:
    """By Horner's rule: {1} + {0} * ({2} + {0} * ({3}))."""
    count = len(expression.operands)
    return " + {0} * (".join(f"{{{i}}}" for i in range(1, count)) + ")" * (count - 2)


def _round(expression: Expression) -> str:
    ties_to_even = _params(expression)["rounding_method"]
    return "rint({0})" if ties_to_even else "round({0})"


def _round_to(expression: Expression) -> str:
    return f"f.RoundTo{_ROUNDINGS[str(expression.detail)]}({{0}})"


_TABLE: dict[str, str | Callable[[Expression], str]] = {
    **{name: f"{name}({{0}})" for name in _FUNCTIONS.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | _COMPARISONS).items()},
    **dict.fromkeys(["convert", "copy", "stop_gradient"], "{result}({0})"),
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
    "polynomial": _polynomial,
    "round": _round,
    "round_to": _round_to,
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
_SAME = "bitcast_convert_type convert and or xor copy stop_gradient select_n pow add sub mul neg"
_FOR_INTEGERS = {
    **{name: _TABLE[name] for name in (*_SAME.split(), *_COMPARISONS)},
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
}
# For `accuracy=HIGHEST`, in place of the kernel's own. The table's other functions are CUDA's.
_ACCURATE = {
    "exp": "exp({0})",
    "log1p": "log1p({0})",
    "logistic": "1 / (1 + exp(-{0}))",
    "tanh": "tanh({0})",
}
# The table's entries heed these. Any other parameter must be None.
_PARAMETERS = {
    "integer_pow": {"y"},
    "polynomial": {"unroll"},
    "round": {"rounding_method"},
    "bitcast_convert_type": {"new_dtype"},
}

# A loop kernel keeps each value in its own type, and its `f` has more: src/loop/cuda/functions.cuh.
_TYPED_FLOATS = _TABLE | {
    "mul": "f.Multiply({0}, {1})",
    "square": "f.Multiply({0}, {0})",
    **dict.fromkeys(["fma", "fmuladd"], "fma({0}, {1}, {2})"),
    "rsqrt": "rsqrt({0})",
    "is_finite": "isfinite({0})",
    "erf_inv": "erfinv({0})",
    "lgamma": "lgamma({0})",
    "digamma": "Digamma({0})",
    "polygamma": "Polygamma({0}, {1})",
    "zeta": "Zeta({0}, {1})",
    "bessel_i0e": "ScaledBesselI(0, {0})",
    "bessel_i1e": "ScaledBesselI(1, {0})",
    "igamma": "IncompleteGamma({0}, {1}, false)",
    "igammac": "IncompleteGamma({0}, {1}, true)",
    "regularized_incomplete_beta": "IncompleteBeta({0}, {1}, {2})",
    "complex": "{result}({0}, {1})",
}
_ALSO_COMPLEX = (
    "add add_any sub mul div neg square one_minus_square fmuladd integer_pow polynomial pow abs "
    "exp exp2 expm1 log log2 log1p sqrt rsqrt logistic sin cos tan asin acos atan "
    "sinh cosh tanh asinh acosh atanh eq ne max min"
)
_TYPED_COMPLEX = {name: _TABLE[name] for name in _ALSO_COMPLEX.split()} | {
    "sign": "Sign({0})",
    "real": "{0}.re",
    "imag": "{0}.im",
    "conj": "Real({0}.re, -{0}.im)",
}
_TYPED_INTEGERS = {
    **{name: _TABLE[name] for name in (*_COMPARISONS, "and", "or", "xor", "max", "min", "clamp")},
    **{name: f"f.Unsigned({{0}}) {sign} f.Unsigned({{1}})" for name, sign in _OPERATORS.items()},
    "div": "f.Divide({0}, {1})",
    "rem": "f.Remainder({0}, {1})",
    "mulhi": "f.MultiplyHigh({0}, {1})",
    "neg": "0 - f.Unsigned({0})",
    "abs": "{0} < 0 ? 0 - f.Unsigned({0}) : {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "square": "f.Unsigned({0}) * f.Unsigned({0})",
    "not": "~{0}",
    "shift_left": "f.ShiftLeft({0}, {1})",
    "shift_right_logical": "f.ShiftRight({0}, {1})",
    "shift_right_arithmetic": "f.ShiftRightWithSign({0}, {1})",
    "population_count": "f.CountOnes({0})",
    "clz": "f.CountLeadingZeros({0})",
}
_TYPED_FLAGS = _TYPED_INTEGERS | {"not": "!{0}", "add": "{0} | {1}", "mul": "{0} & {1}"}
_TYPED: dict[str, Mapping[str, str | Callable[[Expression], str]]] = {
    "f": _TYPED_FLOATS,
    "c": _TYPED_COMPLEX,
    "i": _TYPED_INTEGERS,
    "u": _TYPED_INTEGERS,
    "b": _TYPED_FLAGS,
}
TYPED_ELEMENTWISE = frozenset[str]().union(*_TYPED.values())

# JAX's primitives among the first table's.
ELEMENTWISE = frozenset(_TABLE) - {"convert", "round_to"} | {"convert_element_type"}


def type_of(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "Real"
    if dtype != np.bool_ and dtype not in _INTEGERS:
        raise UntranslatableError(f"an array of {dtype}")
    return _INTEGERS.get(dtype, "bool")


def _check_parameters(expression: Expression) -> None:
    name = expression.operation
    for parameter, value in _params(expression).items():
        is_heeded = parameter in _PARAMETERS.get(name, ()) or isinstance(value, lax.AccuracyMode)
        if value is not None and not is_heeded:
            raise UntranslatableError(f"the operation {name} with the parameter {parameter}")


def typed_template(expression: Expression) -> str:
    """For a loop kernel. `Real` stands for the first operand's type, and {result} is left in."""
    name = expression.operation
    dtype = expression.operands[0].dtype
    if (entry := _TYPED[dtype.kind].get(name)) is None:
        raise UntranslatableError(f"the operation {name} on {dtype}")
    _check_parameters(expression)
    return entry(expression) if callable(entry) else entry


def template(expression: Expression) -> str:
    """Raises `UntranslatableError` for what the table lacks."""
    name = expression.operation
    if name not in _TABLE or (name == "select_n" and len(expression.operands) != 3):
        raise UntranslatableError(f"the operation {name}")
    _check_parameters(expression)
    if _params(expression).get("accuracy") == lax.AccuracyMode.HIGHEST and name in _ACCURATE:
        return _ACCURATE[name]
    result = type_of(expression.dtype)
    types = {result, *(type_of(operand.dtype) for operand in expression.operands)}
    has_integers = not types.isdisjoint(_INTEGERS.values())
    if has_integers and name not in _FOR_INTEGERS:
        raise UntranslatableError(f"the operation {name} on integers")
    is_exact = has_integers or (result == "bool" and name in _FOR_INTEGERS)
    entry = (_FOR_INTEGERS if is_exact else _TABLE)[name]
    return (entry(expression) if callable(entry) else entry).replace("{result}", result)


def literal(constant: Expression) -> str:
    """Exact, and safe as the operand of any operator."""
    value = ex.value_of(constant)
    if constant.dtype.kind != "f":
        return f"{type_of(constant.dtype)}({int(value) % 2**64}u)"
    if math.isnan(value):
        return "f.Constant(NAN)"
    return f"f.Constant({value!r})".replace("inf", "INFINITY")
