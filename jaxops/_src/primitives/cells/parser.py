"""Parses the step of a recurrence, for `scan_cell` and for `accelerate`.

What follows from the given arrays becomes expressions. What they meet is hoisted: the caller
computes it outside the loop. A product with hoisted weights ends one stage and starts the next.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression, UntranslatableError
from jaxops._src.codegen.table import ELEMENTWISE
from jaxops._src.core.dtypes import NATIVE_FLOATS
from jaxops._src.core.graph import Equation, Graph, Value, broadcast_source, number_in
from jaxops._src.primitives.cells.cell import LaterStage
from jaxops._src.primitives.cells.custom_calls import RuleTranslator
from jaxops._src.primitives.cells.layout import UNITS, Labels, Layout, where_varying
from jaxops._src.primitives.cells.translation import Pieces

_MOST_BIASES = 4  # Each takes two registers, so beyond so many parameters they are added outside.


class Hoisted(NamedTuple):
    value: Value
    labels: Labels
    symbols: tuple[Expression, ...]  # one for each piece


class Product(NamedTuple):
    equation: Equation
    weights: Value  # a matrix, or under `vmap` one for each model
    # The weights' axes in the order [*models, rows, columns]. The rows meet the message.
    axes: tuple[int, ...]
    model_labels: Labels
    piece: int  # of the rows, if the message is one of several that the product joins
    gates: tuple[Expression, ...]  # symbols

    def block(self, weights: Array, hidden: int, labels: Sequence[int] = ()) -> Array:
        """Its part of `weights`, [*models, hidden, columns], with an axis for each of `labels`."""
        ordered = lax.transpose(weights, self.axes)
        rows = lax.slice_in_dim(ordered, self.piece * hidden, (self.piece + 1) * hidden, axis=-2)
        unlabelled = [axis for axis, label in enumerate(self.model_labels) if label is None]
        found = [label for label in self.model_labels if label is not None]
        in_order = jnp.transpose(lax.squeeze(rows, unlabelled), [*np.argsort(found), -2, -1])
        return lax.expand_dims(in_order, [i for i, one in enumerate(labels) if one not in found])


class Stage(NamedTuple):
    message: Expression
    products: list[Product]

    @property
    def gates(self) -> int:
        return sum(len(product.gates) for product in self.products)


@dataclasses.dataclass
class ParsedStep:
    inputs: list[Hoisted] = dataclasses.field(default_factory=list)  # which vary in time
    parameters: list[Hoisted] = dataclasses.field(default_factory=list)
    stages: list[Stage] = dataclasses.field(default_factory=list)
    results: list[Pieces] = dataclasses.field(default_factory=list)

    @property
    def products(self) -> list[Product]:
        return [product for stage in self.stages for product in stage.products]


class ParseError(UntranslatableError):
    def __init__(self, obstacle: UntranslatableError, equation: Equation) -> None:
        super().__init__(*obstacle.args)
        self.equation = equation


def parse_step(
    step: Graph,
    given: Mapping[Value, Pieces],
    layout: Layout,
    real: np.dtype,
    *,
    varying: Set[Value] = frozenset(),
    opaque: Set[Value] = frozenset(),
) -> ParsedStep:
    """`varying` has the values that change from step to step, but do not follow from `given`.

    What lies behind one in `opaque` cannot be hoisted, as it is inside another recurrence.
    """
    return _Parser(step, given, varying, opaque, RuleTranslator(layout, real)).parse()


def later_stages(
    stages: Sequence[Stage], first_gate: int, dtype: np.dtype
) -> tuple[LaterStage, ...]:
    """For a cell of `dtype` that has `first_gate` gates before theirs."""
    later = []
    for stage in stages:
        later.append(LaterStage(ex.unrounded(stage.message, dtype), first_gate))
        first_gate += stage.gates
    return tuple(later)


def _is_literal(value: Value) -> bool:
    return value.producer is None and number_in(value) is not None


def _of_numbers(step: Graph) -> set[Value]:
    """The floats and flags that follow from numbers alone. A compiler folds them in the cell."""
    found = set[Value]()
    for equation in step.equations:
        if equation.name not in ELEMENTWISE and equation.name != "broadcast_in_dim":
            continue
        dtype = equation.results[0].aval.dtype
        is_known = all(value in found or _is_literal(value) for value in equation.operands)
        if is_known and (dtype in NATIVE_FLOATS or dtype == np.bool_):
            found.update(equation.results)
    return found


class _Parser:
    def __init__(
        self,
        step: Graph,
        given: Mapping[Value, Pieces],
        varying: Set[Value],
        opaque: Set[Value],
        translator: RuleTranslator,
    ) -> None:
        self._step = step
        self._varying = varying
        self._opaque = opaque
        self._translator = translator
        self._layout = translator.layout
        self._arrays = dict(given)
        self._hoisted = dict[tuple[Value, Labels], Hoisted]()
        self._parsed = ParsedStep()
        # A custom VJP need not be linear, so it must see each step's cotangent, not their sum.
        in_every_step = [
            result
            for equation in step.equations
            if equation.name == "custom_vjp_call" or equation.traced.effects
            for result in equation.results
            if result not in varying
        ]
        self._inside = step.reached_from([*given, *in_every_step])
        self._of_numbers = _of_numbers(step)

    def parse(self) -> ParsedStep:
        for equation in self._step.equations:
            if equation.traced.effects or not self._inside.isdisjoint(equation.results):
                try:
                    self._arrays.update(zip(equation.results, self._apply(equation), strict=True))
                except UntranslatableError as error:
                    raise ParseError(error, equation) from error
        labels = self._layout.state_labels
        self._parsed.results = [self._read(value, labels) for value in self._step.results]
        return self._parsed

    def _apply(self, equation: Equation) -> Sequence[Pieces]:
        if equation.name == "dot_general":
            return [self._product(equation)]
        known = [self._arrays[value].labels for value in equation.operands if value in self._arrays]
        # An operand from outside most likely lies as the one that varies along the most axes does.
        hint = min(known, key=lambda labels: (-len(labels), labels.count(None)), default=())
        operands = [self._read(value, hint) for value in equation.operands]
        return self._translator.apply(equation, operands)

    def _read(self, value: Value, hint: Labels) -> Pieces:
        if value in self._arrays:
            return self._arrays[value]
        if number_in(value) is not None:
            return self._translator.constant(value)
        if value in self._of_numbers:
            return self._translator.run(self._step.between([], [value]), [])[0]
        producer = None if value in self._opaque else value.producer
        if producer and (
            self._is_cut_into_gates(producer, hint) or self._adds_a_bias(producer, hint)
        ):
            operands = [self._read(operand, hint) for operand in producer.operands]
            return self._translator.apply(producer, operands)[producer.results.index(value)]
        source, axes = broadcast_source(value, self._opaque)
        aligned = ((None,) * value.aval.ndim + hint)[len(hint) :]
        hoisted = self._hoist(source, self._labels(source, [aligned[axis] for axis in axes]))
        places = dict(zip(axes, hoisted.labels, strict=True))
        dtype = self._translator.dtype_of(value.aval)
        return Pieces(
            tuple(places.get(axis) for axis in range(value.aval.ndim)),
            tuple(ex.convert(symbol, dtype) for symbol in hoisted.symbols),
        )

    def _is_cut_into_gates(self, cut: Equation, hint: Labels) -> bool:
        """Whether the cell reads all of an input in whole gates. XLA would copy to cut them."""
        if cut.name not in ("split", "slice") or UNITS not in hint:
            return False
        whole = cut.operands[0]
        users = self._step.users
        if whole not in self._varying or whole.aval.ndim != len(hint):
            return False
        if any(user.name != cut.name for user in users[whole]):
            return False
        axis = hint.index(UNITS)
        hidden = self._layout.hidden
        parts = [part for user in users[whole] for part in user.results]
        starts = [user.params.get("start_indices", [0] * len(hint))[axis] for user in users[whole]]
        return (
            all(set(user.params.get("strides") or [1]) == {1} for user in users[whole])
            and all(any(user.results[0] in self._inside for user in users[part]) for part in parts)
            and all(self._layout.fits(part.aval.shape[axis], UNITS) for part in parts)
            and all(start % hidden == 0 for start in starts)
            and sum(part.aval.shape[axis] for part in parts) == whole.aval.shape[axis]
            and sum(part.aval.size for part in parts) == whole.aval.size
        )

    def _adds_a_bias(self, add: Equation, hint: Labels) -> bool:
        """To an input's product. In the cell, that and its gradient take no pass over memory."""
        if add.name != "add" or UNITS not in hint or add.results[0].aval.ndim != len(hint):
            return False
        product, bias = sorted(add.operands, key=lambda term: term not in self._varying)
        shape = add.results[0].aval.shape
        taken = sum(len(hoisted.symbols) for hoisted in self._parsed.parameters)
        return (
            product in self._varying
            and bias not in self._varying
            and product.producer is not None
            and product.producer.name == "dot_general"
            and product.aval.shape == shape
            and taken + self._layout.pieces(shape, hint) <= _MOST_BIASES
        )

    def _labels(self, value: Value, hints: Sequence[int | None]) -> Labels:
        """One for each axis that is longer than 1: the hint if it fits, or else any that does."""
        shape = value.aval.shape
        state = self._layout.state_labels
        by_place = ((None,) * len(shape) + state)[len(state) :]
        labels = list[int | None]()
        for size, hint, guess in zip(shape, hints, by_place, strict=True):
            unused = [label for label in (guess, *reversed(state)) if label not in hints]
            candidates = [None] if size == 1 else [hint, *unused]
            fitting = [
                label
                for label in candidates
                if self._layout.fits(size, label) and (label is None or label not in labels)
            ]
            if not fitting:
                raise UntranslatableError(f"an array of shape {shape}")
            labels.append(fitting[0])
        return tuple(labels)

    def _hoist(self, value: Value, labels: Labels) -> Hoisted:
        if (value, labels) not in self._hoisted:
            real = self._translator.real
            if self._translator.dtype_of(value.aval) not in (real, np.bool_):
                raise UntranslatableError(f"an input or a closed-over array of {value.aval.dtype}")
            count = self._layout.pieces(value.aval.shape, labels)
            symbols = ex.symbols(("hoisted", len(self._hoisted)), count, real)
            hoisted = Hoisted(value, labels, symbols)
            self._hoisted[value, labels] = hoisted
            if value in self._varying:
                self._parsed.inputs.append(hoisted)
            else:
                self._parsed.parameters.append(hoisted)
        return self._hoisted[value, labels]

    def _product(self, equation: Equation) -> Pieces:
        contracted, batched = equation.params["dimension_numbers"]
        side = 0 if equation.operands[0] in self._inside else 1
        state = equation.operands[side]
        weights = equation.operands[1 - side]
        if weights in self._inside or weights in self._varying:
            raise UntranslatableError("a product with weights that change from step to step")
        if len(contracted[0]) != 1 or weights.aval.ndim != 2 + len(batched[0]):
            raise UntranslatableError("a product with something other than one matrix")
        (unit_axis,) = contracted[side]
        leading = (*batched[1 - side], *contracted[1 - side])
        (column_axis,) = set(range(weights.aval.ndim)) - set(leading)
        labels, messages = self._translator.along(unit_axis, self._arrays[state], state, equation)
        width = weights.aval.shape[column_axis]
        if not self._layout.fits(width, UNITS):
            raise UntranslatableError("a product that gives no whole gates")
        model_labels = tuple(labels[axis] for axis in batched[side])
        model_sizes = [state.aval.shape[axis] for axis in batched[side]]
        if not all(map(self._layout.fits, model_sizes, model_labels)):
            raise UntranslatableError("a product of one message with several models' weights")
        self._translator.dtype_of(weights.aval)

        terms = []
        for piece, message in enumerate(messages):
            name = "product", len(self._parsed.products)
            gates = ex.symbols(name, width // self._layout.hidden, self._translator.real)
            axes = (*leading, column_axis)
            product = Product(equation, weights, axes, model_labels, piece, gates)
            self._stage_of(message).products.append(product)
            terms.append(gates)
        sums = tuple(functools.reduce(ex.add, gate) for gate in zip(*terms, strict=True))

        gone = (unit_axis, *batched[side])
        kept = tuple(label for axis, label in enumerate(labels) if axis not in gone)
        result_labels = model_labels + ((UNITS, *kept) if side else (*kept, UNITS))
        return Pieces(where_varying(result_labels, equation.results[0].aval.shape), sums)

    def _stage_of(self, message: Expression) -> Stage:
        stages = self._parsed.stages
        if all(stage.message is not message for stage in stages):
            stages.append(Stage(message, []))
        return next(stage for stage in stages if stage.message is message)
