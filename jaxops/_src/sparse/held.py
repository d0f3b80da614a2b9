"""A table's gradient on its way through the backward pass, and the sums that start one."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import index_dtype
from jaxops._src.core.graph import Equation, number_in
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.entries import Addressing, Operation
from jaxops._src.primitives.rows.flatten import signed
from jaxops._src.primitives.rows.map_and_dot import map_rows
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.sums.accesses import access_of

Table = tuple[int, int]


class Dense(NamedTuple):
    """A part of the gradient that is no lookup's."""

    array: Array
    cause: Equation | None


@dataclasses.dataclass(frozen=True, eq=False)
class Carried:
    """In a loop's body, what the later steps have added up."""

    place: int


Part = Term | Dense | Carried


@dataclasses.dataclass(frozen=True)
class Held:
    """An array that has the elements of a table's gradient, in their order, and is not computed."""

    table: Table
    parts: tuple[Part, ...]
    dense: Callable[[], Array]


def dense(value: Any) -> Any:
    return value.dense() if isinstance(value, Held) else value


def parts_of(value: Any, table: Table, cause: Equation | None) -> tuple[Part, ...]:
    if isinstance(value, Held) and value.table == table:
        return value.parts
    return (Dense(jnp.reshape(dense(value), table), cause),)


def as_term(part: Part) -> Term:
    assert not isinstance(part, Carried)
    return terms.term_of_dense(part.array) if isinstance(part, Dense) else part


def _table_of_map(equation: Any) -> Table | None:
    _, entries, _, fill = equation.params["tree"].unflatten(equation.invars)
    source, target = entries.source, entries.target
    *batch, rows, heads, width = equation.params["shape"]
    is_by_rows = target.has_ids and source.row_axes == target.row_axes == 1
    is_sum = equation.params["operation"] is Operation.SUM and not equation.params["strict"]
    is_plain = fill is None and target.divisors is None and target.winners is None
    is_known = source.addressing is not Addressing.COUNTS and math.prod(batch) * heads == 1
    return (rows, width) if is_by_rows and is_sum and is_plain and is_known else None


def written_table(equation: Any) -> Table | None:
    """The shape of the table whose rows `equation` may add to."""
    if equation.primitive is map_rows.primitive:
        return _table_of_map(equation)
    is_write = equation.primitive.name in ("scatter-add", "dynamic_update_slice", "pad")
    return equation.outvars[0].aval.shape if is_write else None


def _term_of_scatter(equation: Equation, ids: Array, values: Array) -> Term | None:
    try:
        access = access_of(equation)
    except LeftAloneError:
        return None
    if access.table.rows != (0,) or access.table.examples:
        return None
    ids, *columns = map(signed, access.side(ids).index)
    for column in columns:
        ids = jnp.where(column == 0, ids, -1)
    return Term(access.as_values(values)[:, 0], ids)


def _parts_of_rows(equation: Equation, values: Array, table: Table) -> tuple[Part, ...] | None:
    """As `table[3]` or `table[:8]` gives."""
    (before, after, between), columns = equation.params["padding_config"]
    if not all(isinstance(size, int | np.integer) for size in (before, after, *table)):
        return None
    if any(columns) or min(before, after) < 0 or number_in(equation.operands[1]) != 0:
        return None
    return (
        Term(values, before + (between + 1) * jnp.arange(len(values), dtype=index_dtype(table[0]))),
    )


def written_parts(
    equation: Equation, operands: Sequence[Any], table: Table
) -> tuple[Part, ...] | None:
    """Those of an equation that has a `written_table`. None if it is no sum by rows."""
    base, cause = operands[0], equation.operands[0].producer
    if equation.traced.primitive is map_rows.primitive:
        x, entries, _, _ = map_rows.settled(equation.params["tree"].unflatten(map(dense, operands)))
        return (terms.term_of_map(x, entries, table[0]),)
    if equation.name == "scatter-add":
        if equation.operands[2].aval.size == 0:
            return parts_of(base, table, cause)
        term = _term_of_scatter(equation, *map(dense, operands[1:]))
        return term and (*parts_of(base, table, cause), term)
    if equation.name == "pad":
        return _parts_of_rows(equation, dense(base), table)
    # As `table[i]` gives for one traced number. Its start is clamped.
    (count, width), is_first = equation.operands[1].aval.shape, number_in(equation.operands[0]) == 0
    if not is_first or width != table[1] or jax.export.is_symbolic_dim(table[0]):
        return None
    start = signed(jnp.asarray(operands[2])).clip(0, table[0] - count).astype(index_dtype(table[0]))
    return (Term(dense(operands[1]), start + jnp.arange(count, dtype=start.dtype)),)
