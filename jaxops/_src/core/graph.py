"""A jaxpr as a graph, in which each value knows its producer and its users.

The cells, the sparse gradients and `accelerate` all read programs through it. Nothing here recurses
along a chain of equations, so a program may be of any length.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import jaxprs
from jaxops._src.core.jaxprs import AnyJaxpr, aval_of

Meaning = TypeVar("Meaning")  # of a value, to one interpreter: an array, an expression, a number
_Atom = core.Var | core.Literal
Number = bool | int | float | complex
_BROADCASTS = ("broadcast_in_dim", "pvary")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An argument, a constant, or the result of an equation."""

    aval: ShapedArray
    constant: object = None
    # Printing it would print every path through the program before it.
    producer: "Equation | None" = dataclasses.field(default=None, repr=False)
    # In a twin of programs/explicit_axes.py: the type that it has on Explicit axes, if it has one.
    explicit: ShapedArray | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Equation:
    traced: core.JaxprEqn  # for its primitive, parameters, effects and source; not its variables
    operands: list[Value]
    results: list[Value]
    name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.name = jaxprs.kind_of(self.traced)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.traced.params


def bind(equation: Equation, operands: Sequence[object]) -> list[jax.Array]:
    """Applies the equation as it was traced."""
    traced = equation.traced
    params = traced.primitive.get_bind_params(traced.params)
    with traced.ctx.manager:
        results = traced.primitive.bind(*operands, **params)
    return results if traced.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Its equations are in an order in which they can run."""

    arguments: list[Value]
    equations: list[Equation]
    results: list[Value]

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Equation]]:
        """The equations that read a value, once for each place. Being a result is no use."""
        users = collections.defaultdict(list)
        for equation in self.equations:
            for operand in equation.operands:
                users[operand].append(equation)
        return users

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Of its equations."""
        return frozenset(equation.name for equation in self.equations)

    def between(self, arguments: Iterable[Value], results: Iterable[Value]) -> "Graph":
        """With the equations that lead from `arguments` to `results`, and those with effects."""
        arguments, results = list(arguments), list(results)
        given = set(arguments)
        needed = set(results) - given
        kept = []
        for equation in reversed(self.equations):
            if equation.traced.effects or not needed.isdisjoint(equation.results):
                kept.append(equation)
                needed.update(value for value in equation.operands if value not in given)
        return Graph(arguments, kept[::-1], results)

    def pruned(self) -> "Graph":
        """Without the equations that no result needs."""
        return self.between(self.arguments, self.results)

    def reached_from(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that depends on them."""
        reached = set(values)
        for equation in self.equations:
            if not reached.isdisjoint(equation.operands):
                reached.update(equation.results)
        return reached

    def interpret(
        self,
        arguments: Iterable[Meaning],
        apply: Callable[[Equation, list[Meaning]], Sequence[Meaning]],
        constant: Callable[[Value], Meaning],
    ) -> list[Meaning]:
        """The results' meanings, where `apply` gives those of one equation's results."""
        meanings = dict(zip(self.arguments, arguments, strict=True))

        def read(value: Value) -> Meaning:
            return meanings[value] if value in meanings else constant(value)

        for equation in self.equations:
            results = apply(equation, [read(value) for value in equation.operands])
            meanings.update(zip(equation.results, results, strict=True))
        return [read(value) for value in self.results]

    def run(
        self,
        arguments: Iterable[object],
        apply: Callable[[Equation, list[Any]], Sequence[Any]] = bind,
    ) -> list[Any]:
        """On arrays, or on whatever else `apply` takes beside arrays."""
        return self.interpret(arguments, apply, lambda value: value.constant)


def from_jaxpr(
    jaxpr: AnyJaxpr,
    inlines: Callable[[core.JaxprEqn], bool] = jaxprs.is_call,
    arguments: Sequence[Value] | None = None,
) -> Graph:
    """Inlines the calls that `inlines` picks. With `arguments`, it continues another graph."""
    equations = []

    def add(jaxpr: AnyJaxpr, operands: Sequence[Value], call: core.JaxprEqn | None) -> list[Value]:
        inner = jaxprs.without_constants(jaxpr)
        values = dict(zip(inner.invars, operands, strict=True))
        for variable, constant in zip(inner.constvars, jaxprs.constants_of(jaxpr), strict=True):
            values[variable] = Value(aval_of(variable), constant)

        def read(atom: _Atom) -> Value:
            return (
                Value(aval_of(atom), atom.val) if isinstance(atom, core.Literal) else values[atom]
            )

        for traced in inner.eqns:
            given = [read(atom) for atom in traced.invars]
            if inlines(traced):
                results = add(jaxprs.body_of(traced), given, call or traced)
            else:
                # A jitted function is traced once, so it has the lines of its first caller.
                located = traced.replace(source_info=call.source_info) if call else traced
                equation = Equation(located, given, [])
                results = [Value(aval_of(variable), None, equation) for variable in traced.outvars]
                equation.results = results
                equations.append(equation)
            values.update(zip(traced.outvars, results, strict=True))
        return [read(atom) for atom in inner.outvars]

    if arguments is None:
        arguments = [
            Value(aval_of(variable)) for variable in jaxprs.without_constants(jaxpr).invars
        ]
    results = add(jaxpr, arguments, None)
    return Graph(list(arguments), equations, results)


def to_jaxpr(graph: Graph, like: AnyJaxpr) -> AnyJaxpr:
    """`like` with the equations and results of `graph`, which takes what `opened(like)` does."""
    inner = jaxprs.without_constants(like)
    equations = []

    def add(equation: Equation, operands: list[_Atom]) -> Sequence[_Atom]:
        results = [core.Var(value.aval) for value in equation.results]
        equations.append(equation.traced.replace(invars=operands, outvars=results))
        return results

    def literal(value: Value) -> _Atom:
        return core.Literal(value.constant, value.aval)

    arguments: list[_Atom] = [*inner.constvars, *inner.invars]
    results = graph.interpret(arguments, add, literal)
    is_high = inner.is_high or any(map(jaxprs.is_high, equations))
    new = inner.replace(
        eqns=equations, outvars=results, debug_info=inner.debug_info, is_high=is_high
    )
    return new if inner is like else like.replace(jaxpr=new)


def without_repeats(graph: Graph) -> Graph:
    """A copy in which equal equations and equal numbers are one."""
    equations = dict[Hashable, Equation]()
    numbers = dict[Hashable, Value]()

    def constant(value: Value) -> Value:
        number = number_in(value)
        return value if number is None else numbers.setdefault((value.aval, repr(number)), value)

    def add(equation: Equation, operands: list[Value]) -> list[Value]:
        # A custom VJP need not be linear, so the cotangents of two calls must stay apart.
        is_unique = equation.traced.effects or equation.name == "custom_vjp_call"
        key = equation if is_unique else (equation.name, *equation.params.items(), *operands)
        if key not in equations:
            copy = Equation(equation.traced, operands, [])
            copy.results = [Value(value.aval, None, copy) for value in equation.results]
            equations[key] = copy
        return equations[key].results

    results = graph.interpret(graph.arguments, add, constant)
    return Graph(graph.arguments, list(equations.values()), results).pruned()


def broadcast_source(value: Value, opaque: Container[Value] = ()) -> tuple[Value, tuple[int, ...]]:
    """What `value` is a broadcast of, and for each axis of that the axis of `value` it became.

    It does not look behind a value in `opaque`.
    """
    axes = tuple(range(value.aval.ndim))
    while value.producer and value.producer.name in _BROADCASTS and value not in opaque:
        places = value.producer.params.get("broadcast_dimensions", range(value.aval.ndim))
        axes = tuple(axes[place] for place in places)
        value = value.producer.operands[0]
    return value, axes


def varying_axes(value: Value) -> set[int]:
    """Those along which the jaxpr does not show it to be a broadcast."""
    source, axes = broadcast_source(value)
    return {axis for axis, size in zip(axes, source.aval.shape, strict=True) if size != 1}


def number_in(value: Value) -> Number | None:
    """The one number that fills `value`, if the jaxpr shows it."""
    casts = []
    value, _ = broadcast_source(value)
    while value.producer and value.producer.name == "convert_element_type":
        casts.append(value.aval.dtype)
        value, _ = broadcast_source(value.producer.operands[0])
    is_on_host = value.constant is not None and not isinstance(value.constant, jax.Array | jax.Ref)
    if not is_on_host or value.aval.size != 1:
        return None
    number = np.asarray(value.constant)
    with np.errstate(all="ignore"):
        for dtype in reversed(casts):
            number = number.astype(dtype)
    return number.item()
