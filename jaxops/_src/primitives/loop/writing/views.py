"""Operations that only move elements, by positions that are known while the kernel is written."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.writing import indices, numbers
from jaxops._src.primitives.loop.writing.arrays import Array, hold_if_costlier
from jaxops._src.primitives.loop.writing.context import Context, Writer
from jaxops._src.primitives.loop.writing.indices import Position
from jaxops._src.primitives.loop.writing.scalars import FREE, Scalar

# Where a thread needs another's element, computing it again beats an exchange up to here.
MOST_WORK_TO_REPEAT = 3


def _iota(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    result, axis = equation.results[0], equation.params["dimension"]
    dimension = context.examples.axes_of(result).get(axis)

    def element(position: Position) -> Scalar:
        index = context.in_whole(dimension, position[axis]) if dimension else position[axis]
        scalar = numbers.converted(code, indices.as_scalar(code, index), result.aval.dtype)
        return context.rounded(scalar, result)

    return context.result(equation, element)


def _broadcast(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    (array,) = operands
    axes = list(zip(equation.params["broadcast_dimensions"], array.shape, strict=True))
    if array.size < np.prod(context.examples.shape_of(equation.results[0])):
        array = hold_if_costlier(context.code, array, 0)

    def element(position: Position) -> Scalar:
        return array.at(tuple(0 if size == 1 else position[axis] for axis, size in axes))

    return context.result(equation, element, [array])


def _transposed(array: Array, permutation: Sequence[int]) -> Array:
    inverse = np.argsort(permutation).tolist()
    shape = tuple(array.shape[axis] for axis in permutation)
    return Array(shape, lambda position: array.at(tuple(position[i] for i in inverse)), [array])


def _transpose(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    return _transposed(operands[0], equation.params["permutation"])


def _reshape(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    (array,) = operands
    if equation.name == "reshape" and equation.params["dimensions"] is not None:
        array = _transposed(array, equation.params["dimensions"])
    shape = context.examples.shape_of(equation.results[0])
    strides = indices.strides_of(shape)
    old, new = ([i for i, size in enumerate(one) if size > 1] for one in (array.shape, shape))
    keeps_axes = [array.shape[i] for i in old] == [shape[i] for i in new]

    def element(position: Position) -> Scalar:
        if not keeps_axes:
            return array.element(indices.offset_of(position, strides))
        moved = {axis: position[other] for axis, other in zip(old, new, strict=True)}
        return array.at(tuple(moved.get(axis, 0) for axis in range(len(array.shape))))

    return context.result(equation, element, [array])


def _to_shift(context: Context, array: Array) -> Array:
    return hold_if_costlier(context.code, array, MOST_WORK_TO_REPEAT)


def _slice(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    array = _to_shift(context, operands[0])
    starts = equation.params["start_indices"]
    strides = equation.params["strides"] or [1] * len(starts)

    def element(position: Position) -> Scalar:
        triples = zip(position, strides, starts, strict=True)
        return array.at(tuple(index * int(step) + int(start) for index, step, start in triples))

    return context.result(equation, element, [array])


def _reverse(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    array = _to_shift(context, operands[0])

    def element(position: Position) -> Scalar:
        moved = list(position)
        for axis in equation.params["dimensions"]:
            moved[axis] = moved[axis] * -1 + (array.shape[axis] - 1)
        return array.at(tuple(moved))

    return context.result(equation, element, [array])


def _pad(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    array, fill = _to_shift(context, operands[0]), operands[1]
    axes = list(zip(equation.params["padding_config"], array.shape, strict=True))

    def element(position: Position) -> Scalar:
        is_inside = []
        source = []
        for index, ((low, high, between), size) in zip(position, axes, strict=True):
            if low or high or between:
                step = int(between) + 1
                extent = (size - 1) * step + 1
                is_inside.append(indices.is_within(code, index + -int(low), extent))
                index = indices.clamped(index + -int(low), extent)
                is_inside.append(indices.is_within(code, index % step, 1))
                index //= step
            source.append(index)
        if (flag := code.all_of(is_inside)).number == 0:
            return fill.at(())
        return code.select(flag, array.at(tuple(source)), fill.at(()))

    return context.result(equation, element, [array, fill], work=1)


def _concatenate(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code
    axis = equation.params["dimension"]
    pieces = [_to_shift(context, operand) for operand in operands]
    starts = list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))

    def element(position: Position) -> Scalar:
        picked = None
        for piece, start in zip(pieces, starts, strict=False):
            index, size = position[axis] + -start, piece.shape[axis]
            if (is_inside := indices.is_within(code, index, size)).number != 0:
                inside = (*position[:axis], indices.clamped(index, size), *position[axis + 1 :])
                scalar = piece.at(inside)
                picked = code.select(is_inside, scalar, picked or scalar)
        assert picked is not None
        return picked

    return context.result(equation, element, pieces, work=1)


def _join_words(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    array = _to_shift(context, operands[0])

    def element(position: Position) -> Scalar:
        words = [array.at((*position, word)) for word in range(2)]
        return context.code.make("JoinWords({0}, {1})", words, "uint64_t", FREE)

    return context.result(equation, element, [array])


def _split_words(context: Context, equation: Equation, operands: Sequence[Array]) -> Array:
    code = context.code

    def element(position: Position) -> Scalar:
        key, word = operands[0].at(position[:-1]), indices.as_scalar(code, position[-1])
        return code.make("uint32_t({0} >> 32 * {1})", (key, word), "uint32_t", FREE)

    return context.result(equation, element, operands)


WRITERS: dict[str, Writer] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "concatenate": _concatenate,
    "random_wrap": _join_words,
    "random_unwrap": _split_words,
}
