"""Finds the large tables whose sums must stay XLA's, for the promise on memory.

XLA adds a scatter to another array in place, while a kernel writes a whole table first. That
happens to the gradient of a table that is read twice or in a loop, and to a sum that is then added
to an array. Tables are known by their numbers of elements, which hold through calls and reshapes.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.programs import calls
from jaxops._src.programs.sums import fusion

_ADDITIONS = ("add", "add_any", "sub")


class _Floats(NamedTuple):
    size: int
    nbytes: int


def shared_sizes(program: core.Jaxpr) -> frozenset[int]:
    """Of its large arguments, unless it holds so much that one more table is within the promise."""
    arguments = _floats(map(jaxprs.aval_of, program.invars))
    tables = [table for table in arguments if table.nbytes > fusion.MOST_ADDED_BYTES]
    if not tables:
        return frozenset()

    whole = graphs.from_jaxpr(program).pruned()
    outputs = set(whole.results)
    spare_uses = collections.Counter(table.size for table in tables)  # one for each table
    held_bytes = 0
    for equation, graph, is_in_loop in _equations(whole, is_in_loop=False):
        if _reads_apart(equation):
            for read in _floats(operand.aval for operand in equation.operands):
                spare_uses[read.size] -= 2 if is_in_loop else 1
        made = _floats(result.aval for result in equation.results if result not in outputs)
        if _is_added_in_place(equation, graph):
            spare_uses.subtract({total.size: 2 for total in made})
        elif fusion.writes_out_results(equation):
            held_bytes += sum(array.nbytes for array in made)

    # The promise allows half as much again as the program holds.
    shared = (table for table in tables if spare_uses[table.size] < 0)
    return frozenset(table.size for table in shared if held_bytes < 2 * table.nbytes)


def _floats(avals: Iterable[ShapedArray]) -> Iterator[_Floats]:
    """Without those of symbolic sizes."""
    for aval in avals:
        size = getattr(aval, "size", None)  # A token has none.
        if isinstance(size, int) and is_inexact(aval.dtype):
            yield _Floats(size, size * aval.dtype.itemsize)


def _equations(graph: Graph, is_in_loop: bool) -> Iterator[tuple[Equation, Graph, bool]]:
    """At any depth, each with the graph that holds it and whether it is in a loop."""
    for equation in graph.equations:
        yield equation, graph, is_in_loop
        for body in jaxprs.bodies_of(equation.traced):
            inner = graphs.from_jaxpr(jaxprs.opened(body)).pruned()
            yield from _equations(inner, is_in_loop or equation.name in calls.LOOPS)


def _reads_apart(equation: Equation) -> bool:
    """Whether its gradient is an array of its own, which no fusion adds to another."""
    if jaxprs.bodies_of(equation.traced):
        return False
    return equation.name == "gather" or fusion.writes_out_results(equation)


def _is_added_in_place(equation: Equation, graph: Graph) -> bool:
    if equation.name != "scatter-add":
        return False
    return any(user.name in _ADDITIONS for user in graph.users[equation.results[0]])
