"""Gives a `custom_jvp` or `custom_vjp` call rules that are rewritten too.

JAX traces a custom rule only when it needs it. So the call is wrapped in a new one, whose rule
has JAX apply the user's, traces that, and rewrites what it finds.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jaxops._src.core import graph
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation

Result = TypeVar("Result")
Function = Callable[..., list[Array]]
Bind = Callable[[Equation, Sequence[Array]], list[Array]]


class Run(Protocol):
    def __call__(self, function: Callable[..., Result], *tangents: Array) -> Result:
        """`function(*tangents)`, rewritten. It closes over all else that it needs."""


def with_rewritten_rules(
    call: Equation, body: core.ClosedJaxpr, run: Run, bind: Bind = graph.bind
) -> Function:
    """A function of the call's operands. `body` gives its value, and `bind` the call as it was."""

    def value(*operands: Array) -> list[Array]:
        return core.jaxpr_as_fun(body)(*operands)

    def original(*operands: Array) -> list[Array]:
        return bind(call, operands)

    if call.name == "custom_vjp_call":
        return _with_vjp(value, original, run, len(call.operands))
    return _with_jvp(value, original, run)


def _restricted(call: Function, operands: Sequence[Array], places: Sequence[int]) -> Function:
    """The call as a function of some operands. The user's rule must see the others as constant."""

    def function(*moving: Array) -> list[Array]:
        given = dict(enumerate(operands)) | dict(zip(places, moving, strict=True))
        return call(*given.values())

    return function


def _with_jvp(value: Function, call: Function, run: Run) -> Function:
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        places = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]
        function = _restricted(call, primals, places)
        point = tuple(primals[i] for i in places)
        return run(lambda *moving: jax.jvp(function, point, moving), *(tangents[i] for i in places))

    wrapped = jax.custom_jvp(value)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _is_zero(tangent: Array | SymbolicZero) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _with_vjp(value: Function, call: Function, run: Run, count: int) -> Function:
    # The residual is JAX's pullback, which is a pytree. It gives a dict, by the operands' places.
    def forward(*given: CustomVJPPrimal | Array) -> tuple[list[Array], Any]:
        primals = list(map(_as_primal, given))
        operands = [primal.value for primal in primals]
        point = {i: primal.value for i, primal in enumerate(primals) if primal.perturbed}

        def function(moving: dict[int, Array]) -> list[Array]:
            return _restricted(call, operands, list(moving))(*moving.values())

        return run(lambda: jax.vjp(function, point))

    def backward(pull_back: Any, cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        (found,) = run(lambda: pull_back([_instantiated(cotangent) for cotangent in cotangents]))
        return tuple(found.get(i) for i in range(count))

    wrapped = jax.custom_vjp(value)
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped


def _as_primal(given: CustomVJPPrimal | Array) -> CustomVJPPrimal:
    """Under `jax_remat3`, jax 0.11 hands a forward rule bare arrays."""
    if isinstance(given, CustomVJPPrimal):
        return given
    return CustomVJPPrimal(given, perturbed=is_inexact(given.dtype))


def _instantiated(cotangent: Array | SymbolicZero) -> Array:
    if isinstance(cotangent, SymbolicZero):
        return ad.instantiate_zeros(ad.Zero(cotangent.aval))
    return cotangent
