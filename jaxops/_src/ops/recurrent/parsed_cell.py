"""The cell that `scan_cell` was given, as the kernels take it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import UntranslatableError
from jaxops._src.core.dtypes import accumulation_dtype
from jaxops._src.core.graph import Graph, from_jaxpr
from jaxops._src.ops.recurrent.cell_tracing import TracedCell
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell, Stream
from jaxops._src.primitives.cells.layout import Layout, where_varying
from jaxops._src.primitives.cells.parser import Hoisted, Product, later_stages, parse_step
from jaxops._src.primitives.cells.stages import with_one_stage
from jaxops._src.primitives.cells.translation import Pieces, check_labels
from jaxops._src.primitives.recurrence.sweep import Precision


class ParsedCell(NamedTuple):
    cell: Cell
    layout: Layout
    parameters: list[Hoisted]
    products: list[Product]  # that the cell makes itself, in its later stages
    before: Graph  # from the closure to the parameters, and then to those products' weights

    def arrays_from(self, closure: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The parameters, which broadcast to [batch, hidden], and the later stages' weights."""
        arrays = map(jnp.asarray, self.before.run(closure))
        pieces = []
        for hoisted in self.parameters:
            ordered = self.layout.in_order(next(arrays), hoisted.labels)
            count = len(hoisted.symbols)
            pieces += jnp.split(ordered, count, 1) if count > 1 else [ordered]
        return pieces, [
            product.block(next(arrays), self.layout.hidden) for product in self.products
        ]

    def why_not_at(self, precision: Precision) -> str | None:
        """The kernels make all products at the precision of the first."""
        default = (lax.Precision.DEFAULT,) * 2
        allowed = [precision, default] if isinstance(precision, tuple) else [precision]
        for product in self.products:
            if (product.equation.params["precision"] or default) not in allowed:
                return "a product at another precision than scan_cell's"
        return None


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
    for product in parsed.products:
        _check_product(product, traced, dtype)
    for result in parsed.results:
        check_labels(result, labels, "a next state with its sequences and units swapped")
    cell = Cell(
        dtype=dtype,
        states=states,
        products=(*products, *(gate for product in parsed.products for gate in product.gates)),
        parameters=tuple(symbol for hoisted in parsed.parameters for symbol in hoisted.symbols),
        inputs=(Stream(dtype, inputs),),
        next=tuple(result.expressions[0] for result in parsed.results),
        later_stages=later_stages(parsed.stages, len(products), dtype),
    )
    derivative.check_rules(with_one_stage(cell))
    outside = [hoisted.value for hoisted in parsed.parameters]
    outside += [product.weights for product in parsed.products]
    before = step.between(closure, outside)
    return ParsedCell(cell, layout, parsed.parameters, parsed.products, before)


def _check_product(product: Product, traced: TracedCell, dtype: np.dtype) -> None:
    if not traced.has_products:
        raise UntranslatableError("a product of its own, but no w_hh")
    if product.model_labels:
        raise UntranslatableError("a product with weights for each sequence")
    dtypes = {operand.aval.dtype for operand in product.equation.operands}
    if dtypes != {dtype} and dtype != accumulation_dtype(dtype):
        raise UntranslatableError(f"a product whose operands are not cast to {dtype}, as w_hh is")
