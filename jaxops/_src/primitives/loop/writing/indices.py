"""Positions in an array, as the threads of a team hold them.

Most are known while the kernel is written: one number for all threads, or one for each. Then it is
known, too, which thread holds the element, and whether a position lies inside a pad.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jaxops._src.primitives.loop.writing.scalars import FREE, Code, Scalar

Index: TypeAlias = "int | ByLane | Dynamic"
Position: TypeAlias = tuple[Index, ...]


class ByLane:
    """A number for each thread. Make one with `by_lane`."""

    __slots__ = ("_bytes", "numbers")

    def __init__(self, numbers: np.ndarray) -> None:
        self.numbers = numbers
        self._bytes = numbers.tobytes()

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByLane) and self._bytes == other._bytes

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Dynamic):
            return other + self
        return by_lane(self.numbers + numbers_of(other))

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return by_lane(self.numbers * factor)

    def __floordiv__(self, divisor: int) -> Index:
        return by_lane(self.numbers // divisor)

    def __mod__(self, divisor: int) -> Index:
        return by_lane(self.numbers % divisor)


@dataclasses.dataclass(frozen=True)
class Dynamic:
    """`scalar + offset`, where the scalar is known only while the kernel runs."""

    code: Code
    scalar: Scalar
    offset: "int | ByLane" = 0

    def __add__(self, other: Index) -> "Dynamic":
        if not isinstance(other, Dynamic):
            return Dynamic(self.code, self.scalar, static(self.offset + other))
        scalar = self.code.make("{0} + {1}", (self.scalar, other.scalar), "int32_t")
        return Dynamic(self.code, scalar, static(self.offset + other.offset))

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        scalar = self.code.make(f"{{0}} * {factor}", [self.scalar], "int32_t")
        return Dynamic(self.code, scalar, static(self.offset * factor))

    def __floordiv__(self, divisor: int) -> Index:
        return self if divisor == 1 else self._applied(f"uint32_t({{0}}) / {divisor}")

    def __mod__(self, divisor: int) -> Index:
        return 0 if divisor == 1 else self._applied(f"uint32_t({{0}}) % {divisor}")

    def _applied(self, text: str) -> "Dynamic":
        return Dynamic(self.code, self.code.make(text, [as_scalar(self.code, self)], "int32_t"))


def static(index: Index) -> int | ByLane:
    assert not isinstance(index, Dynamic)
    return index


def by_lane(numbers: np.ndarray) -> int | ByLane:
    is_uniform = (numbers == numbers[0]).all()
    return int(numbers[0]) if is_uniform else ByLane(numbers.astype(np.int64))


def numbers_of(index: int | ByLane) -> int | np.ndarray:
    return index.numbers if isinstance(index, ByLane) else index


def lanes(code: Code) -> int | ByLane:
    return by_lane(np.arange(code.team_size))


def split_off_constant(code: Code, index: Index) -> tuple[Scalar, int]:
    """Indices that differ by a constant share a register, and the constant goes in the address."""
    if isinstance(index, int):
        return code.integer(0), index
    if isinstance(index, Dynamic):
        if isinstance(index.offset, int):
            return index.scalar, index.offset
        scalar, constant = split_off_constant(code, index.offset)
        return code.make("{0} + {1}", (index.scalar, scalar), "int32_t"), constant
    least = int(index.numbers.min())
    # The factor shows the compiler how the address is aligned, so that it can join reads.
    factor = int(np.gcd.reduce(index.numbers - least))
    scalar = code.table(tuple(((index.numbers - least) // factor).tolist()))
    return scalar if factor == 1 else code.make(f"{{0}} * {factor}", [scalar], "int32_t"), least


def as_scalar(code: Code, index: Index) -> Scalar:
    if isinstance(index, int):
        return code.integer(index)
    scalar, constant = split_off_constant(code, index)
    return code.make(f"{{0}} + {constant}", [scalar], "int32_t") if constant else scalar


def flags(code: Code, is_set: np.ndarray | np.bool_ | bool) -> Scalar:
    """From one for each thread."""
    each = np.atleast_1d(is_set)
    if each.all() or not each.any():
        return code.flag(bool(each[0]))
    return code.make("{0} != 0", [code.table(tuple(each.astype(int).tolist()))], "bool", FREE)


def is_within(code: Code, index: Index, size: int) -> Scalar:
    if isinstance(index, Dynamic):
        return code.make(f"uint32_t({{0}}) < {size}", [as_scalar(code, index)], "bool")
    numbers = numbers_of(index)
    return flags(code, (numbers >= 0) & (numbers < size))


def clamped(index: Index, size: int) -> Index:
    if size == 1:
        return 0
    if isinstance(index, Dynamic):
        return user_index(index.code, as_scalar(index.code, index), size - 1)
    if isinstance(index, int):
        return min(max(index, 0), size - 1)
    return by_lane(index.numbers.clip(0, size - 1))


def user_index(code: Code, scalar: Scalar, most: int) -> Index:
    """Clamped to 0 to `most`, so that no read leaves its array."""
    if most == 0 or scalar.number is not None:
        return min(max(scalar.number or 0, 0), most)
    return Dynamic(code, code.make(f"f.ClampIndex({{0}}, {most})", [scalar], "int32_t"))


def is_user_index(code: Code, scalar: Scalar, most: int) -> Scalar:
    if scalar.number is not None:
        return code.flag(0 <= scalar.number <= most)
    return code.make(f"f.IsUpTo({{0}}, {most})", [scalar], "bool")


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def offset_of(position: Sequence[Index], strides: Sequence[int]) -> Index:
    offset: Index = 0
    for index, stride in zip(position, strides, strict=True):
        offset += index * stride
    return offset


def position_of(element: Index, shape: Sequence[int]) -> Position:
    position = list[Index]()
    size_so_far = 1
    for size, stride in zip(shape, strides_of(shape), strict=True):
        # The first long axis needs no remainder, since the element lies in the array.
        index = 0 if size == 1 else element // stride
        position.append(index if size_so_far == 1 or size == 1 else index % size)
        size_so_far *= size
    return tuple(position)
