"""Splits a held loop's JVP into a forward pass and a linear rest, as reverse mode needs it."""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax import Array

from jaxops._src.core.graph import Graph, Value, from_jaxpr
from jaxops._src.core.held_functions import Function
from jaxops._src.core.primitive import with_moving
from jaxops._src.primitives.loop.held import HeldLoop, traced
from jaxops._src.primitives.loop.recomputation import find_recomputation

# The linear part repeats these, so that the forward pass need not store their results.
_VIEWS = {"transpose", "broadcast_in_dim", "pvary"}

Hold = Callable[[Function, Sequence[Array]], list[Array]]


def linearized(
    loop: HeldLoop, moving: Sequence[bool], reached: Sequence[bool], hold: Hold, *arrays: Array
) -> list[Array]:
    """Takes the operands and the moving ones' tangents. Gives the results and the reached ones'."""
    count = len(moving)
    types = list(map(jax.typeof, arrays))

    def both(*arrays: Array) -> list[Array]:
        restricted, points = with_moving(loop.as_written, arrays[:count], moving)
        results, linear = jax.linearize(restricted, *points)
        return [*results, *itertools.compress(linear(*arrays[count:]), reached)]

    def graph_of(function: Function) -> tuple[Graph, set[Value]]:
        graph = from_jaxpr(traced(function, types), lambda _: False)
        return graph, graph.reached_from(graph.arguments[count:])

    graph, linear_values = graph_of(both)
    if recomputation := find_recomputation(graph, linear_values):
        saving = graph
        graph, linear_values = graph_of(lambda *arrays: recomputation.run(saving, arrays))

    known = [
        value
        for equation in graph.equations
        for value in equation.results
        if value not in linear_values and equation.name not in _VIEWS
    ]
    results, tangents = graph.results[: len(reached)], graph.results[len(reached) :]
    linear = graph.between(graph.arguments + known, tangents)
    read = {*tangents, *(value for equation in linear.equations for value in equation.operands)}
    residuals = [value for value in known if value in read]
    forward = graph.between(graph.arguments[:count], results + residuals)
    computed = hold(lambda *operands: forward.run(operands), arrays[:count])

    given = dict(
        zip(graph.arguments + residuals, [*arrays, *computed[len(results) :]], strict=True)
    )
    needed = [value for value in given if value in read]
    linear = Graph(needed, linear.equations, tangents)
    return computed[: len(results)] + hold(
        lambda *operands: linear.run(operands), [given[value] for value in needed]
    )
