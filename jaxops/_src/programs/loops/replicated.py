"""Keeps collectives out of a scan's backward pass in `shard_map`.

Where a replicated weight meets a shard's values, JAX casts it with `pvary`, whose transpose is a
`psum`. In the step, that would be a collective in every step. Before the scan, it is one.
"""

from collections.abc import Sequence

from jax import Array, lax

from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.graph import Equation, Graph, Value, bind, from_jaxpr


def _ancestors(step: Graph, value: Value) -> list[Equation]:
    needed = {value}
    found = []
    for equation in reversed(step.equations):
        if not needed.isdisjoint(equation.results):
            found.append(equation)
            needed.update(equation.operands)
    return found


def _may_move(equation: Equation) -> bool:
    """A custom rule must see each step's cotangent, and a half's sum over steps would be narrow."""
    dtypes = filter(is_inexact, (value.aval.dtype for value in equation.results))
    is_wide = all(accumulation_dtype(dtype) == dtype for dtype in dtypes)
    return is_wide and not jaxprs.bodies_of(equation.traced)


def run_with_casts_outside(scan: Equation, operands: Sequence[Array]) -> list[Array]:
    constant_count, count = jaxprs.scan_counts(scan.traced)
    step = from_jaxpr(jaxprs.body_of(scan.traced), jaxprs.is_jit)
    constants, of_step = step.arguments[:constant_count], step.arguments[constant_count:]
    varying = step.reached_from(of_step)
    moved = set[Equation]()
    for cast in step.equations:
        if cast.name == "pvary" and cast.results[0] not in varying:
            ancestors = _ancestors(step, cast.results[0])
            moved.update(ancestors if all(map(_may_move, ancestors)) else ())
    if not moved:
        return bind(scan, operands)

    before = [equation for equation in step.equations if equation in moved]
    fixed = [*constants, *(value for equation in before for value in equation.results)]
    arrays = Graph(constants, before, fixed).run(operands[:constant_count])
    rest = [equation for equation in step.equations if equation not in moved]
    shorter = Graph([*fixed, *of_step], rest, step.results)

    def body(carries: list[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = shorter.run([*arrays, *carries, *rows])
        return results[:count], results[count:]

    first, stacks = operands[constant_count:][:count], operands[constant_count + count :]
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    last, outputs = lax.scan(body, list(first), stacks, **options)
    return last + outputs
