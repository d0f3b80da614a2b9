"""The equations that hold other jaxprs, and which of them `accelerate` enters."""

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import jaxprs, notes
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation
from jaxops._src.programs.placement import is_placed

LOOPS = frozenset({"scan", "while"})
_CONTROL_FLOW = {*LOOPS, "cond", "shard_map", "custom_linear_solve"}
# From jax 0.12 on, `custom_root` is a primitive with a JVP rule of its own.
WITH_RULES = frozenset({*jaxprs.CUSTOM_CALLS, "CustomRoot"})
# These mean what their definitions do: a forward rule under `optimize_remat`, and the Jacobian that
# `custom_root` solves with. They hold Python functions, so their definitions take their place.
EXPANDED = frozenset({"remat_opt", "OptRemat", "_RootLinearMap"})
_CONTAINERS = {*jaxprs.CALLS, *_CONTROL_FLOW, *WITH_RULES, *EXPANDED, "eval_jaxpr"}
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


def site_name(equation: core.JaxprEqn) -> str:
    """Its kind, except that a call of `jax.experimental.rnn.lstm` is one site, "cudnn_lstm"."""
    kind = jaxprs.kind_of(equation)
    if kind == "custom_vjp_call" and _file_of(equation) == f"{notes.JAX_FOLDER}experimental/rnn.py":
        body = jaxprs.without_constants(jaxprs.body_of(equation))
        if [inner.primitive.name for inner in body.eqns] == ["rnn_fwd"]:
            return "cudnn_lstm"
    return kind


def is_entered(equation: core.JaxprEqn) -> bool:
    if site_name(equation) not in _CONTAINERS:
        return False
    return not is_placed(equation) and not _file_of(equation).startswith(notes.OWN_FOLDER)


def is_inlined(equation: core.JaxprEqn) -> bool:
    """Such as `jnp.take` and `jnp.where`, which a chain runs through.

    A user's own `jit` is not, since it may have shardings, donations and options.
    """
    file = jaxprs.file_of(equation)
    is_one_hot = file.startswith(notes.JAX_FOLDER) and equation.params["name"] == "_one_hot"
    if not (is_one_hot or file.startswith(f"{notes.JAX_FOLDER}_src/numpy/")):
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
    params = call.params["_prim"].params if "_prim" in call.params else call.params
    is_symbolic = bool(params.get("symbolic_zeros"))
    return is_symbolic and sum(is_inexact(result.aval.dtype) for result in call.results) > 1


def has_separate_value(call: Equation) -> bool:
    """Whether it is a custom call whose body can be swapped, while its rules stay as they are."""
    return (
        call.name in jaxprs.CUSTOM_CALLS and "call_jaxpr" in call.params and is_entered(call.traced)
    )


def definition_of(call: Equation) -> core.ClosedJaxpr:
    """What gives the value of a call that is WITH_RULES or EXPANDED."""
    if call.name == "remat_opt":
        return call.params["fwd_jaxpr"]
    if call.name in jaxprs.CUSTOM_CALLS:
        return jaxprs.closed_body_of(call.traced)
    holder = call.params["_prim"]

    def expanded(*operands: Array) -> list[Array]:
        return jax.tree.leaves(holder.expand(*holder.in_tree.unflatten(operands)))

    return jax.make_jaxpr(expanded)(*(operand.aval for operand in call.operands))
