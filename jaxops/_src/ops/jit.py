"""How an op's body runs, once its arguments are checked."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxops._src.core.sharding import Split, mesh_of

Result = TypeVar("Result")
# The results' specs, and the fields of a `Split`.
Layout = tuple[Any, dict[str, Any]]


def _refuse_unreduced(arrays: Any) -> None:
    """On jax 0.10, `auto_axes` would give such an array a gradient that is too large."""
    for array in jax.tree.leaves(arrays):
        spec = jax.typeof(array).sharding.spec
        if spec.reduced or spec.unreduced:
            raise ValueError(
                f"jaxops takes no array with reduced or unreduced axes, got {spec}. "
                "Reshard it to a spec without them."
            )


def with_static_keywords(body: Callable[..., Result]) -> Callable[..., Result]:
    """Jits a body, whose positional arguments are arrays and whose keywords are static."""
    return jax.jit(body, static_argnames=inspect.getfullargspec(inspect.unwrap(body)).kwonlyargs)


def jitted(
    layout: Callable[..., Layout],
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """As `with_static_keywords`, for an op.

    One `jit` makes an eager call a single dispatch. On a mesh with explicit axes, `layout` is
    called with the same arguments first, and the body's `caller` gets the split. See `Split`.
    """

    def decorate(body: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(body)
        def on_any_mesh(*arrays: Any, **options: Any) -> Result:
            mesh = mesh_of(arrays)
            if not mesh.explicit_axes:
                return body(*arrays, **options)
            _refuse_unreduced(arrays)
            specs, fields = layout(*arrays, **options)
            if "caller" in options:
                split = Split(mesh, **fields).without_repeats()
                options["caller"] = dataclasses.replace(options["caller"], split=split)
            shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
            with jax.sharding.use_abstract_mesh(mesh):
                function = functools.partial(body, **options)
                automatic = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=shardings
                )
                # A residual would leave a `shard_map` with the wrong mesh, so none is saved.
                return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*arrays)

        return with_static_keywords(on_any_mesh)

    return decorate
