"""The one walker of jaxprs: a flat view of one, to search, cut up and run."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint"})
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(eq=False, slots=True)
class Atom:
    aval: Any
    value: Any = None  # of a constant
    step: "Step | None" = None  # that computes it


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    equation: Any
    operands: list[Atom]
    results: list[Atom]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


class Flat(NamedTuple):
    arguments: list[Atom]
    steps: list[Step]
    results: list[Atom]


def body_of(equation: Any) -> Any:
    """The jaxpr of one of the CALLS or CUSTOM_CALLS."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def is_call(equation: Any) -> bool:
    return equation.primitive.name in CALLS


def flatten(jaxpr: Any, enters: Callable[[Any], bool] = is_call) -> Flat:
    """Inlines the calls that `enters` picks."""
    steps = []

    def add(jaxpr: Any, operands: Sequence[Atom]) -> list[Atom]:
        inner, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        given = [*map(Atom, (variable.aval for variable in inner.constvars), constants), *operands]
        atoms = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

        def read(atom: Any) -> Atom:
            return Atom(atom.aval, atom.val) if isinstance(atom, core.Literal) else atoms[atom]

        for equation in inner.eqns:
            own = [*map(read, equation.invars)]
            if enters(equation):
                results = add(body_of(equation), own)
            else:
                steps.append(step := Step(equation, own, []))
                results = step.results = [Atom(v.aval, None, step) for v in equation.outvars]
            atoms.update(zip(equation.outvars, results, strict=True))
        return [*map(read, inner.outvars)]

    arguments = [Atom(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
    return Flat(arguments, steps, add(jaxpr, arguments))


def between(steps: Sequence[Step], arguments: Iterable[Atom], results: Iterable[Atom]) -> Flat:
    """With those of `steps` that lead from `arguments` to `results`, or that have effects."""
    flat = Flat([*arguments], [], [*results])
    given = set(flat.arguments)
    needed = set(flat.results) - given
    for step in reversed(steps):
        if step.equation.effects or not needed.isdisjoint(step.results):
            flat.steps.append(step)
            needed.update(atom for atom in step.operands if atom not in given)
    flat.steps.reverse()
    return flat


def reached_from(atoms: Iterable[Atom], steps: Sequence[Step]) -> set[Atom]:
    reached = set(atoms)
    for step in steps:
        if not reached.isdisjoint(step.operands):
            reached.update(step.results)
    return reached


def bind(step: Step, operands: Sequence[Any]) -> list[Any]:
    """The step as it was traced."""
    equation = step.equation
    params = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def run(
    flat: Flat,
    arguments: Iterable[Any],
    apply: Callable[[Step, list[Any]], Sequence[Any]] = bind,
    constant: Callable[[Atom], Any] = lambda atom: atom.value,
) -> list[Any]:
    values = dict(zip(flat.arguments, arguments, strict=True))

    def read(atom: Atom) -> Any:
        return values[atom] if atom in values else constant(atom)

    for step in flat.steps:
        values.update(zip(step.results, apply(step, [*map(read, step.operands)]), strict=True))
    return [*map(read, flat.results)]
