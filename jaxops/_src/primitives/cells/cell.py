"""A cell as the kernels run it: what one unit of one sequence computes in one step."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.codegen.expression import Expression, UntranslatableError

# As in src/recurrence/contract.h:
MOST_GATES = 8
MOST_STREAMS = 16
# These must all fit in a thread's registers, beside its weights.
MOST_STATES = 8
MOST_PARAMETERS = 16
MOST_STREAMED = 24  # pieces, of all inputs and outputs
FLAG_DTYPE = np.dtype(jnp.bfloat16)  # A kernel reads only floats.


class Stream(NamedTuple):
    """An array with a row for each step: [t, b, pieces * hidden], or by sequence [t, b, 1]."""

    dtype: np.dtype
    pieces: tuple[Expression, ...]
    is_by_sequence: bool = False


def pieces_of(streams: Iterable[Stream]) -> tuple[Expression, ...]:
    return tuple(piece for stream in streams for piece in stream.pieces)


class LaterStage(NamedTuple):
    """A product in the middle of a step, as of `r * h` in a GRU whose reset gate comes first."""

    message: Expression  # It may read the products of the stages before it.
    first_gate: int  # Its own go from here to the next stage's.


@dataclasses.dataclass(frozen=True, repr=False)
class Cell:
    """`products` are the gates of `states[0] @ weights`, so the first state is the message.

    `next` and `outputs` are expressions of the other fields, which are symbols of one wide dtype.
    The primitives take a cell without `later_stages`, which stages.py makes of any other.
    """

    dtype: np.dtype  # to which the message and the weights are rounded
    states: tuple[Expression, ...]
    products: tuple[Expression, ...]
    parameters: tuple[Expression, ...]  # the same in every step
    inputs: tuple[Stream, ...]
    next: tuple[Expression, ...]
    outputs: tuple[Stream, ...] = ()
    later_stages: tuple[LaterStage, ...] = ()

    def __post_init__(self) -> None:
        streams = [*self.inputs, *self.streams_out]
        for count, most, what in [
            (self.gates, MOST_GATES, "gates"),
            (len(self.states), MOST_STATES, "states"),
            (len(self.parameters), MOST_PARAMETERS, "closed-over values for a unit"),
            (len(streams), MOST_STREAMS, "arrays of inputs and outputs"),
            (len(pieces_of(streams)), MOST_STREAMED, "inputs and outputs for a unit"),
        ]:
            if count > most:
                raise UntranslatableError(f"more than {most} {what}")

    def __repr__(self) -> str:
        return f"Cell(gates={self.gates}, states={len(self.states)})"

    @property
    def gates(self) -> int:
        return len(self.products)

    @property
    def stage_count(self) -> int:
        return 1 + len(self.later_stages)

    @property
    def products_by_stage(self) -> list[tuple[Expression, ...]]:
        bounds = [0, *(stage.first_gate for stage in self.later_stages), self.gates]
        return [self.products[start:end] for start, end in itertools.pairwise(bounds)]

    @property
    def real(self) -> np.dtype:
        return self.states[0].dtype

    @property
    def streams_out(self) -> tuple[Stream, ...]:
        """The messages, which every kernel writes, and then the outputs."""
        return Stream(self.dtype, self.next[:1]), *self.outputs

    @property
    def results(self) -> tuple[Expression, ...]:
        return *self.next, *pieces_of(self.streams_out)
