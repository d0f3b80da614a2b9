"""The equations that hold other jaxprs: which of them are entered, and how each gets new bodies."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import jaxprs, notes
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.programs.placement import is_placed

Result = TypeVar("Result")

LOOPS = frozenset({"scan", "while"})
_CONTROL_FLOW = {*LOOPS, "cond", "shard_map", "custom_linear_solve"}
_CONTAINERS = {*jaxprs.CALLS, *jaxprs.CUSTOM_CALLS, *_CONTROL_FLOW, "eval_jaxpr"}
# What a custom call can have under JAX's upgrade flags, and a call around it would lose.
_EXTRA_RULES = ("with_logs", "remat_rules", "bwd_accums")


def _file_of(call: core.JaxprEqn) -> str:
    """That defines the function of a `jit` or a custom call."""
    if jaxprs.kind_of(call) not in jaxprs.CUSTOM_CALLS:
        return jaxprs.file_of(call)
    return jaxprs.without_constants(jaxprs.body_of(call)).debug_info.func_filename or ""


def is_ours(equation: core.JaxprEqn) -> bool:
    """Whether it calls one of our ops, or a replacement."""
    return jaxprs.file_of(equation).startswith(notes.OWN_FOLDER)


def is_of_jax(call: core.JaxprEqn) -> bool:
    return _file_of(call).startswith(notes.JAX_FOLDER)


def is_entered(equation: core.JaxprEqn) -> bool:
    if jaxprs.kind_of(equation) not in _CONTAINERS:
        return False
    return not is_placed(equation) and not _file_of(equation).startswith(notes.OWN_FOLDER)


def is_inlined(equation: core.JaxprEqn) -> bool:
    """Such as `jnp.take` and `jnp.where`, which a chain runs through.

    A user's own `jit` is not, since it may have shardings, donations and options.
    """
    if not jaxprs.file_of(equation).startswith(f"{notes.JAX_FOLDER}_src/numpy/"):
        return False
    has_constants = jaxprs.constants_of(jaxprs.body_of(equation))
    return not (equation.effects or has_constants or is_placed(equation))


def can_be_wrapped(call: Equation) -> bool:
    """Whether a custom call means the same inside another, which passes only arrays."""
    holder = call.params.get("_prim")
    has_extra_rules = any(getattr(holder, name, None) for name in _EXTRA_RULES)
    values = (*call.operands, *call.results)
    return not has_extra_rules and all(isinstance(value.aval, ShapedArray) for value in values)


def tells_zeros_apart(call: Equation) -> bool:
    """Whether its rule treats some results' derivatives as symbolic zeros, and others not.

    A call around it would turn those zeros into arrays.
    """
    holder = call.params.get("_prim")
    is_symbolic = holder.symbolic_zeros if holder else call.params["symbolic_zeros"]
    return is_symbolic and sum(is_inexact(result.aval.dtype) for result in call.results) > 1


def with_bodies(equation: Equation, rewrite: Callable[[AnyJaxpr], AnyJaxpr]) -> Equation | None:
    """None if `rewrite` changes none of the jaxprs among its parameters."""
    bodies = {body: rewrite(body) for body in jaxprs.bodies_of(equation.traced)}
    if all(old is new for old, new in bodies.items()):
        return None

    def swapped(param: object) -> object:
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return bodies[param]
        if type(param) is tuple:
            return tuple(map(swapped, param))
        if hasattr(param, "_make"):  # a named tuple
            return param._make(map(swapped, param))  # type: ignore[call-overload]
        return param

    params = {name: swapped(param) for name, param in equation.params.items()}
    return Equation(equation.traced.replace(params=params), equation.operands, equation.results)


def checkpoint_of(body: core.ClosedJaxpr, like: Equation) -> Callable[..., list[Array]]:
    """For `jax_remat3`, under which a checkpoint's body is no parameter that could be swapped."""
    holder = like.params["_prim"]
    prevent_cse = getattr(holder, "prevent_cse", True)
    return jax.checkpoint(core.jaxpr_as_fun(body), policy=holder.policy, prevent_cse=prevent_cse)


def in_manual_mesh(shard_map: Equation, function: Callable[[], Result]) -> Result:
    """Calls `function` as if from the body of `shard_map`, where the mesh's axes have names."""
    params = shard_map.params
    results = []
    body = jax.shard_map(
        lambda: results.append(function()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=params["check_vma"],
    )
    jax.make_jaxpr(body)()
    return results[0]
