"""Each sequence's first step and each step's predecessor, in arrays of shape [t, b, d, ...]."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.primitives.recurrence.layer import Layer, Options


class Timeline:
    """With `backward`, steps are taken in the order of the backward pass."""

    def __init__(self, layer: Layer, options: Options, *, backward: bool = False) -> None:
        self.axis = options.time_axis
        self.time, batch = layer.x.shape[self.axis], layer.x.shape[1 - self.axis]
        self.lengths = (
            jnp.full(batch, self.time, jnp.int32) if layer.lengths is None else layer.lengths
        )
        self.is_reversed = [options.is_reversed(d) != backward for d in range(len(layer.w_hh))]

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

    def without_padding(self, array: Array) -> Array:
        is_active = self._times() < self._on_steps(self.lengths)
        return jnp.where(jnp.expand_dims(is_active, range(2, array.ndim)), array, 0)

    def previous(self, array: Array, initial: Array) -> Array:
        """What each step receives, given what each yields, [t, b, d, r], and `initial`."""
        initial = self.if_started(initial, 0).astype(array.dtype)

        def shifted(direction: int) -> Array:
            shift = -1 if self.is_reversed[direction] else 1
            padding = [(shift, -shift, 0) if axis == self.axis else (0, 0, 0) for axis in range(3)]
            rest = lax.pad(array[:, :, direction], jnp.zeros((), array.dtype), padding)
            is_first = self._times() == self._on_steps(self._first_time(direction))
            return jnp.where(is_first[..., None], self._on_steps(initial[direction]), rest)

        return jnp.stack([shifted(d) for d in range(len(self.is_reversed))], 2)
