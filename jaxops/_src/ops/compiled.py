"""How an op's body runs, once its arguments are checked."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def compiled(body: Callable[..., Result]) -> Callable[..., Result]:
    """Jits `body`, whose positional arguments are arrays and whose keywords are static.

    One `jit` makes an eager call a single dispatch. On a mesh with explicit axes, XLA partitions
    the body as it would on automatic ones, and the result is replicated.
    """

    @functools.wraps(body)
    def on_any_mesh(*arrays: Any, **options: Any) -> Result:
        function = functools.partial(body, **options)
        meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
        for mesh in (jax.sharding.get_abstract_mesh(), *meshes):
            if mesh.explicit_axes:
                whole = jax.NamedSharding(mesh, jax.P())
                with jax.sharding.use_abstract_mesh(mesh):
                    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes)
                    return automatic(*arrays, out_sharding=whole)
        return function(*arrays)

    return jax.jit(on_any_mesh, static_argnames=inspect.getfullargspec(body).kwonlyargs)
