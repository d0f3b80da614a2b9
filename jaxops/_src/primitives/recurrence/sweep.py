"""What a loop over time is told, whether its cell is built in or a user's.

The letters in shapes and einsums are those of layer.py.
"""

import dataclasses
import enum
import re
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._src.core import custom_call

# The numbers here are those of src/recurrence/contract.h.
UNIT_ALIGNMENT = 8

# As lax.dot_general holds it.
Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset


class Path(enum.IntEnum):
    AUTO = 0
    CLUSTER = 1
    GRID = 2
    STEP = 3


# For tests: `with forced_path(Path.GRID):` makes the kernels take that path, or fail.
forced_path = jax.make_user_context(default_value=Path.AUTO)


class Bounds(NamedTuple):
    """Where sequences end and start."""

    lengths: Array | None = None  # [b], int32, from 0 to the time
    resets: Array | None = None  # [t, b]: false at step 0 and in the padding


class Sequences(Protocol):
    """The operands of a loop, as far as they say which steps it takes."""

    @property
    def bounds(self) -> Bounds: ...

    @property
    def directions(self) -> int: ...

    @property
    def steps_shape(self) -> tuple[int, ...]:
        """[t, b]"""


class Size(NamedTuple):
    """What a loop's time depends on."""

    time: int
    sequences: int  # of all examples under `vmap`
    hidden: int
    gates: int
    dtype: np.dtype
    directions: int = 1


def has_few_steps(a: Array) -> bool:
    """Whether the weights that multiply `a`, [t, b, ..., size], are larger than their product."""
    spare = a.shape[-1] - a.shape[0] * a.shape[1]
    return isinstance(spare, int) and spare > 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions:
    time_major: bool
    reverse: bool  # of direction 0; direction 1 runs the other way
    precision: Precision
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
