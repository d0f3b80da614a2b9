"""Reads a part of a loop as one cell for the kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression, UntranslatableError
from jaxops._src.core.dtypes import NATIVE_FLOATS, accumulation_dtype
from jaxops._src.core.graph import Graph, Value
from jaxops._src.core.notes import shapes_of
from jaxops._src.core.sharding import share_of
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.cell import FLAG_DTYPE, Cell, Stream
from jaxops._src.primitives.cells.layout import UNITS, Labels, Layout, where_varying
from jaxops._src.primitives.cells.parser import (
    Hoisted,
    ParsedStep,
    ParseError,
    Product,
    later_stages,
    parse_step,
)
from jaxops._src.primitives.cells.stages import with_one_stage
from jaxops._src.primitives.cells.translation import Pieces, check_labels, repeated
from jaxops._src.primitives.recurrence.sweep import Precision, Size
from jaxops._src.programs.loops.retiming import Retimed, retime
from jaxops._src.programs.loops.splitting import Part
from jaxops._src.programs.rule import LeftAloneError


class Emitted(NamedTuple):
    """A recurring value that the rest of the step reads."""

    value: Value
    labels: Labels
    stream: int  # among the cell's `streams_out`


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    part: Part
    layout: Layout
    carries: list[Pieces]  # their labels and symbols
    inputs: list[Hoisted]
    parameters: list[Hoisted]
    products: list[Product]
    precision: Precision
    retimed: Retimed
    emitted: list[Emitted]

    @property
    def cell(self) -> Cell:
        return self.retimed.cell

    @property
    def model_labels(self) -> list[int]:
        """The axes of sequences along which the weights differ."""
        labels = {label for product in self.products for label in product.model_labels}
        return sorted(label for label in labels if label is not None)

    @property
    def models(self) -> int:
        return math.prod(self.layout.sequence_shape[label] for label in self.model_labels)

    def size(self, copies: int = 1) -> Size:
        """As the kernels see so many copies of the loop, under `vmap`, on one device."""
        time = self.part.loop.time * self.cell.stage_count
        of_model = copies * self.layout.sequences // self.models
        sequences = self.models * share_of(of_model, self.part.loop.operand_types)
        return Size(time, sequences, self.layout.hidden, self.cell.gates, self.cell.dtype)


@functools.lru_cache(maxsize=128)
def read_recurrence(part: Part, opaque: frozenset[Value]) -> Recurrence:
    """`part` has a product, and `opaque` has the values that other parts emit."""
    try:
        return _read(part, opaque)
    except UntranslatableError as error:
        obstacle = error.equation if isinstance(error, ParseError) else None
        raise LeftAloneError(f"its step has {error}", obstacle) from error


def _read(part: Part, opaque: frozenset[Value]) -> Recurrence:
    _check_carries(part)
    layout = _layout(part)
    real = _real(part.recurring)
    carries = [_carry(part, index, layout, real) for index in range(len(part.carries))]
    given = dict(zip(part.carries, carries, strict=True))
    core = part.loop.step.between([*part.loop.step.arguments, *opaque], part.next)
    step = Graph(core.arguments, core.equations, [*part.next, *part.emitted])
    parsed = parse_step(step, given, layout, real, varying=part.varying, opaque=opaque)

    dtype = _product_dtype(parsed.products, real)
    emitted_pieces = parsed.results[len(carries) :]
    outputs, output_places = _outputs(part.emitted, emitted_pieces, real)
    unretimed = _cell(parsed, carries, dtype, outputs)
    retimed = retime(unretimed, ex.unrounded(parsed.stages[0].message, dtype))
    retimed, stream_places = _without_copy_of_messages(retimed)
    derivative.check_rules(with_one_stage(retimed.cell))

    labels = [pieces.labels for pieces in emitted_pieces]
    streams = [stream_places[place] for place in output_places]
    return Recurrence(
        part=part,
        layout=layout,
        carries=carries,
        inputs=parsed.inputs,
        parameters=parsed.parameters,
        products=parsed.products,
        precision=_precision(parsed.products),
        retimed=retimed,
        emitted=list(map(Emitted, part.emitted, labels, streams)),
    )


def _check_carries(part: Part) -> None:
    for carry in part.carries:
        if carry.aval.dtype not in NATIVE_FLOATS or carry.aval.size == 0:
            kind = f"its carry {part.place_of(carry)} is {shapes_of([carry.aval])}"
            raise LeftAloneError(f"{kind}, and the kernels carry only floats")


def _layout(part: Part) -> Layout:
    """The units are what the first product sums over. The parser checks this guess."""
    product = next(equation for equation in part.equations if equation.name == "dot_general")
    side = 0 if product.operands[0] in part.recurring else 1
    if product.operands[1 - side] in part.loop.per_step:
        raise LeftAloneError("its state meets weights that change from step to step", product)
    contracted = product.params["dimension_numbers"][0][side]
    if len(contracted) != 1:
        raise LeftAloneError("its step has a product with something other than one matrix", product)
    message = product.operands[side].aval
    width = message.shape[contracted[0]]
    carry_shapes = [carry.aval.shape for carry in part.carries]
    shape = max(carry_shapes, key=lambda sizes: (len(sizes), np.prod(sizes)))
    likely = [*contracted] if len(shape) == message.ndim else []
    candidates = [*likely, *reversed(range(len(shape)))]
    # A carry may join several states, and a message several values of a state's size.
    guesses = [(axis, width) for axis in candidates if shape[axis] % width == 0]
    guesses[:0] = [(axis, shape[axis]) for axis in likely if width % shape[axis] == 0]
    if not guesses:
        raise LeftAloneError("its step has a product of something that is no state's size", product)
    unit_axis, hidden = guesses[0]
    return Layout(shape[:unit_axis] + shape[unit_axis + 1 :], hidden, unit_axis)


def _real(recurring: set[Value]) -> np.dtype:
    """The dtype in which the cell computes."""

    def needs_doubles(value: Value) -> bool:
        # With 64-bit types, `where(flag, 1.0, 0.0)` is a weak float64. It only selects.
        name = value.producer.name if value.producer else None
        only_selects = name in ("select_n", "broadcast_in_dim", "pvary") and value.aval.weak_type
        return value.aval.dtype == np.float64 and not only_selects

    return np.dtype(np.float64 if any(map(needs_doubles, recurring)) else np.float32)


def _carry(part: Part, index: int, layout: Layout, real: np.dtype) -> Pieces:
    aval = part.carries[index].aval
    without_units = tuple(range(len(layout.sequence_shape)))
    for labels in (layout.state_labels, without_units, (UNITS,), ()):
        if len(labels) == aval.ndim:
            labels = where_varying(labels, aval.shape)
            if all(map(layout.fits, aval.shape, labels)):
                count = layout.pieces(aval.shape, labels)
                return Pieces(labels, ex.symbols(("carry", index), count, real))
    place = part.place_of(part.carries[index])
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
        pieces = (ex.unrounded(ex.convert(piece, real), dtype) for piece in array.expressions)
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
    first, *later = parsed.stages
    return Cell(
        dtype=dtype,
        states=tuple(symbol for carry in carries for symbol in carry.expressions),
        products=tuple(gate for product in parsed.products for gate in product.gates),
        parameters=tuple(symbol for hoisted in parsed.parameters for symbol in hoisted.symbols),
        inputs=tuple(
            Stream(stream_dtype(value, real), symbols, is_by_sequence=UNITS not in labels)
            for value, labels, symbols in parsed.inputs
        ),
        next=tuple(following),
        outputs=tuple(outputs),
        later_stages=later_stages(later, first.gates, dtype),
    )


def _without_copy_of_messages(retimed: Retimed) -> tuple[Retimed, list[int]]:
    """A kernel writes its messages anyway. Also gives each output's place in `streams_out`."""
    cell = retimed.cell
    streams = list(dict.fromkeys(cell.streams_out))
    shorter = dataclasses.replace(cell, outputs=tuple(streams[1:]))
    return retimed._replace(cell=shorter), list(map(streams.index, cell.outputs))
