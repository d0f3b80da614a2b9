"""The keywords of an Optax optimizer's `update`, of which only the numbers can be traced."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

_Number = Array | np.ndarray | np.generic | float


class Keywords(NamedTuple):
    """All of them but the numbers."""

    tree: PyTreeDef
    leaves: tuple[Hashable, ...]  # such as a line search's function; None in a number's place

    @classmethod
    def split(cls, options: Mapping[str, object]) -> tuple["Keywords", list[_Number | None]]:
        leaves, tree = jax.tree.flatten(dict(options))
        numbers = [leaf if isinstance(leaf, _Number) else None for leaf in leaves]
        rest = tuple(None if isinstance(leaf, _Number) else leaf for leaf in leaves)
        return cls(tree, rest), numbers

    def joined(self, numbers: Sequence[_Number | None]) -> dict[str, object]:
        pairs = zip(numbers, self.leaves, strict=True)
        return self.tree.unflatten(leaf if number is None else number for number, leaf in pairs)
