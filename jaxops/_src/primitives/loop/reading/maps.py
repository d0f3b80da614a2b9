"""A function of scalars on each element of an array. Its loops end for each by themselves."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation
from jaxops._src.primitives.loop.reading.axis_labels import ELEMENTWISE

Result = TypeVar("Result")

# They mean the same under `vmap`. A `cond` does not: a loop in a branch not taken may never end.
_MAPPABLE = ELEMENTWISE | jaxprs.CALLS | {"while", "broadcast_in_dim", "reduce_or", "pvary"}


def for_each(function: Callable[..., Result], rank: int) -> Callable[..., Result]:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def is_elementwise_map(scan: Equation) -> bool:
    """Whether it is a `lax.map` over scalars, as in the derivative of `random.gamma` on a CPU."""
    constant_count, carry_count = jaxprs.scan_counts(scan.traced)
    stacks = [*scan.operands[constant_count:], *scan.results]
    if carry_count or any(stack.aval.ndim != 1 for stack in stacks):
        return False
    inner = (one for one in jaxprs.walk(scan.traced) if one is not scan.traced)
    return _MAPPABLE.issuperset(map(jaxprs.kind_of, inner))


def run_side_by_side(scan: Equation, *operands: Array) -> list[Array]:
    constant_count, _ = jaxprs.scan_counts(scan.traced)
    axes = [None if place < constant_count else 0 for place in range(len(operands))]
    step = jaxpr_as_fun(jaxprs.closed_body_of(scan.traced))
    return jax.vmap(step, axes, axis_size=scan.params["length"])(*operands)
