"""Checks of index values: always for values on the host, and for all under `debug_checks`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.primitive import vary_together
from jaxops._src.core.sharding import mesh_of
from jaxops._src.core.validate import Checkable, describe, first_true

_debugging = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def debug_checks() -> Iterator[None]:
    """Makes invalid values in JAX arrays and tracers an error, instead of NaN results.

    The error names the op, the argument and the value. Under `jit` it is raised at run time, by
    the call or by the first use of its result. Jitted functions are traced again inside the
    context, copy their indices to the host on each call, and cannot be exported.
    """
    with _debugging(True):
        yield


def checked(check: Callable[..., None], array: Checkable, *others: Checkable) -> Checkable:
    """Returns `array`, after `check` has seen it and `others` as NumPy arrays, if it can."""
    arrays: tuple[Checkable, ...] = (array, *others)

    if not _debugging.value:
        if all(isinstance(value, np.ndarray) for value in arrays):
            check(*arrays)
        return array
    if not any(isinstance(value, jax.core.Tracer) for value in arrays):
        check(*map(np.asarray, arrays))
        return array
    arrays, shards = jax.lax.stop_gradient(arrays), mesh_of(arrays).manual_axes
    if shards:  # In shard_map, every device checks every shard, so that all raise.
        arrays = tuple(
            jax.lax.all_gather(one, shards, to="invarying") for one in map(_varying, arrays)
        )

    def run(*values: Checkable) -> np.ndarray:
        by_shard = zip(*map(np.asarray, values), strict=True) if shards else [values]
        for shard_values in by_shard:
            check(*map(np.asarray, shard_values))
        return np.zeros((), array.dtype)

    # Adding the callback's zero makes the op wait for it, so that the error reaches the result.
    zero = jax.ShapeDtypeStruct((), array.dtype)
    call = functools.partial(jax.pure_callback, run, zero, vmap_method="sequential")
    return array + _on_every_device(call, *arrays)


def _varying(array: Checkable) -> Array:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return vary_together([jnp.asarray(array), jax.lax.axis_index(manual)])[0]


def _on_every_device(call: Callable[..., Array], *arrays: Any) -> Array:
    """If only one device raised, the others would wait for it in their next collective."""
    mesh = mesh_of(arrays)
    if not (axes := frozenset(mesh.auto_axes + mesh.explicit_axes)):
        return call(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.reshard(arrays, jax.P()) if mesh.explicit_axes else arrays
        options: Any = {"in_specs": jax.P(), "out_specs": jax.P(), "axis_names": axes}
        return jax.shard_map(call, **options)(*whole)


def _refuse(op: str, name: str, array: np.ndarray, is_bad: np.ndarray, rule: str) -> None:
    if is_bad.any():
        raise ValueError(
            f"{op}: {name} must {rule}, but {describe(name, array, first_true(is_bad))}"
        )


def check_range(
    op: str, name: str, low: int, high: int, ids: np.ndarray, used: np.ndarray | bool = True
) -> None:
    # Symbolic bounds are known only when the program runs.
    is_low = not jax.export.is_symbolic_dim(low) and ids < low
    is_high = not jax.export.is_symbolic_dim(high) and ids >= high
    is_bad = np.asarray((is_low | is_high) & used)
    _refuse(op, name, ids, is_bad, f"be in [{low}, {high})")


def check_sorted(op: str, name: str, *coordinates: np.ndarray, why: str) -> None:
    """In lexicographic order, if there are several coordinates."""
    is_tied = np.ones(coordinates[0].shape, bool)
    for axis, ids in enumerate(coordinates):
        previous = np.concatenate([ids[..., :1], ids[..., :-1]], -1)
        label = name if len(coordinates) == 1 else f"{name}[{axis}]"
        _refuse(op, label, ids, is_tied & (ids < previous), f"not decrease{why}")
        is_tied &= ids == previous


def check_promise(op: str, name: str, *coordinates: Checkable) -> Checkable:
    """Checks `indices_are_sorted`, and returns the first coordinate."""
    check = functools.partial(check_sorted, op, name, why=" when indices_are_sorted is true")
    return checked(check, *coordinates)


def check_offsets(op: str, entries: int, offsets: np.ndarray) -> None:
    _refuse(op, "offsets", offsets, offsets[..., :1] != 0, "start at 0")
    check_sorted(op, "offsets", offsets, why="")
    if not jax.export.is_symbolic_dim(entries):
        _refuse(op, "offsets", offsets, offsets > entries, f"not pass the {entries} indices")


def check_not_negative(op: str, name: str, values: np.ndarray) -> None:
    _refuse(op, name, values, np.asarray(~(values >= 0)), "not be negative")
