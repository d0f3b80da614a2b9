"""The operands and options of the recurrence primitives.

Shapes are written with these letters, which the einsums use too:

    t, b  time and batch, or with `time_major` false, batch and time
    d     directions          f  input features
    h     hidden units        g  gates
    r     what recurs: h, or with a projection its size

A unit's gates lie side by side, so that a thread moves them as one vector.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops._src.primitives.batching import leading_shape
from jaxops._src.primitives.recurrence.sweep import Bounds, Size, SweepOptions


class Cell(enum.IntEnum):
    """The numbers are those of src/recurrence/contract.h."""

    LSTM = 0
    GRU = 1
    TANH = 2
    RELU = 3

    @property
    def gates(self) -> int:
        return {Cell.LSTM: 4, Cell.GRU: 3}.get(self, 1)

    @property
    def states(self) -> int:
        return 2 if self is Cell.LSTM else 1

    @property
    def saved(self) -> tuple[int, int]:
        """How many slopes and links a unit has."""
        return self.gates, 2 * (self.gates > 1)


class Clip(NamedTuple):
    low: float
    high: float
    nan: bool


def by_gate(array: Array, axes: int = 2) -> Array:
    """[..., h, g] with g first, and its last `axes` as one: XLA copies to sum over several."""
    return jax.lax.collapse(array.mT, array.ndim - axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SweepOptions):
    cell: Cell
    clip: Clip | None = None


# h as [d, b, r] and, for an LSTM, c as [d, b, h]. They are "wide": float32 or wider.
State = tuple[Array, ...]


class Layer(NamedTuple):
    """A primitive's arrays may all have more leading axes, each of the batch's size or of 1.

    Without `w_ih`, there is one direction and `x` is already projected, gate after gate.
    """

    x: Array  # [t, b, f], zero in the padding
    w_ih: Array | None  # [f, d, h, g]
    w_hh: Array  # [d, r, h, g]
    # [d, h, g], wide. A GRU has a fourth: the candidate's recurrent bias.
    bias: Array
    w_hr: Array | None  # [d, h, r]
    state: State
    bounds: Bounds = Bounds()

    @property
    def wide(self) -> np.dtype:
        return self.state[0].dtype

    @property
    def hidden(self) -> int:
        return self.w_hh.shape[-2]

    @property
    def directions(self) -> int:
        return self.w_hh.shape[-4]

    @property
    def steps_shape(self) -> tuple[int, ...]:
        return self.x.shape[-3:-1]

    def size(self, options: SweepOptions) -> Size:
        examples = math.prod(leading_shape(self, self.x.ndim - 3))
        return Size(
            time=self.steps_shape[options.time_axis],
            sequences=examples * self.state[0].shape[-2],
            hidden=self.hidden,
            gates=self.w_hh.shape[-1],
            dtype=self.x.dtype,
            directions=self.directions,
        )

    def floats(self) -> "Layer":
        """The part that has derivatives."""
        return self._replace(bounds=Bounds())


class Saved(NamedTuple):
    """What a forward pass leaves for the backward pass. See cells.py and padding.py."""

    y: Array  # [t, b, d, r]
    slopes: Array | None  # [t, b, d, h, g]
    links: Array | None  # [t, b, d, h, 2]
    unprojected: Array | None  # [t, b, d, h]


class SweepGradients(NamedTuple):
    """What the backward loop yields. All are zero in the padding."""

    inputs: Array  # [t, b, d, h, g]: of x's projection
    products: Array  # of h's product with w_hh; the same array, except in a GRU
    outputs: Array | None  # [t, b, d, r]: of the projected h, from y and from later steps
    state: State
