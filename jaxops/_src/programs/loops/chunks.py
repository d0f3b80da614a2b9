"""Runs a loop in chunks of time, so that the arrays for all steps are only a chunk long."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax

Arrays = Sequence[Array]
# (steps, carries, the slices of that many steps) -> (carries, the outputs of that many steps)
Run = Callable[[int, Arrays, Arrays], tuple[Arrays, Arrays]]


def even_chunk(time: int, most: int) -> int:
    """Up to `most` steps, and the least rest: XLA gives a rest's arrays memory of their own."""
    return min(range(most, most // 2, -1), key=lambda steps: time % steps)


def in_chunks(
    run: Run,
    carries: Arrays,
    slices: Arrays,
    outputs: Arrays,
    *,
    time: int,
    steps: int,
    is_reversed: bool,
    recomputes: bool,
    saves_last: bool = False,
    slice_axes: Sequence[int] | None = None,
    output_axis: int = 0,
) -> tuple[Arrays, Arrays]:
    """Overwrites `outputs`. With `recomputes`, a gradient saves only each chunk's carries.

    With `saves_last` it saves all of the last chunk, which the backward pass needs first.
    Time is the first axis of each array, unless the axes say otherwise.
    """
    sliced = list(zip(slices, slice_axes or [0] * len(slices), strict=True))

    def chunk(size: int, start: Array | int, carries: Arrays) -> tuple[Arrays, Arrays]:
        # To reshape the whole into chunks instead would copy it, where `steps` is no divisor.
        inputs = [lax.dynamic_slice_in_dim(array, start, size, axis) for array, axis in sliced]
        return run(size, carries, inputs)

    def advance(
        size: int, start: Array | int, state: tuple[Arrays, Arrays], *, recomputes: bool
    ) -> tuple[Arrays, Arrays]:
        carries, outputs = state
        function = functools.partial(chunk, size)
        carries, parts = (jax.checkpoint(function) if recomputes else function)(start, carries)
        pairs = zip(outputs, parts, strict=True)
        written = [lax.dynamic_update_slice_in_dim(*pair, start, output_axis) for pair in pairs]
        return list(carries), written

    count, rest = divmod(time, steps)
    if saves_last and not rest:
        count, rest = count - 1, steps
    starts = lax.iota(np.int32, count) * steps + (rest if is_reversed else 0)
    state: tuple[Arrays, Arrays] = list(carries), list(outputs)
    state, _ = lax.scan(
        lambda state, start: (advance(steps, start, state, recomputes=recomputes), None),
        state,
        starts,
        reverse=is_reversed,
    )
    if not rest:
        return state
    start = 0 if is_reversed else time - rest
    return advance(rest, start, state, recomputes=recomputes and not saves_last)
