"""Which axes each operation ties together, as an einsum would label them.

Axes with one label run side by side. A label that no result has is summed over. An axis without a
label is mixed: an element of the result reads other positions along it than its own.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

from jaxops._src.codegen.table import TYPED_ELEMENTWISE
from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.refusal import NoKernelError

Axes = Sequence[Hashable | None]

ELEMENTWISE = TYPED_ELEMENTWISE | {
    *("select_n", "convert_element_type", "bitcast_convert_type", "threefry2x32")
}
REDUCTIONS = tuple(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor"))
SCATTERS = ("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "max", "min")))


class Labels(NamedTuple):
    operands: Sequence[Axes]
    result: Axes  # of each result


def _shapes(equation: Equation) -> list[tuple[int, ...]]:
    return [value.aval.shape for value in equation.operands]


def _all_but(mixed: Collection[int], rank: int) -> Axes:
    return [None if axis in mixed else axis for axis in range(rank)]


def _elementwise(equation: Equation) -> Labels:
    rank = equation.results[0].aval.ndim
    if any(len(shape) not in (0, rank) for shape in _shapes(equation)):
        raise NoKernelError(f"its {equation.name} changes the width of its elements", equation)
    return Labels([range(len(shape)) for shape in _shapes(equation)], range(rank))


def _broadcast(equation: Equation) -> Labels:
    return Labels([equation.params["broadcast_dimensions"]], range(equation.results[0].aval.ndim))


def _reshape(equation: Equation) -> Labels:
    """An axis stays if the same number of elements come before it, and it keeps its size."""

    def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

    (shape,) = _shapes(equation)
    order = list(equation.params.get("dimensions") or ()) if equation.name == "reshape" else []
    order = order or list(range(len(shape)))
    old = spans([shape[axis] for axis in order])
    new = spans(equation.results[0].aval.shape)
    operand = [old[order.index(axis)] for axis in range(len(shape))]
    return Labels(
        [[span if span in new else None for span in operand]],
        [span if span in old else None for span in new],
    )


def _transpose(equation: Equation) -> Labels:
    permutation = equation.params["permutation"]
    return Labels([range(len(permutation))], permutation)


def _along(mixed: Callable[[Equation], Collection[int]]) -> Callable[[Equation], Labels]:
    """For an operation whose arrays all have the same axes, and whose scalars have none."""

    def labels(equation: Equation) -> Labels:
        axes = _all_but(mixed(equation), equation.results[0].aval.ndim)
        return Labels([axes if shape else () for shape in _shapes(equation)], axes)

    return labels


def _resized(equation: Equation) -> list[int]:
    other = equation.operands[1] if equation.name == "dynamic_update_slice" else equation.results[0]
    pairs = zip(equation.operands[0].aval.shape, other.aval.shape, strict=True)
    return [axis for axis, (whole, part) in enumerate(pairs) if whole != part]


def _padded(equation: Equation) -> list[int]:
    return [axis for axis, config in enumerate(equation.params["padding_config"]) if any(config)]


def _reduction(equation: Equation) -> Labels:
    axes, rank = equation.params["axes"], equation.operands[0].aval.ndim
    operand = _all_but(() if equation.name == "reduce_sum" else axes, rank)
    return Labels([operand], [axis for axis in range(rank) if axis not in axes])


def product_labels(product: Equation) -> Labels:
    summed, batch = product.params["dimension_numbers"]
    operands = []
    result: list[Hashable] = [("batch", i) for i in range(len(batch[0]))]
    for side, shape in enumerate(_shapes(product)):
        shared = {axis: ("summed", i) for i, axis in enumerate(summed[side])}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batch[side])}
        operands.append([shared.get(axis, (str(side), axis)) for axis in range(len(shape))])
        result += [(str(side), axis) for axis in range(len(shape)) if axis not in shared]
    return Labels(operands, result)


def term_count(product: Equation, left_shape: Sequence[int] | None = None) -> int:
    """In each element of its result."""
    shape = product.operands[0].aval.shape if left_shape is None else left_shape
    return math.prod(shape[axis] for axis in product.params["dimension_numbers"][0][0])


class Windows(NamedTuple):
    """A gather's or scatter's axes. The windows are its result or its updates."""

    indexed: Sequence[int]  # the table's axis for each element of an index
    offsets: dict[int, int]  # from the windows' axes within a window, to the table's
    positions: Sequence[int]  # the windows' axis for each leading axis of the indices
    batch: dict[int, int]  # from the table's batch axes to the indices'


def windows_of(equation: Equation) -> Windows:
    numbers = equation.params["dimension_numbers"]
    if equation.name == "gather":
        windows = equation.results[0]
        of_indices = numbers.start_indices_batching_dims
    else:
        windows = equation.operands[2]
        of_indices = numbers.scatter_indices_batching_dims
    inside, dropped, indexed = numbers[:3]
    batch = dict(zip(numbers.operand_batching_dims, of_indices, strict=True))
    table_axes = range(equation.operands[0].aval.ndim)
    spanned = [axis for axis in table_axes if axis not in dropped and axis not in batch]
    positions = [axis for axis in range(windows.aval.ndim) if axis not in inside]
    return Windows(indexed, dict(zip(inside, spanned, strict=True)), positions, batch)


def _indexing(equation: Equation) -> Labels:
    axes = windows_of(equation)
    is_gather = equation.name == "gather"
    table_shape = equation.operands[0].aval.shape
    windows_shape = (equation.results[0] if is_gather else equation.operands[2]).aval.shape
    is_mixed = not is_gather and equation.name not in ("scatter-add", "scatter-sub")
    indices: list[Hashable] = [
        None if is_mixed and axis not in axes.batch.values() else ("position", axis)
        for axis in range(len(axes.positions))
    ]
    table = {axis: indices[of_indices] for axis, of_indices in axes.batch.items()}
    windows = dict(zip(axes.positions, indices, strict=True))
    for in_windows, axis in axes.offsets.items():
        if axis not in axes.indexed and windows_shape[in_windows] == table_shape[axis]:
            table[axis] = windows[in_windows] = axis
    of_table = [table.get(axis) for axis in range(len(table_shape))]
    of_windows = [windows.get(axis) for axis in range(len(windows_shape))]
    if is_gather:
        return Labels([of_table, [*indices, None]], of_windows)
    return Labels([of_table, [*indices, None], of_windows], of_table)


def _keys(equation: Equation) -> Labels:
    """The last axis of a key's data has its two words."""
    if equation.name == "random_wrap":
        axes = range(equation.results[0].aval.ndim)
        return Labels([[*axes, None]], axes)
    axes = range(equation.operands[0].aval.ndim)
    return Labels([axes], [*axes, None])


_RULES: dict[str, Callable[[Equation], Labels]] = {
    **dict.fromkeys([*ELEMENTWISE, "iota"], _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(["gather", *SCATTERS], _indexing),
    **dict.fromkeys(["slice", "dynamic_slice", "dynamic_update_slice"], _along(_resized)),
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    **dict.fromkeys(["random_wrap", "random_unwrap"], _keys),
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "pad": _along(_padded),
    "rev": _along(lambda equation: equation.params["dimensions"]),
    "concatenate": _along(lambda equation: [equation.params["dimension"]]),
    "dot_general": product_labels,
}
# The kernels heed these, or their meaning does not depend on them.
_PARAMETERS = {
    *("shape", "broadcast_dimensions", "new_sizes", "dimensions", "dimension", "permutation"),
    *("start_indices", "limit_indices", "strides", "slice_sizes", "padding_config", "axes"),
    *("dimension_numbers", "mode", "fill_value", "indices_are_sorted", "unique_indices"),
    *("update_jaxpr", "update_consts", "precision", "preferred_element_type", "impl"),
    *("dtype", "new_dtype", "input_dtype", "out_dtype", "weak_type", "sharding", "out_sharding"),
    *("y", "rounding_method", "accuracy", "unroll"),
}


def labels_of(equation: Equation) -> Labels:
    if equation.name not in _RULES:
        raise NoKernelError(f"a loop kernel lacks the operation {equation.name}", equation)
    if unknown := sorted(equation.params.keys() - _PARAMETERS):
        raise NoKernelError(f"{equation.name} has the unknown parameter {unknown[0]}", equation)
    return _RULES[equation.name](equation)
