"""Puts traced functions in the place of a graph's equations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.source_info_util import SourceInfo

from jaxops._src.core import graph as graphs
from jaxops._src.core.graph import Equation, Graph, Value


class Splice(NamedTuple):
    """What gives the results of one equation: itself, or else the equations of `jaxpr`."""

    equation: Equation
    operands: Sequence[Value]
    source_info: SourceInfo
    jaxpr: core.ClosedJaxpr | None = None


def kept(equation: Equation) -> Splice:
    return Splice(equation, equation.operands, equation.traced.source_info)


def replaced(
    equation: Equation, function: Callable[..., list[Array]], operands: Sequence[Value]
) -> Splice:
    jaxpr = jax.make_jaxpr(function)(*(operand.aval for operand in operands))
    return Splice(equation, operands, equation.traced.source_info, jaxpr)


def has_same_types(splice: Splice) -> bool:
    if splice.jaxpr is None:
        return True
    expected = [result.aval for result in splice.equation.results]
    found = splice.jaxpr.out_avals
    return len(found) == len(expected) and all(map(_can_stand_for, found, expected))


def _can_stand_for(new: ShapedArray, old: ShapedArray) -> bool:
    """A type may name no mesh. JAX takes it for equal to one that is whole on any mesh."""
    if new == old or not isinstance(old, ShapedArray):
        return new == old
    is_whole = not any(new.sharding.spec) and not any(old.sharding.spec)
    is_either_unplaced = new.sharding.mesh.empty or old.sharding.mesh.empty
    return is_whole and is_either_unplaced and new.update(sharding=old.sharding) == old


def with_weak_type_of(aval: ShapedArray, array: Array) -> Array:
    if jax.typeof(array).weak_type == aval.weak_type:
        return array
    return lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=aval.weak_type, sharding=None
    )


def without_donating(splice: Splice, needed: set[Value]) -> Splice:
    """A sum that took in an earlier gather now reads the table after a `jit` between the two."""
    equation = splice.equation
    donated = equation.params.get("donated_invars", ())
    if not any(donated):
        return splice
    pairs = zip(donated, equation.operands, strict=True)
    flags = tuple(is_donated and operand not in needed for is_donated, operand in pairs)
    traced = equation.traced.replace(params={**equation.params, "donated_invars": flags})
    return splice._replace(equation=Equation(traced, equation.operands, equation.results))


def assemble(graph: Graph, splices: Sequence[Splice]) -> Graph:
    """The graph with `splices`, in their order, for its equations."""
    moved = dict[Value, Value]()
    equations = []
    for splice in splices:
        operands = [moved.get(operand, operand) for operand in splice.operands]
        results = splice.equation.results
        if splice.jaxpr is None:
            added = [Equation(splice.equation.traced, operands, results)]
        else:
            inlined = graphs.from_jaxpr(splice.jaxpr, lambda _: False, operands)
            added = inlined.equations
            moved.update(zip(results, inlined.results, strict=True))
        for equation in added:
            if equation.traced.source_info is not splice.source_info:
                equation.traced = equation.traced.replace(source_info=splice.source_info)
        equations += added
    return Graph(graph.arguments, equations, [moved.get(value, value) for value in graph.results])
