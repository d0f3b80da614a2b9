"""The cell that `scan_cell` was given, as the kernels take it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core.graph import Graph, from_jaxpr
from jaxops._src.ops.recurrent.cell_tracing import TracedCell
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell, Stream
from jaxops._src.primitives.cells.layout import Layout, where_varying
from jaxops._src.primitives.cells.parser import Hoisted, parse_step
from jaxops._src.primitives.cells.translation import Pieces, check_labels


class ParsedCell(NamedTuple):
    cell: Cell
    layout: Layout
    parameters: list[Hoisted]
    before: Graph  # from the closure to the parameters

    def parameters_from(self, closure: Sequence[Array]) -> list[Array]:
        """Each broadcasts to [batch, hidden]."""
        pieces = []
        for hoisted, array in zip(self.parameters, self.before.run(closure), strict=True):
            ordered = self.layout.in_order(jnp.asarray(array), hoisted.labels)
            count = len(hoisted.symbols)
            pieces += jnp.split(ordered, count, 1) if count > 1 else [ordered]
        return pieces


@functools.lru_cache(maxsize=256)
def parse_cell(traced: TracedCell, dtype: np.dtype) -> ParsedCell | str:
    """Or what is in the way. One trace gives one cell, so that `jit` finds what it has compiled.

    `dtype` is that of the inputs and the weights.
    """
    try:
        return _parse(traced, dtype)
    except UntranslatableError as error:
        return str(error)


def _parse(traced: TracedCell, dtype: np.dtype) -> ParsedCell:
    step = from_jaxpr(traced.jaxpr).pruned()
    like = step.arguments[-1].aval
    if like.dtype.kind != "f":
        raise UntranslatableError(f"a state of {like.dtype}")
    layout = Layout(sequence_shape=like.shape[:1], hidden=like.shape[1], unit_axis=1)
    labels = where_varying(layout.state_labels, like.shape)
    states = ex.symbols("state", traced.states, like.dtype)
    inputs = ex.symbols("input", traced.gates, like.dtype)
    # The kernels need a product, so a cell without weights has one that it is not given.
    products = ex.symbols("given product", traced.gates if traced.has_products else 1, like.dtype)
    given_products = products if traced.has_products else ()
    arrays = [Pieces(labels, (symbol,)) for symbol in (*states, *inputs, *given_products)]
    closure = step.arguments[: -len(arrays)]
    given = dict(zip(step.arguments[len(closure) :], arrays, strict=True))

    parsed = parse_step(step, given, layout, like.dtype)
    if parsed.stages:
        raise UntranslatableError("the operation dot_general")
    for result in parsed.results:
        check_labels(result, labels, "a next state with its sequences and units swapped")
    cell = Cell(
        dtype=dtype,
        states=states,
        products=products,
        parameters=tuple(symbol for hoisted in parsed.parameters for symbol in hoisted.symbols),
        inputs=(Stream(dtype, inputs),),
        next=tuple(result.expressions[0] for result in parsed.results),
    )
    derivative.check_rules(cell)
    before = step.between(closure, (hoisted.value for hoisted in parsed.parameters))
    return ParsedCell(cell, layout, parsed.parameters, before)
