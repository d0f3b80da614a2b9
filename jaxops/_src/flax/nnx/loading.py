"""How NNX modules take weights from elsewhere."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array


class loader:
    """Makes a method that builds a module when called on a class, and fills one when called on it.

    As a plain class method, a call on a module would leave that module as it was, without a word.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, module: Any, cls: Any) -> Callable[..., Any]:
        return types.MethodType(self.method, cls if module is None else module)


def build(target: Any, op: str, sizes: Sequence[Any], found: dict[str, Any], options: Any) -> Any:
    """The module to fill. `found` are the options that the weights call for."""
    if isinstance(target, type):
        return target(*sizes, **{"rngs": nnx.Rngs(0), **found, **options})
    if options:
        raise TypeError(f"{op}: options are for a call on the class, got {sorted(options)}")
    return target


def assign(parameter: nnx.Variable[Array], value: Array) -> None:
    """Keeps the parameter's sharding."""
    sharding = getattr(parameter.get_value(), "sharding", None)
    is_sharded = isinstance(sharding, jax.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    parameter.set_value(jax.device_put(value, sharding) if is_sharded else value)
