"""The scalar statements of one thread, as a graph in which equal statements are one.

A statement knows how deep in the loops its inputs change. It is printed at that depth, so whatever
a step does not change, such as a weight, is computed once and stays in a register.
"""

import dataclasses
import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

# NVRTC takes about a second for every 3,000.
MOST_STATEMENTS = 16_000


class TooLargeError(Exception):
    """An example does not fit a team of this size."""


class Cost(NamedTuple):
    instructions: int
    cycles: int  # until the result can be read
    passes: int = 0  # through the unit that all accesses to memory and all shuffles share


FREE = Cost(0, 0)
SIMPLE = Cost(1, 4)
EXCHANGE = Cost(1, 26, 1)  # a shuffle, or a read of shared memory


class Kind(enum.Enum):
    VALUE = enum.auto()
    LITERAL = enum.auto()  # printed in place
    SYMBOL = enum.auto()  # a loop's carry or counter
    FETCH = enum.auto()  # a read of a stack, which can be made some steps ahead
    EFFECT = enum.auto()
    BUFFER = enum.auto()  # an array in shared memory. Its operands write it.
    LOOP = enum.auto()
    LAST = enum.auto()  # a carry after its loop


@dataclasses.dataclass(eq=False, slots=True)
class Scalar:
    kind: Kind
    text: str  # C++, on the operands {0}, {1} and so on
    operands: tuple["Scalar", ...]
    type: str
    depth: int
    cost: Cost = FREE
    number: int | None = None  # of a literal integer or flag
    length: int = 0  # of a buffer
    body: "Body | None" = None  # of a loop
    carry: "Scalar | None" = None  # that a last carry is the value of


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    depth: int
    carries: Sequence[Scalar]
    first: Sequence[Scalar]
    next: Sequence[Scalar]
    effects: Sequence[Scalar]
    time: Scalar
    steps: int | None  # Without, it runs while its first carry is true.
    is_reversed: bool


def in_order(roots: Iterable[Scalar], done: set[Scalar]) -> Iterator[Scalar]:
    """What `roots` need and `done` lacks, each after its operands. It adds them to `done`."""
    stack = list(roots)[::-1]
    while stack:
        if (last := stack[-1]) in done:
            stack.pop()
        elif missing := [operand for operand in last.operands if operand not in done]:
            stack += reversed(missing)
        else:
            done.add(last)
            yield stack.pop()


def divided(body: Body) -> tuple[list[Scalar], list[Scalar]]:
    """The statements of its step, and those from outside that the step reads."""
    roots = [*body.next, *body.effects]
    inside = [scalar for scalar in in_order(roots, set()) if scalar.depth == body.depth]
    read = [*roots, *(operand for scalar in inside for operand in scalar.operands)]
    return inside, [scalar for scalar in dict.fromkeys(read) if scalar.depth < body.depth]


class Code:
    """Makes the statements of a kernel whose teams have `team_size` threads."""

    def __init__(self, team_size: int) -> None:
        self.team_size = team_size
        self.tables = dict[tuple[int, ...], str]()  # with an entry for each thread of a team
        self._known = dict[Hashable, Scalar]()

    def make(
        self,
        text: str,
        operands: Sequence[Scalar],
        type_name: str,
        cost: Cost = SIMPLE,
        kind: Kind = Kind.VALUE,
    ) -> Scalar:
        key = text, type_name, *operands
        if (scalar := self._known.get(key)) is None:
            if len(self._known) >= MOST_STATEMENTS:
                raise TooLargeError
            depth = max((operand.depth for operand in operands), default=0)
            scalar = Scalar(kind, text, tuple(operands), type_name, depth, cost)
            self._known[key] = scalar
        return scalar

    def literal(self, text: str, type_name: str) -> Scalar:
        return self.make(text, (), type_name, FREE, Kind.LITERAL)

    def integer(self, number: int, type_name: str = "int32_t") -> Scalar:
        digits = str(number) if abs(number) < 2**31 else f"{number % 2**64}ull"
        scalar = self.literal(f"{type_name}({digits})", type_name)
        scalar.number = number
        return scalar

    def flag(self, is_set: bool) -> Scalar:
        return self.integer(int(is_set), "bool")

    def table(self, entries: tuple[int, ...]) -> Scalar:
        """The entry of this thread."""
        if entries == tuple(range(self.team_size)):
            return self.literal("lane", "int32_t")
        name = self.tables.setdefault(entries, f"kTable{len(self.tables)}")
        return self.make(f"{name}[lane]", (), "int32_t")

    def select(self, flag: Scalar, if_set: Scalar, if_clear: Scalar) -> Scalar:
        if flag.number is not None or if_set is if_clear:
            return if_set if flag.number else if_clear
        return self.make("{0} ? {1} : {2}", (flag, if_set, if_clear), if_set.type)

    def all_of(self, flags: Iterable[Scalar]) -> Scalar:
        result = self.flag(True)
        for flag in flags:
            if result.number == 1 or flag.number == 0:
                result = flag
            elif result.number != 0 and flag.number != 1:
                result = self.make("{0} & {1}", (result, flag), "bool")
        return result

    def effect(
        self, is_writer: Scalar, text: str, operands: Sequence[Scalar], cost: Cost
    ) -> Scalar:
        if is_writer.number != 1:
            text = f"if ({{{len(operands)}}}) {text}"
            operands = [*operands, is_writer]
        return self.make(text, operands, "void", cost, Kind.EFFECT)


def symbol(type_name: str, depth: int) -> Scalar:
    return Scalar(Kind.SYMBOL, "", (), type_name, depth)


def loop_of(body: Body) -> tuple[Scalar, list[Scalar]]:
    """The loop, and its last carries."""
    operands = (*body.first, *divided(body)[1])
    depth = max((operand.depth for operand in operands), default=0)
    loop = Scalar(Kind.LOOP, "", operands, "void", depth, body=body)
    last = [Scalar(Kind.LAST, "", (loop,), one.type, depth, carry=one) for one in body.carries]
    return loop, last
