"""Which equations must stay where and as they are, whatever they compute."""

import jax
from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core.graph import Equation


def is_on_host(equation: core.JaxprEqn) -> bool:
    """Newer versions of JAX have a primitive for it, and older ones a context."""
    if equation.primitive.name == "compute_on":
        return equation.params["compute_type"] == "device_host"
    return getattr(equation.ctx, "compute_type", None) == "device_host"


def is_placed(equation: core.JaxprEqn) -> bool:
    """Whether the user chose where it runs."""
    return getattr(equation.ctx, "compute_type", None) not in (None, "device")


def why_pinned(equation: Equation) -> str | None:
    if is_placed(equation.traced):
        return "it is placed by compute_on"
    for value in (*equation.operands, *equation.results):
        if not isinstance(value.aval, ShapedArray):
            return f"it has an operand that is no array, but a {value.aval}"
        if value.aval.memory_space is not jax.memory.Space.Device:
            return "it has an array in the host's memory"
    return None
