"""Finds optimizers that hold an update back for a later step, as `optax.MultiSteps` does.

A row that the later step does not look up would never get it. Such an optimizer has a periodic
condition that either empties a leaf of its state, or keeps it filling or in use. A condition that
holds only at the start, as for a first average, is not periodic. One that skips whole steps, as in
`optax.conditionally_mask`, neither fills the state nor uses it meanwhile.
"""

import jax.numpy as jnp
import numpy as np

from jaxops._src.core.graph import Equation, Value, number_in
from jaxops._src.sparse.conditions import conditions_in, dependencies
from jaxops._src.sparse.lazy.tracing import Table, TracedUpdate


def _wraps_a_counter(equation: Equation) -> bool:
    """As `count % k`, `count & 3`, `count * keep` and `where(is_last, 0, count + 1)` do."""
    if equation.name == "rem":
        return True
    if equation.name not in ("and", "div", "mul", "select_n"):
        return False
    dtype = equation.results[0].aval.dtype
    if not jnp.issubdtype(dtype, jnp.integer):
        return False
    if equation.name != "select_n":
        return True
    # A counter that stops at its largest value, as Optax's do, never comes round.
    return any(number_in(case) not in (None, np.iinfo(dtype).max) for case in equation.operands[1:])


def _is_periodic(condition: Value, traced: TracedUpdate) -> bool:
    """Whether it follows from a counter that wraps, or from itself in an earlier step."""
    seen = set()
    pending = [condition]
    while pending:
        value = pending.pop()
        if value.producer is not None and _wraps_a_counter(value.producer):
            return True
        if value.producer is not None:
            causes = value.producer.operands
        else:
            causes = [traced.next_state[value]] if value in traced.next_state else []
        if condition in causes:
            return True
        new = [cause for cause in causes if cause not in seen and cause not in traced.placements]
        seen.update(new)
        pending += new
    return False


def _next_values(leaf: Value, traced: TracedUpdate) -> list[Value]:
    """The leaf's next value, and what that is if no guard keeps the old one."""
    values = [traced.next_state[leaf]]
    for value in values:
        equation = value.producer
        if equation is not None and equation.name == "select_n" and leaf in equation.operands:
            values.extend(case for case in equation.operands[1:] if case is not leaf)
    return values


def delayed_table(traced: TracedUpdate) -> Table | None:
    """A table whose updates would be lost, if there is one."""
    leaves = [old for old in traced.next_state if old in traced.placements]
    changes = [(leaf, new) for leaf in leaves for new in _next_values(leaf, traced)]
    tables = {table.name: table for table in traced.tables}
    results = [new for _, new in changes] + [table.new for table in traced.tables]
    graph = traced.graph.between(traced.graph.arguments, results)
    followed = leaves + [table.gradient for table in traced.tables]
    for condition in conditions_in(graph):
        if condition in traced.placements or not _is_periodic(condition, traced):
            continue
        if_false = dependencies(graph, followed, {condition: False})
        if_true = dependencies(graph, followed, {condition: True})
        for leaf, new in changes:
            if (leaf in if_false[new]) == (leaf in if_true[new]):
                continue
            while_kept = if_true if leaf in if_true[new] else if_false
            for placement in sorted(traced.placements[leaf]):
                table = tables[placement.table]
                if table.gradient in while_kept[new] or leaf in while_kept[table.new]:
                    return table
    return None
