"""Our own error for a `RowGradient` that meets Optax or arithmetic in `jax.tree.map`.

Both flatten it and then work on its leaves, where JAX would complain of a dtype or of the tree's
structure. So flattening looks at who asked for it.
"""

import inspect
from typing import Any

import jax
import numpy as np

from jaxops._src.core import notes

_TREE_FILES = (f"{notes.JAX_FOLDER}_src/tree.py", f"{notes.JAX_FOLDER}_src/tree_util.py")


def error(what: str) -> TypeError:
    return TypeError(
        f"a RowGradient holds ids, so it cannot {what}. To update a table, use an optimizer of "
        "jaxops.sparse, or for a whole model jaxops.sparse.combine. To accumulate or clip, use "
        "a + b, scalar * a, sum() and norm(), in jax.tree.map with "
        "is_leaf=lambda g: isinstance(g, RowGradient). to_dense() gives an array."
    )


def check_caller(guard: Any) -> None:
    """From a flattening function. `guard` is the leaf that refuses arithmetic."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    mapping = None
    while frame and frame.f_code.co_filename in _TREE_FILES:
        mapping = frame if frame.f_code.co_name == "tree_map" else mapping
        frame = frame.f_back
    if frame is None or not isinstance(guard, jax.Array):
        return
    if frame.f_globals.get("__name__", "").partition(".")[0] == "optax":
        raise error("go to Optax")
    if mapping and not notes.is_library(frame.f_code.co_filename):
        _try_mapping(guard, mapping.f_locals["f"], mapping.f_locals["rest"])


def _try_mapping(guard: Any, function: Any, rest: Any) -> None:
    """Other maps, such as one that takes shapes or an example of a stack, stay possible."""
    # Other trees may hold something else for each leaf, such as its sharding.
    if all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(rest)):
        try:
            function(guard, *[guard] * len(rest))
        except (TypeError, ValueError, NotImplementedError) as cause:
            raise error("take arithmetic on its leaves from jax.tree.map") from cause
