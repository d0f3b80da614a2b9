"""Which equations treat a table's rows apart, and how to apply one to only some of the rows.

An axis *holds* a table's rows if its size is a multiple of their number, and each row has a run of
it: axis 0 of the table, axis 1 of its transpose, or the one axis of its `ravel`.
"""

import math
from collections.abc import Sequence

from jax import Array

from jaxops._src.core.graph import Equation, bind
from jaxops._src.core.primitive import vary_together

# These change where an array lives or how it is typed, and none of its elements.
IDENTITIES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
ELEMENTWISE = IDENTITIES | frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
    """.split()  # noqa: SIM905  (a list would take a line for each name)
)
REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}

OperandAxes = list[int | None]


def _others(ndim: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def _of_reshape(equation: Equation, axis: int, rows: int) -> OperandAxes | None:
    old_shape = equation.operands[0].aval.shape
    new_shape = equation.results[0].aval.shape
    if equation.params["dimensions"] is not None or new_shape[axis] % rows != 0:
        return None
    for old_axis, size in enumerate(old_shape):
        if math.prod(old_shape[:old_axis]) == math.prod(new_shape[:axis]) and size % rows == 0:
            return [old_axis]
    return None


def _of_product(equation: Equation, axis: int) -> OperandAxes:
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left, right = equation.operands
    of_each: list[OperandAxes] = [[*pair] for pair in zip(left_batch, right_batch, strict=True)]
    of_each += [[free, None] for free in _others(left.aval.ndim, [*left_summed, *left_batch])]
    of_each += [[None, free] for free in _others(right.aval.ndim, [*right_summed, *right_batch])]
    return of_each[axis]


def operand_axes(equation: Equation, axis: int, rows: int) -> OperandAxes | None:
    """If the result's `axis` holds the rows: the axis of each operand that does, or None for an
    operand that all rows share. None in all, if a row of the result may read other rows."""
    name = equation.name
    params = equation.params
    shapes = [operand.aval.shape for operand in equation.operands]
    size = equation.results[0].aval.shape[axis]
    if name in ELEMENTWISE:
        return [axis if shape and shape[axis] == size else None for shape in shapes]
    if name == "broadcast_in_dim":
        places = list(params["broadcast_dimensions"])
        is_kept = axis in places and shapes[0][places.index(axis)] == size
        return [places.index(axis) if is_kept else None]
    if name in REDUCTIONS:
        return [_others(len(shapes[0]), params["axes"])[axis]]
    if name == "squeeze":
        return [_others(len(shapes[0]), params["dimensions"])[axis]]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name == "reshape":
        return _of_reshape(equation, axis, rows)
    if name == "dot_general":
        return _of_product(equation, axis)
    if name in ("slice", "concatenate") and shapes[0][axis] == size:
        return [axis] * len(shapes)
    return None


def summed_axes(equation: Equation) -> list[Sequence[int]]:
    """For each operand, the axes that the equation reduces. It is empty for other equations."""
    if equation.name in REDUCTIONS:
        return [equation.params["axes"]]
    if equation.name == "dot_general":
        return list(equation.params["dimension_numbers"][0])
    return []


def bind_resized(equation: Equation, operands: Sequence[Array], axis: int, size: int) -> Array:
    """Applies the equation to some of the rows, which take up `size` of the result's `axis`."""
    if equation.name in IDENTITIES:
        return operands[0]
    params = dict(equation.params)
    if parameter := _SHAPE_PARAMETERS.get(equation.name):
        shape = params[parameter]
        params[parameter] = (*shape[:axis], size, *shape[axis + 1 :])
    resized = Equation(equation.traced.replace(params=params), equation.operands, equation.results)
    return bind(resized, vary_together(operands))[0]
