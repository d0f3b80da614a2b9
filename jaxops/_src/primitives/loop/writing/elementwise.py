"""Elementwise operations."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen import table
from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.refusal import NoKernelError
from jaxops._src.primitives.loop.writing import numbers
from jaxops._src.primitives.loop.writing.arrays import Array
from jaxops._src.primitives.loop.writing.context import Context
from jaxops._src.primitives.loop.writing.indices import Position
from jaxops._src.primitives.loop.writing.scalars import FREE, SIMPLE, Code, Cost, Scalar

Function = Callable[..., Scalar]

_SIMPLE = (
    "add add_any sub mul neg abs square fmuladd max min eq ne lt le gt ge and or xor not is_finite "
    "fma real imag conj complex shift_left shift_right_logical shift_right_arithmetic"
)
# Of CUDA's float32 functions, roughly.
_COSTS = {
    **dict.fromkeys(_SIMPLE.split(), SIMPLE),
    **dict.fromkeys(["sign", "clamp", "one_minus_square", "integer_pow", "round"], Cost(3, 12)),
    **dict.fromkeys(["div", "sqrt", "rsqrt", "floor", "ceil"], Cost(5, 36)),
    **dict.fromkeys(["exp", "exp2"], Cost(8, 44)),
    **dict.fromkeys(["logistic", "tanh"], Cost(15, 72)),
    "pow": Cost(60, 220),
}
_OTHER_FUNCTION = Cost(26, 100)
_THREEFRY = Cost(72, 220)
# On integers and flags that are known while the kernel is written, as those of an `iota` are.
_FOLDED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FOLDED |= {"and": operator.and_, "or": operator.or_, "add": operator.add, "sub": operator.sub}


def _cost(name: str, dtype: np.dtype) -> Cost:
    factor = {"f": 1, "c": 3}.get(dtype.kind, 1) * (2 if dtype in ("float64", "complex128") else 1)
    cost = _COSTS.get(name, _OTHER_FUNCTION)
    return Cost(factor * cost.instructions, factor * cost.cycles)


def _from_table(code: Code, expression: ex.Expression, *, may_fuse: bool = False) -> Function:
    name, dtype = expression.operation, expression.operands[0].dtype
    result = numbers.type_of(expression.dtype)
    text = "{0} * {1}" if may_fuse else table.typed_template(expression)
    text = text.replace("{result}", result).replace("Real", numbers.type_of(dtype))
    text = f"{result}({text})"
    cost = _cost(name, dtype)

    def apply(*operands: Scalar) -> Scalar:
        known = [operand.number for operand in operands]
        if name in _FOLDED and None not in known:
            folded = _FOLDED[name](*known)
            if 0 <= folded < 128:  # No integer type wraps there.
                return numbers.literal(code, folded, expression.dtype)
        return code.make(text, operands, result, cost)

    return apply


def binary(code: Code, name: str, dtype: np.dtype) -> Function:
    """The operation of that name on two scalars of `dtype`. It does not round a half."""
    wide = numbers.widened(dtype)
    return _from_table(code, ex.named(name, ex.symbols("operand", 2, wide), wide))


def multiply_add(code: Code, dtype: np.dtype) -> Function:
    wide = numbers.widened(dtype)
    if wide.kind == "f":
        return _from_table(code, ex.named("fmuladd", ex.symbols("operand", 3, wide), wide))
    multiply, add = binary(code, "mul", dtype), binary(code, "add", dtype)
    return lambda a, b, c: add(multiply(a, b), c)


def product(context: Context, equation: Equation) -> Function:
    """For a `mul`, or a `dot_general` with one term."""
    dtype = numbers.widened(equation.results[0].aval.dtype)
    # Nothing compares a share, so the compiler may fuse it with its sum as it likes.
    may_fuse = dtype.kind == "f" and bool(context.examples.shares_of(equation.results[0]))
    expression = ex.named("mul", ex.symbols("operand", 2, dtype), dtype)
    multiply = _from_table(context.code, expression, may_fuse=may_fuse)
    return lambda *pair: multiply(*(numbers.converted(context.code, one, dtype) for one in pair))


def _select(code: Code, which: Scalar, *cases: Scalar) -> Scalar:
    """An index out of range takes the nearest case."""
    if which.type == "bool":
        return code.select(which, cases[-1], cases[0])
    picked = cases[0]
    for number, case in enumerate(cases[1:]):
        picked = code.select(code.make(f"{{0}} > {number}", [which], "bool"), case, picked)
    return picked


def _bits_as(code: Code, equation: Equation) -> Function:
    old, new = (value.aval.dtype for value in (*equation.operands, *equation.results))
    if old.itemsize != new.itemsize:
        raise NoKernelError("its bitcast changes the width of its elements", equation)
    name = numbers.type_in_memory(new)

    def apply(scalar: Scalar) -> Scalar:
        operand = numbers.stored(code, scalar, old)
        bits = code.make(f"f.BitsAs<{name}>({{0}})", [operand], name, FREE)
        return numbers.cast(code, bits, numbers.type_of(new))

    return apply


def _function_of(context: Context, equation: Equation) -> Function:
    code = context.code
    dtype = equation.results[0].aval.dtype
    match equation.name:
        case "convert_element_type":
            return lambda scalar: numbers.converted(code, scalar, dtype)
        case "mul":
            return product(context, equation)
    dtypes = [numbers.widened(value.aval.dtype) for value in equation.operands]
    operands = [ex.symbol(place, dtype) for place, dtype in enumerate(dtypes)]
    params = {key: value for key, value in equation.params.items() if key != "input_dtype"}
    if equation.name == "integer_pow" and dtypes[0].kind in "iu":
        return lambda scalar: _integer_power(code, scalar, params["y"], dtype)
    expression = ex.apply(equation.traced.primitive, operands, numbers.widened(dtype), params)
    try:
        return _from_table(code, expression)
    except UntranslatableError as error:
        raise NoKernelError(f"a loop kernel lacks {error}", equation) from error


def _integer_power(code: Code, base: Scalar, power: int, dtype: np.dtype) -> Scalar:
    if power == 0:
        return numbers.literal(code, 1, dtype)
    multiply = binary(code, "mul", dtype)
    root = _integer_power(code, base, power // 2, dtype)
    return multiply(multiply(root, root), base) if power % 2 else multiply(root, root)


def element_of(array: Array, position: Position) -> Scalar:
    """Of an operand, which may be a scalar or have axes of one element."""
    pairs = zip(position, array.shape, strict=False)
    return array.at(tuple(0 if size == 1 else index for index, size in pairs))


def mapped(
    context: Context, equation: Equation, function: Function, operands: Sequence[Array], work: int
) -> Array:
    def element(position: Position) -> Scalar:
        return function(*(element_of(operand, position) for operand in operands))

    return context.result(equation, element, operands, work)


def write(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    result = equation.results[0]
    if equation.name == "select_n":
        return mapped(context, equation, lambda *cases: _select(code, *cases), operands, 1)
    if equation.name == "bitcast_convert_type":
        return mapped(context, equation, _bits_as(code, equation), operands, 0)
    function = _function_of(context, equation)
    work = _COSTS.get(equation.name, _OTHER_FUNCTION).instructions
    work = 1 if equation.name == "convert_element_type" else work
    return mapped(
        context, equation, lambda *given: context.rounded(function(*given), result), operands, work
    )


def write_multiply_add(
    context: Context, equation: Equation, place: int, factors: Sequence[Array], other: Array
) -> Array:
    """For an `add` or `sub` whose operand at `place` is a product that nothing else reads."""
    code = context.code
    fused = multiply_add(code, equation.results[0].aval.dtype)

    def signed(scalar: Scalar, operand: int) -> Scalar:
        is_negated = equation.name == "sub" and operand == 1
        return code.make("-{0}", [scalar], scalar.type, FREE) if is_negated else scalar

    def function(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        return fused(signed(a, place), b, signed(c, 1 - place))

    return mapped(context, equation, function, [*factors, other], 1)


def write_threefry(context: Context, equation: Equation, operands: Sequence[Array]) -> list[Array]:
    code = context.code

    def word(text: str) -> Array:
        def function(*words: Scalar) -> Scalar:
            both = code.make("Threefry({0}, {1}, {2}, {3})", words, "uint64_t", _THREEFRY)
            return code.make(text, [both], "uint32_t", FREE)

        return mapped(context, equation, function, operands, _THREEFRY.instructions)

    return [word("uint32_t({0})"), word("uint32_t({0} >> 32)")]
