"""Which arrays XLA never writes out. A kernel would need them in memory."""

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, Value

MOST_ADDED_BYTES = 2**28  # by one site: the promise on memory
# XLA runs these apart, so their operands and results lie in memory.
_UNFUSED = {
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "fft", "sort", "ffi_call"),
    *("scan", "while", "cond", "custom_linear_solve", "shard_map", "pallas_call"),
}
_RESHAPES = ("reshape", "squeeze")


def _is_unfused(equation: Equation) -> bool:
    """A call is, if anything in it is."""
    if equation.name == "dot_general":  # Without a contraction, XLA makes it a multiplication.
        (contracted, _), _ = equation.params["dimension_numbers"]
        return bool(contracted)
    names = (jaxprs.kind_of(inner) for inner in jaxprs.walk(equation.traced))
    return any(name in _UNFUSED or name.startswith("jaxops_") for name in names)


def _is_scatter(equation: Equation) -> bool:
    """Its result lies in memory, but XLA may compute its values inside it."""
    return equation.name.startswith("scatter")


def writes_out_results(equation: Equation) -> bool:
    return _is_unfused(equation) or _is_scatter(equation)


def _is_as_large(value: Value, reference: Value) -> bool:
    size = getattr(value.aval, "size", 0)  # A token has none.
    return isinstance(size, int) and size >= reference.aval.size


def is_in_memory(value: Value) -> bool:
    """Else XLA may compute it inside whatever reads it."""
    while value.producer and value.producer.name in _RESHAPES:
        value = value.producer.operands[0]
    return value.producer is None or _is_unfused(value.producer)


def is_written_out(value: Value, graph: Graph, besides: Equation | None = None) -> bool:
    """Whether the program gives it as a result, or to an equation that XLA runs apart."""
    users = (user for user in graph.users[value] if user is not besides)
    return value in graph.results or any(map(_is_unfused, users))


def has_cotangent_in_memory(value: Value, graph: Graph) -> bool:
    """Whether its one use is as a result, or in an equation that XLA runs apart."""
    while len(users := graph.users[value]) == 1 and users[0].name in _RESHAPES:
        value = users[0].results[0]
    return len(users) + graph.results.count(value) == 1 and all(map(_is_unfused, users))


def comes_from_temporary(value: Value) -> bool:
    """Whether it is made, element by element, of a temporary array whose place it can take."""
    pending = [value]
    seen = {value}
    while pending:
        if (producer := pending.pop().producer) is None:
            continue
        if writes_out_results(producer):
            return True
        sources = {operand for operand in producer.operands if _is_as_large(operand, value)} - seen
        seen |= sources
        pending += sources
    return False


def leads_to_memory(value: Value, graph: Graph) -> bool:
    """Whether an array as large is made of it, element by element, and written out.

    Then XLA writes out that array's cotangent too. `tanh(x[ids]) @ w` does, `x[ids].sum()` not.
    """
    results = set(graph.results)
    pending = [value]
    seen = {value}
    while pending:
        current = pending.pop()
        users = graph.users[current]
        if current in results or any(map(_is_unfused, users)):
            return True
        made = {result for user in users if not _is_scatter(user) for result in user.results}
        made = {result for result in made if _is_as_large(result, value)}
        pending += made - seen
        seen |= made
    return False
