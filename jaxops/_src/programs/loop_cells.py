"""Reads a loop's recurring steps as products with fixed weights and then a cell.

The loop may hold its units along any axis. The cell has each array as [sequences, units].
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Step
from jaxops._src.core.primitive import vary_together
from jaxops._src.primitives.recurrence.translation.expressions import ELEMENTWISE
from jaxops._src.primitives.recurrence.translation.program import bind_anywhere
from jaxops._src.programs.loops import Loop
from jaxops._src.programs.sites import LeftAloneError

Values = dict[Atom, Any]


class Scope(NamedTuple):
    """What one call of the cell has."""

    constants: Values
    recurring: Values
    inputs: Sequence[Array]
    products: Sequence[Array]


Reader = Callable[[Scope], Array]


def by_sequence(array: Array, axis: int) -> Array:
    return jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def as_in_loop(array: Array, like: Any, axis: int) -> Array:
    """Undoes `by_sequence`."""
    shape = (*like.shape[:axis], *like.shape[axis + 1 :], like.shape[axis])
    return jnp.moveaxis(array.reshape(shape), -1, axis).astype(like.dtype)


def without_conversions(atom: Atom) -> Atom:
    step = atom.step
    is_conversion = step is not None and step.name == "convert_element_type"
    if (
        step
        and is_conversion
        and all(
            jnp.issubdtype(a.aval.dtype, jnp.floating) and a.aval.dtype.itemsize > 1
            for a in (atom, *step.operands)
        )
    ):
        return without_conversions(step.operands[0])
    return atom


def _joined(gates: Sequence[Array], dtype: Any) -> Array:
    return (gates[0] if len(gates) == 1 else jnp.concatenate(gates, 1)).astype(dtype)


class LoopCell:
    """`states` are what the steps start from, with their units along `axis`."""

    def __init__(self, loop: Loop, states: Sequence[Atom], axis: int) -> None:
        self.loop, self.states, self.hidden = loop, states, states[0].aval.shape[axis]
        self.sequences = states[0].aval.size // self.hidden
        self.axes = dict.fromkeys(states, axis)
        self.h: Atom | None = None
        # Each gives some gates from the values of the constants, and for inputs of one step's.
        self.weights, self.inputs = (
            list[Callable[[Values], Array]](),
            list[Callable[[Values], Array]](),
        )
        self.counts = {"weights": 0, "inputs": 0}
        self.hoisted, self.dtypes, self.precisions = list[Atom](), set[np.dtype](), set[Any]()
        self._readers, self._known = dict[Atom, Reader](), dict[Any, slice]()

    def read(self, atom: Atom, scope: Scope) -> Array:
        if atom not in scope.recurring:
            scope.recurring[atom] = self._readers[atom](scope)
        return scope.recurring[atom]

    def add(self, atom: Atom) -> int:
        """Makes a recurring atom readable, and gives its axis of units."""
        if atom not in self.axes:
            assert atom.step is not None
            self.axes[atom], self._readers[atom] = self._translated(atom.step, atom)
        return self.axes[atom]

    def _gates(self, width: int, step: Step) -> int:
        if width % self.hidden or not width:
            raise LeftAloneError(f"its step mixes units, with the operation {step.name}")
        return width // self.hidden

    def _reserve(
        self, kind: str, key: Any, gates: int, function: Callable[[Values], Array]
    ) -> slice:
        if key not in self._known:
            getattr(self, kind).append(function)
            self._known[key] = slice(self.counts[kind], self.counts[kind] + gates)
            self.counts[kind] += gates
        return self._known[key]

    def _unsplit(self, atom: Atom, shape: tuple[int, ...], axis: int) -> Atom | None:
        """An input that is split into gates stays whole, as XLA would copy to join them."""
        split, loop = atom.step, self.loop
        if split is None or split.name != "split" or atom not in loop.varying:
            return None
        read = {
            own for step in loop.steps if step.results[0] in loop.recurring for own in step.operands
        }
        is_whole = all(own in read and own.aval.shape == shape for own in split.results)
        return split.operands[0] if is_whole and split.params["axis"] == axis else None

    def _operand(self, atom: Atom, shape: tuple[int, ...], axis: int, step: Step) -> Reader:
        """Of a step whose result has `shape`."""
        loop, dtype, gates = self.loop, atom.aval.dtype, self._gates(shape[axis], step)
        if atom in loop.recurring:
            if self.add(atom) != axis or atom.aval.shape != shape:
                raise LeftAloneError(f"its step mixes units, with the operation {step.name}")
            return functools.partial(self.read, atom)
        if (number := loop.number_of(atom)) is not None:
            return lambda scope: _joined(
                [jnp.full_like(scope.products[0], number, dtype)] * gates, dtype
            )
        if (whole := self._unsplit(atom, shape, axis)) is not None:
            assert atom.step is not None
            start = sum(
                one.aval.shape[axis] for one in atom.step.results[: atom.step.results.index(atom)]
            )
            read = self._operand(whole, whole.aval.shape, axis, step)
            return lambda scope: lax.slice_in_dim(read(scope), start, start + shape[axis], axis=1)
        # What is the same for all units takes one gate.
        own = gates if axis in jaxprs.varying_axes(atom) else 1

        def spread(values: Values) -> Array:
            (array,) = loop.evaluate([atom], values)
            if own < gates and jnp.ndim(array):
                array = lax.slice_in_dim(array, 0, 1, axis=axis)
            return by_sequence(
                jnp.broadcast_to(array, (*shape[:axis], own * self.hidden, *shape[axis + 1 :])),
                axis,
            )

        if atom not in loop.varying:
            return lambda scope: _joined([spread(scope.constants)] * (gates // own), dtype)
        if dtype != np.bool_ and not jnp.issubdtype(dtype, jnp.floating):
            raise LeftAloneError(f"its cell takes an input of {dtype}")
        self.hoisted.append(atom)
        self.dtypes |= {dtype} - {np.dtype(bool)}
        place = self._reserve("inputs", (atom, axis), own, spread)
        return lambda scope: _joined([*scope.inputs[place]] * (gates // own), dtype)

    def _translated(self, step: Step, result: Atom) -> tuple[int, Reader]:
        name, params, shape = step.name, step.params, result.aval.shape
        if name == "dot_general":
            return self._product(step)
        first = next(atom for atom in step.operands if atom in self.loop.recurring)
        axis, old = self.add(first), first.aval.shape
        same = functools.partial(self.read, first)
        if name in ELEMENTWISE:
            readers = [self._operand(atom, shape, axis, step) for atom in step.operands]
            return axis, lambda scope: bind_anywhere(
                step, vary_together([r(scope) for r in readers])
            )
        if name in jaxprs.CUSTOM_CALLS and axis == len(old) - 1 and len(old) <= 2 and shape == old:
            return axis, self._custom_call(step, result, axis)
        if name in ("pvary", "name"):
            return axis, same
        if name == "transpose" and (
            rest := [a for a in params["permutation"] if a != axis]
        ) == sorted(rest):
            return params["permutation"].index(axis), same
        if name in ("reshape", "squeeze", "broadcast_in_dim"):
            before, after = ([i for i, size in enumerate(own) if size != 1] for own in (old, shape))
            is_permuted = name == "reshape" and params["dimensions"]
            if [old[i] for i in before] == [shape[i] for i in after] and not is_permuted:
                return after[before.index(axis)], same
        if name == "concatenate" and params["dimension"] == axis:
            readers = [self._operand(atom, atom.aval.shape, axis, step) for atom in step.operands]
            return axis, lambda scope: jnp.concatenate([r(scope) for r in readers], 1)
        if name in ("split", "slice") and math.prod(shape) == shape[axis] * self.sequences:
            if name == "slice":
                start = params["start_indices"][axis] if set(params["strides"] or [1]) == {1} else 1
            else:
                start = (
                    sum(params["sizes"][: step.results.index(result)])
                    if params["axis"] == axis
                    else 1
                )
            if start % self.hidden == 0 and self._gates(shape[axis], step):
                return axis, lambda scope: lax.slice_in_dim(
                    same(scope), int(start), int(start) + shape[axis], axis=1
                )
        raise LeftAloneError(f"its step mixes units, or has no kernel, with the operation {name}")

    def _custom_call(self, step: Step, result: Atom, axis: int) -> Reader:
        """It is bound as it was traced, which keeps its rule."""
        loop = self.loop
        readers = {
            atom: self._operand(atom, result.aval.shape, axis, step)
            for atom in step.operands
            if atom in loop.recurring or atom in loop.varying
        }
        if any(atom.aval.shape != result.aval.shape for atom in readers):
            raise LeftAloneError("a function with a custom derivative broadcasts an input")

        def read(scope: Scope) -> Array:
            def call(*arrays: Array) -> Array:
                values = scope.constants | dict(zip(readers, arrays, strict=True))
                return jaxprs.bind(step, loop.evaluate(step.operands, values))[
                    step.results.index(result)
                ]

            return (call if axis else jax.vmap(call))(*(own(scope) for own in readers.values()))

        return read

    def _product(self, step: Step) -> tuple[int, Reader]:
        loop, (contracted, batched) = self.loop, step.params["dimension_numbers"]
        side = int(step.operands[0] not in loop.recurring)
        x, weights, result = step.operands[side], step.operands[1 - side], step.results[0].aval
        if weights in loop.recurring or weights in loop.varying:
            raise LeftAloneError("its state meets weights that change from step to step")
        if batched[0] or len(contracted[0]) != 1 or weights.aval.ndim != 2:
            raise LeftAloneError("its state's product is not with one matrix")
        (along,), (rows_axis,), axis = (
            contracted[side],
            contracted[1 - side],
            0 if side else result.ndim - 1,
        )
        gates, x = self._gates(result.shape[axis], step), without_conversions(x)
        self.dtypes |= {atom.aval.dtype for atom in step.operands}
        self.precisions.add(step.params["precision"])
        # As Haiku does, the input and the state may be joined for one product.
        is_joined = x.step and x.step.name == "concatenate" and x.step.params["dimension"] == along
        parts, terms, start = x.step.operands if x.step and is_joined else [x], [], 0
        for part in parts:
            rows = slice(start, start := start + part.aval.shape[along])

            def matrix(values: Values, rows: slice = rows) -> Array:
                return jnp.moveaxis(loop.evaluate([weights], values)[0], rows_axis, 0)[rows]

            own = self._of_state if part in loop.recurring else self._of_input
            terms.append(own(part, along, matrix, gates, step))
        return axis, lambda scope: functools.reduce(operator.add, (t(scope) for t in terms))

    def _of_input(self, x: Atom, along: int, matrix: Any, gates: int, step: Step) -> Reader:
        dtype = step.results[0].aval.dtype

        def product(values: Values) -> Array:
            options = {"precision": step.params["precision"], "preferred_element_type": dtype}
            weights = matrix(values)
            rows = by_sequence(self.loop.evaluate([x], values)[0], along).astype(weights.dtype)
            return jnp.dot(rows, weights, **options)

        self.hoisted.append(x)
        self.dtypes.add(dtype)
        place = self._reserve("inputs", (step, x, len(self._known)), gates, product)
        return lambda scope: _joined(scope.inputs[place], dtype)

    def _of_state(self, x: Atom, along: int, matrix: Any, gates: int, step: Step) -> Reader:
        """A choice or a factor for each sequence is applied to the product instead."""
        loop, x, dtype = self.loop, without_conversions(x), step.results[0].aval.dtype
        if x in self.states and self.h in (None, x) and along == self.axes[x]:
            self.h, place = x, self._reserve("weights", (step, len(self._known)), gates, matrix)
            return lambda scope: _joined(scope.products[place], dtype)
        inner, operands = x.step, x.step.operands if x.step and x not in self.states else []
        moving = [atom for atom in operands if atom in loop.recurring]
        if inner is None or len(moving) != 1 or moving[0].aval.shape != x.aval.shape:
            raise LeftAloneError("its step has a product of something other than one state")
        outer = [atom for atom in operands if atom is not moving[0]]
        is_by_sequence = bool(outer) and along not in jaxprs.varying_axes(outer[0])
        is_choice = inner.name == "select_n" and len(outer) == 2 and operands[0].aval.dtype == bool
        if not is_by_sequence or not (
            inner.name == "mul" or (is_choice and operands[0] is outer[0])
        ):
            raise LeftAloneError("its step has a product of something other than one state")
        plain = self._of_state(moving[0], along, matrix, gates, step)
        factor = self._operand(outer[0], x.aval.shape, along, inner)

        def spread(scope: Scope) -> Array:
            return jnp.concatenate([factor(scope)] * gates, 1)

        if inner.name == "mul":
            return lambda scope: spread(scope).astype(dtype) * plain(scope)
        if outer[1] in loop.varying:
            raise LeftAloneError("its step has a product of something other than one state")

        def other(scope: Scope) -> Array:
            if loop.number_of(outer[1]) == 0:
                return jnp.zeros_like(plain(scope))
            weights, (value,) = matrix(scope.constants), loop.evaluate(outer[1:], scope.constants)
            rows = by_sequence(value, along).astype(weights.dtype)
            return jnp.dot(rows, weights, precision=step.params["precision"]).astype(dtype)

        cases = [plain if atom is moving[0] else other for atom in operands[1:]]
        return lambda scope: jnp.where(spread(scope), cases[1](scope), cases[0](scope))
