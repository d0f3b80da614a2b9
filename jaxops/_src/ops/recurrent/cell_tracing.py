"""Traces a user's cell, and checks what it returns."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jaxops._src.core import jaxprs
from jaxops._src.core.picking import as_arguments

Arrays = tuple[Array, ...]
# JAX traces a function once. So must this, for an eager call to find what it has compiled.
_OPEN = weakref.WeakKeyDictionary[Jaxpr, Jaxpr]()
_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class TracedCell(NamedTuple):
    """The jaxpr takes the cell's closure, and then the state, inputs and products."""

    jaxpr: Jaxpr
    states: int
    gates: int
    has_products: bool

    def __call__(
        self, constants: Sequence[Array], state: Arrays, inputs: Arrays, products: Arrays
    ) -> Arrays:
        return tuple(jax.core.eval_jaxpr(self.jaxpr, (), *constants, *state, *inputs, *products))


def _may_change(cell: Callable[..., Sequence[Array]]) -> bool:
    """As a module does, or a function that is bound to one."""
    function, args, kwargs = as_arguments(cell, (), {})
    is_fixed = (
        isinstance(bound, int | float | str | Array | None) for bound in (*args, *kwargs.values())
    )
    return not (inspect.isfunction(function) and all(is_fixed))


def trace_cell(
    op: str,
    cell: Callable[..., Sequence[Array]],
    like: ShapedArray,
    states: int,
    gates: int,
    *,
    has_products: bool = True,
) -> tuple[TracedCell, list[Array]]:
    """`like` is the type of each array. Also returns what the cell closes over."""
    if _may_change(cell):
        cell = functools.partial(cell)  # which JAX has not traced yet
    inputs = (like,) * gates
    products = inputs if has_products else ()
    try:
        closed, result = jax.make_jaxpr(cell, return_shape=True)((like,) * states, inputs, products)
    except _NEEDS_A_VALUE as error:
        raise TypeError(
            f"{op}: the cell needs the value of an array, but it is traced. Use jax.numpy, and "
            "jnp.where in place of a Python `if`."
        ) from error
    except IndexError as error:
        source = "w_hh" if has_products else "inputs. Without w_hh it gets no products"
        raise ValueError(
            f"{op}: the cell failed ({error}) on {states} states and {gates} gates, which follow "
            f"from initial_state and the shape of {source}"
        ) from error
    structure: Any = jax.tree.structure(
        tuple(result) if isinstance(result, tuple | list) else result
    )
    if structure != jax.tree.structure((0,) * states):
        raise TypeError(
            f"{op}: the cell must return a tuple of {states} arrays, as initial_state is, "
            f"got {jax.tree.map(lambda array: array.shape, result)} as their shapes"
        )
    for i, array in enumerate(result):
        if array.shape != like.shape:
            raise ValueError(
                f"{op}: the cell's state {i} must have shape {like.shape}, got {array.shape}"
            )
        if array.dtype != like.dtype:
            raise TypeError(f"{op}: the cell's state {i} must be {like.dtype}, got {array.dtype}")
    if (jaxpr := closed.jaxpr) not in _OPEN:
        _OPEN[jaxpr] = jaxprs.opened(jaxpr)
    return TracedCell(_OPEN[jaxpr], states, gates, has_products), list(closed.consts)
