"""Row-sparse gradients from ordinary autodiff.

JAX's backward pass writes a lookup's gradient with one sum by ids, and then only adds, scales and
reshapes it. So we trace that pass and run it with those sums held back, as plan.py decides. Any
other operation on one gets the dense array after all, so no part of a gradient can be lost.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core import notes
from jaxops._src.core.graph import Equation, Graph, bind
from jaxops._src.sparse import control_flow, term_changes, writes
from jaxops._src.sparse.gradient import RowGradient, from_terms
from jaxops._src.sparse.held import Dense, Held, Operand, Part, array_of, as_term, parts_of
from jaxops._src.sparse.plan import Kind, Plan, Rule, graph_of


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    plan: Plan

    def run(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        return graph.run(arguments, self._apply)

    def _apply(self, equation: Equation, operands: list[Operand]) -> Sequence[Operand]:
        with equation.traced.ctx.manager:
            if equation in self.plan.rules:
                return [self._apply_rule(equation, operands)]
            if equation.name == "optimization_barrier":
                return _behind_barrier(operands)
            if not self.plan.holds_a_result(equation):
                return bind(equation, [array_of(operand) for operand in operands])
            if equation.name == "scan":
                return control_flow.through_scan(equation, operands, self.plan, self.run)
            if equation.name == "cond":
                return control_flow.through_cond(equation, operands, self.plan, self.run)
            # This keeps XLA from merging a checkpoint's work with the forward pass again.
            # Under `jax_remat3` that barrier is an equation of its own.
            if equation.params.get("prevent_cse"):
                operands = _behind_barrier(operands)
            (body,) = self.plan.bodies[equation]
            return self.run(body, operands)

    def _apply_rule(self, equation: Equation, operands: list[Operand]) -> Held:
        rule = self.plan.rules[equation]
        (result,) = equation.results
        parts: Sequence[Part] = ()
        if result in self.plan.held:
            parts = _parts_by_rule(rule, equation, operands)
        array = None
        if result in self.plan.computed:
            (array,) = bind(equation, [array_of(operand) for operand in operands])
        return Held(rule.table, tuple(parts), array)


def _parts_by_rule(rule: Rule, equation: Equation, operands: list[Operand]) -> Sequence[Part]:
    parts: list[Part] = []
    arrays = []
    for i, operand in enumerate(operands):
        if i in rule.summands:
            parts += parts_of(operand, equation.operands[i], rule.table)
        else:
            arrays.append(array_of(operand))
    rows = rule.table[0]
    if rule.kind is Kind.SUM:
        return parts
    if rule.kind is Kind.WRITE:
        return [*parts, *writes.written_terms(equation, arrays, rows)]
    terms = [as_term(part) for part in parts]
    if rule.kind is Kind.CAST:
        return term_changes.cast(terms, rule.table, equation.results[0].aval.dtype)
    if rule.kind is Kind.SCALE:
        return term_changes.scaled(equation, terms, rule.table, factor=arrays[0])
    return [term_changes.moved(equation, term, rows) for term in terms]


def _behind_barrier(operands: list[Operand]) -> list[Operand]:
    """Parts go around it, and so stay sparse."""
    arrays = [operand.array if isinstance(operand, Held) else operand for operand in operands]
    traced = {i: array for i, array in enumerate(arrays) if isinstance(array, Array)}
    results = list(operands)
    for i, array in lax.optimization_barrier(traced).items():
        old = operands[i]
        results[i] = dataclasses.replace(old, array=array) if isinstance(old, Held) else array
    return results


def _note_dense(name: str, table: ShapedArray, cause: Equation | None) -> None:
    reason = "it is used other than by looking up whole rows"
    if cause is not None:
        reason += f": a part of it comes from the operation {cause.name}"
    notes.add(f"gradient of {name}", [table], notes.DENSE, reason, cause.traced if cause else None)


def pull_back_rows(
    pull_back: Callable[[Array], tuple[Any, Any]],
    cotangent: Array,
    names: Sequence[str] = ("table",),
) -> tuple[Any, Any]:
    """Calls a `pull_back` from `jax.vjp` of two pytrees, whose first gets `RowGradient`s."""
    jaxpr, shapes = jax.make_jaxpr(pull_back, return_shape=True)(cotangent)
    graph = graph_of(jaxpr)
    tables = [value.aval for value in graph.results[: len(names)]]
    results = _Interpreter(Plan(graph, tables)).run(graph, [cotangent])
    sparse: list[RowGradient] = []
    for name, table, result, value in zip(names, tables, results, graph.results, strict=False):
        parts = parts_of(result, value, table.shape)
        for part in parts:
            if isinstance(part, Dense):
                _note_dense(name, table, part.cause)
        sparse.append(from_terms(map(as_term, parts), table))
    rest = [jnp.asarray(array_of(result)) for result in results[len(names) :]]
    return jax.tree.unflatten(jax.tree.structure(shapes), [*sparse, *rest])
