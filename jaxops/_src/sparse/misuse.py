"""Our own error for a `RowGradient` that meets Optax, `psum`, or arithmetic in `jax.tree.map`.

These flatten it and then work on its leaves, where JAX would add ids, or complain of a dtype or of
the tree's structure. So flattening looks at who asked for it.
"""

import functools
import inspect
import re
from collections.abc import Callable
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


def check_caller(floats: Any, guard: Any) -> None:
    """From a flattening function, with its leaf of floats and the one that refuses arithmetic."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    mapping = None
    while frame and frame.f_code.co_filename in _TREE_FILES:
        mapping = frame if frame.f_code.co_name in ("tree_map", "tree_map_with_path") else mapping
        frame = frame.f_back
    if frame is None or not isinstance(guard, jax.Array):
        return
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if module.partition(".")[0] == "optax" or (module, name) == (
        "equinox._update",
        "apply_updates",
    ):
        raise error("go to Optax, or to apply_updates")
    if module == "jax._src.lax.parallel" and re.search("psum|pmax|pmin", name):
        raise error("be reduced over devices, but only gathered: lax.all_gather(g, axis).sum()")
    if mapping and not notes.is_library(frame.f_code.co_filename):
        function, rest = mapping.f_locals["f"], mapping.f_locals["rest"]
        if mapping.f_code.co_name == "tree_map_with_path":
            function = functools.partial(function, (jax.tree_util.GetAttrKey("_guard"),))
        # Other trees may hold something else for each leaf, such as its sharding.
        if all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(rest)):
            _try_mapping(lambda leaf: function(leaf, *[leaf] * len(rest)), floats, guard)


def _try_mapping(function: Callable[[Any], Any], floats: Any, guard: Any) -> None:
    """Other maps, such as one that takes shapes or an example of a stack, stay possible."""
    refusal = error("take arithmetic on its leaves from jax.tree.map")
    try:
        skips_ids = function(guard) is guard
    except (TypeError, ValueError, NotImplementedError) as cause:
        raise refusal from cause
    if skips_ids and isinstance(changed := function(floats), jax.Array) and changed is not floats:
        raise refusal
