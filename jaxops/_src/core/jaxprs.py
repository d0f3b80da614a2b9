"""What we need to know of JAX's equations, whose spelling differs between its versions."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr  # From jax 0.11 on they are one class.

CALLS = frozenset({"jit", "closed_call", "checkpoint"})
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

# A custom JVP may call its own function. Outside a scan, a second derivative applies the rule to
# that call too. Inside one, these versions differentiate the function's body instead.
SCAN_DROPS_INNER_RULES = jax.__version_info__ < (0, 12)

# Under the upgrade flags, such as `jax_remat3`, one primitive holds an object of these classes.
_UPGRADED_KINDS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "CheckpointName": "name",
    "RematTraced": "checkpoint",
}


def kind_of(equation: JaxprEqn) -> str:
    """Its primitive's name, with one name for all spellings of a checkpoint or a custom call."""
    name = equation.primitive.name
    if name == "call_hi_primitive":
        name = type(equation.params["_prim"]).__name__
        return _UPGRADED_KINDS.get(name, name)
    return "checkpoint" if name == "remat2" else name


def is_call(equation: JaxprEqn) -> bool:
    return kind_of(equation) in CALLS


def is_high(equation: JaxprEqn) -> bool:
    """Whether JAX must expand it before lowering. A jaxpr that holds such an equation says so."""
    avals = (operand.aval for operand in equation.invars)
    return equation.primitive.is_high(*avals, **equation.params)


def is_jit(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit"


def policy_of(checkpoint: JaxprEqn) -> Callable[..., object] | None:
    params = checkpoint.params
    return params["_prim"].policy if "_prim" in params else params["policy"]


def body_of(equation: JaxprEqn) -> AnyJaxpr:
    """The jaxpr of a scan, or of one of the CALLS or CUSTOM_CALLS."""
    params = equation.params
    if "_prim" not in params:
        return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
    holder = params["_prim"] if kind_of(equation) == "checkpoint" else params["_prim"].traced
    return holder.jaxpr


def closed_body_of(equation: JaxprEqn) -> ClosedJaxpr:
    """For all but an old-style checkpoint, whose body has no constants to close over."""
    return cast(ClosedJaxpr, body_of(equation))


def bodies_of(equation: JaxprEqn) -> list[AnyJaxpr]:
    """All the jaxprs that it holds."""
    if kind_of(equation) in CALLS | CUSTOM_CALLS:
        return [body_of(equation)]
    bodies = []
    for value in equation.params.values():
        candidates = value if isinstance(value, tuple) else [value]
        bodies += [body for body in candidates if isinstance(body, Jaxpr | ClosedJaxpr)]
    return bodies


def walk(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and all that it holds, at any depth."""
    yield equation
    for body in bodies_of(equation):
        for inner in without_constants(body).eqns:
            yield from walk(inner)


def file_of(equation: JaxprEqn) -> str:
    """The file that defines the function which a `jit` calls. For other equations it is empty."""
    if not is_jit(equation):
        return ""
    return without_constants(body_of(equation)).debug_info.func_filename or ""


def without_constants(jaxpr: AnyJaxpr) -> Jaxpr:
    """It still has the variables of its constants, but not their values."""
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def aval_of(atom: Var | Literal) -> ShapedArray:
    """A token has no shape, so whatever may meet one must check for it first."""
    return cast(ShapedArray, atom.aval)


def constants_of(jaxpr: AnyJaxpr) -> list[object]:
    return list(getattr(jaxpr, "consts", ()))


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    """With its constants as its first arguments."""
    inner = without_constants(jaxpr)
    return inner.replace(constvars=[], invars=[*inner.constvars, *inner.invars])


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries it has. Only a sliced operand or stacked result has one more
    axis than in the body, which holds in every version of JAX, unlike the parameters' names."""
    body = without_constants(body_of(scan))

    def count_whole(outside: Sequence[Var | Literal], inside: Sequence[Var | Literal]) -> int:
        pairs = zip(outside, inside, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in pairs)

    carries = count_whole(scan.outvars, body.outvars)
    return count_whole(scan.invars, body.invars) - carries, carries
