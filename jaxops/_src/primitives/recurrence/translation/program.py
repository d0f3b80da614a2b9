"""A program is one unit's straight-line code: steps on arrays that all have one shape.

Each step is elementwise, but for `reduce_sum`, which gives every unit the sum over all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Flat, Step


def _is_any_call(equation: Any) -> bool:
    return equation.primitive.name in jaxprs.CALLS | jaxprs.CUSTOM_CALLS


def trace_program(function: Callable[..., Any], counts: Sequence[int], real: np.dtype) -> Flat:
    """`function` takes tuples of so many arrays. Equal steps become one."""
    like = jax.ShapeDtypeStruct((2,), real)
    flat = jaxprs.flatten(jax.make_jaxpr(function)(*((like,) * n for n in counts)), _is_any_call)
    steps = list[Step]()

    def add(step: Step, operands: list[Atom]) -> list[Atom]:
        is_conversion, aval = step.name == "convert_element_type", step.results[0].aval
        is_same = is_conversion and operands[0].aval.dtype == aval.dtype
        if is_same or step.name in ("broadcast_in_dim", "reshape", "reshard"):
            return operands[:1]
        if is_conversion and operands[0].value is not None:
            return [Atom(aval, np.asarray(operands[0].value).astype(aval.dtype))]
        step.operands = operands
        steps.append(step)
        return step.results

    results = jaxprs.run(flat, flat.arguments, add, lambda atom: atom)
    return jaxprs.without_repeats(Flat(flat.arguments, steps, results))


def over_units(array: Array) -> Array:
    return jnp.broadcast_to(array.sum(-1, keepdims=array.ndim > 1), array.shape)


def bind_anywhere(step: Step, operands: Sequence[Array]) -> Array:
    """An elementwise step, on another shape or mesh than it was traced with."""
    params = {name: None if "sharding" in name else own for name, own in step.params.items()}
    return step.equation.primitive.bind(*operands, **params)


def filled(like: Array, atom: Atom) -> Array:
    return jnp.full_like(like, np.asarray(atom.value).item(), atom.aval.dtype)


def evaluate(program: Flat, arguments: Sequence[Array], like: Array) -> list[Array]:
    """In JAX. The last axis of `like` is the units."""

    def apply(step: Step, operands: list[Array]) -> list[Array]:
        is_sum = step.name == "reduce_sum"
        return [over_units(*operands) if is_sum else bind_anywhere(step, operands)]

    return jaxprs.run(program, arguments, apply, lambda atom: filled(like, atom))
