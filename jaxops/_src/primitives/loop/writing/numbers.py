"""Scalars of JAX's dtypes. A half is held as a float32, and a key as a 64-bit integer."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.primitives.loop.writing.scalars import FREE, Code, Cost, Scalar

_HALVES = {"float16": "__half", "bfloat16": "__nv_bfloat16"}
_IN_REGISTERS = {
    **dict.fromkeys([*_HALVES, "float32"], "float"),
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
    "bool": "bool",
    "key<fry>": "uint64_t",
}
_IN_MEMORY = _HALVES | {"key<fry>": "StoredKey"}
_BYTES = {"bool": 1, "float": 4, "double": 8, "Complex<float>": 8, "Complex<double>": 16}
_BYTES |= {f"{sign}int{8 * size}_t": size for sign in ("", "u") for size in (1, 2, 4, 8)}
_BYTES |= {"__half": 2, "__nv_bfloat16": 2, "StoredKey": 8}
_CAST = Cost(1, 6)


def is_key(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_half(dtype: np.dtype) -> bool:
    return str(dtype) in _HALVES


def type_of(dtype: np.dtype) -> str:
    return _IN_REGISTERS.get(str(dtype), f"{dtype}_t")


def type_in_memory(dtype: np.dtype) -> str:
    return _IN_MEMORY.get(str(dtype)) or type_of(dtype)


def bytes_of(type_name: str) -> int:
    return _BYTES[type_name]


def widened(dtype: np.dtype) -> np.dtype:
    """As a register holds it."""
    return np.dtype(np.uint64 if is_key(dtype) else np.float32 if is_half(dtype) else dtype)


def _digits(number: float) -> str:
    if math.isnan(number):
        return "NAN"
    return repr(number).replace("inf", "INFINITY")


def literal(code: Code, number: object, dtype: np.dtype) -> Scalar:
    with np.errstate(all="ignore"):
        value = np.asarray(number).astype(np.uint64 if is_key(dtype) else dtype).item()
    name = type_of(dtype)
    if isinstance(value, int):
        return code.integer(int(value), name)
    parts: Sequence[float] = (value.real, value.imag) if isinstance(value, complex) else [value]
    return code.literal(f"{name}({', '.join(map(_digits, parts))})", name)


def cast(code: Code, scalar: Scalar, type_name: str) -> Scalar:
    """As C++ does it."""
    if scalar.type == type_name:
        return scalar
    return code.make(f"{type_name}({{0}})", [scalar], type_name, _CAST)


def rounded(code: Code, scalar: Scalar, dtype: np.dtype) -> Scalar:
    """To a half, if `dtype` is one."""
    if not is_half(dtype):
        return scalar
    name = "BFloat16" if dtype == jnp.bfloat16 else "Float16"
    return code.make(f"f.RoundTo{name}({{0}})", [scalar], "float", _CAST)


def stored(code: Code, scalar: Scalar, dtype: np.dtype) -> Scalar:
    """In the type that memory has. A half is rounded already."""
    name = type_in_memory(dtype)
    is_from_there = scalar.text == f"{scalar.type}({{0}})" and scalar.operands[0].type == name
    if is_from_there:
        return scalar.operands[0]
    if dtype == jnp.bfloat16:
        return code.make("f.AsBFloat16({0})", [scalar], name)
    return cast(code, scalar, name)


def converted(code: Code, scalar: Scalar, dtype: np.dtype) -> Scalar:
    """As `astype` does it, except that a half is not rounded."""
    name = type_of(dtype)
    if scalar.type == name:
        return scalar
    if scalar.number is not None and not is_half(dtype):
        return literal(code, np.asarray(scalar.number, scalar.type.removesuffix("_t")), dtype)
    if name == "bool":
        return code.make(f"{{0}} != {scalar.type}(0)", [scalar], name)
    if scalar.type.startswith("Complex") and not name.startswith("Complex"):
        scalar = code.make("{0}.re", [scalar], scalar.type[len("Complex<") : -1], FREE)
    if scalar.type in ("float", "double") and jnp.issubdtype(dtype, jnp.integer):
        return code.make(f"f.Truncate<{name}>({{0}})", [scalar], name, Cost(4, 16))
    return cast(code, scalar, name)
