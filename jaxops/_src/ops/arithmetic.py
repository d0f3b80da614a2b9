"""`add`, `subtract`, `multiply` and `divide`, as in Paddle."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core import notes, validate
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.native import Implementation
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.core.sharding import Axes, axes_of, spec_of
from jaxops._src.core.validate import Input
from jaxops._src.ops.jit import Layout, jitted
from jaxops._src.primitives.broadcast import Arithmetic, Pair, tangent_of


def add(
    x: Input, y: Input, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x + y`. Each gradient is summed in float32 or wider, and rounded once to its own dtype.

    Args:
        x: An array. It broadcasts with `y` as in NumPy, and their dtypes promote as in JAX.
        y: An array.
        axis: If 0 or more, the operand of lower rank starts at this axis of the other, rather than
            ending at its last. -1 means `None`.
        implementation: `"native"`, `"xla"`, or `None`. It chooses how gradients are computed; the
            result itself is plain JAX, which XLA fuses with its neighbours.
    """
    return _check_and_run(Arithmetic.ADD, x, y, axis, implementation)


def subtract(
    x: Input, y: Input, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x - y`, with the arguments and the exact gradients of `add`."""
    return _check_and_run(Arithmetic.SUBTRACT, x, y, axis, implementation)


def multiply(
    x: Input, y: Input, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x * y`, with the arguments and the exact gradients of `add`."""
    return _check_and_run(Arithmetic.MULTIPLY, x, y, axis, implementation)


def divide(
    x: Input, y: Input, *, axis: int | None = None, implementation: Implementation = None
) -> Array:
    """`x / y`, with the arguments of `add`. The gradients are `g / y` and `-(g / y) * (x / y)`."""
    return _check_and_run(Arithmetic.DIVIDE, x, y, axis, implementation)


def _aligned_shapes(op: str, x: Array, y: Array, axis: Any) -> tuple[tuple[int, ...], ...]:
    """Both shapes at the result's rank."""
    rank, spare = max(x.ndim, y.ndim), abs(x.ndim - y.ndim)
    given = f"x of shape {x.shape} and y of shape {y.shape}"
    start = -1 if axis is None else validate.static_int(op, "axis", axis)
    if not -1 <= start <= spare:
        raise ValueError(f"{op}: axis must be None or in [-1, {spare}] for {given}, got {start}")
    before = spare if start == -1 else start
    shapes = tuple(
        shape if len(shape) == rank else (1,) * before + shape + (1,) * (spare - before)
        for shape in (x.shape, y.shape)
    )
    if any(1 not in (a, b) and a != b for a, b in zip(*shapes, strict=True)):
        where = "" if start == -1 else f" from axis {start}"
        raise ValueError(f"{op}: {given} must broadcast{where}, but they line up as {shapes}")
    return shapes


def _check_and_run(
    arithmetic: Arithmetic, x: Input, y: Input, axis: int | None, implementation: Implementation
) -> Array:
    caller = validate.make_caller(op := arithmetic.name.lower(), implementation)
    x, y = validate.as_data(op, "x", x), validate.as_data(op, "y", y)
    notes.add(op, [x, y], notes.XLA, "its value is plain arithmetic")
    return _run(x, y, shapes=_aligned_shapes(op, x, y, axis), arithmetic=arithmetic, caller=caller)


def _layout(x: Array, y: Array, *, shapes: Any, **_: Any) -> Layout:
    def aligned(array: Array, shape: tuple[int, ...]) -> list[Axes]:
        """`shape` is the array's, with more axes of size 1."""
        pairs = zip(axes_of(array), array.shape, strict=True)
        mesh_axes = (axes for axes, size in pairs if size != 1)
        return [() if size == 1 else next(mesh_axes) for size in shape]

    axes = [a or b for a, b in zip(*map(aligned, (x, y), shapes), strict=True)]
    return spec_of(*axes), {"batch": tuple(axes)}


@jitted(_layout)
def _run(x: Array, y: Array, *, shapes: Any, arithmetic: Arithmetic, caller: Caller) -> Array:
    # A tangent varies as its operand does, and the result's must vary as both do.
    x, y = vary_together([x.reshape(shapes[0]), y.reshape(shapes[1])])
    return _apply(arithmetic, caller, x, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply(arithmetic: Arithmetic, caller: Caller, x: Array, y: Array) -> Array:
    return getattr(jnp, arithmetic.name.lower())(x, y)


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _apply_jvp(arithmetic: Arithmetic, caller: Caller, values: Any, tangents: Any) -> Any:
    result = _apply(arithmetic, caller, *values)
    moving = Pair(
        *(None if isinstance(t, SymbolicZero) or not is_inexact(t.dtype) else t for t in tangents)
    )
    if moving.x is None and moving.y is None:
        return result, SymbolicZero(jax.typeof(result).to_tangent_aval())
    return result, tangent_of(arithmetic, Pair(*values), moving, result, caller)
