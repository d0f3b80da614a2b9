"""Runs a scan and its neighbours in chunks of time, where whole arrays would take too much memory.

Sizes are counted in arrays of all steps' states. Compiled for an H100, XLA's own tree takes about
0.9 of those besides what the terms are built from, and 3.2 under a gradient.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.graph import Graph
from jaxops._src.core.primitive import Caller, varying_as
from jaxops._src.programs.associative import recurrences
from jaxops._src.programs.associative.neighbours import Neighbours
from jaxops._src.programs.associative.recurrences import Recurrence
from jaxops._src.programs.loops import chunks
from jaxops._src.programs.loops.loop import is_temporary
from jaxops._src.programs.loops.mapped_forms import Function
from jaxops._src.programs.loops.memory import SPARE_BYTES

_OF_TREE = 0.9
_OF_TREE_WITH_GRADIENT = 3.2
_PEAK_RATIO = 1.45
_CHUNKS_WITH_GRADIENT = 4


class Peak(NamedTuple):
    """In arrays of all states, if nothing goes in chunks."""

    ours: float
    tree: float

    @property
    def is_lean(self) -> bool:
        return self.ours <= _PEAK_RATIO * self.tree

    def fits(self, array_bytes: int) -> bool:
        return self.is_lean or (self.ours - self.tree) * array_bytes <= SPARE_BYTES


def peaks(neighbours: Neighbours, graph: Graph) -> tuple[Peak, Peak]:
    """Without a gradient, and with one."""
    states = neighbours.chain[0].value.aval
    temporaries = {use.value for use in neighbours.leaves if is_temporary(use.value, graph)}
    held = sum(value.aval.size * value.aval.dtype.itemsize for value in temporaries)
    held_arrays = held / (states.size * states.dtype.itemsize)
    whole = [use for use in neighbours.terms if use.value.aval.size == states.size]
    built = sum(use not in neighbours.leaves for use in whole)
    terms = built + sum(use.value in temporaries for use in whole)
    forward = max(held_arrays + built, terms + 1)
    # The backward kernel reads a, h and dh, and writes db. If a varies, it also writes da.
    backward = held_arrays + 3 + (1 + min(built, 1)) * (len(whole) > 1)
    return Peak(forward, held_arrays + _OF_TREE), Peak(
        backward, held_arrays + _OF_TREE_WITH_GRADIENT
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkedScan:
    recurrence: Recurrence  # whose operands are the neighbours' terms, all in one order of time
    neighbours: Neighbours
    forward: Peak
    backward: Peak

    @property
    def array_bytes(self) -> int:
        return math.prod(self.recurrence.shape) * self.recurrence.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ChunkedForms:
    """Each form takes the neighbours' leaves, and gives the end of their chain."""

    scan: ChunkedScan
    caller: Caller

    def original(self, *leaves: Array) -> Sequence[Array]:
        return self.without_derivative(copies=1)(*leaves)

    def without_derivative(self, copies: int) -> Function:
        array_bytes = copies * self.scan.array_bytes
        if self.scan.forward.fits(array_bytes):
            return self._whole
        # A chunk holds a, b and h. Unless they are contracted, all states are held besides.
        share = _OF_TREE if self.scan.neighbours.chain[1:] else 0.2
        allowed = max(share * array_bytes, SPARE_BYTES * 2 / 3)
        return functools.partial(self._in_chunks, math.ceil(3 * array_bytes / allowed))

    def for_gradient(self, copies: int, moving: Sequence[bool]) -> Function:
        if self.scan.backward.fits(copies * self.scan.array_bytes):
            return self._whole
        return functools.partial(self._in_chunks, _CHUNKS_WITH_GRADIENT)

    def _whole(self, *leaves: Array) -> list[Array]:
        recurrence, neighbours = self.scan.recurrence, self.scan.neighbours
        known = dict(zip(neighbours.leaves, leaves, strict=True))
        terms = [neighbours.evaluate(use, known, recurrence.steps) for use in neighbours.terms]
        known[neighbours.chain[0]] = recurrences.run(recurrence, terms, self.caller)
        return [neighbours.evaluate(neighbours.chain[-1], known, recurrence.steps)]

    def _in_chunks(self, count: int, *leaves: Array) -> list[Array]:
        recurrence, neighbours = self.scan.recurrence, self.scan.neighbours
        time = recurrence.time
        given = dict(zip(neighbours.leaves, leaves, strict=True))
        sliced = {use: use.time_axis for use in given if use.time_axis is not None}
        # Wide, so that the chunks' shares of a gradient are summed wide.
        shared = {use: _widened(array) for use, array in given.items() if use not in sliced}

        def run(
            steps: int, carries: Sequence[Array], slices: Sequence[Array]
        ) -> tuple[list[Array], list[Array]]:
            is_first, *arrays = slices
            known = {use: array.astype(use.value.aval.dtype) for use, array in shared.items()}
            known.update(zip(sliced, arrays, strict=True))
            terms = [neighbours.evaluate(use, known, steps) for use in neighbours.terms]
            states, last = recurrences.run_chunk(
                recurrence, terms, carries[0], is_first, self.caller
            )
            known[neighbours.chain[0]] = states
            return [last], [neighbours.evaluate(neighbours.chain[-1], known, steps)]

        end, end_axis = neighbours.chain[-1]
        assert end_axis is not None
        first = jnp.zeros(time.step_shape(recurrence.shape), accumulation_dtype(recurrence.dtype))
        output = jnp.zeros(end.aval.shape, end.aval.dtype)
        times = lax.iota(np.int32, recurrence.steps)
        _, (output,) = chunks.in_chunks(
            run,
            [varying_as(neighbours.chain[0].value.aval, first)],
            [
                times == (recurrence.steps - 1 if time.reverse else 0),
                *(given[use] for use in sliced),
            ],
            [varying_as(end.aval, output)],
            time=recurrence.steps,
            steps=chunks.even_chunk(recurrence.steps, max(recurrence.steps // count, 1)),
            is_reversed=time.reverse,
            recomputes=True,
            slice_axes=[0, *sliced.values()],
            output_axis=end_axis,
        )
        # XLA cancels this with the flip that follows the site.
        return [jnp.flip(output, end_axis) if time.reverse else output]


def _widened(array: Array) -> Array:
    dtype = jax.typeof(array).dtype
    return jnp.asarray(array, accumulation_dtype(dtype) if is_inexact(dtype) else dtype)
