"""Reads a kernel's arguments and writes its results, in the part that is one example's."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxops._src.core.graph import Value
from jaxops._src.primitives.loop.writing import arrays, indices, numbers
from jaxops._src.primitives.loop.writing.arrays import Array
from jaxops._src.primitives.loop.writing.context import Context
from jaxops._src.primitives.loop.writing.indices import ByLane, Index, Position
from jaxops._src.primitives.loop.writing.scalars import Cost, Kind, Scalar

_WARP = 32
_SECTOR_BYTES = 32
_SECTORS_OF_A_PASS = 4
_LOAD_CYCLES = 300


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A kernel's parameter. Its array has the axes of the shares, and then `order`."""

    name: str
    value: Value
    shape: tuple[int, ...]  # of the value, or on a mesh of one device's part
    order: tuple[int, ...]
    share_counts: tuple[int, ...]

    @functools.cached_property
    def type(self) -> jax.ShapeDtypeStruct:
        aval = self.value.aval
        shape = (*self.share_counts, *(self.shape[axis] for axis in self.order))
        is_wide = self.share_counts and numbers.is_half(aval.dtype)
        return jax.ShapeDtypeStruct(shape, np.dtype(np.float32) if is_wide else aval.dtype)

    @functools.cached_property
    def strides(self) -> list[int]:
        """Of the shares' axes, and then of the value's own."""
        strides = indices.strides_of(self.type.shape)
        count = len(self.share_counts)
        return strides[:count] + [strides[count + i] for i in np.argsort(self.order)]


def _address(
    context: Context, pointer: Pointer, position: Position, time: Scalar | None
) -> tuple[str, list[Scalar]]:
    """The C++ of an element. With `time`, the position is one in that slice of a stack."""
    code, examples = context.code, context.examples
    count = len(pointer.share_counts)
    strides = pointer.strides
    whole: list[Index] = [*([] if time is None else [0]), *position]
    for axis, dimension in examples.axes_of(pointer.value).items():
        whole[axis] = context.in_shard(dimension, whole[axis])
    offset, constant = indices.split_off_constant(code, indices.offset_of(whole, strides[count:]))

    # Shares and stacks may have over 2^31 elements.
    shares = map(context.coordinate, examples.shares_of(pointer.value))
    far = [(indices.as_scalar(code, i), stride) for i, stride in zip(shares, strides, strict=False)]
    far += [] if time is None else [(time, strides[count])]
    terms = "".join(f" + int64_t({{{i + 1}}}) * {stride}" for i, (_, stride) in enumerate(far))
    return f"({pointer.name} + {{0}}{terms})[{constant}]", [offset, *(index for index, _ in far)]


def _passes(context: Context, pointer: Pointer, position: Position) -> int:
    """How many the first warp's access takes: one if it lies within 128 bytes, and up to 8."""
    examples, team_size = context.examples, context.code.team_size
    strides = pointer.strides
    threads = np.arange(_WARP)
    offsets = np.zeros(_WARP, np.int64)
    for index, stride in zip(reversed(position), reversed(strides), strict=False):
        if isinstance(index, ByLane):
            offsets += index.numbers[threads % team_size] * stride
    of_threads = indices.by_lane(np.minimum(threads // team_size, examples.count - 1))
    coordinates = context.coordinates(of_threads)
    steps = list(zip(examples.shares_of(pointer.value), strides, strict=False))
    for axis, dimension in examples.axes_of(pointer.value).items():
        stride = strides[len(pointer.share_counts) + axis]
        steps.append((dimension, examples.tiles[dimension] * stride))
    for dimension, step in steps:
        offsets += indices.numbers_of(indices.static(coordinates[dimension])) * step
    sectors = np.unique(offsets * pointer.type.dtype.itemsize // _SECTOR_BYTES)
    return -(-len(sectors) // _SECTORS_OF_A_PASS)


def read(context: Context, pointer: Pointer, time: Scalar | None = None) -> Array:
    """A whole argument, or its slice at `time`."""
    code = context.code
    dtype = pointer.value.aval.dtype

    def element(position: Position) -> Scalar:
        text, operands = _address(context, pointer, position, time)
        is_ahead = time is not None and operands[0].depth == 0
        kind = Kind.FETCH if is_ahead else Kind.VALUE
        cost = Cost(2, 0 if is_ahead else _LOAD_CYCLES, _passes(context, pointer, position))
        loaded = code.make(text, operands, numbers.type_in_memory(dtype), cost, kind)
        return numbers.cast(code, loaded, numbers.type_of(dtype))

    shape = context.examples.shape_of(pointer.value)
    if time is None:
        return Array(shape, element)
    array = Array(shape[1:], element, work=1)
    array.is_constant = False
    return array


def write(
    context: Context, pointer: Pointer, array: Array, time: Scalar | None = None
) -> Sequence[Scalar]:
    """Of the examples that have the same elements, the first writes them."""
    code, examples = context.code, context.examples
    value = pointer.value
    differing = (*examples.axes_of(value).values(), *examples.shares_of(value))
    is_first = context.is_first_along(one for one in examples.tiles if one not in differing)
    layout = arrays.layout_of(array.size, code.team_size)
    effects = []
    for index, is_writer in zip(layout, arrays.writers(code, layout), strict=True):
        position = indices.position_of(index, array.shape)
        text, operands = _address(context, pointer, position, time)
        scalar = numbers.stored(code, array.at(position), pointer.type.dtype)
        flag = code.all_of([is_first, is_writer])
        cost = Cost(2, 0, _passes(context, pointer, position))
        text = f"{text} = {{{len(operands)}}}"
        effects.append(code.effect(flag, text, [*operands, scalar], cost))
    return effects
