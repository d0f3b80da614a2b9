"""The operands of the row primitives.

An array of rows is `[*batch, *rows, heads, width]`, with an axis of `rows` for each coordinate of
its side. Every operand of a call has the same number of batch axes, each of the call's size or 1.
An input of size 1 is shared along that axis; an output of size 1 is summed along it.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
from jax import Array


class Addressing(enum.IntEnum):
    """How entries name rows. The first four are those of src/rows/contract.h."""

    POSITION = 0  # entry e has row e
    INDICES = 1  # [*batch, entries] for each coordinate; an entry out of range is absent
    SORTED_INDICES = 2
    # Entries past the last row are absent. So are all, if these are marked as invalid:
    OFFSETS = 3  # [*batch, rows + 1], from 0 and non-decreasing; invalid if the last is negative
    COUNTS = 4  # [*batch, rows]; invalid if one is negative


class Operation(enum.IntEnum):
    """As in src/rows/contract.h."""

    SUM = 0
    ADD_TO = 1
    OVERWRITE = 2
    MAX = 3
    MIN = 4


class Route(enum.Enum):
    """How a GPU adds up the entries that have the same id. Only a sort repeats bit for bit."""

    SORT = enum.auto()
    ATOMICS = enum.auto()
    CHECKED = enum.auto()  # as sorted ids if they turn out to be so, and else with atomics


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """How entries meet one array. Transposition swaps the sides, with all that they carry."""

    addressing: Addressing = dataclasses.field(default=Addressing.POSITION, metadata=_STATIC)
    index: tuple[Array, ...] = ()
    # Negative coordinates count from the end.
    wrap: bool = dataclasses.field(default=False, metadata=_STATIC)
    # An id that is absent without being out of range.
    skip: int | None = dataclasses.field(default=None, metadata=_STATIC)
    # For offsets that are evenly spaced: the entries of each row.
    run: int | None = dataclasses.field(default=None, metadata=_STATIC)
    # These two have no batch axis that the side's array lacks.
    divisors: Array | None = None  # [*batch, rows], in the accumulation dtype
    winners: Array | None = None  # like the array: the one entry that each element admits
    # What is known of one coordinate's stable order, so that no kernel need sort it. Ids that are
    # sorted have no `order`.
    order: Array | None = None  # [*batch, entries]: the entry at each place
    starts: Array | None = None  # [*batch, rows + 1]: each row's first place
    # As in XLA's promise_in_bounds: a read takes the nearest row, and a write is absent.
    clamps: bool = dataclasses.field(default=False, metadata=_STATIC)
    route: Route = dataclasses.field(default=Route.SORT, metadata=_STATIC)  # of sums into this side

    @property
    def has_ids(self) -> bool:
        return self.addressing in (Addressing.INDICES, Addressing.SORTED_INDICES)

    @property
    def row_axes(self) -> int:
        return max(len(self.index), 1)

    @property
    def is_grouped(self) -> bool:
        return self.order is not None or self.starts is not None

    def ungrouped(self) -> "Side":
        return dataclasses.replace(self, order=None, starts=None)

    def reading(self, array: Array) -> "Side":
        """The side as it reads `array`."""
        if not self.clamps:
            return self
        pairs = zip(self.index, array.shape[-2 - self.row_axes : -2], strict=True)
        index = tuple(ids.clip(-size if self.wrap else 0, size - 1) for ids, size in pairs)
        return dataclasses.replace(self, index=index, clamps=False)

    def with_index(self, *index: Array) -> "Side":
        return dataclasses.replace(self, index=index)


BY_POSITION = Side()


class Entries(NamedTuple):
    source: Side
    target: Side
    # [*batch, entries, heads], in the accumulation dtype. Heads of one element take any float.
    weights: Array | None = None
    keep: Array | None = None  # [*batch, entries]: false makes an entry absent

    def transposed(self) -> "Entries":
        return self._replace(source=self.target, target=self.source)

    def reading(self, x: Array) -> "Entries":
        """As they lead from the rows of `x` to those of a result."""
        target = dataclasses.replace(self.target, clamps=False)
        return self._replace(source=self.source.reading(x), target=target)


class MapOperands(NamedTuple):
    x: Array
    entries: Entries
    base: Array | None = None
    fill: Array | None = None  # [*batch]: the value of a target without entries; by default 0


class DotOperands(NamedTuple):
    x: Array
    y: Array
    entries: Entries
