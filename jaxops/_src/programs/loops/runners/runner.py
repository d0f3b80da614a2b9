"""What runs one part of a loop, for all steps at once."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.graph import Value
from jaxops._src.programs.loops.hoisting import Arrays
from jaxops._src.programs.loops.splitting import Part


class Steps(NamedTuple):
    """What is known of a run of steps."""

    time: int
    constants: Arrays  # A float may be wider than its type.
    stacks: Arrays  # [time, *shape] each

    def constant(self, value: Value) -> Array:
        return jnp.asarray(self.constants.get(value, value.constant))

    def rows(self, value: Value) -> Array:
        """Its stack, or one row for a constant."""
        return self.stacks[value] if value in self.stacks else self.constant(value)[None]

    def stack(self, value: Value) -> Array:
        return jnp.broadcast_to(self.rows(value), (self.time, *value.aval.shape))


class PartBytes(NamedTuple):
    """The temporary memory of each step that runs at once."""

    inputs: int
    outputs: int
    backward: int  # in its own backward pass, besides what was saved


class Speed(Protocol):
    @property
    def trains_faster_without_kernel(self) -> bool:
        """Whether the XLA form gains under a gradient."""

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        """Whether a kernel is the quickest way to run so many copies of the loop."""


class Runner(abc.ABC):
    description: str

    def __init__(self, part: Part) -> None:
        self.part = part

    @property
    def needs(self) -> list[Value]:
        """The values whose stacks it reads."""
        return [value for value in self.part.operands if value in self.part.varying]

    @property
    def gives(self) -> list[Value]:
        """The values whose stacks it makes. All that the part emits follows from them."""
        return self.part.emitted

    @property
    def step_bytes(self) -> PartBytes:
        inputs = bytes_of(set(self.needs) - set(self.part.loop.slices))
        outputs = bytes_of(self.gives)
        return PartBytes(inputs, outputs, backward=inputs + outputs)

    def carried(self, carry: Array) -> Array:
        """In the dtype in which it goes from one chunk of steps to the next."""
        return carry

    @abc.abstractmethod
    def run(self, steps: Steps, carries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The last carries, and the stacks that it gives."""


def bytes_of(values: Iterable[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in values)
