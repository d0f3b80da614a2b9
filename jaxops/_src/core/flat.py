"""The one walker of jaxprs: a flat view of one, to search, cut up and run."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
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


def bodies_of(equation: Any) -> list[Any]:
    """All its jaxprs."""
    values = (
        own
        for value in equation.params.values()
        for own in (value if type(value) is tuple else [value])
    )
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def file_of(equation: Any) -> str:
    """That defines the function which a `jit` calls. For other equations it is empty."""
    is_jit = equation.primitive.name == "jit"
    return (is_jit and body_of(equation).jaxpr.debug_info.func_filename) or ""


def is_call(equation: Any) -> bool:
    return equation.primitive.name in CALLS


def flatten(jaxpr: Any, enters: Callable[[Any], bool] = is_call) -> Flat:
    """Inlines the calls that `enters` picks."""
    steps = []

    def add(jaxpr: Any, operands: Sequence[Atom], call: Any = None) -> list[Atom]:
        inner, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        given = [*map(Atom, (variable.aval for variable in inner.constvars), constants), *operands]
        atoms = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

        def read(atom: Any) -> Atom:
            return Atom(atom.aval, atom.val) if isinstance(atom, core.Literal) else atoms[atom]

        for equation in inner.eqns:
            own = [*map(read, equation.invars)]
            if enters(equation):
                results = add(body_of(equation), own, call or equation)
            else:
                if call:  # A function that was traced once has the lines of its first caller.
                    equation = equation.replace(source_info=call.source_info)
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


def without_repeats(flat: Flat) -> Flat:
    """Equal steps and equal numbers become one. It changes the steps."""
    steps, numbers = dict[Any, Step](), dict[Any, Atom]()

    def number(atom: Atom) -> Atom:
        is_number = not isinstance(atom.value, jax.Array) and atom.aval.size == 1
        return (
            numbers.setdefault((atom.aval, repr(np.asarray(atom.value).item())), atom)
            if is_number
            else atom
        )

    def add(step: Step, operands: list[Atom]) -> list[Atom]:
        step.operands = operands
        # A custom VJP need not be linear, so two calls' cotangents must stay apart.
        is_unique = step.equation.effects or step.name == "custom_vjp_call"
        key = step if is_unique else (step.name, *step.params.items(), *operands)
        return steps.setdefault(key, step).results

    results = run(flat, flat.arguments, add, number)
    return between([*steps.values()], flat.arguments, results)


def source_of(atom: Atom) -> tuple[Atom, tuple[int, ...]]:
    """What `atom` is a broadcast of, and the axis of `atom` that each of its axes became."""
    if atom.step is None or atom.step.name not in ("broadcast_in_dim", "pvary"):
        return atom, tuple(range(atom.aval.ndim))
    source, axes = source_of(atom.step.operands[0])
    places = atom.step.params.get("broadcast_dimensions", range(atom.aval.ndim))
    return source, tuple(places[axis] for axis in axes)


def varying_axes(atom: Atom) -> set[int]:
    source, axes = source_of(atom)
    return {axis for axis, size in zip(axes, source.aval.shape, strict=True) if size != 1}


def number_of(atom: Atom) -> Any:
    """The one number that fills `atom`, if the jaxpr shows it, and else None."""
    source, _ = source_of(atom)
    if source.step and source.step.name == "convert_element_type":
        number = number_of(source.step.operands[0])
        return number if number is None else np.asarray(number).astype(atom.aval.dtype).item()
    is_known = source.value is not None and not isinstance(source.value, jax.Array)
    return np.asarray(source.value).item() if is_known and source.aval.size == 1 else None


def opened(jaxpr: Any) -> Any:
    """With its constants as its first arguments."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner.replace(constvars=[], invars=[*inner.constvars, *inner.invars])


def rebuilt(jaxpr: Any, flat: Flat) -> Any:
    """`jaxpr` with the steps and results of `flat`, which takes what `opened(jaxpr)` does."""
    inner, equations = getattr(jaxpr, "jaxpr", jaxpr), []

    def add(step: Step, operands: list[Any]) -> list[Any]:
        results = [core.Var(atom.aval) for atom in step.results]
        equations.append(step.equation.replace(invars=operands, outvars=results))
        return results

    results = run(
        flat, [*inner.constvars, *inner.invars], add, lambda a: core.Literal(a.value, a.aval)
    )
    new = inner.replace(eqns=equations, outvars=results, debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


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
