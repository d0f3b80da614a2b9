"""Takes held gradients out of a `scan` or a `cond`, as the terms that its bodies make."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.primitives.rows import terms
from jaxops._src.primitives.rows.terms import Term
from jaxops._src.sparse.held import Held, Operand, TableShape, array_of, parts_of
from jaxops._src.sparse.plan import Plan, graph_of

RunBody = Callable[[Graph, Sequence[Operand]], list[Operand]]


class _Results(NamedTuple):
    """Those of a body, by their places."""

    arrays: dict[int, Array]
    terms: dict[int, list[Term]]


def _held_results(equation: Equation, plan: Plan) -> dict[int, TableShape]:
    return {i: plan.held[value] for i, value in enumerate(equation.results) if value in plan.held}


def _as_arrays_and_terms(results: Sequence[Operand], held: dict[int, TableShape]) -> _Results:
    split = _Results({}, {})
    for i, result in enumerate(results):
        if i not in held:
            split.arrays[i] = array_of(result)
            continue
        assert isinstance(result, Held)
        split.terms[i] = []
        for part in result.parts:
            assert isinstance(part, Term)
            split.terms[i].append(part if part.is_listed else terms.listed(part, held[i][0]))
    return split


def through_scan(
    scan: Equation, operands: Sequence[Operand], plan: Plan, run: RunBody
) -> list[Operand]:
    """A held carry leaves the loop. Each step starts it empty, and the steps' terms are stacked."""
    (body,) = plan.bodies[scan]
    held = _held_results(scan, plan)
    first_carry, carries = jaxprs.scan_counts(scan.traced)
    constants = [array_of(operand) for operand in operands[:first_carry]]
    initial = operands[first_carry : first_carry + carries]
    xs = [array_of(operand) for operand in operands[first_carry + carries :]]

    def step(carry: dict[int, Array], slices: list[Array]) -> tuple[dict[int, Array], _Results]:
        given = [Held(held[i], ()) if i in held else carry[i] for i in range(carries)]
        results = _as_arrays_and_terms(run(body, [*constants, *given, *slices]), held)
        next_carry = {i: results.arrays.pop(i) for i in carry}
        return next_carry, results

    carry = {i: array_of(initial[i]) for i in range(carries) if i not in held}
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacks = lax.scan(step, carry, xs, **options)
    results: dict[int, Operand] = {**carry, **stacks.arrays}
    for i, table in held.items():
        earlier = parts_of(initial[i], scan.operands[first_carry + i], table)
        results[i] = Held(table, (*earlier, *map(terms.unstacked, stacks.terms[i])))
    return [results[i] for i in range(len(scan.results))]


class _TracedBranch(NamedTuple):
    graph: Graph  # without arguments
    types: _Results  # with abstract values for leaves

    def run(self) -> _Results:
        return jax.tree.unflatten(jax.tree.structure(self.types), self.graph.run([]))


def _absent(types: Term) -> Term:
    """A term of these types that names no row."""

    def vary(array: Array, aval: ShapedArray) -> Array:
        return lax.pcast(array, tuple(aval.mat.varying), to="varying")

    zeros = jax.tree.map(lambda aval: jnp.zeros(aval.shape, aval.dtype), types)
    return jax.tree.map(vary, zeros._replace(ids=zeros.ids - 1), types)


def through_cond(
    cond: Equation, operands: Sequence[Operand], plan: Plan, run: RunBody
) -> list[Operand]:
    """Every branch gives the terms of all, with those of the others absent."""
    index, *arguments = map(array_of, operands)
    held = _held_results(cond, plan)

    def trace(body: Graph) -> _TracedBranch:
        function = jax.make_jaxpr(
            lambda: _as_arrays_and_terms(run(body, arguments), held), return_shape=True
        )
        jaxpr, shapes = function()
        types = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
        return _TracedBranch(graph_of(jaxpr), types)

    # Each needs the others' types. To trace it again for that would double the work at each depth.
    branches = [trace(body) for body in plan.bodies[cond]]

    def take(taken: _TracedBranch) -> _Results:
        results = taken.run()
        all_terms: dict[int, list[Term]] = {i: [] for i in held}
        for i in held:
            for branch in branches:
                is_taken = branch is taken
                all_terms[i] += (
                    results.terms[i] if is_taken else map(_absent, branch.types.terms[i])
                )
        return _Results(results.arrays, all_terms)

    chosen = lax.switch(index, [functools.partial(take, branch) for branch in branches])
    return [
        Held(held[i], tuple(chosen.terms[i])) if i in held else chosen.arrays[i]
        for i in range(len(cond.results))
    ]
