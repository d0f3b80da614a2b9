"""Turns an optimizer's `cond`s into selections, so that its gradients can be followed through."""

from collections.abc import Collection, Sequence

import jax
from jax import Array, lax

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, bind, from_jaxpr
from jaxops._src.core.primitive import vary_together

Shape = tuple[int, ...]


def _is_branch_on(equation: Equation, shapes: Collection[Shape]) -> bool:
    if equation.name != "cond":
        return False
    values = [*equation.operands, *equation.results]
    return any(getattr(value.aval, "shape", None) in shapes for value in values)


def may_run_all_branches(graph: Graph, shapes: Collection[Shape]) -> bool:
    """A branch that is not taken must have no effect, and a loop in it might never end."""
    return not any(
        inner.effects or inner.primitive.name == "while"
        for equation in graph.equations
        if _is_branch_on(equation, shapes)
        for inner in jaxprs.walk(equation.traced)
    )


def with_selections(graph: Graph, arguments: Sequence[Array], shapes: Collection[Shape]) -> Graph:
    """A `cond` that takes or gives an array of one of `shapes` runs all branches, and picks one."""
    if not any(_is_branch_on(equation, shapes) for equation in graph.equations):
        return graph

    def apply(equation: Equation, operands: list[Array]) -> list[Array]:
        if not _is_branch_on(equation, shapes):
            return bind(equation, operands)
        index, *given = operands
        branches = [from_jaxpr(body).run(given, apply) for body in equation.params["branches"]]
        return [
            lax.select_n(*vary_together([index, *cases])) for cases in zip(*branches, strict=True)
        ]

    return from_jaxpr(jax.make_jaxpr(lambda given: graph.run(given, apply))(arguments)).pruned()
