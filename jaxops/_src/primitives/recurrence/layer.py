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
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._src.core import custom_call
from jaxops._src.primitives.recurrence.user_cell.cell import UserCell

# The numbers here are those of src/recurrence/contract.h.
UNIT_ALIGNMENT = 8


class Cell(enum.IntEnum):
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


class Path(enum.IntEnum):
    AUTO = 0
    CLUSTER = 1
    GRID = 2
    STEP = 3


# For tests: `with forced_path(Path.GRID):` makes the kernels take that path, or fail.
forced_path = jax.make_user_context(default_value=Path.AUTO)


class Clip(NamedTuple):
    low: float
    high: float
    nan: bool


def by_gate(array: Array, axes: int = 2) -> Array:
    """[..., h, g] with g first, and its last `axes` as one: XLA copies to sum over several."""
    return jax.lax.collapse(array.mT, array.ndim - axes)


def has_few_steps(a: Array) -> bool:
    """Whether the weights that multiply `a`, [t, b, ..., size], are larger than their product."""
    spare = a.shape[-1] - a.shape[0] * a.shape[1]
    return isinstance(spare, int) and spare > 0


@dataclasses.dataclass(frozen=True)
class Options:
    cell: Cell | UserCell
    time_major: bool
    reverse: bool  # of direction 0; direction 1 runs the other way
    clip: Clip | None
    precision: Any  # as lax.dot_general holds it, and never None
    path: Path
    padded_units: int = 0  # of the hidden ones that the kernels are given
    may_unroll: bool = True
    # For the weights' gradients, which are sums over sequences:
    is_partitioned: bool = False  # XLA may divide the sequences, so no reshape may hide them

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1

    def is_reversed(self, direction: int) -> bool:
        return self.reverse != (direction == 1)

    def einsum(self, formula: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
        """Sums in float32 or wider, and rounds once to `dtype`: by default that of `b`."""
        dtype = dtype or b.dtype
        a = a.astype(b.dtype)
        if custom_call.is_for_cpu() and b.dtype.itemsize == 2:  # XLA may round its partial sums.
            return self.einsum(formula, a, b.astype(np.float32)).astype(dtype)
        return jnp.einsum(formula, a, b, precision=self.precision, preferred_element_type=dtype)

    def einsum_by_gate(
        self, formula: str, a: Array, b: Array, dtype: DTypeLike | None = None
    ) -> Array:
        """The same with g before h, as in the caller's weights. XLA then cancels the transposition
        that packed them, and transposes the steps instead."""
        of_a, of_b, of_result = (part.endswith("hg") for part in re.split(",|->", formula))
        result = self.einsum(
            formula.replace("hg", "gh"), a.mT if of_a else a, b.mT if of_b else b, dtype
        )
        return result.mT if of_result else result

    def product_with(self, a: Array) -> Callable[..., Array]:
        return self.einsum_by_gate if has_few_steps(a) else self.einsum


# h as [d, b, r] and, for an LSTM, c as [d, b, h]. They are "wide": float32 or wider.
State = tuple[Array, ...]


class Bounds(NamedTuple):
    """Where sequences end and start."""

    lengths: Array | None = None  # [b], int32, from 0 to the time
    resets: Array | None = None  # [t, b]: false at step 0 and in the padding


class Layer(NamedTuple):
    """A primitive's arrays may all have more leading axes, each of the batch's size or of 1.

    A user's cell has no `w_ih` and no `bias`. Its `x` is the gates' inputs, gate after gate, and
    its parameters follow the state, as more of it that no step changes.
    """

    x: Array  # [t, b, f], zero in the padding
    w_ih: Any  # [f, d, h, g]
    w_hh: Array  # [d, r, h, g]
    # [d, h, g], wide. A GRU has a fourth: the candidate's recurrent bias.
    bias: Any
    w_hr: Array | None  # [d, h, r]
    state: State
    bounds: Bounds = Bounds()

    @property
    def wide(self) -> np.dtype:
        return self.state[0].dtype

    @property
    def hidden(self) -> int:
        return self.w_hh.shape[-2]

    def floats(self) -> "Layer":
        """The part that has derivatives."""
        return self._replace(bounds=Bounds())


class Saved(NamedTuple):
    """What a forward pass leaves for the backward pass. See cells.py and padding.py."""

    y: Array  # [t, b, d, r]. A user's cell has its outputs in place of the directions.
    # A user's cell has other values than these two, in other numbers, and they are wide.
    slopes: Any  # [t, b, d, h, g]
    links: Array | None  # [t, b, d, h, 2]
    unprojected: Array | None  # [t, b, d, h]


class SweepGradients(NamedTuple):
    """What the backward loop yields. All are zero in the padding."""

    inputs: Array  # [t, b, d, h, g]: of x's projection
    products: Array  # of h's product with w_hh; the same array, except in a GRU
    outputs: Array | None  # [t, b, d, r]: of the projected h, from y and from later steps
    state: State
