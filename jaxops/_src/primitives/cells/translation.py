"""Translates equations on whole arrays into expressions for one unit of one sequence.

An array becomes one expression for each piece that it spans. All floats become one wide dtype, in
which an explicit narrowing cast is a rounding. Any labelling of the arguments' axes (layout.py)
under which every equation is consistent gives the same values, so a wrong guess can only fail.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen import table
from jaxops._src.codegen.expression import Expression, UntranslatableError
from jaxops._src.codegen.rounding import round_to_p
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import NATIVE_FLOATS
from jaxops._src.core.graph import Equation, Graph, Value, from_jaxpr, number_in
from jaxops._src.primitives.cells.layout import UNITS, Labels, Layout, where_varying

_IDENTITIES = {"pvary", "name", "sharding_constraint", "reshard"}


class Pieces(NamedTuple):
    """An array. Without an axis of units it has one expression."""

    labels: Labels
    expressions: tuple[Expression, ...]


class Translator:
    """`real` is the dtype of all floats."""

    def __init__(self, layout: Layout, real: np.dtype) -> None:
        self.layout = layout
        self.real = real

    def run(self, graph: Graph, arguments: Sequence[Pieces]) -> list[Pieces]:
        return graph.interpret(arguments, self.apply, self.constant)

    def dtype_of(self, aval: ShapedArray) -> np.dtype:
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            table.type_of(aval.dtype)
            return aval.dtype
        is_wider = aval.dtype.itemsize > self.real.itemsize and not aval.weak_type
        if aval.dtype not in NATIVE_FLOATS or is_wider:
            raise UntranslatableError(f"an array of {aval.dtype}")
        return self.real

    def constant(self, value: Value) -> Pieces:
        number = number_in(value)
        if number is None or isinstance(number, complex):
            raise UntranslatableError("an array that a function inside the cell closes over")
        return Pieces((None,) * value.aval.ndim, (ex.number(number, self.dtype_of(value.aval)),))

    def apply(self, equation: Equation, operands: list[Pieces]) -> Sequence[Pieces]:
        if equation.name in _IDENTITIES:
            return operands
        if equation.name in table.ELEMENTWISE or equation.name == round_to_p.name:
            return [self._elementwise(equation, operands)]
        if equation.name in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
            return [operands[0]._replace(labels=_moved_labels(equation, operands[0].labels))]
        if equation.name == "concatenate":
            return [self._concatenate(equation, operands)]
        if equation.name in ("split", "slice"):
            return self._cut(equation, operands[0])
        if equation.name == "reduce_sum":
            return [self._sum(equation, operands[0])]
        raise UntranslatableError(f"the operation {equation.name}")

    def _elementwise(self, equation: Equation, operands: list[Pieces]) -> Pieces:
        labels = merged_labels(equation, [operand.labels for operand in operands])
        count = max(len(operand.expressions) for operand in operands)
        columns = zip(*(repeated(operand, count) for operand in operands), strict=True)
        return Pieces(labels, tuple(self._scalar(equation, column) for column in columns))

    def _scalar(self, equation: Equation, operands: Sequence[Expression]) -> Expression:
        old, new = equation.operands[0].aval, equation.results[0].aval
        dtype = self.dtype_of(new)
        if equation.name == round_to_p.name:
            return ex.round_to(operands[0], equation.params["narrow"])
        if equation.name == "convert_element_type":
            converted = ex.convert(operands[0], dtype)
            is_narrow = dtype.kind == "f" and new.dtype.itemsize < dtype.itemsize
            rounds = is_narrow and not _holds_all_of(new.dtype, old.dtype)
            return ex.round_to(converted, new.dtype) if rounds else converted
        if equation.name == "bitcast_convert_type":
            dtypes = old.dtype, new.dtype, operands[0].dtype, dtype
            sizes = {involved.itemsize for involved in dtypes}
            if len(sizes) > 1:
                raise UntranslatableError(f"the operation {equation.name} on {old.dtype}")
        params = {
            name: None if "sharding" in name else value for name, value in equation.params.items()
        }
        expression = ex.apply(equation.traced.primitive, operands, dtype, params)
        table.template(expression)
        return expression

    def along(self, axis: int, array: Pieces, value: Value, equation: Equation) -> Pieces:
        """With `axis` as its units, and an expression for each piece along it."""
        size = value.aval.shape[axis]
        is_free = array.labels[axis] is None and UNITS not in array.labels
        if not (array.labels[axis] == UNITS or is_free) or not self.layout.fits(size, UNITS):
            raise UntranslatableError(f"the operation {equation.name}, which mixes units")
        labels = (*array.labels[:axis], UNITS, *array.labels[axis + 1 :])
        return Pieces(labels, repeated(array, size // self.layout.hidden))

    def _concatenate(self, equation: Equation, operands: list[Pieces]) -> Pieces:
        parts = [
            self.along(equation.params["dimension"], operand, value, equation)
            for operand, value in zip(operands, equation.operands, strict=True)
        ]
        labels = merged_labels(equation, [part.labels for part in parts])
        return Pieces(labels, tuple(piece for part in parts for piece in part.expressions))

    def _cut(self, equation: Equation, operand: Pieces) -> list[Pieces]:
        """A `split` or a `slice` into whole pieces."""
        whole = equation.operands[0]
        if equation.name == "split":
            axis, start = equation.params["axis"], 0
        else:
            sizes = zip(whole.aval.shape, equation.results[0].aval.shape, strict=True)
            axes = [axis for axis, (old, new) in enumerate(sizes) if old != new]
            if not axes:
                return [operand]
            axis = axes[0]
            start = equation.params["start_indices"][axis]
            if axes[1:] or set(equation.params["strides"] or [1]) != {1}:
                raise UntranslatableError("the operation slice, which mixes units")
        labels, expressions = self.along(axis, operand, whole, equation)
        hidden = self.layout.hidden
        results = []
        for result in equation.results:
            size = result.aval.shape[axis]
            if start % hidden or not self.layout.fits(size, UNITS):
                raise UntranslatableError(f"the operation {equation.name}, which mixes units")
            kept = expressions[start // hidden : (start + size) // hidden]
            results.append(Pieces(where_varying(labels, result.aval.shape), kept))
            start += size
        return results

    def _sum(self, equation: Equation, operand: Pieces) -> Pieces:
        value, axes = equation.operands[0], equation.params["axes"]
        summed = [axis for axis in axes if value.aval.shape[axis] != 1]
        labels = tuple(label for axis, label in enumerate(operand.labels) if axis not in axes)
        if not summed:
            return Pieces(labels, operand.expressions)
        if summed[1:] or self.dtype_of(value.aval) != self.real:
            raise UntranslatableError("the operation reduce_sum, other than of floats over units")
        terms = self.along(summed[0], operand, value, equation).expressions
        return Pieces(labels, (ex.row_sum(functools.reduce(ex.add, terms)),))


def merged_labels(equation: Equation, operands: Sequence[Labels]) -> Labels:
    """Those of the result, where each operand has the result's rank or is a scalar."""
    merged = list[int | None]()
    for axis in range(equation.results[0].aval.ndim):
        found = {labels[axis] for labels in operands if labels} - {None}
        if len(found) > 1 or not found.isdisjoint(merged):
            raise UntranslatableError(f"the operation {equation.name}, which mixes units")
        merged.append(found.pop() if found else None)
    return tuple(merged)


def check_labels(array: Pieces, labels: Labels, obstacle: str) -> None:
    """The array must lie as `labels` says, though it need not vary along every axis."""
    pairs = zip(array.labels, labels, strict=True)
    if any(actual not in (None, expected) for actual, expected in pairs):
        raise UntranslatableError(obstacle)


def repeated(array: Pieces, count: int) -> tuple[Expression, ...]:
    """One expression stands for every piece."""
    return array.expressions * count if len(array.expressions) == 1 else array.expressions


def _holds_all_of(target: np.dtype, source: np.dtype) -> bool:
    is_narrower_float = source in NATIVE_FLOATS and source.itemsize < target.itemsize
    return source in (target, np.bool_) or is_narrower_float


def _moved_labels(equation: Equation, labels: Labels) -> Labels:
    """After an operation that only adds, drops or reorders axes."""
    old, new = equation.operands[0].aval.shape, equation.results[0].aval.shape
    if equation.name == "transpose":
        return tuple(labels[axis] for axis in equation.params["permutation"])
    if set(labels) <= {None}:
        return (None,) * len(new)
    if equation.name == "broadcast_in_dim":
        places = dict(zip(equation.params["broadcast_dimensions"], labels, strict=True))
    else:
        before = [axis for axis, size in enumerate(old) if size != 1]
        after = [axis for axis, size in enumerate(new) if size != 1]
        is_kept = [old[axis] for axis in before] == [new[axis] for axis in after]
        if not is_kept or (equation.name == "reshape" and equation.params["dimensions"]):
            raise UntranslatableError(f"the operation {equation.name} from shape {old} to {new}")
        places = {place: labels[axis] for place, axis in zip(after, before, strict=True)}
    return tuple(places.get(axis) for axis in range(len(new)))


def trace(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Expression], real: np.dtype
) -> tuple[Expression, ...]:
    """What `function` computes from arrays of one shape. It keeps no custom rule."""

    def is_any_call(equation: JaxprEqn) -> bool:
        return jaxprs.kind_of(equation) in jaxprs.CALLS | jaxprs.CUSTOM_CALLS

    layout = Layout(sequence_shape=(3,), hidden=2, unit_axis=1)
    arrays = [jax.ShapeDtypeStruct((3, 2), argument.dtype) for argument in arguments]
    with jax.enable_x64(True):
        graph = from_jaxpr(jax.make_jaxpr(function)(*arrays), is_any_call).pruned()
    given = [Pieces(layout.state_labels, (argument,)) for argument in arguments]
    return tuple(result.expressions[0] for result in Translator(layout, real).run(graph, given))
