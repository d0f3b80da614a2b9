"""Finds the large tables whose sums must stay XLA's, for the promise on memory.

XLA adds a scatter to another array in place, while a kernel writes a whole table first. That
happens to the gradient of a table that is read twice or in a loop, and to a sum that is then added
to an array. Rules know these tables by their numbers of elements, which hold through calls.
"""

from collections.abc import Iterator

from jax.core import ShapedArray
from jax.extend import core

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs import calls
from jaxops._src.programs.sums import fusion

# A smaller table would need more than 16 lookups to matter, and spares us reading the program.
_LEAST_BYTES = fusion.MOST_ADDED_BYTES // 16
_ADDITIONS = ("add", "add_any", "sub")
# Readers of a table whose gradients XLA writes out, and then adds the scatters to.
_WITH_DENSE_GRADIENTS = {*calls.LOOPS, "dot_general", "conv_general_dilated"}


def shared_sizes(program: core.Jaxpr) -> frozenset[int]:
    """Of its arguments for which kernels would add more memory than the promise allows."""
    if all(_bytes(jaxprs.aval_of(argument)) <= _LEAST_BYTES for argument in program.invars):
        return frozenset()
    whole = graphs.from_jaxpr(program).pruned()
    tables = [table for table in whole.arguments if _bytes(table.aval) > _LEAST_BYTES]
    is_any_too_large = any(_bytes(table.aval) > fusion.MOST_ADDED_BYTES for table in tables)
    sum_sizes = _sizes_of_added_sums(whole) if is_any_too_large else set()

    def added_bytes(table: Value) -> int:
        copies = max(_copies_of_gradient(table, whole), table.aval.size in sum_sizes)
        return copies * _bytes(table.aval)

    over = [table for table in tables if added_bytes(table) > fusion.MOST_ADDED_BYTES]
    held = _held_bytes(whole) if over else 0
    # The promise allows half as much again as the program holds.
    return frozenset(table.aval.size for table in over if held < 2 * added_bytes(table))


def _bytes(aval: ShapedArray) -> int:
    """0 for all but an array of floats whose size is known."""
    size = getattr(aval, "size", None)  # A token has none.
    return size * aval.dtype.itemsize if isinstance(size, int) and is_inexact(aval.dtype) else 0


def _is_like(aval: ShapedArray, table: Value) -> bool:
    return _bytes(aval) > 0 and aval.size == table.aval.size


def _readers(table: Value, graph: Graph) -> Iterator[Equation]:
    """Of the table, and of what is made from it alone, as by a cast or a reshape."""
    pending = [table]
    while pending:
        for user in dict.fromkeys(graph.users[pending.pop()]):
            yield user
            sources = {operand for operand in user.operands if _is_like(operand.aval, table)}
            if len(sources) == 1 and user.name != "gather" and not fusion.writes_out_results(user):
                pending += [result for result in user.results if _is_like(result.aval, table)]


def _copies_of_gradient(table: Value, graph: Graph) -> int:
    """One for each lookup, less the one that can be the gradient itself."""
    kinds = [
        jaxprs.kind_of(inner)
        for reader in _readers(table, graph)
        for inner in jaxprs.walk(reader.traced)
        if any(_is_like(jaxprs.aval_of(operand), table) for operand in inner.invars)
    ]
    lookups = kinds.count("gather")
    return max(lookups - 1, 0) if _WITH_DENSE_GRADIENTS.isdisjoint(kinds) else lookups


def _equations(graph: Graph) -> Iterator[tuple[Equation, Graph]]:
    """At any depth, each with the graph that holds it."""
    for equation in graph.equations:
        yield equation, graph
        for body in jaxprs.bodies_of(equation.traced):
            yield from _equations(graphs.from_jaxpr(jaxprs.opened(body)).pruned())


def _is_added_in_place(equation: Equation, graph: Graph) -> bool:
    if equation.name != "scatter-add":
        return False
    return any(user.name in _ADDITIONS for user in graph.users[equation.results[0]])


def _sizes_of_added_sums(whole: Graph) -> set[int]:
    added = (site for site, graph in _equations(whole) if _is_added_in_place(site, graph))
    return {site.results[0].aval.size for site in added}


def _held_bytes(whole: Graph) -> int:
    """An estimate of the program's temporary memory: all that it writes out and does not return."""
    written = {
        result
        for equation, graph in _equations(whole)
        if fusion.writes_out_results(equation) and not _is_added_in_place(equation, graph)
        for result in equation.results
    }
    return sum(_bytes(value.aval) for value in written.difference(whole.results))
