"""Finds the axes along which a loop's examples do not mix.

A dimension is a set of axes that operations tie together. One that nothing mixes can number the
examples. A sum along it is allowed too, as long as only linear work follows: each example then
holds its own share of the value, and the shares are added up after the loop. That is how a weight
which all examples read gets its gradient.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp

from jaxops._src.core.graph import Equation, Value
from jaxops._src.primitives.loop.reading.axis_labels import labels_of
from jaxops._src.primitives.loop.reading.flattening import Link, Repeat
from jaxops._src.primitives.loop.reading.program import Program

# The shares of all results may take this much, or as much as the loop's stacks do.
_SPARE_BYTES = 128 * 2**20
# Those of its outputs are written in every step, so they may take less.
_SPARE_OUTPUT_BYTES = 16 * 2**20
_OUTPUTS_TO_STACKS = 0.25
_TILES = range(4, 257)
_FEWEST_TILES = 8
# The operands that each of these is a sum of. The others must be whole.
TERMS = {
    **dict.fromkeys(["add", "add_any", "sub", "concatenate", "pad"], slice(None)),
    **dict.fromkeys(["neg", "real", "imag", "conj", "div", "reduce_sum", "rev"], slice(1)),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose"], slice(1)),
    **dict.fromkeys(["slice", "dynamic_slice", "convert_element_type"], slice(1)),
    **dict.fromkeys(["scatter-add", "scatter-sub"], slice(0, 3, 2)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
}
_PRODUCTS = ("mul", "dot_general")


@dataclasses.dataclass(eq=False)
class Dimension:
    size: int
    is_mixed: bool = False
    obstacle: Equation | None = None  # to its numbering the examples, if one is known


# How many positions of each dimension one example has. The last dimension varies fastest.
Tiles = dict[Dimension, int]


@dataclasses.dataclass(frozen=True)
class Examples:
    tiles: Tiles
    axes: dict[Value, dict[int, Dimension]]  # of each value that has any of the dimensions
    shared_out: dict[Value, tuple[Dimension, ...]]  # along which a value is a sum of shares
    mixing: Equation | None = None  # what first mixes the axis that looks most like a batch
    # On a mesh: among how many devices a dimension is divided. The examples are then one device's.
    shards: dict[Dimension, int] = dataclasses.field(default_factory=dict)

    @property
    def count(self) -> int:
        return math.prod(map(self.count_along, self.tiles))

    def count_along(self, dimension: Dimension) -> int:
        return dimension.size // self.tiles[dimension] // self.shards.get(dimension, 1)

    @property
    def shard_counts(self) -> tuple[int, ...]:
        return tuple(self.shards.get(dimension, 1) for dimension in self.tiles)

    def among(self, devices: int) -> "Examples":
        """As data parallelism has them: all devices share the first dimension that they divide."""
        divisible = (one for one in self.tiles if self.count_along(one) % devices == 0)
        first = next(divisible, None)
        return dataclasses.replace(self, shards={first: devices}) if first and devices > 1 else self

    def shard_shape_of(self, value: Value) -> tuple[int, ...]:
        counts = {axis: self.shards.get(one, 1) for axis, one in self.axes_of(value).items()}
        return tuple(size // counts.get(axis, 1) for axis, size in enumerate(value.aval.shape))

    def axes_of(self, value: Value) -> dict[int, Dimension]:
        return self.axes.get(value, {})

    def shares_of(self, value: Value) -> tuple[Dimension, ...]:
        return self.shared_out.get(value, ())

    def shape_of(self, value: Value) -> tuple[int, ...]:
        """In one example."""
        tiles = {axis: self.tiles[dimension] for axis, dimension in self.axes_of(value).items()}
        return tuple(tiles.get(axis, size) for axis, size in enumerate(value.aval.shape))


_Axis = tuple[Value, int]


class _Ties:
    """A union-find over the axes of more than one element."""

    def __init__(self) -> None:
        self._parents = dict[_Axis, _Axis]()
        self.mixed = dict[_Axis, Equation | None]()
        self.summed = collections.defaultdict[Equation, list[_Axis]](list)

    def root(self, axis: _Axis) -> _Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents.get(parent, parent)
        return axis

    def add(
        self, labelled: Sequence[tuple[Value, Sequence[Hashable]]], equation: Equation | None = None
    ) -> dict[Hashable, _Axis]:
        """Gives an axis for each label."""
        first = dict[Hashable, _Axis]()
        for value, labels in labelled:
            for axis, (label, size) in enumerate(zip(labels, value.aval.shape, strict=True)):
                if size > 1 and label is None:
                    self.mixed.setdefault((value, axis), equation)
                elif size > 1:
                    other = first.setdefault(label, (value, axis))
                    self._parents[self.root((value, axis))] = self.root(other)
        return first

    def add_equation(self, equation: Equation) -> None:
        labels = labels_of(equation)
        operands = list(zip(equation.operands, labels.operands, strict=True))
        results = [(result, labels.result) for result in equation.results]
        axes = self.add(operands + results, equation)
        self.summed[equation] = [axis for label, axis in axes.items() if label not in labels.result]

    def add_link(self, link: Link) -> None:
        rank = min(value.aval.ndim for value in link)
        self.add([(value, [*[None] * (value.aval.ndim - rank), *range(rank)]) for value in link])


class _Analysis:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.links = list[Link]()
        self.equations = list[Equation]()
        ties = _Ties()
        for equation in program.equations:
            if isinstance(equation, Repeat):
                self.links += equation.links
            else:
                ties.add_equation(equation)
                self.equations.append(equation)
        for link in self.links:
            ties.add_link(link)

        known = dict[_Axis, Dimension]()

        def dimension_of(axis: _Axis) -> Dimension:
            return known.setdefault(ties.root(axis), Dimension(axis[0].aval.shape[axis[1]]))

        self.summed = {key: list(map(dimension_of, axes)) for key, axes in ties.summed.items()}
        for axis, mixing in reversed(ties.mixed.items()):
            dimension_of(axis).is_mixed = True
            dimension_of(axis).obstacle = mixing
        for equation, dimensions in self.summed.items():
            for dimension in dimensions:
                dimension.obstacle = dimension.obstacle or equation
        self.axes = dict[Value, dict[int, Dimension]]()
        for value in program.values:
            long_axes = [axis for axis, size in enumerate(value.aval.shape) if size > 1]
            self.axes[value] = {axis: dimension_of((value, axis)) for axis in long_axes}
            for dimension, count in collections.Counter(self.axes[value].values()).items():
                dimension.is_mixed |= count > 1

    def shared_out_along(self, dimension: Dimension) -> set[Value] | None:
        """The values that are sums of shares, or None if one of them is needed whole."""
        found = {one.results[0] for one in self.equations if dimension in self.summed[one]}
        count = 0
        while count != len(found):
            count = len(found)
            for equation in self.equations:
                if any(is_share := [operand in found for operand in equation.operands]):
                    if not _is_linear(equation, is_share):
                        return None
                    found.update(equation.results)
            found.update(link.target for link in self.links if link.source in found)
        return None if any(dimension in self.axes[value].values() for value in found) else found

    def examples(self, tiles: Tiles, shares: dict[Dimension, set[Value]]) -> Examples:
        shared_out = collections.defaultdict[Value, tuple[Dimension, ...]](tuple)
        for dimension in tiles:
            for value in shares[dimension]:
                shared_out[value] += (dimension,)
        axes = {
            value: {axis: dimension for axis, dimension in found.items() if dimension in tiles}
            for value, found in self.axes.items()
        }
        return Examples(tiles, axes, dict(shared_out))


def _is_linear(equation: Equation, is_share: list[bool]) -> bool:
    if equation.name in _PRODUCTS:
        return sum(is_share) == 1
    if equation.name not in TERMS or sum(is_share[TERMS[equation.name]]) != sum(is_share):
        return False
    operand, result = equation.operands[0].aval.dtype, equation.results[0].aval.dtype
    if equation.name in ("div", "convert_element_type"):
        is_inexact = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in (operand, result))
        return is_inexact and (operand == result or operand.itemsize < result.itemsize)
    return True


def find_examples(program: Program, devices: int = 1) -> Examples:
    """Of the choices that the carries suggest, the one that leaves an example the least work."""
    analysis = _Analysis(program)
    carried = [list(analysis.axes[carry].values()) for carry in program.loop.carries]
    unmixed = {dimension for dimensions in carried for dimension in dimensions}
    found = {one: analysis.shared_out_along(one) for one in unmixed if not one.is_mixed}
    shares = {dimension: values for dimension, values in found.items() if values is not None}

    choices = {tuple(one for one in dimensions if one in shares): None for dimensions in carried}
    tilings = [_finest_tiles(program, one, shares, devices) for one in choices or [()]]
    candidates = [analysis.examples(tiles, shares) for tiles in tilings]
    best = min(candidates, key=lambda examples: _elements(program, examples))
    leading = [dimensions[0] for dimensions in carried if dimensions and not best.tiles]
    return dataclasses.replace(best, mixing=leading[0].obstacle if leading else None).among(devices)


def _finest_tiles(
    program: Program,
    dimensions: Sequence[Dimension],
    shares: dict[Dimension, set[Value]],
    devices: int,
) -> Tiles:
    """An example with several positions of a dimension adds up their shares by itself."""

    def options(dimension: Dimension) -> list[int]:
        if not shares[dimension]:
            return [1]
        on_device = dimension.size // math.gcd(dimension.size, devices)  # No tile straddles two.
        divisors = [tile for tile in _TILES if on_device % tile == 0]
        tiles = [tile for tile in divisors if dimension.size // tile >= _FEWEST_TILES]
        return [1, *tiles, dimension.size]

    tilings = (
        {one: tile for one, tile in zip(dimensions, tiles, strict=True) if tile < one.size}
        for tiles in sorted(itertools.product(*map(options, dimensions)), key=math.prod)
    )
    return next(tiles for tiles in tilings if _is_lean(program, tiles, shares))


def _elements(program: Program, examples: Examples) -> int:
    results = (value for one in program.equations for value in one.results if value.producer)
    return sum(math.prod(examples.shape_of(value)) for value in (*results, *program.loop.carries))


def _is_lean(program: Program, tiles: Tiles, shares: dict[Dimension, set[Value]]) -> bool:
    def bytes_of(value: Value) -> int:
        return value.aval.size * max(value.aval.dtype.itemsize, 4)

    def added_by(value: Value) -> int:
        count = math.prod(one.size // tile for one, tile in tiles.items() if value in shares[one])
        return bytes_of(value) * count if count > 1 else 0

    loop = program.loop
    stacks = sum(map(bytes_of, loop.operands[loop.carry_count : len(loop.body.arguments)]))
    of_outputs = sum(map(added_by, loop.results[loop.carry_count :]))
    is_quick = of_outputs <= max(_SPARE_OUTPUT_BYTES, _OUTPUTS_TO_STACKS * stacks)
    return is_quick and sum(map(added_by, loop.results)) <= max(_SPARE_BYTES, stacks)
