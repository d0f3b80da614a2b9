"""One example's arrays, as functions from a position to a scalar.

Most are never held: each reader computes the elements that it needs. A held array is dealt to the
threads' registers, and goes through shared memory only for a thread that needs another's element.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._src.primitives.loop.writing import indices
from jaxops._src.primitives.loop.writing.indices import ByLane, Dynamic, Index, Position
from jaxops._src.primitives.loop.writing.scalars import (
    EXCHANGE,
    MOST_STATEMENTS,
    Code,
    Cost,
    Kind,
    Scalar,
    TooLargeError,
)

Shape = tuple[int, ...]
# For each register, the element that each thread has in it.
Layout = Sequence[int | ByLane]

# Every thread has all of so short an array, and computes it for itself.
_MOST_REPLICATED = 4
# From more elements than this, an index picks through memory and not by comparisons.
_MOST_COMPARED = 8
# Reading an element recurses through so many arrays at most.
_LONGEST_CHAIN = 48


class Array:
    """`work` counts the instructions of one element, back to the held arrays."""

    def __init__(
        self,
        shape: Shape,
        element: Callable[[Position], Scalar],
        sources: Sequence["Array"] = (),
        work: int = 0,
    ) -> None:
        self.shape = shape
        self.at = functools.cache(element)
        self.work: int = min(work + sum(source.work for source in sources), MOST_STATEMENTS)
        self.chain: int = 1 + max((source.chain for source in sources), default=0)
        self.is_constant: bool = all(source.is_constant for source in sources)
        self.held: Held | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def element(self, number: Index) -> Scalar:
        return self.at(indices.position_of(number, self.shape))


def sharers(size: int, team_size: int) -> int:
    """How many neighbouring threads hold the same elements of an array."""
    if size <= _MOST_REPLICATED:
        return team_size
    return 1 << max(team_size // size, 1).bit_length() - 1


def layout_of(size: int, team_size: int) -> Layout:
    """Each thread has a run of elements. Threads past the end repeat the last element."""
    count = size if size <= _MOST_REPLICATED else -(-size // team_size)
    if count > MOST_STATEMENTS:
        raise TooLargeError
    if count == size:
        return range(size)
    first = np.arange(team_size) // sharers(size, team_size) * count
    return [indices.by_lane(np.minimum(first + i, size - 1)) for i in range(count)]


def writers(code: Code, layout: Layout) -> list[Scalar]:
    """For each register, the threads that are the first to have their element."""
    table = _table(code, layout).T  # [thread, register]
    is_first = np.zeros(table.size, bool)
    is_first[np.unique(table, return_index=True)[1]] = True
    return [indices.flags(code, column) for column in is_first.reshape(table.shape).T]


def _table(code: Code, layout: Layout) -> np.ndarray:
    rows = [np.broadcast_to(indices.numbers_of(index), code.team_size) for index in layout]
    return np.stack(rows)


class Held(Array):
    def __init__(
        self, code: Code, shape: Shape, layout: Layout, registers: Sequence[Scalar]
    ) -> None:
        strides = indices.strides_of(shape)
        super().__init__(shape, lambda position: self._read(indices.offset_of(position, strides)))
        self.is_constant = not any(register.depth for register in registers)
        self.held = self
        self.registers = registers
        self._code = code
        self._layout = layout
        self._register_of: dict[Index, Scalar] = dict(zip(layout, registers, strict=True))
        self._is_replicated = all(isinstance(index, int) for index in layout)

    @functools.cached_property
    def for_many_reads(self) -> Array:
        """One read of shared memory brings four elements, and a shuffle only one."""
        strides = indices.strides_of(self.shape)

        def element(position: Position) -> Scalar:
            return self._read(indices.offset_of(position, strides), may_shuffle=False)

        return Array(self.shape, element, [self])

    def _read(self, number: Index, *, may_shuffle: bool = True) -> Scalar:
        code = self._code
        if number in self._register_of:
            return self._register_of[number]
        if self._is_replicated and self.size <= _MOST_COMPARED:
            picked = self.registers[0]
            for other, register in enumerate(self.registers[1:], 1):
                picked = code.select(indices.is_within(code, number + -other, 1), register, picked)
            return picked
        is_in_warp = may_shuffle and code.team_size <= 32
        if is_in_warp and not isinstance(number, Dynamic) and (found := self._shuffled(number)):
            return found
        scalar, constant = indices.split_off_constant(code, number)
        text = f"{{0}}[{{1}} + {constant}]"
        return code.make(text, (self._buffer, scalar), self._buffer.type, EXCHANGE)

    def _shuffled(self, number: int | ByLane) -> Scalar | None:
        """None unless all the elements lie in the same register."""
        code = self._code
        wanted = np.broadcast_to(indices.numbers_of(number), code.team_size)
        is_there = self._elements[:, None, :] == wanted[:, None]  # [register, reader, holder]
        for place in np.flatnonzero(is_there.any(2).all(1))[:1].tolist():
            source = indices.as_scalar(code, indices.by_lane(is_there[place].argmax(1)))
            register = self.registers[place]
            return code.make("Lanes::From({0}, {1})", (register, source), register.type, EXCHANGE)
        return None

    @functools.cached_property
    def _elements(self) -> np.ndarray:
        return _table(self._code, self._layout)

    @functools.cached_property
    def _buffer(self) -> Scalar:
        """Its operands are, for each register, who writes it, where, and the register."""
        code = self._code
        places = [indices.as_scalar(code, index) for index in self._layout]
        triples = zip(writers(code, self._layout), places, self.registers, strict=True)
        operands = tuple(scalar for triple in triples for scalar in triple)
        depth = max(register.depth for register in self.registers)
        cost = Cost(len(places), EXCHANGE.cycles, len(places))
        return Scalar(
            Kind.BUFFER, "", operands, self.registers[0].type, depth, cost, length=self.size
        )


def hold(code: Code, array: Array) -> Held:
    if array.held is None:
        layout = layout_of(array.size, code.team_size)
        array.held = Held(code, array.shape, layout, [array.element(index) for index in layout])
    return array.held


def hold_if_costlier(code: Code, array: Array, most_work: int) -> Array:
    """For a reader that would compute elements again. A constant is computed only once anyway."""
    if code.team_size == 1 or array.is_constant or array.work <= most_work:
        return array
    return hold(code, array)


def shortened(code: Code, array: Array) -> Array:
    return array if array.chain < _LONGEST_CHAIN else hold(code, array)
