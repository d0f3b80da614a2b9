"""Reads a loop as work before it, one cell for the kernels, and work after it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression, UntranslatableError
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import NATIVE_FLOATS, accumulation_dtype
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.notes import shapes_of
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import Cell, Stream
from jaxops._src.primitives.cells.layout import UNITS, Labels, Layout, where_varying
from jaxops._src.primitives.cells.parser import Hoisted, ParsedStep, Product, Stage, parse_step
from jaxops._src.primitives.cells.translation import Pieces, check_labels, repeated
from jaxops._src.primitives.recurrence.sweep import Precision, Size
from jaxops._src.programs.loops.hoisting import FUSED, check_checkpointed_rules, check_hoisting
from jaxops._src.programs.loops.loop import Loop
from jaxops._src.programs.loops.retiming import FLAG_DTYPE, Retimed, retime
from jaxops._src.programs.rule import LeftAloneError


class Emitted(NamedTuple):
    """A recurring value that the work after the loop reads."""

    value: Value
    labels: Labels
    stream: int  # among the cell's `streams_out`


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    loop: Loop
    layout: Layout
    carries: list[Pieces]  # their labels and symbols
    inputs: list[Hoisted]
    parameters: list[Hoisted]
    products: list[Product]
    precision: Precision
    retimed: Retimed
    emitted: list[Emitted]
    before: Graph  # gives the inputs, and what `after` needs besides the emitted values
    after: Graph  # gives the loop's outputs

    @property
    def cell(self) -> Cell:
        return self.retimed.cell

    def size(self, copies: int = 1) -> Size:
        """Of so many copies of the loop, under `vmap`."""
        sequences = copies * self.layout.sequences
        return Size(self.loop.time, sequences, self.layout.hidden, self.cell.gates, self.cell.dtype)


def first_product(loop: Loop) -> Equation:
    """The first one of a recurring value that the next carries need."""
    core = loop.step.between([], loop.next).equations
    recurring = [equation for equation in core if not loop.recurring.isdisjoint(equation.results)]
    for equation in recurring:
        if equation.name == "dot_general":
            if loop.varying.isdisjoint(equation.operands):
                return equation
            raise LeftAloneError("its state meets weights that change from step to step", equation)
    for equation in recurring:
        if equation.name not in FUSED | jaxprs.CUSTOM_CALLS:
            raise LeftAloneError(f"its step has the operation {equation.name}", equation)
    raise LeftAloneError("its step has no product of its state; if it is linear, use linear_scan")


def read_recurrence(loop: Loop) -> Recurrence:
    """Raises `LeftAloneError` or `UntranslatableError` if the kernels cannot run it."""
    layout = _layout(loop)
    core = loop.step.between(loop.step.arguments, loop.next)
    in_core = core.reached_from(loop.carries)
    after = loop.step.between([*in_core, *loop.varying], loop.outputs)
    read_after = _values_read(after)
    emitted = [value for value in read_after if value in in_core]

    real = _real(in_core)
    carries = [_carry(loop, place, layout, real) for place in range(len(loop.carries))]
    given = dict(zip(loop.carries, carries, strict=True))
    step = Graph(core.arguments, core.equations, [*loop.next, *emitted])
    parsed = parse_step(step, given, loop.varying, layout, real)
    message, products = _only_stage(parsed)
    check_checkpointed_rules(loop, [product.equation for product in products])

    dtype = _product_dtype(products, real)
    emitted_pieces = parsed.results[len(carries) :]
    outputs, output_places = _outputs(emitted, emitted_pieces, real)
    unretimed = _cell(parsed, carries, dtype, outputs)
    retimed = retime(unretimed, _unrounded(message, dtype))
    retimed, stream_places = _without_copy_of_messages(retimed)
    derivative.check_rules(retimed.cell)

    before = _work_before(loop, parsed.inputs, read_after)
    _check_movable(loop, [*before.equations, *after.equations])
    labels = [pieces.labels for pieces in emitted_pieces]
    streams = [stream_places[place] for place in output_places]
    return Recurrence(
        loop=loop,
        layout=layout,
        carries=carries,
        inputs=parsed.inputs,
        parameters=parsed.parameters,
        products=products,
        precision=_precision(products),
        retimed=retimed,
        emitted=list(map(Emitted, emitted, labels, streams)),
        before=before,
        after=after,
    )


def _values_read(graph: Graph) -> list[Value]:
    """Its equations' operands and its results, each once, in the order of first use."""
    operands = [value for equation in graph.equations for value in equation.operands]
    return list(dict.fromkeys([*operands, *graph.results]))


def _only_stage(parsed: ParsedStep) -> Stage:
    """The kernels multiply one vector by weights in each step."""
    if len(parsed.stages) != 1:
        second = parsed.stages[1].products[0].equation
        raise LeftAloneError("its step multiplies two different values by weights", second)
    return parsed.stages[0]


def _work_before(loop: Loop, inputs: Sequence[Hoisted], read_after: Sequence[Value]) -> Graph:
    """Computes the cell's inputs, and the varying values that the work after the loop reads."""
    results = [hoisted.value for hoisted in inputs]
    results += [value for value in read_after if value in loop.varying]
    return loop.step.between(loop.step.arguments, dict.fromkeys(results))


def _check_movable(loop: Loop, equations: Sequence[Equation]) -> None:
    """Outside the loop, an equation that differs between steps must run for all steps at once."""
    for equation in equations:
        if equation.results[0] in loop.varying or equation.results[0] in loop.recurring:
            try:
                check_hoisting(equation)
            except UntranslatableError as error:
                raise LeftAloneError(f"its step has {error}", equation) from error


def _layout(loop: Loop) -> Layout:
    """The units are what the first product sums over. The parser checks this guess."""
    product = first_product(loop)
    contracted, batched = product.params["dimension_numbers"]
    side = 0 if product.operands[0] in loop.recurring else 1
    message = product.operands[side].aval
    if batched[0] or len(contracted[side]) != 1:
        raise LeftAloneError("its step has a product with something other than one matrix", product)
    (axis,) = contracted[side]
    hidden = message.shape[axis]
    carry_shapes = [carry.aval.shape for carry in loop.carries]
    shape = max(carry_shapes, key=lambda sizes: (len(sizes), np.prod(sizes)))
    likely = [axis] if len(shape) == message.ndim else []
    candidates = [*likely, *reversed(range(len(shape)))]
    axes = [candidate for candidate in candidates if shape[candidate] % hidden == 0]
    if not axes:
        raise LeftAloneError("its step has a product of something that is no state's size", product)
    unit_axis = axes[0]
    sequence_shape = shape[:unit_axis] + shape[unit_axis + 1 :]
    return Layout(sequence_shape, hidden, unit_axis)


def _real(recurring: set[Value]) -> np.dtype:
    """The dtype in which the cell computes."""

    def needs_doubles(value: Value) -> bool:
        # With 64-bit types, `where(flag, 1.0, 0.0)` is a weak float64. It only selects.
        name = value.producer.name if value.producer else None
        only_selects = name in ("select_n", "broadcast_in_dim", "pvary") and value.aval.weak_type
        return value.aval.dtype == np.float64 and not only_selects

    return np.dtype(np.float64 if any(map(needs_doubles, recurring)) else np.float32)


def _carry(loop: Loop, index: int, layout: Layout, real: np.dtype) -> Pieces:
    aval = loop.carries[index].aval
    without_units = tuple(range(len(layout.sequence_shape)))
    for labels in (layout.state_labels, without_units, (UNITS,), ()):
        if len(labels) == aval.ndim:
            labels = where_varying(labels, aval.shape)
            if all(map(layout.fits, aval.shape, labels)):
                count = layout.pieces(aval.shape, labels)
                return Pieces(labels, ex.symbols(("carry", index), count, real))
    place = loop.carry_places[index]
    raise LeftAloneError(f"its carry {place}, {shapes_of([aval])}, is not shaped like its state")


def _product_dtype(products: Sequence[Product], real: np.dtype) -> np.dtype:
    """The results count, since the kernels round a product's cotangent to this dtype too."""
    equations = [product.equation for product in products]
    values = [value for equation in equations for value in (*equation.operands, *equation.results)]
    dtypes = {value.aval.dtype for value in values}
    if not dtypes <= set(NATIVE_FLOATS):
        raise LeftAloneError("its step has a product of integers", products[0].equation)
    with jax.numpy_dtype_promotion("standard"):
        dtype = functools.reduce(jnp.promote_types, dtypes)
    return dtype if accumulation_dtype(dtype) == real else real


def _precision(products: Sequence[Product]) -> Precision:
    precision, *differing = {product.equation.params["precision"] for product in products}
    if differing or not isinstance(precision, tuple | None):
        obstacle = products[-1].equation
        raise LeftAloneError("its products name an algorithm, or differ in precision", obstacle)
    return precision or (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


def _unrounded(value: Expression, dtype: np.dtype) -> Expression:
    """Without a last cast to the dtype that it is about to be stored in."""
    return value.operands[0] if value.operation == "round_to" and value.detail == dtype else value


def stream_dtype(value: Value, real: np.dtype) -> np.dtype:
    dtype = value.aval.dtype
    if dtype == np.bool_:
        return FLAG_DTYPE
    if dtype not in NATIVE_FLOATS:
        raise UntranslatableError(f"an output of {dtype}")
    return dtype if dtype.itemsize <= real.itemsize else real


def _outputs(
    emitted: Sequence[Value], arrays: Sequence[Pieces], real: np.dtype
) -> tuple[list[Stream], list[int]]:
    """The distinct streams, and which of them each value is."""
    streams = []
    for value, array in zip(emitted, arrays, strict=True):
        dtype = stream_dtype(value, real)
        pieces = (_unrounded(ex.convert(piece, real), dtype) for piece in array.expressions)
        streams.append(Stream(dtype, tuple(pieces)))
    distinct = list(dict.fromkeys(streams))
    return distinct, list(map(distinct.index, streams))


def _cell(
    parsed: ParsedStep, carries: list[Pieces], dtype: np.dtype, outputs: list[Stream]
) -> Cell:
    real = carries[0].expressions[0].dtype
    following = list[Expression]()
    for carry, result in zip(carries, parsed.results, strict=False):
        check_labels(result, carry.labels, "a next carry whose sequences and units are mixed up")
        following += repeated(result, len(carry.expressions))
    return Cell(
        dtype=dtype,
        states=tuple(symbol for carry in carries for symbol in carry.expressions),
        products=tuple(gate for product in parsed.stages[0].products for gate in product.gates),
        parameters=tuple(symbol for hoisted in parsed.parameters for symbol in hoisted.symbols),
        inputs=tuple(
            Stream(stream_dtype(value, real), symbols, is_by_sequence=UNITS not in labels)
            for value, labels, symbols in parsed.inputs
        ),
        next=tuple(following),
        outputs=tuple(outputs),
    )


def _without_copy_of_messages(retimed: Retimed) -> tuple[Retimed, list[int]]:
    """A kernel writes its messages anyway. Also gives each output's place in `streams_out`."""
    cell = retimed.cell
    streams = list(dict.fromkeys(cell.streams_out))
    shorter = dataclasses.replace(cell, outputs=tuple(streams[1:]))
    return retimed._replace(cell=shorter), list(map(streams.index, cell.outputs))
