"""Each sequence's first step and each step's predecessor, in arrays of shape [t, b, d, ...].

A step is "cut" if a reset lies between it and its predecessor, so that it receives zeros.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.primitives.recurrence.sweep import Sequences, SweepOptions


class Timeline:
    """With `backward`, steps are taken in the order of the backward pass."""

    def __init__(self, loop: Sequences, options: SweepOptions, *, backward: bool = False) -> None:
        self.axis = options.time_axis
        self.time = loop.steps_shape[self.axis]
        batch = loop.steps_shape[1 - self.axis]
        lengths, self.resets = loop.bounds
        self.lengths = jnp.full(batch, self.time, jnp.int32) if lengths is None else lengths
        self.is_reversed = [options.is_reversed(d) != backward for d in range(loop.directions)]

    def _first_time(self, direction: int) -> Array:
        last = jnp.maximum(self.lengths - 1, 0)
        return last if self.is_reversed[direction] else jnp.zeros_like(last)

    def _on_steps(self, per_sequence: Array) -> Array:
        return jnp.expand_dims(per_sequence, self.axis)

    def _times(self) -> Array:
        return jnp.expand_dims(jnp.arange(self.time, dtype=jnp.int32), 1 - self.axis)

    def first_steps(self) -> tuple[Array, ...]:
        """An index that gives [d, b, ...]. For an empty sequence, it gives padding."""
        times = jnp.stack([self._first_time(d) for d in range(len(self.is_reversed))])
        directions, sequences = (lax.broadcasted_iota(jnp.int32, times.shape, a) for a in (0, 1))
        return (times, sequences, directions) if self.axis == 0 else (sequences, times, directions)

    def if_started(self, array: Array, otherwise: Array | int) -> Array:
        """Chooses between states, by whether the sequence has any step."""
        return jnp.where((self.lengths > 0)[None, :, None], array, otherwise)

    def is_active(self) -> Array:
        """[t, b]"""
        return self._times() < self._on_steps(self.lengths)

    def without_padding(self, array: Array) -> Array:
        return jnp.where(jnp.expand_dims(self.is_active(), range(2, array.ndim)), array, 0)

    def _moved(self, array: Array, shift: int) -> Array:
        padding = [
            (shift * (a == self.axis), -shift * (a == self.axis), 0) for a in range(array.ndim)
        ]
        return lax.pad(array, jnp.zeros((), array.dtype), padding)

    def cuts(self, direction: int) -> Array | None:
        """[t, b]"""
        if self.resets is None or not self.is_reversed[direction]:
            return self.resets
        return self._moved(self.resets, -1)

    def packed_cuts(self) -> Array | None:
        """[d, b, words], as `cuts` in src/recurrence/contract.h."""
        if self.resets is None:
            return None
        later = jnp.arange((self.time + 31) // 32 * 32, dtype=jnp.int32)[None]
        resets = self.resets.T if self.axis == 0 else self.resets

        def packed(is_reversed: bool) -> Array:
            times = later + 1 if is_reversed else self.lengths[:, None] - 1 - later
            bits = jnp.take_along_axis(
                resets, times, 1, mode="fill", fill_value=False, wrap_negative_indices=False
            )
            words = bits.astype(jnp.uint32) << later.astype(jnp.uint32) % 32
            return words.reshape(words.shape[0], later.size // 32, 32).sum(2, jnp.uint32)

        return jnp.stack([*map(packed, self.is_reversed)])

    def previous(self, array: Array, initial: Array) -> Array:
        """What each step receives, given what each yields, [t, b, d, r], and `initial`."""
        initial = self.if_started(initial, 0).astype(array.dtype)

        def shifted(direction: int) -> Array:
            rest = self._moved(array[:, :, direction], -1 if self.is_reversed[direction] else 1)
            if (cuts := self.cuts(direction)) is not None:
                rest = jnp.where(cuts[..., None], 0, rest)
            is_first = self._times() == self._on_steps(self._first_time(direction))
            return jnp.where(is_first[..., None], self._on_steps(initial[direction]), rest)

        return jnp.stack([shifted(d) for d in range(len(self.is_reversed))], 2)
