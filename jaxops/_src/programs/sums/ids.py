"""Finds the ids that the user gave, behind what JAX's indexing does to them.

`x[ids]` reads `where(ids < 0, ids + rows, ids)`. The kernels do that themselves, so it needs no
array, and the site shares its sort with one that takes the ids as they are, as `segment_sum` does.
"""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
from jax.core import ShapedArray

from jaxops._src.core.graph import Equation, Graph, Value, number_in
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.sums.accesses import FLOATS, Access

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_MOST_SORT_USERS = 8  # With so many, a sort costs each next to nothing.


def _transposes(equation: Equation) -> bool:
    if equation.name == "reshape":
        return equation.params["dimensions"] is not None
    places = list(equation.params.get("broadcast_dimensions", ()))
    return places != sorted(places)


def is_reshape(equation: Equation) -> bool:
    """Whether it gives the same elements in the same order."""
    if equation.name not in _RESHAPES or _transposes(equation):
        return False
    keeps_size = equation.operands[0].aval.size == equation.results[0].aval.size
    return keeps_size and not why_pinned(equation)


def before_reshapes(value: Value) -> Value:
    while value.producer and is_reshape(value.producer):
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


def _accesses_by(ids: Value, graph: Graph) -> Iterator[Equation]:
    """The gathers and scatters that take `ids`, wrapped or not, without a look at later ones."""
    pending = [iter(graph.users[before_reshapes(ids)])]
    seen = set[Equation]()
    while pending:
        user = next(pending[-1], None)
        if user is None:
            pending.pop()
        elif user not in seen:
            seen.add(user)
            if user.name == "gather" or user.name.startswith("scatter"):
                yield user
            elif is_reshape(user) or _is_wrap(user):
                pending.append(iter(graph.users[user.results[0]]))


def _is_wrap(choice: Equation) -> bool:
    return choice.name == "select_n" and _applies(choice.operands[0], "lt", choice.operands[1], 0)


def _values_of(access: Equation) -> ShapedArray:
    return (access.results[0] if access.name == "gather" else access.operands[2]).aval


def count_sort_users(site: Equation, ids: Value, graph: Graph) -> int:
    """Of a gather's gradient or a scatter, itself included. `ids` are those `as_given`.

    A much smaller sum may do without a sort, so it does not count. Nor does a gather count for a
    scatter, since its gradient may never be taken.
    """

    def sorts(other: Equation) -> bool:
        values = _values_of(other)
        has_same_rows = other.operands[0].aval.shape[:1] == site.operands[0].aval.shape[:1]
        is_large = isinstance(values.size, int) and 2 * values.size >= _values_of(site).size
        is_run = other.name != "gather" or site.name == "gather"
        return has_same_rows and is_large and is_run and values.dtype in FLOATS

    users = itertools.islice(filter(sorts, _accesses_by(ids, graph)), _MOST_SORT_USERS)
    return max(len(list(users)), 1)
