"""Runs a cell's steps on arrays of any shape, with its custom derivatives.

The cell was traced on [batch, hidden]. Here each of its values is a list of pieces, one for each
gate that it spans, which all have the caller's shape. A single piece stands for all gates.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.dtypes import NATIVE_DTYPES, is_inexact
from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.primitives.recurrence.translation import UntranslatableError, expressions, program

Pieces = list[Array]
_MOVES = {"pvary", "name", "sharding_constraint", "reshard"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}


def count_pieces(aval: Any, hidden: int) -> int:
    width = aval.shape[-1] if aval.ndim else 1
    if aval.ndim > 2 or width == 0 or (width != 1 and width % hidden):
        raise UntranslatableError(f"an array of shape {aval.shape}")
    return max(width // hidden, 1)


def _spread(pieces: Pieces, count: int) -> Pieces:
    return pieces * count if len(pieces) == 1 else pieces


def _inexact(values: Sequence[Any], atoms: Sequence[Atom]) -> list[Any]:
    return [own for own, atom in zip(values, atoms, strict=True) if is_inexact(atom.aval.dtype)]


@functools.lru_cache(maxsize=1024)
def rule_of(step: Step) -> Flat:
    """Takes the operands and then the tangents, or for a custom VJP the results' cotangents.

    Gives the derivatives, and then the results as the rule has them.
    """

    def apply(operands: list[Array], linear: list[Array]) -> Any:
        def call(*floats: Array) -> Any:
            moving = iter(floats)
            given = [next(moving) if is_inexact(own.dtype) else own for own in operands]
            results = jaxprs.bind(step, given)
            return _inexact(results, step.results), results

        floats = _inexact(operands, step.operands)
        if step.name == "custom_vjp_call":
            _, pull_back, results = jax.vjp(call, *floats, has_aux=True)
            return pull_back(linear), results
        return jax.jvp(call, floats, linear, has_aux=True)[1:]

    moving = step.results if step.name == "custom_vjp_call" else step.operands
    avals = [[atom.aval for atom in atoms] for atoms in (step.operands, _inexact(moving, moving))]
    with step.equation.ctx.manager:
        flat = jaxprs.flatten(jax.make_jaxpr(apply)(*avals))
    return jaxprs.between(flat.steps, flat.arguments, flat.results)


class Units:
    def __init__(self, like: Any, *, widens: bool) -> None:
        (self.batch, self.hidden), self.real, self.widens = like.shape, like.dtype, widens

    def dtype_of(self, aval: Any) -> np.dtype:
        is_narrow = aval.dtype in NATIVE_DTYPES and aval.dtype.itemsize < self.real.itemsize
        is_free = aval.weak_type or (self.widens and is_narrow)
        return (
            self.real
            if is_free and is_inexact(aval.dtype) and aval.dtype.kind != "c"
            else aval.dtype
        )

    def _widened(self, step: Step) -> Step:
        def atoms(old: list[Atom]) -> list[Atom]:
            return [Atom(atom.aval.update(dtype=self.dtype_of(atom.aval))) for atom in old]

        equation, results = step.equation, atoms(step.results)
        if step.name == "convert_element_type":
            equation = equation.replace(params={**step.params, "new_dtype": results[0].aval.dtype})
        return Step(equation, atoms(step.operands), results)

    def run(self, flat: Flat, arguments: Sequence[Pieces]) -> list[Pieces]:
        like = next(pieces[0] for pieces in arguments if pieces)
        # A vector has an element for each unit, unless it is listed here.
        by_sequence, uniform = set[Atom](), set[Atom]()

        def constant(atom: Atom) -> Pieces:
            if isinstance(atom.value, jax.core.Tracer) or atom.aval.size != 1:
                raise UntranslatableError("an array that a function inside the cell closes over")
            number = Atom(atom.aval.update(dtype=self.dtype_of(atom.aval)), atom.value)
            expressions.type_of(number.aval, self.real)
            return [program.filled(like, number)]

        def axes(atom: Atom) -> dict[int, int]:
            """Those that matter. 0 means the sequences, and 1 the units."""
            shape = () if atom in uniform else atom.aval.shape
            if len(shape) > 2:
                raise UntranslatableError(f"an array of shape {shape}")
            labels = (0, 1) if len(shape) == 2 else (int(atom not in by_sequence),)
            return {i: labels[i] for i, size in enumerate(shape) if size != 1}

        def apply(step: Step, operands: list[Pieces]) -> Sequence[Pieces]:
            if step.name in _MOVES:
                results: Sequence[Pieces] = operands
            elif step.name in _RESHAPES:
                _check_places(step, axes(step.operands[0]))
                results = operands[:1]
            elif step.name in jaxprs.CUSTOM_CALLS and by_sequence.isdisjoint(step.operands):
                return self._custom_call(step, operands)
            elif step.name in ("concatenate", "split", "slice", "reduce_sum"):
                results = self._across_gates(step, operands)
            else:
                expressions.template(wide := self._widened(step), self.real)
                if len({axes(a).get(0) for a in step.operands if a.aval.ndim == 1} - {None}) > 1:
                    raise UntranslatableError("a vector of sequences beside one of units")
                spread = (_spread(pieces, max(map(len, operands))) for pieces in operands)
                results = [[program.bind_anywhere(wide, own) for own in zip(*spread, strict=True)]]
            labels = {label for atom in step.operands for label in axes(atom).values()}
            if not labels:
                uniform.update(step.results if len(results[0]) == 1 else ())
            elif step.results[0].aval.ndim == 1 and 0 in labels:
                by_sequence.update(step.results)
            return results

        results = jaxprs.run(flat, arguments, apply, constant)
        if not by_sequence.isdisjoint(flat.results):
            raise UntranslatableError("a derivative rule that sums over units")
        return [*map(self._all_pieces, results, flat.results)]

    def _all_pieces(self, pieces: Pieces, atom: Atom) -> Pieces:
        return _spread(pieces, count_pieces(atom.aval, self.hidden))

    def _across_gates(self, step: Step, operands: list[Pieces]) -> list[Pieces]:
        params, shape = step.params, step.operands[0].aval.shape
        widths = [atom.aval.shape[-1] for atom in (*step.operands, *step.results) if atom.aval.ndim]
        if step.name == "slice":
            starts = params["start_indices"]
            is_last = set(params["strides"] or [1]) == {1} and starts[-1] % self.hidden == 0
            is_last &= step.results[0].aval.shape[:-1] == shape[:-1]
        else:
            is_last = params.get("axes", (params.get("axis", params.get("dimension")),)) == (1,)
        is_sum = step.name == "reduce_sum"
        is_by_gate = all(width and width % self.hidden == 0 for width in widths[: is_sum or None])
        if len(shape) != 2 or not is_last or not is_by_gate:
            raise UntranslatableError(f"the operation {step.name}")
        pieces = [p for own in map(self._all_pieces, operands, step.operands) for p in own]
        if is_sum:
            if pieces[0].dtype != self.real:
                raise UntranslatableError(f"the operation {step.name} on {pieces[0].dtype}")
            return [[program.over_units(functools.reduce(operator.add, pieces))]]
        rest = iter(pieces[starts[-1] // self.hidden if step.name == "slice" else 0 :])
        return [[next(rest) for _ in range(a.aval.shape[1] // self.hidden)] for a in step.results]

    def _custom_call(self, step: Step, operands: list[Pieces]) -> list[Pieces]:
        def call(*operands: Pieces) -> list[Pieces]:
            return self.run(jaxprs.flatten(jaxprs.body_of(step.equation)), operands)

        def with_zeros(
            floats: Sequence[Any], atoms: Sequence[Atom], zero: Callable[..., Any]
        ) -> Any:
            rest = iter(floats)
            return [
                next(rest) if is_inexact(a.aval.dtype) else zero(i) for i, a in enumerate(atoms)
            ]

        def push_forward(primals: Any, tangents: Any) -> Any:
            both = self.run(rule_of(step), [*primals, *_inexact(tangents, step.operands)])
            results = both[-len(step.results) :]
            zeros = jax.tree.map(lambda array: np.zeros(array.shape, jax.dtypes.float0), results)
            return results, with_zeros(both, step.results, zeros.__getitem__)

        def forward(*primals: Pieces) -> Any:
            (arguments, steps, results), count = rule_of(step), len(step.results)
            own = jaxprs.between(steps, arguments[: len(primals)], results[-count:])
            return self.run(own, primals), primals

        def pull_back(primals: Any, cotangents: Any) -> Any:
            # A piece's cotangent is one term of a broadcast value's, and a rule may not be linear.
            rule = rule_of(step)
            moving = jaxprs.reached_from(rule.arguments, rule.steps)
            for atom in (*step.results, *filter(moving.__contains__, rule.results)):
                if atom.aval.shape != (
                    self.batch,
                    count_pieces(atom.aval, self.hidden) * self.hidden,
                ):
                    raise UntranslatableError(f"a custom_vjp on shape {atom.aval.shape}")
            floats = self.run(rule_of(step), [*primals, *_inexact(cotangents, step.results)])
            return tuple(with_zeros(floats, step.operands, lambda _: None))

        function: Any
        if step.name == "custom_jvp_call":
            (function := jax.custom_jvp(call)).defjvp(push_forward)
        else:
            (function := jax.custom_vjp(call)).defvjp(forward, pull_back)
        return function(*map(self._all_pieces, operands, step.operands))


def _check_places(step: Step, axes: dict[int, int]) -> None:
    """A change of shape must leave the sequences first and the units last."""
    old, new = step.operands[0].aval.shape, step.results[0].aval.shape
    if step.name == "broadcast_in_dim":
        places = [step.params["broadcast_dimensions"][axis] for axis in axes]
    else:
        places = [axis for axis, size in enumerate(new) if size != 1] if axes else []
    is_permuted = step.name == "reshape" and step.params["dimensions"]
    is_kept = [new[place] for place in places] == [old[axis] for axis in axes]
    if len(new) > 2 or is_permuted or not is_kept or (len(new) == 2 and places != [*axes.values()]):
        raise UntranslatableError(f"the operation {step.name} from shape {old} to {new}")
