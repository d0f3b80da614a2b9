"""Opens the user's small jitted functions that a sum's pattern runs into or out of.

Any other `jit` stays whole: it is rewritten once for all its calls, and outside an outer `jit` it
still runs as one program.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.programs import calls

_MOST_EQUATIONS = 256
_SUMS = {
    *("scatter-add", "scatter-sub", "scatter-max", "scatter-min"),
    *("reduce_sum", "convert_element_type", "dot_general", "div"),
}
# These say nothing of what a call computes, or where.
_IDLE_PARAMETERS = {"jaxpr", "name", "ctx_mesh", "keep_unused", "inline"}
_SHARDINGS = {"in_shardings", "out_shardings"}
# The operands of the replacement that a rule would make for an equation, if one would.
OperandsOf = Callable[[Equation, Graph], Sequence[Value] | None]


def graph_of(jaxpr: core.Jaxpr, operands_of: OperandsOf) -> Graph:
    """As the rules see it."""
    helpers = [call for call in jaxpr.eqns if _is_helper(call)]
    closed = set(map(id, helpers))
    if helpers and len(jaxpr.eqns) > 1:
        closed -= _crossed(jaxpr, helpers, operands_of)
    return _opened(jaxpr, closed)


def _crossed(
    jaxpr: core.Jaxpr, helpers: Sequence[core.JaxprEqn], operands_of: OperandsOf
) -> set[int]:
    """The ids of the helpers that hold a part of a match, but not all of it."""
    # An inlined equation has the very source of its outermost call. JAX may share one source among
    # equations, so each helper gets a copy.
    copies = {id(call): call.replace(source_info=call.source_info.replace()) for call in helpers}
    helper_by_source = {id(copy.source_info): helper for helper, copy in copies.items()}
    marked = jaxpr.replace(eqns=[copies.get(id(equation), equation) for equation in jaxpr.eqns])
    whole = _opened(marked, closed=set())
    crossed = set[int]()
    for site in whole.equations:
        if site.name in _SUMS and (operands := operands_of(site, whole)):
            sources = (id(equation.traced.source_info) for equation in _between(operands, site))
            owners = set(map(helper_by_source.get, sources))
            crossed.update(filter(None, owners) if len(owners) > 1 else ())
    return crossed


def _opened(jaxpr: core.Jaxpr, closed: set[int]) -> Graph:
    def inlines(call: core.JaxprEqn) -> bool:
        return calls.is_inlined(call) or (id(call) not in closed and _is_helper(call))

    return graphs.from_jaxpr(jaxpr, inlines).pruned()


def _is_helper(call: core.JaxprEqn) -> bool:
    if not jaxprs.is_jit(call) or not calls.is_entered(call) or calls.is_of_jax(call):
        return False
    if call.effects or jaxprs.constants_of(jaxprs.body_of(call)) or has_options(call):
        return False
    inner = itertools.islice(jaxprs.walk(call), _MOST_EQUATIONS + 1)
    names = [jaxprs.kind_of(equation) for equation in inner]
    return len(names) <= _MOST_EQUATIONS and calls.LOOPS.isdisjoint(names)


def has_options(call: core.JaxprEqn) -> bool:
    """Such as shardings, layouts and donations, or any that a later JAX adds."""
    for name, value in call.params.items():
        if name in _SHARDINGS:
            if any(isinstance(one, jax.sharding.Sharding) for one in value):
                return True
        elif name not in _IDLE_PARAMETERS and (not isinstance(value, tuple) or any(value)):
            return True
    return False


def _between(operands: Sequence[Value], site: Equation) -> set[Equation]:
    """The site, and the work on floats that its replacement takes in."""
    given = set(operands)
    found = {site}
    pending = [site]
    while pending:
        for value in pending.pop().operands:
            is_taken_in = value not in given and is_inexact(value.aval.dtype)
            if is_taken_in and value.producer and value.producer not in found:
                found.add(value.producer)
                pending.append(value.producer)
    return found
