"""Finds the ids that the user gave, behind what JAX's indexing does to them.

`x[ids]` reads `where(ids < 0, ids + rows, ids)`. The kernels do that themselves, so it needs no
array, and the site shares its sort with one that takes the ids as they are, as `segment_sum` does.
"""

import jax.numpy as jnp

from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums.accesses import Access

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


def _is_reshape(equation: Equation) -> bool:
    transposes = equation.name == "reshape" and equation.params["dimensions"] is not None
    if equation.name not in _RESHAPES or transposes:
        return False
    keeps_size = equation.operands[0].aval.size == equation.results[0].aval.size
    return keeps_size and not why_pinned(equation)


def before_reshapes(value: Value) -> Value:
    while value.producer and _is_reshape(value.producer):
        value = value.producer.operands[0]
    return value


def _applies(value: Value, name: str, operand: Value, number: int) -> bool:
    """Whether `value` is `name(operand, number)`."""
    equation = value.producer
    if equation is None or equation.name != name or why_pinned(equation):
        return False
    return equation.operands[0] is operand and number_in(equation.operands[1]) == number


def _before_wrap(value: Value, rows: int) -> Value | None:
    choice = value.producer
    if choice is None or choice.name != "select_n" or len(choice.operands) != 3:
        return None
    is_negative, ids, shifted = choice.operands
    is_wrap = _applies(is_negative, "lt", ids, 0) and _applies(shifted, "add", ids, rows)
    is_signed = jnp.issubdtype(ids.aval.dtype, jnp.signedinteger)
    return ids if is_wrap and is_signed and not why_pinned(choice) else None


def as_given(access: Access, ids: Value) -> tuple[Access, Value]:
    """The same access, and its ids, without a separate wrap of the negative ones."""
    if len(access.id_axes) != 1 or access.wraps:
        return access, ids
    given = _before_wrap(before_reshapes(ids), access.row_sizes[0])
    return (access, ids) if given is None else (access._replace(wraps=True), given)


def accesses_by(ids: Value, graph: Graph) -> set[Equation]:
    """The gathers and scatters of floats that take `ids`, wrapped or not."""
    pending = [before_reshapes(ids)]
    found = set[Equation]()
    while pending:
        current = pending.pop()
        for user in graph.users[current]:
            if user.name == "gather" or user.name.startswith("scatter"):
                is_float = jnp.issubdtype(user.results[0].aval.dtype, jnp.floating)
                if is_float and user.operands[1] is current:
                    found.add(user)
            elif _is_reshape(user) or _wraps(user, current):
                pending += user.results
    return found


def _wraps(choice: Equation, ids: Value) -> bool:
    return choice.name == "select_n" and _applies(choice.operands[0], "lt", ids, 0)
