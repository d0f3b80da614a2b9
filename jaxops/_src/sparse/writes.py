"""The equations of a backward pass that add to a table's rows, and the terms that they add."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import index_dtype
from jaxops._src.core.graph import Equation, number_in
from jaxops._src.core.jaxprs import aval_of
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.entries import Addressing, Operation
from jaxops._src.primitives.rows.flatten import signed
from jaxops._src.primitives.rows.map_and_dot import map_rows
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.sums.accesses import access_of
from jaxops._src.sparse.held import TableShape, matrix_shape


def written_shape(equation: JaxprEqn) -> TableShape | None:
    """The shape of the table whose rows `equation` may add to."""
    if equation.primitive is map_rows.primitive:
        return _shape_of_map(equation)
    if equation.primitive.name in ("scatter-add", "dynamic_update_slice", "pad"):
        return matrix_shape(aval_of(equation.outvars[0]).shape)
    return None


def _shape_of_map(equation: JaxprEqn) -> TableShape | None:
    _, entries, _, fill = equation.params["tree"].unflatten(equation.invars)
    source = entries.source
    target = entries.target
    *batch, rows, heads, width = equation.params["shape"]
    is_by_rows = target.has_ids and source.row_axes == target.row_axes == 1
    is_sum = equation.params["operation"] is Operation.SUM and not equation.params["strict"]
    is_plain = fill is None and target.divisors is None and target.winners is None
    is_known = source.addressing is not Addressing.COUNTS and math.prod(batch) * heads == 1
    return (rows, width) if is_by_rows and is_sum and is_plain and is_known else None


def adds_whole_rows(equation: Equation, table: TableShape) -> bool:
    """Whether terms can stand for what an equation with this `written_shape` adds."""
    if equation.name == "scatter-add":
        return equation.operands[2].aval.size == 0 or _scatters_rows(equation)
    if equation.name == "pad":
        (before, after, _), *others = equation.params["padding_config"]
        if not all(isinstance(size, int | np.integer) for size in (before, after, *table)):
            return False
        pads_with_zeros = number_in(equation.operands[1]) == 0
        return pads_with_zeros and not any(map(any, others)) and min(before, after) >= 0
    if equation.name == "dynamic_update_slice":
        base, update = equation.operands[:2]
        has_whole_rows = update.aval.shape[1:] == base.aval.shape[1:]
        return number_in(base) == 0 and has_whole_rows and not jax.export.is_symbolic_dim(table[0])
    return True


def _scatters_rows(equation: Equation) -> bool:
    try:
        table = access_of(equation).table
    except LeftAloneError:  # It gets the dense array, and `explain` names it.
        return False
    return table.rows == (0,) and not table.examples


def has_base(equation: Equation) -> bool:
    """Whether its first operand is no source of rows, but the array that they are put in."""
    return equation.name in ("scatter-add", "dynamic_update_slice")


def written_terms(equation: Equation, operands: Sequence[Array], rows: int) -> list[Term]:
    """For an equation that `adds_whole_rows`. `operands` are those after any base."""
    if equation.name == "scatter-add":
        ids, values = operands
        return [] if values.size == 0 else [_term_of_scatter(equation, ids, values)]
    if equation.name == "pad":  # as from `table[3]` or `table[:8]`
        values = operands[0].reshape(matrix_shape(operands[0].shape))
        (before, _, between), *_ = equation.params["padding_config"]
        places = jnp.arange(len(values), dtype=index_dtype(rows))
        return [Term(values, before + (between + 1) * places)]
    if equation.name == "dynamic_update_slice":  # as from `table[i]`, where XLA clamps `i`
        values = operands[0].reshape(matrix_shape(operands[0].shape))
        start = signed(jnp.asarray(operands[1])).clip(0, rows - len(values))
        start = start.astype(index_dtype(rows))
        return [Term(values, start + jnp.arange(len(values), dtype=start.dtype))]
    x, entries, _, _ = map_rows.settled(equation.params["tree"].unflatten(operands))
    return [terms.term_of_map(x, entries, rows)]


def _term_of_scatter(equation: Equation, indices: Array, values: Array) -> Term:
    access = access_of(equation)
    ids, *columns = map(signed, access.side(indices).index)
    for column in columns:
        ids = jnp.where(column == 0, ids, -1)
    return Term(access.as_values(values)[:, 0], ids)
