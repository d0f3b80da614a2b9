"""A user's cell as the primitives hold it: programs for one unit, and their C++."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.dtypes import has_x64
from jaxops._src.core.flat import Atom, Flat
from jaxops._src.primitives.recurrence import translation
from jaxops._src.primitives.recurrence.translation import UntranslatableError, expressions
from jaxops._src.primitives.recurrence.user_cell import residuals
from jaxops._src.primitives.recurrence.user_cell.closure import hoisted
from jaxops._src.primitives.recurrence.user_cell.tracing import Arrays, TracedCell
from jaxops._src.primitives.recurrence.user_cell.units import Units, count_pieces

MOST_GATES, MOST_STATES, MOST_PARAMETERS = 8, 4, 16


def _split_to_store(count: int) -> tuple[int, int]:
    """Into two arrays, so that a unit's part of each is whole vectors of 1, 2 or 4."""
    first = count if count < 3 else (count + 1) // 4 * 4
    return first, max(count - first, 0)


def _as_numbers(atoms: Sequence[Atom], varying: set[Atom]) -> list[Atom]:
    """Arrays of floats cannot hold integers, so those are computed again from their operands."""
    numbers, rest = dict[Atom, None](), [*dict.fromkeys(atoms)]
    for atom in rest:
        if atom.step and residuals.is_integer(atom):
            rest += [own for own in atom.step.operands if own in varying and own not in rest]
        elif atom in varying:
            numbers[atom] = None
    return [*numbers]


class Derivative(NamedTuple):
    forward: Flat  # the next state, and what is saved
    prepare: Flat  # from that to what is kept: all that needs no cotangent
    backward: Flat


class UserCell:
    """Its parameters are what it computes from its closure, as [batch, hidden] arrays.

    Raises `UntranslatableError` for a cell that has no such form.
    """

    def __init__(self, traced: TracedCell) -> None:
        self.states, self.gates, self.others = traced.states, traced.gates, traced.others
        if self.gates > MOST_GATES or self.states > MOST_STATES:
            raise UntranslatableError(f"more than {MOST_GATES} gates or {MOST_STATES} states")
        flat, own = jaxprs.flatten(traced.jaxpr), self.states + 2 * self.gates
        like = flat.arguments[-1].aval
        if like.dtype.kind != "f":
            raise UntranslatableError(f"a state of {like.dtype}")
        self._real, self._units = like.dtype, Units(like, widens=traced.widens)
        self._has_x64 = has_x64()
        self._outer, self._inner = hoisted(flat, flat.arguments[:-own])
        self._pieces = [self._count_pieces(atom.aval, like) for atom in self._outer.results]
        self.parameters = sum(self._pieces)
        if self.parameters > MOST_PARAMETERS:
            raise UntranslatableError(f"more than {MOST_PARAMETERS} closed-over values for a unit")
        self._counts = {"parameter": self.parameters, "state": self.states}
        self._counts |= {"input": self.gates, "product": self.gates}
        self._plain = translation.trace_program(self, [*self._counts.values()], self._real)
        # Only a custom rule can bring what the cell itself does not have.
        has_rules = any(step.name in jaxprs.CUSTOM_CALLS for step in self._inner.steps)
        programs = (self._plain, *(self._derivative if has_rules else ()))
        steps = [step for program in programs for step in program.steps]
        self.has_sums = any(step.name == "reduce_sum" for step in steps)
        for step in steps:
            if step.name != "reduce_sum":
                expressions.template(step, self._real)

    def __repr__(self) -> str:
        return f"UserCell(gates={self.gates}, states={self.states}, parameters={self.parameters})"

    def _count_pieces(self, aval: Any, like: Any) -> int:
        fits = aval.ndim < 2 or aval.shape[0] in (1, like.shape[0])
        if not fits or self._units.dtype_of(aval) not in (like.dtype, bool):
            raise UntranslatableError(f"a closed-over {aval.dtype} array of shape {aval.shape}")
        return count_pieces(aval, like.shape[1])

    @functools.cached_property
    def _derivative(self) -> Derivative:
        def both(*arrays: Arrays) -> Any:
            new, pull_back = jax.vjp(self, *arrays[:-1])
            return new, pull_back(arrays[-1])

        counts = [*self._counts.values(), self.states]
        with jax.enable_x64(self._has_x64):  # the first use may be outside the caller's setting
            whole = translation.trace_program(both, counts, self._real)
        primals, cotangents = whole.arguments[: -self.states], whole.arguments[-self.states :]
        parameters, gradients = primals[: self.parameters], whole.results[self.states :]
        linear = jaxprs.reached_from(cotangents, whole.steps)
        last = jaxprs.between([s for s in whole.steps if s.results[0] in linear], [], gradients)
        used = [*(atom for step in last.steps for atom in step.operands), *gradients]
        varying = jaxprs.reached_from(primals, whole.steps) - linear - set(parameters)
        varying |= {step.results[0] for step in whole.steps if step.name == "reduce_sum"} - linear
        kept = _as_numbers([atom for atom in used if atom in varying], varying)
        first = jaxprs.between(whole.steps, [], kept).steps
        saved = residuals.fewest_to_save(primals[self.parameters :], first, kept)

        return Derivative(
            jaxprs.between(whole.steps, primals, whole.results[: self.states] + saved),
            jaxprs.between(whole.steps, parameters + saved, kept),
            jaxprs.between(whole.steps, parameters + kept + cotangents, gradients),
        )

    @property
    def saved(self) -> tuple[int, int]:
        """How many slopes and links a unit has."""
        return _split_to_store(len(self._derivative.forward.results) - self.states)

    @property
    def shares_gradients(self) -> bool:
        """Whether the inputs' are the products'."""
        gradients = self._derivative.backward.results
        return gradients[-2 * self.gates : -self.gates] == gradients[-self.gates :]

    def parameters_from(self, closure: Sequence[Array]) -> list[Array]:
        """Each broadcasts to [batch, hidden]."""
        return [
            piece
            for array, count in zip(jaxprs.run(self._outer, closure), self._pieces, strict=True)
            for piece in (jnp.split(array, count, -1) if count > 1 else [jnp.asarray(array)])
        ]

    def __call__(self, parameters: Arrays, *arrays: Arrays) -> Arrays:
        """The next state, from the state, inputs and products. All arrays have one shape."""
        rest, atoms = iter(parameters), self._outer.results
        closure = [
            [next(rest).astype(self._units.dtype_of(atom.aval)) for _ in range(count)]
            for atom, count in zip(atoms, self._pieces, strict=True)
        ]
        own = [[array] for group in arrays for array in group]
        return tuple(array for (array,) in self._units.run(self._inner, closure + own))

    def step_and_save(self, parameters: Arrays, *arrays: Arrays) -> tuple[Arrays, Arrays]:
        """Also gives the slopes, and after them the links."""
        results = translation.evaluate(
            self._derivative.forward, sum(arrays, parameters), arrays[0][0]
        )
        saved = [array.astype(self._real) for array in results[self.states :]]
        return tuple(results[: self.states]), (*saved, *saved[-1:] * (sum(self.saved) - len(saved)))

    def step_back(self, parameters: Arrays, saved: Arrays, later: Arrays) -> list[Arrays]:
        """The gradients of the parameters, state, inputs and products."""
        atoms = self._derivative.prepare.arguments[self.parameters :]
        saved = tuple(a.astype(atom.aval.dtype) for a, atom in zip(saved, atoms, strict=False))
        kept = translation.evaluate(self._derivative.prepare, parameters + saved, later[0])
        rest = iter(
            translation.evaluate(self._derivative.backward, [*parameters, *kept, *later], later[0])
        )
        return [tuple(next(rest) for _ in range(count)) for count in self._counts.values()]

    def _source(self, saved: tuple[int, int], *functions: Any, **constants: int) -> str:
        constants |= {"Gates": self.gates, "States": self.states, "Parameters": self.parameters}
        constants |= {
            "HasSums": self.has_sums,
            "Others": self.others,
            "Slopes": saved[0],
            "Links": saved[1],
        }
        sources = (translation.function_source(*own, real=self._real) for own in functions)
        return translation.struct_source("UserCell", constants, *sources)

    def forward_source(self, *, save: bool) -> str:
        """This and the next are as src/recurrence/cuda/user_passes.cuh takes them."""
        program: Flat = self._derivative.forward if save else self._plain
        outputs = {"next": self.states, "saved": len(program.results) - self.states}
        saved = self.saved if save else (0, 0)
        return self._source(saved, ("Forward", program, self._counts, outputs))

    def backward_source(self) -> str:
        parameters, kept = (
            {"parameter": self.parameters},
            {"kept": len(self._derivative.prepare.results)},
        )
        saved = {"saved": len(self._derivative.prepare.arguments) - self.parameters}
        gradients = {f"d_{name}": count for name, count in self._counts.items()}
        return self._source(
            self.saved,
            ("Prepare", self._derivative.prepare, parameters | saved, kept),
            (
                "Backward",
                self._derivative.backward,
                parameters | kept | {"d_next": self.states},
                gradients,
            ),
            Kept=kept["kept"],
        )


@functools.lru_cache(maxsize=256)
def translated(traced: TracedCell) -> UserCell | str:
    """Or what is in the way. One trace gives one cell, so that `jit` finds what it has compiled."""
    try:
        return UserCell(traced)
    except UntranslatableError as error:
        return str(error)
