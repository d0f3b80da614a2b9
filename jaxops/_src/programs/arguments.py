"""Hands a function its arguments as `jit` would, except that what is no array stays as it is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.picking import as_arguments, pick

# Traces a function of no arguments, runs it, and gives its result.
Run = Callable[[Callable[[], Any]], Any]


class Library(NamedTuple):
    """One whose objects a function may change in place, such as Flax NNX."""

    is_object: Callable[[object], bool]
    # (run, fn, args, kwargs): calls `fn` within `run`, and keeps what it changes in the objects.
    call: Callable[[Run, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]


_LIBRARIES: list[Library] = []


def register(library: Library) -> None:
    _LIBRARIES.append(library)


def is_numpy_array(value: object) -> bool:
    """Of numbers."""
    return (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMmT" and not value.dtype.names
    )


def _is_object(value: object) -> bool:
    return any(library.is_object(value) for library in _LIBRARIES)


def call(run: Run, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`fn` gets copies of the containers, so no tracer that it puts into one reaches the caller."""
    leaves, rebuild = pick((args, kwargs), lambda leaf: is_numpy_array(leaf) or _is_object(leaf))
    # A tracer cannot index a NumPy array. These stay concrete, so custom rules may close over them.
    with jax.ensure_compile_time_eval():
        leaves = [jnp.asarray(leaf) if is_numpy_array(leaf) else leaf for leaf in leaves]
    args, kwargs = rebuild(iter(leaves))
    for library in _LIBRARIES:
        if pick(as_arguments(fn, args, kwargs), library.is_object)[0]:
            return library.call(run, fn, args, kwargs)
    return run(lambda: fn(*args, **kwargs))
