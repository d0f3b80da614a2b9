"""Which axis of each of a cell's arrays counts its sequences, for `vmap` and for meshes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxops._src.core.sharding import Split
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Results
from jaxops._src.primitives.recurrence.sweep import Bounds

Tree = TypeVar("Tree", CellOperands, Results[Any])


def map_arrays(
    function: Callable[[Any, int | None], object], tree: Tree, options: CellOptions
) -> Tree:
    """`function` gets an array and its axis, not counting leading ones. The weights have None."""
    of_steps = 1 - options.time_axis

    def along(axis: int | None, arrays: object) -> Any:
        return jax.tree.map(lambda array: function(array, axis), arrays)

    if isinstance(tree, CellOperands):
        return CellOperands(
            along(of_steps, tree.inputs),
            along(None, tree.weights),
            along(0, tree.parameters),
            along(0, tree.state),
            Bounds(along(0, tree.bounds.lengths), along(of_steps, tree.bounds.resets)),
        )
    return along(of_steps, tree._replace(state=()))._replace(state=along(0, tree.state))


class Specs:
    """On a mesh, only the sequences and the axes of `vmap` are divided."""

    def __init__(self, split: Split, operands: CellOperands, options: CellOptions) -> None:
        self._split = split
        self._options = options
        self._levels = operands.levels
        self._sequences = split.dividing(split.entries, operands.state[0].shape[-2])

    def of(self, tree: Tree) -> Tree:
        def spec(array: jax.ShapeDtypeStruct, axis: int | None) -> jax.P:
            trailing = range(array.ndim - self._levels)
            return self._split.spec(
                array.shape, *(self._sequences if i == axis else () for i in trailing)
            )

        return map_arrays(spec, tree, self._options)
