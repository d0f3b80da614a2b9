"""Where an array of a user's step has its sequences and its units.

The kernels see every array as [sequences, pieces * hidden], where a piece is one gate or state. The
user's may have several axes of sequences, in any order, and may be broadcast along any axis. So
each axis has a label: UNITS, the number of an axis of sequences, or None if it does not vary.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

UNITS = -1
Labels = tuple[int | None, ...]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    sequence_shape: Shape
    hidden: int
    unit_axis: int  # of a state, among its axes of sequences

    @property
    def sequences(self) -> int:
        return math.prod(self.sequence_shape)

    @property
    def state_labels(self) -> Labels:
        labels: list[int | None] = list(range(len(self.sequence_shape)))
        labels.insert(self.unit_axis, UNITS)
        return tuple(labels)

    def fits(self, size: int, label: int | None) -> bool:
        if label is None:
            return size == 1
        if label == UNITS:
            return size != 0 and size % self.hidden == 0
        return size == self.sequence_shape[label]

    def pieces(self, shape: Shape, labels: Labels) -> int:
        return shape[labels.index(UNITS)] // self.hidden if UNITS in labels else 1

    def to_rows(self, array: Array, labels: Labels) -> Array:
        """[sequences, pieces * hidden], or without units [sequences, 1]."""
        ordered = self.in_order(array, labels)
        width = ordered.shape[-1]
        return jnp.broadcast_to(ordered, (*self.sequence_shape, width)).reshape(
            self.sequences, width
        )

    def in_order(self, array: Array, labels: Labels) -> Array:
        """As [*sequence_shape, pieces * hidden], but with size 1 along the axes that it lacks."""
        axes = self._labelled_axes(labels)
        ordered = lax.transpose(array, axes + _without(array.ndim, axes))
        places = [self._place(labels[axis]) for axis in axes]
        compact = lax.squeeze(ordered, range(len(axes), array.ndim))
        return lax.expand_dims(compact, _without(len(self.sequence_shape) + 1, places))

    def from_rows(self, rows: Array, labels: Labels, shape: Shape) -> Array:
        """Undoes `to_rows`. Along an axis that `labels` lacks, `rows` must not vary."""
        axes = self._labelled_axes(labels)
        places = [self._place(labels[axis]) for axis in axes]
        whole = rows.reshape(*self.sequence_shape, rows.shape[1])
        compact = whole[tuple(slice(None) if i in places else 0 for i in range(whole.ndim))]
        ordered = jnp.transpose(compact, [axes.index(axis) for axis in sorted(axes)])
        return lax.broadcast_in_dim(ordered, shape, sorted(axes))

    def by_model(self, rows: Array, labels: Sequence[int]) -> Array:
        """[..., sequences, width] as [models, ..., a model's sequences, width].

        `labels` has the axes of sequences that count the models.
        """
        *leading, _, width = rows.shape
        whole = rows.reshape(*leading, *self.sequence_shape, width)
        moved = jnp.moveaxis(whole, [len(leading) + label for label in labels], range(len(labels)))
        return moved.reshape(math.prod(moved.shape[: len(labels)]), *leading, -1, width)

    def from_models(self, rows: Array, labels: Sequence[int]) -> Array:
        """Undoes `by_model`."""
        _, *leading, _, width = rows.shape
        models = [self.sequence_shape[label] for label in labels]
        others = [self.sequence_shape[axis] for axis in _without(len(self.sequence_shape), labels)]
        whole = rows.reshape(*models, *leading, *others, width)
        moved = jnp.moveaxis(whole, range(len(labels)), [len(leading) + label for label in labels])
        return moved.reshape(*leading, self.sequences, width)

    def _place(self, label: int | None) -> int:
        """Its axis in [*sequence_shape, width]."""
        assert label is not None
        return len(self.sequence_shape) if label == UNITS else label

    def _labelled_axes(self, labels: Labels) -> list[int]:
        axes = [axis for axis, label in enumerate(labels) if label is not None]
        return sorted(axes, key=lambda axis: self._place(labels[axis]))


def _without(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def where_varying(labels: Labels, shape: Shape) -> Labels:
    """An axis of size 1 has no label, so that it can be broadcast or squeezed."""
    return tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))
