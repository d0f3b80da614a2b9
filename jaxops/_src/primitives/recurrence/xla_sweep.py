"""A loop over time as one `lax.scan` for each direction, with its lengths and resets."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import custom_call
from jaxops._src.primitives.recurrence.sweep import Sequences, SweepOptions
from jaxops._src.primitives.recurrence.timeline import Timeline

Carry = tuple[Array, ...]
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def _steps_to_unroll(time: int, options: SweepOptions) -> int:
    """Each turn of a loop has kernels and copies of its own. But unrolling costs compilation."""
    if not options.may_unroll or not isinstance(time, int):
        return 1
    return time if time <= 16 else 4 if custom_call.is_for_gpu() else 1


def sweep(
    step: Callable[[int, Carry, Inputs], tuple[Carry, Outputs]],
    loop: Sequences,
    initial: Carry,
    inputs: Inputs,
    options: SweepOptions,
    *,
    backward: bool,
    states: int | None = None,
) -> tuple[Carry, Outputs]:
    """Scans `step(direction, carry, one step's inputs)`. The padding is skipped, and yields 0.

    The carry is [d, b, ...], and the inputs and outputs [t, b, d, ...]. A reset makes the whole
    carry zero, or only its first `states`.
    """
    timeline = Timeline(loop, options, backward=backward)
    lengths = loop.bounds.lengths

    def scan(direction: int) -> tuple[Carry, Outputs]:
        def masked_step(
            old: Carry, now: tuple[Array, tuple[Array | None, Inputs]]
        ) -> tuple[Carry, Outputs]:
            time, (is_cut, inputs) = now
            if is_cut is not None:
                cut = [jnp.where(is_cut[:, None], 0, array) for array in old[:states]]
                old = (*cut, *old[len(cut) :])
            new, outputs = step(direction, old, inputs)
            if lengths is None:
                return new, outputs

            def if_active(array: Array, otherwise: Array | int = 0) -> Array:
                is_active = jnp.expand_dims(time < lengths, range(1, array.ndim))
                return jnp.where(is_active, array, otherwise)

            return jax.tree.map(if_active, new, old), jax.tree.map(if_active, outputs)

        steps = timeline.cuts(direction), jax.tree.map(lambda array: array[:, :, direction], inputs)
        steps = jax.tree.map(lambda array: array.swapaxes(0, options.time_axis), steps)
        return lax.scan(
            masked_step,
            tuple(array[direction] for array in initial),
            (jnp.arange(timeline.time, dtype=jnp.int32), steps),
            reverse=timeline.is_reversed[direction],
            unroll=_steps_to_unroll(timeline.time, options),
        )

    finals, outputs = zip(*map(scan, range(loop.directions)), strict=True)
    return (
        jax.tree.map(lambda *parts: jnp.stack(parts), *finals),
        jax.tree.map(lambda *parts: jnp.stack(parts, 2).swapaxes(0, options.time_axis), *outputs),
    )


def stacked(arrays: Sequence[Array]) -> Array | None:
    return jnp.stack(arrays, -1) if arrays else None


def unstacked(array: Array | None) -> tuple[Array, ...]:
    return () if array is None else jnp.unstack(array, axis=-1)
