"""Checks of shapes, dtypes and options, and the conversion of arguments to arrays."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.groups import Groups
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller

# Arrays of either kind, lists and Python scalars.
Input = jax.typing.ArrayLike | Sequence[Any]
# Values that came from the host stay there until they have been checked.
Checkable = Array | np.ndarray


def make_caller(op: str, implementation: Implementation) -> Caller:
    check_choice(op, "implementation", implementation, (None, "native", "xla"))
    return Caller(op, implementation)


def refuse_keywords(op: str, unknown: dict[str, Any]) -> None:
    """Python's own error would name the private base class that they were passed on to."""
    if unknown:
        raise TypeError(f"{op}: got an unexpected keyword argument {next(iter(unknown))!r}")


def check_choice(op: str, name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {tuple(choices)}, got {value!r}")


def check_rank(op: str, name: str, array: Checkable, layout: Sequence[str]) -> None:
    if array.ndim != len(layout):
        raise ValueError(f"{op}: {name} must be [{', '.join(layout)}], got shape {array.shape}")


def check_shape(op: str, name: str, array: Checkable, shape: tuple[int, ...], why: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, {why}, got {array.shape}")


def _check_static(op: str, name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be static, got a traced value. "
            "Under jit, close over it or list it in static_argnames."
        )


def static_flag(op: str, name: str, value: Any) -> bool:
    _check_static(op, name, value)
    return bool(value)


def static_int(op: str, name: str, value: Any) -> int:
    _check_static(op, name, value)
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} must be an integer, got {value!r}")


def static_float(op: str, name: str, value: Any) -> float:
    _check_static(op, name, value)
    try:
        if not isinstance(value, bool | np.bool_ | str | bytes) and np.ndim(value) == 0:
            return float(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} must be a real number, got {value!r}")


def static_size(op: str, name: str, value: Any) -> Any:
    """An integer that is not negative, or a symbolic size."""
    if jax.export.is_symbolic_dim(value):
        return value
    if (size := static_int(op, name, value)) < 0:
        raise ValueError(f"{op}: {name} must not be negative, got {size}")
    return size


def static_index(op: str, name: str, value: Any, size: int, of: str) -> int:
    """An index in [-size, size), counted from the start."""
    index = static_int(op, name, value)
    if not jax.export.is_symbolic_dim(size) and not -size <= index < size:
        raise ValueError(f"{op}: {name} must be in [{-size}, {size}) for {of}, got {index}")
    return index + size if index < 0 else index


def static_axis(op: str, axis: Any, x: Array) -> int:
    return static_index(op, "axis", axis, x.ndim, f"x of shape {x.shape}")


def check_key(op: str, key: Any) -> None:
    """One random key, typed or as its raw words."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and shape in ((2,), (4,))):
        got = repr(key) if dtype is None else f"shape {shape} and dtype {dtype}"
        raise TypeError(f"{op}: key must be one JAX random key, as from jax.random.key, got {got}")


def first_true(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def describe(name: str, array: np.ndarray, position: tuple[int, ...]) -> str:
    subscript = f"[{', '.join(map(str, position))}]" if position else ""
    return f"{name}{subscript} is {array[position]}"


def _to_host(op: str, name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        hint = " pack_bags packs ragged bags." if op == "embedding_bag" else ""
        raise ValueError(f"{op}: {name} must be rectangular ({error}).{hint}") from None
    if isinstance(value, list | tuple | int) and array.dtype.kind in "Of":
        # NumPy reads Python integers beyond 64 bits as objects or floats.
        items = np.asarray(value, dtype=object)
        if items.size and all(isinstance(item, int) for item in items.flat):
            return items
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == np.bool_):
        raise TypeError(f"{op}: {name} must be an array of numbers, got {value!r:.60}")
    return array


def _narrow(op: str, name: str, array: np.ndarray) -> np.ndarray:
    """To the dtype that JAX will use, refusing integers that it would truncate."""
    if array.dtype.kind not in "iuO":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    host_dtype = np.int64 if array.dtype == object else array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(host_dtype)
    check_fits(op, name, array, dtype, " without jax_enable_x64" if dtype.itemsize < 8 else "")
    return array.astype(dtype, copy=False)


def as_array(op: str, name: str, value: Any) -> Checkable:
    if isinstance(value, Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, list | tuple) and _holds_tracer(value):
        return jnp.asarray(jax.tree.map(functools.partial(as_array, op, name), value))
    return _narrow(op, name, _to_host(op, name, value))


def _holds_tracer(items: Sequence[Any]) -> bool:
    if set(map(type, items)) <= {int, float}:
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(items))


def _holds_arrays(items: Sequence[Any]) -> bool:
    if set(map(type, items)) <= {int, float}:
        return False
    return any(_holds_arrays(i) if isinstance(i, list | tuple) else np.ndim(i) > 0 for i in items)


def _refuse_pytree(op: str, name: str, value: Any, containers: Any) -> None:
    """Stacked, its arrays would pass for the rows of one."""
    if isinstance(value, Groups):
        raise TypeError(f"{op}: {name} must be an array, got Groups. Their ids are in `.ids`.")
    if isinstance(value, Mapping) or (isinstance(value, containers) and _holds_arrays(value)):
        raise TypeError(
            f"{op}: {name} must be one array, got a {type(value).__name__} of them. Use "
            "jax.tree.map to call the op on each, or jnp.stack if they are its rows."
        )


def as_data(op: str, name: str, value: Any) -> Array:
    _refuse_pytree(op, name, value, list | tuple)
    array = as_array(op, name, value)
    if isinstance(array, Array):
        return array
    # A Python scalar keeps its weak type.
    return jnp.asarray(value if isinstance(value, int | float | complex) else array)


def as_resets(op: str, value: Input) -> Array:
    resets = jnp.asarray(as_array(op, "resets", value))
    if resets.dtype != bool and resets.size != 0:
        raise TypeError(
            f"{op}: resets must be booleans, true where a new sequence starts, got dtype "
            f"{resets.dtype}. For flags of 0 and 1, pass resets.astype(bool)."
        )
    return resets.astype(bool)


def as_indices(op: str, name: str, value: Any) -> Checkable:
    """Of at least 32 bits, so that sizes can be compared with them."""
    _refuse_pytree(op, name, value, tuple)  # A list of arrays is a batch of ids.
    array = as_array(op, name, value)
    if array.size == 0 and isinstance(value, list | tuple | range):
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got dtype {array.dtype}")
    if array.dtype.itemsize >= 4:
        return array
    with jax.ensure_compile_time_eval():  # Under jit, a concrete array must stay one.
        return array.astype(np.int32)


def as_fill(op: str, value: Any, dtype: np.dtype) -> Checkable:
    """A scalar of `dtype`. It is a constant to differentiation."""
    if isinstance(value, Array):
        check_shape(op, "fill_value", value, (), "a scalar")
        return jax.lax.stop_gradient(jnp.asarray(value, dtype))
    given = _to_host(op, "fill_value", value)
    check_shape(op, "fill_value", given, (), "a scalar")
    number = given.item()
    try:
        with np.errstate(over="ignore"):
            fill = np.array(number, dtype)
        if is_inexact(dtype) or fill.item() == number:
            return fill
    except (OverflowError, TypeError, ValueError):
        pass
    raise ValueError(f"{op}: fill_value must be a value of the data's dtype, {dtype}, got {number}")


def check_fits(op: str, name: str, array: Checkable, dtype: np.dtype, why: str = "") -> None:
    """Refuses integers on the host that a cast to `dtype` would wrap."""
    if (
        isinstance(array, np.ndarray)
        and jnp.issubdtype(dtype, jnp.integer)
        and array.dtype not in (dtype, bool)
    ):
        limits = jnp.iinfo(dtype)
        is_bad = np.asarray((array < limits.min) | (array > limits.max))
        if is_bad.any():
            bad = describe(name, array, first_true(is_bad))
            raise ValueError(f"{op}: {name} must fit in {dtype}{why}, but {bad}")
