"""Sorts the ids of a loop's sums once, before the loop, where they are the same in every step.

A sum's sort is a custom call, which XLA does not move out of a loop. So the step is walked twice:
before the loop, to group the ids that follow from its constants, and in it, to hand each sum its
groups.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core, source_info_util

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation, Graph
from jaxops._src.core.primitive import PRIMITIVES, arguments_of
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import Addressing, Route, Side
from jaxops._src.primitives.rows.entries import MapOperands, Operation
from jaxops._src.primitives.rows.flatten import signed
from jaxops._src.primitives.rows.map_base import RowMap
from jaxops._src.primitives.rows.ordering import has_few_rows
from jaxops._src.programs import calls, inlining, splicing
from jaxops._src.programs.loops.sites import check_site
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.splicing import Splice

# For each sum of a step, in order: its sides that were grouped, by their names in `Entries`.
Groups = list[dict[str, Side]]


def with_sorts_before(splice: Splice) -> Splice:
    """Of a loop whose body was rewritten. It stays as it is if no sort can move."""
    loop = splice.equation
    if not _can_be_rebuilt(loop):
        return splice
    operands = [operand.aval for operand in loop.operands]
    if not any(jax.eval_shape(functools.partial(_groups, loop), *operands)):
        return splice
    run = _run_scan if loop.name == "scan" else _run_while
    rebuilt = splicing.replaced(loop, functools.partial(run, loop), loop.operands)
    return rebuilt if splicing.has_same_types(rebuilt) else splice


def _can_be_rebuilt(loop: Equation) -> bool:
    if why_pinned(loop):
        return False
    try:
        check_site(loop)
    except LeftAloneError:
        return False
    if loop.name == "while" and loop.params["cond_jaxpr"].out_avals[0].shape:
        return False  # Under `vmap`, each example has a condition of its own.
    return any(map(_is_sum, jaxprs.walk(loop.traced)))


def _is_sum(equation: core.JaxprEqn) -> bool:
    is_map = isinstance(PRIMITIVES.get(equation.primitive), RowMap)
    return is_map and equation.params["operation"] is not Operation.OVERWRITE


def _body_of(call: Equation) -> Graph:
    body = call.params["body_jaxpr"] if call.name == "while" else jaxprs.body_of(call.traced)
    return graphs.from_jaxpr(body, lambda _: False)


def _is_opened(call: Equation) -> bool:
    """Whether it is a plain call with a sum in it."""
    traced = call.traced
    is_plain = jaxprs.is_jit(traced) and not inlining.has_options(traced)
    is_open = calls.is_ours(traced) or calls.is_entered(traced)
    return is_plain and is_open and any(map(_is_sum, jaxprs.walk(traced)))


def _constants(loop: Equation) -> slice:
    """The places of its body's constants among its operands. The carries follow them."""
    if loop.name == "scan":
        return slice(0, jaxprs.scan_counts(loop.traced)[0])
    start = loop.params["cond_nconsts"]
    return slice(start, start + loop.params["body_nconsts"])


def _groups(loop: Equation, *operands: Array) -> Groups:
    """A `scan` may be transposed, and then a sum's sources become its targets."""
    names = ("source", "target") if loop.name == "scan" else ("target",)
    groups: Groups = []

    # None stands for a value that varies from step to step, or that no id is made from.
    def apply(equation: Equation, given: list[Array | None]) -> Sequence[Array | None]:
        if _is_opened(equation):
            return _body_of(equation).run(given, apply)
        if _is_sum(equation.traced):
            with equation.traced.ctx.manager:  # On Explicit axes, a sum runs with them made Auto.
                groups.append(_grouped_sides(equation, given, names))
        elif _makes_ids(equation) and all(operand is not None for operand in given):
            return graphs.bind(equation, given)
        return [None] * len(equation.results)

    body = _body_of(loop)
    constants = operands[_constants(loop)]
    body.run([*constants, *[None] * (len(body.arguments) - len(constants))], apply)
    return groups


def _makes_ids(equation: Equation) -> bool:
    if why_pinned(equation):
        return False
    is_call = bool(jaxprs.bodies_of(equation.traced))
    has_floats = any(is_inexact(result.aval.dtype) for result in equation.results)
    return not has_floats and (not is_call or jaxprs.is_jit(equation.traced))


def _grouped_sides(
    total: Equation, given: Sequence[Array | None], names: Sequence[str]
) -> dict[str, Side]:
    types, caller, params = arguments_of(total.traced)
    entries = total.params["tree"].unflatten(given).entries
    shapes = {"source": types.x.shape, "target": params["shape"]}
    grouped = {}
    for name in names:
        side, typed = getattr(entries, name), getattr(types.entries, name)
        is_plain = side.addressing is Addressing.INDICES and side.skip is None
        is_sorted_here = side.route is Route.SORT and not typed.is_grouped
        if is_plain and is_sorted_here and len(side.index) == 1 and side.index[0] is not None:
            count = shapes[name][-3]
            ids = signed(side.index[0])
            ids = jnp.where(ids < 0, ids + count, ids) if side.wrap else ids
            starts, order = rows.group_ids(ids, count, False, caller)
            kept_starts = starts if has_few_rows(count, ids.shape[-1]) else None
            grouped[name] = Side(Addressing.INDICES, (ids,), order=order, starts=kept_starts)
    return grouped


@contextlib.contextmanager
def _at_source_of(equation: Equation) -> Iterator[None]:
    """So that the copy keeps the equation's line, and its tag."""
    source = equation.traced.source_info
    name_stack = source_info_util.current().name_stack + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack):
        yield


def _step(loop: Equation, groups: Groups, *arguments: Array) -> list[Array]:
    remaining = iter(groups)

    def apply(equation: Equation, given: list[Array]) -> Sequence[Array]:
        with _at_source_of(equation):
            if _is_sum(equation.traced):
                return _sum_with(equation, given, next(remaining))
            if not _is_opened(equation):
                return graphs.bind(equation, given)

            def accelerated(*given: Array) -> list[Array]:
                return _body_of(equation).run(given, apply)

            # `explain` knows our replacements by their calls.
            call = jax.jit(accelerated) if calls.is_ours(equation.traced) else accelerated
            return cast(Callable[..., list[Array]], call)(*given)

    return _body_of(loop).run(arguments, apply)


def _sum_with(total: Equation, given: Sequence[Array], grouped: dict[str, Side]) -> list[Array]:
    _, caller, params = arguments_of(total.traced)
    operands: MapOperands = total.params["tree"].unflatten(given)
    sides = {
        name: dataclasses.replace(
            getattr(operands.entries, name),
            index=side.index,
            wrap=False,
            order=side.order,
            starts=side.starts,
        )
        for name, side in grouped.items()
    }
    operands = operands._replace(entries=operands.entries._replace(**sides))
    with total.traced.ctx.manager:
        return PRIMITIVES[total.traced.primitive](operands, caller=caller, **params)


def _run_while(loop: Equation, *operands: Array) -> list[Array]:
    groups = _groups(loop, *operands)
    places = _constants(loop)
    condition = core.jaxpr_as_fun(loop.params["cond_jaxpr"])
    return lax.while_loop(
        lambda carries: condition(*operands[: places.start], *carries)[0],
        lambda carries: _step(loop, groups, *operands[places], *carries),
        list(operands[places.stop :]),
    )


def _run_scan(loop: Equation, *operands: Array) -> list[Array]:
    groups = _groups(loop, *operands)
    constants, count = jaxprs.scan_counts(loop.traced)

    def step(carries: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _step(loop, groups, *operands[:constants], *carries, *slices)
        return results[:count], results[count:]

    options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}
    rest = list(operands[constants:])
    last, stacked = lax.scan(step, rest[:count], rest[count:], **options)
    return [*last, *stacked]
