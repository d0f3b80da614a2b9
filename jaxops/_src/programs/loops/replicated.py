"""Keeps collectives out of a scan's backward pass in `shard_map`.

Where a replicated weight or input meets a shard's values, JAX casts it with `pvary`, whose
transpose is a `psum`. In the step, that is a collective in every step. Before the scan, it is one.
"""

import functools
from collections.abc import Sequence

from jax import Array
from jax.core import ShapedArray

from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import accumulation_dtype, is_inexact
from jaxops._src.core.graph import Equation, Graph, Value, bind
from jaxops._src.core.primitive import varying_as
from jaxops._src.primitives.loop.scans import Scan, read_scan


def _may_move(equation: Equation) -> bool:
    """A custom rule must see each step's cotangent, and a half's sum over steps would be narrow."""
    dtypes = filter(is_inexact, (value.aval.dtype for value in equation.results))
    is_wide = all(accumulation_dtype(dtype) == dtype for dtype in dtypes)
    return is_wide and not jaxprs.bodies_of(equation.traced)


def _may_vary(equation: Equation) -> bool:
    """A body has fixed types, and a collective means something else for a varying operand."""
    varying = equation.results[0].aval.mat.varying
    keeps_axes = all(value.aval.mat.varying <= varying for value in equation.operands)
    return keeps_axes and not jaxprs.bodies_of(equation.traced)


def _casts(step: Graph, without: Sequence[Value]) -> dict[Equation, Graph]:
    """Those that do not follow from `without`, each with the work that leads to it."""
    excluded = step.reached_from(without)
    casts = [one for one in step.equations if one.name == "pvary"]
    casts = [cast for cast in casts if cast.results[0] not in excluded]
    return {cast: step.between(step.arguments, cast.results) for cast in casts}


def _with_constants_cast(scan: Scan, operands: Sequence[Array]) -> tuple[Scan, list[Array]]:
    """What leads from the constants to a cast runs before the scan, and gives more constants."""
    step, count = scan.step, scan.constant_count
    constants, of_step = step.arguments[:count], step.arguments[count:]
    sources = [source.equations for source in _casts(step, of_step).values()]
    moved = {one for equations in sources if all(map(_may_move, equations)) for one in equations}
    before = [equation for equation in step.equations if equation in moved]
    fixed = [*constants, *(value for equation in before for value in equation.results)]
    arrays = Graph(constants, before, fixed).run(operands[:count])
    rest = [equation for equation in step.equations if equation not in moved]
    shorter = Graph([*fixed, *of_step], rest, step.results)
    return scan._replace(step=shorter, constant_count=len(fixed)), [*arrays, *operands[count:]]


def _bind_varying(like: ShapedArray, equation: Equation, operands: list[Array]) -> list[Array]:
    operands = [varying_as(like, operand) for operand in operands]
    return operands if equation.name == "pvary" else bind(equation, operands)


def run_with_casts_outside(site: Equation, operands: Sequence[Array]) -> list[Array]:
    scan, arrays = _with_constants_cast(read_scan(site), operands)
    carries = scan.step.arguments[scan.constant_count : scan.first_stack]
    sources = {
        cast: source
        for cast, source in _casts(scan.step, carries).items()
        if is_inexact(cast.results[0].aval.dtype) and all(map(_may_vary, source.equations))
    }
    if not sources and len(arrays) == len(operands):
        return bind(site, operands)

    # The work from an input to a cast stays in the step, since its results may be large. Each shard
    # does it on copies of the operands, which are cast here.
    given = dict(zip(scan.step.arguments, arrays, strict=True))
    stacks = set(scan.step.arguments[scan.first_stack :])
    copies = {
        (cast, value): varying_as(cast.results[0].aval, array)
        for cast, source in sources.items()
        for value, array in given.items()
        if source.users[value]
    }
    rows = [key for key in copies if key[1] in stacks]

    def step(arguments: list[Array]) -> list[Array]:
        now = copies | dict(zip(rows, arguments[len(arrays) :], strict=True))

        def apply(equation: Equation, operands: list[Array]) -> list[Array]:
            if (source := sources.get(equation)) is None:
                return bind(equation, operands)
            read = [now.get((equation, value)) for value in source.arguments]
            return source.run(read, functools.partial(_bind_varying, equation.results[0].aval))

        return scan.step.run(arguments[: len(arrays)], apply)

    return scan.run(step, [*arrays, *(copies[key] for key in rows)])
