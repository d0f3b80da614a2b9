"""Turns an optimizer's `cond`s into selections, so that its gradients can be followed through."""

from collections.abc import Collection, Sequence

import jax
from jax import Array, ShapeDtypeStruct, lax

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, Graph, bind, from_jaxpr
from jaxops._src.core.primitive import vary_together


def conds_in(graph: Graph) -> list[Equation]:
    return [equation for equation in graph.equations if equation.name == "cond"]


def may_run_all_branches(cond: Equation) -> bool:
    """A branch that is not taken must have no effect, and a loop in it might never end."""
    inner = jaxprs.walk(cond.traced)
    return not any(equation.effects or equation.primitive.name == "while" for equation in inner)


def with_selections(
    graph: Graph, arguments: Sequence[Array | ShapeDtypeStruct], conds: Collection[Equation]
) -> Graph:
    """A new graph, in which each of `conds` runs all its branches and picks one's results."""

    def apply(equation: Equation, operands: list[Array]) -> list[Array]:
        if equation not in conds:
            return bind(equation, operands)
        index, *given = operands
        branches = [from_jaxpr(body).run(given) for body in equation.params["branches"]]
        return [
            lax.select_n(*vary_together([index, *cases])) for cases in zip(*branches, strict=True)
        ]

    return from_jaxpr(jax.make_jaxpr(lambda given: graph.run(given, apply))(arguments)).pruned()
