"""What the loops are built from."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from benchmarks.recurrences.parts import Program

Scan = Callable[..., tuple[Any, Any]]


def summed(
    loss: Callable[..., Array], arguments: list[object], axes: int | tuple[object, ...] = 0
) -> Program:
    """From the loss of one example."""
    return Program(lambda *given: jax.vmap(loss, axes)(*given).sum(), arguments)


def keys(count: int) -> Array:
    return jax.random.split(jax.random.key(0), count)
