"""The specs of the recurrence's arrays on a mesh: only sequences and `vmap`'s axes are divided."""

from typing import Any

import jax

from jaxops._src.core.sharding import Axes, Split
from jaxops._src.primitives.recurrence.layer import Layer, Options
from jaxops._src.primitives.recurrence.sweep import Bounds


class Specs:
    """Each method maps a pytree of arrays to their specs."""

    def __init__(self, split: Split, layer: Layer, options: Options) -> None:
        self.split, self.levels, self.batch_axis = split, layer.x.ndim - 3, 1 - options.time_axis
        self.sequences: Axes = split.dividing(split.entries, layer.state[0].shape[-2])

    def _along(self, axis: int | None, tree: Any) -> Any:
        def spec(array: Any) -> jax.P:
            example_rank = array.ndim - self.levels
            trailing = [self.sequences if i == axis else () for i in range(example_rank)]
            return self.split.spec(array.shape, *trailing)

        return jax.tree.map(spec, tree)

    def steps(self, tree: Any) -> Any:
        return self._along(self.batch_axis, tree)

    def state(self, tree: Any) -> Any:
        return self._along(1, tree)

    def outputs(self, arrays: Any, states: int) -> list[jax.P]:
        """Of y, the state, and any more steps."""
        return [(self.state if 0 < i <= states else self.steps)(a) for i, a in enumerate(arrays)]

    def layer(self, layer: Layer) -> Layer:
        return self._along(None, layer)._replace(
            x=self.steps(layer.x),
            state=self.state(layer.state),
            bounds=Bounds(self._along(0, layer.bounds.lengths), self.steps(layer.bounds.resets)),
        )
