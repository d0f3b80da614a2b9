"""A selective scan as a loop kernel, which builds its terms and contracts its states on chip."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.primitive import varying_as
from jaxops._src.primitives.loop import HeldLoop
from jaxops._src.programs.associative import recurrences
from jaxops._src.programs.associative.chunked import ChunkedScan
from jaxops._src.programs.associative.neighbours import Use
from jaxops._src.programs.loops import kernel_choice
from jaxops._src.programs.rule import Settings


def kernel_for(scan: ChunkedScan, settings: Settings) -> HeldLoop | None:
    """It takes the neighbours' leaves, and gives the end of their chain."""
    steps, neighbours = scan.recurrence.steps, scan.neighbours
    is_contracted = len(neighbours.chain) > 1
    if not is_contracted or not kernel_choice.is_wide(scan.array_bytes // steps, steps, neighbours):
        return None
    types = [use.value.aval for use in neighbours.leaves]
    loop = kernel_choice.held(functools.partial(_step_by_step, scan), types)
    return loop if kernel_choice.takes_both_passes(loop, settings) else None


def _step_by_step(scan: ChunkedScan, *leaves: Array) -> list[Array]:
    """A contracted scan is never reversed."""
    recurrence, neighbours = scan.recurrence, scan.neighbours
    states, end = neighbours.chain[0], neighbours.chain[-1]
    assert end.time_axis is not None
    end_axis = end.time_axis

    def step(
        carries: list[Array], known: dict[Use, Array], is_first: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        terms = [neighbours.evaluate(use, known, 1) for use in neighbours.terms]
        state = recurrences.run_step(recurrence, terms, *carries, *is_first)
        known[states] = state.astype(recurrence.dtype)
        return [state], [lax.squeeze(neighbours.evaluate(end, known, 1), [end_axis])]

    shape = recurrence.time.step_shape(recurrence.shape)
    first = varying_as(states.value.aval, jnp.zeros(shape, accumulation_dtype(recurrence.dtype)))
    is_first = lax.iota(np.int32, recurrence.steps) == 0
    _, (output,) = neighbours.scan(
        step, [first], leaves, [is_first], steps=recurrence.steps, reverse=False
    )
    return [jnp.moveaxis(output, 0, end_axis)]
