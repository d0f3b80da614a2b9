"""For primitives that hold a function, and whose rules apply JAX's own to it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval

from jaxops._src.core.primitive import with_moving

Function = Callable[..., Sequence[Array]]


def results_with_tangents(
    function: Function, operands: Sequence[Array], moving: Sequence[bool]
) -> tuple[bool, ...]:
    """As JAX finds them. An array of zeros for the others would turn an infinite slope to NaN."""
    tangents_seen = list[object]()

    @jax.custom_jvp
    def probe(*results: Array) -> Sequence[Array]:
        return results

    def record(
        results: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        tangents_seen.extend(tangents)
        return results, tangents

    probe.defjvp(record, symbolic_zeros=True)

    def push(*operands: Array) -> Sequence[Array]:
        restricted, points = with_moving(function, operands, moving)
        return jax.jvp(lambda *moved: probe(*restricted(*moved)), points, points)[0]

    results = jax.make_jaxpr(push)(*map(jax.typeof, operands)).out_avals
    flags = [not isinstance(tangent, SymbolicZero) for tangent in tangents_seen]
    return tuple(flags or [False] * len(results))  # JAX skips a rule whose tangents are all zero.


def is_nonzero(tangent: Array) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def split_as(
    function: Function,
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    is_kept: Sequence[bool],
    equation: JaxprEqn,
) -> tuple[Any, ...]:
    """A checkpoint splits equations, not traces. This one becomes a `jit`, which JAX can split."""
    # A `jit` would drop a result that is one of its operands.
    jitted = jax.jit(lambda *arrays: list(map(jnp.copy, function(*arrays))))
    with equation.ctx.manager:
        (call,) = jax.make_jaxpr(jitted)(*(operand.aval for operand in equation.invars)).eqns
    equation = equation.replace(primitive=call.primitive, params=call.params)
    rule = partial_eval.partial_eval_jaxpr_custom_rules[call.primitive]
    return rule(policy, unknown, is_kept, equation)
