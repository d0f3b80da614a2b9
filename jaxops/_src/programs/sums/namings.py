"""Tells whether two gathers or scatters lead the same entries to the same rows."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._src.core.graph import Equation, Value, number_in
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.sums.accesses import Access, Mode, access_of
from jaxops._src.programs.sums.ids import as_given, before_reshapes

# Ids such as `edges[:, 0] + offset` may be written once for each use. They are compared this deep.
_DEEPEST_FORMULA = 5


class Naming(NamedTuple):
    """How the entries of an access name rows."""

    ids: Hashable
    wraps: bool
    mode: Mode

    def reads_rows_of(self, write: "Naming") -> bool:
        """Whether each entry that the scatter `write` keeps reads the row that it went to."""
        if write.mode is Mode.CLIP:
            return self == write
        return self.ids == write.ids and (self.wraps or not write.wraps)

    def keeps_as(self, write: "Naming") -> bool:
        """Whether two scatters keep the same entries, for the same rows."""
        return self.reads_rows_of(write) and write.reads_rows_of(self)


def _formula_of(value: Value, depth: int = _DEEPEST_FORMULA) -> Hashable:
    """It is equal for values that the same operations make of the same arrays."""
    if (number := number_in(value)) is not None:
        return value.aval, number
    equation = value.producer
    if equation is None or depth == 0 or equation.traced.effects:
        return value
    operands = [_formula_of(operand, depth - 1) for operand in equation.operands]
    return equation.name, equation.results.index(value), *equation.params.items(), *operands


def _before_casts(ids: Value) -> Value:
    """JAX's indexing converts ids to 32 or 64 bits."""
    ids = before_reshapes(ids)
    while ids.producer and ids.producer.name == "convert_element_type":
        (before,) = ids.producer.operands
        if ids.aval.dtype.itemsize < 4 or not jnp.issubdtype(before.aval.dtype, jnp.integer):
            break
        ids = before_reshapes(before)
    return ids


def naming_of(equation: Equation, access: Access) -> Naming:
    access, ids = as_given(access._replace(wraps=False), _before_casts(equation.operands[1]))
    formula = _formula_of(_before_casts(ids))
    layout = access.id_shape, access.id_order, len(access.table.examples), access.row_sizes
    return Naming((formula, layout), access.wraps, access.mode)


def row_access_of(equation: Equation) -> Access | None:
    """Of a gather or a scatter of whole rows by one coordinate, if it is one."""
    if why_pinned(equation) or not all(isinstance(v.aval.size, int) for v in equation.operands):
        return None
    try:
        access = access_of(equation)
    except LeftAloneError:  # It stays a site of its own, and is reported there.
        return None
    return access if len(access.id_axes) == 1 else None
