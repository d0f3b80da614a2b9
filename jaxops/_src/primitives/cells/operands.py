"""The operands, options and results of the cells' primitives.

t and b are time and batch, or with `time_major` false, batch and time. Under `vmap` all arrays have
more leading axes, each of the batch's size or of 1.
"""

import dataclasses
import math
from typing import Generic, NamedTuple, TypeVar

from jax import Array

from jaxops._src.primitives.batching import leading_shape
from jaxops._src.primitives.cells.cell import Cell
from jaxops._src.primitives.recurrence.sweep import Bounds, Size, SweepOptions

Leaf = TypeVar("Leaf")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CellOptions(SweepOptions):
    cell: Cell
    # Whether the user's step is under a checkpoint, which changes what JAX makes of a custom rule
    # in a second derivative.
    is_checkpointed: bool = False


class CellOperands(NamedTuple):
    inputs: tuple[Array, ...]  # one for each of the cell's, and at least one
    # [hidden, gates * hidden]. They may be wider than the cell's dtype, for their gradient's sake.
    weights: Array
    parameters: tuple[Array, ...]  # [b, hidden], in the cell's `real`
    state: tuple[Array, ...]  # likewise
    bounds: Bounds = Bounds()

    @property
    def hidden(self) -> int:
        return self.weights.shape[-2]

    @property
    def directions(self) -> int:
        return 1

    @property
    def steps_shape(self) -> tuple[int, ...]:
        return self.inputs[0].shape[-3:-1]

    @property
    def levels(self) -> int:
        """How many leading axes `vmap` has added."""
        return self.weights.ndim - 2

    def size(self, options: CellOptions) -> Size:
        examples = math.prod(leading_shape(self, self.levels))
        return Size(
            time=self.steps_shape[options.time_axis],
            sequences=examples * self.state[0].shape[-2],
            hidden=self.hidden,
            gates=options.cell.gates,
            dtype=options.cell.dtype,
        )


class Results(NamedTuple, Generic[Leaf]):
    """Also stands for their cotangents, where None is a zero."""

    streams: tuple[Leaf, ...]  # [t, b, pieces * hidden]: the messages, and then the outputs
    state: tuple[Leaf, ...]
    # The residuals, [t, b, 1, aligned hidden, count]. Both forms use this one layout.
    slopes: Leaf | None = None
    links: Leaf | None = None


class Gradients(NamedTuple):
    """What a backward loop gives, for the inputs and parameters that move."""

    inputs: list[Array]
    parameters: list[Array]
    state: list[Array]
    weights: Array
