"""What the writers of all operations share."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jaxops._src.core.graph import Equation, Value
from jaxops._src.primitives.loop.reading.examples import Dimension, Examples
from jaxops._src.primitives.loop.writing import indices, numbers
from jaxops._src.primitives.loop.writing.arrays import Array
from jaxops._src.primitives.loop.writing.indices import Dynamic, Index, Position
from jaxops._src.primitives.loop.writing.scalars import Code, Scalar


@dataclasses.dataclass(frozen=True)
class Context:
    code: Code
    examples: Examples
    # On a mesh: where this device's part of a dimension starts.
    starts: dict[Dimension, Index] = dataclasses.field(default_factory=dict)

    def coordinate(self, dimension: Dimension) -> Index:
        """Of this team's example."""
        example = Dynamic(self.code, self.code.literal("example", "int32_t"))
        return self.coordinates(example)[dimension]

    def coordinates(self, example: Index) -> dict[Dimension, Index]:
        counts = list(map(self.examples.count_along, self.examples.tiles))
        return dict(zip(self.examples.tiles, indices.position_of(example, counts), strict=True))

    def in_shard(self, dimension: Dimension, index: Index) -> Index:
        """An index of this example's part of a dimension, as one of this device's part."""
        return self.coordinate(dimension) * self.examples.tiles[dimension] + index

    def in_whole(self, dimension: Dimension, index: Index) -> Index:
        return self.in_shard(dimension, index) + self.starts.get(dimension, 0)

    def is_first_along(self, dimensions: Iterable[Dimension]) -> Scalar:
        coordinates = map(self.coordinate, dimensions)
        return self.code.all_of(indices.is_within(self.code, index, 1) for index in coordinates)

    def result(
        self,
        equation: Equation,
        element: Callable[[Position], Scalar],
        sources: Sequence[Array] = (),
        work: int = 0,
    ) -> Array:
        return Array(self.examples.shape_of(equation.results[0]), element, sources, work)

    def rounded(self, scalar: Scalar, value: Value) -> Scalar:
        """To the value's dtype. A share of a sum stays wide."""
        if self.examples.shares_of(value):
            return scalar
        return numbers.rounded(self.code, scalar, value.aval.dtype)

    def as_share(self, array: Array, term: Value, total: Value) -> Array:
        """A term that all examples have whole goes into the first one's share of the total."""
        examples = self.examples
        differing = (*examples.shares_of(term), *examples.axes_of(term).values())
        whole = [one for one in examples.shares_of(total) if one not in differing]
        if not whole:
            return array
        starts = (self.starts[one] for one in whole if one in self.starts)
        on_first_device = (indices.is_within(self.code, start, 1) for start in starts)
        is_first = self.code.all_of([self.is_first_along(whole), *on_first_device])
        zero = numbers.literal(self.code, 0, term.aval.dtype)
        return Array(
            array.shape, lambda at: self.code.select(is_first, array.at(at), zero), [array]
        )


# (context, equation, its operands) -> its one result
Writer = Callable[[Context, Equation, Sequence[Array]], Array]
