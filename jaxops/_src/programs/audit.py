"""Reads off a finished program what runs where. Each function gives one row for each site."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import partial_eval

from jaxops._src.core import auto_axes, jaxprs, native, notes
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import from_jaxpr
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.core.notes import Row
from jaxops._src.core.primitive import PRIMITIVES, Caller, Primitive, arguments_of
from jaxops._src.core.sharding import device_count
from jaxops._src.programs import calls, tags
from jaxops._src.programs.associative import sites as associative_sites
from jaxops._src.programs.placement import is_placed, why_pinned
from jaxops._src.programs.rule import LeftAloneError
from jaxops._src.programs.rules import sparse_product
from jaxops._src.programs.tags import Decision

# The equations from the program's top down to one, which is the last.
Path = tuple[core.JaxprEqn, ...]
# The tags along a site's path. Equal layers share a replacement, and so the tags inside it.
SiteId = tuple[int, ...]


def live_paths(program: AnyJaxpr) -> list[Path]:
    """To every equation whose results are needed."""
    jaxpr = jaxprs.opened(program)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return list(_paths(live, ()))


def _paths(jaxpr: AnyJaxpr, outer: Path) -> Iterator[Path]:
    for equation in jaxprs.without_constants(jaxpr).eqns:
        path = (*outer, equation)
        yield path
        for body in jaxprs.bodies_of(equation):
            yield from _paths(body, path)


def _site_id(path: Path) -> SiteId:
    """JAX may repeat an equation's tag in its body."""
    return tuple(dict.fromkeys(tag for tag in map(tags.tag_of, path) if tag is not None))


def _named(op: str, path: Path) -> str:
    is_gradient = any("transpose(" in str(equation.source_info.name_stack) for equation in path)
    return f"{op} gradient" if is_gradient else op


def _row(path: Path, op: str, shapes: str, form: str, reason: str) -> Row:
    """At the innermost line of the user's that the path has."""
    sources = [equation.source_info for equation in reversed(path)]
    source_info = next(filter(notes.source_of, sources), sources[0])
    return notes.row_at(source_info, op, shapes, form, reason)


def _shapes_of(equation: core.JaxprEqn) -> str:
    """Of its operands. Of a loop or one of our ops, only the two with the most axes."""
    operands = equation.invars
    if equation.primitive.name == "scan":  # What it slices says most, and else its carries.
        constants, carries = jaxprs.scan_counts(equation)
        operands = operands[constants + carries :] or operands[constants:]
    avals = [operand.aval for operand in operands if isinstance(operand.aval, ShapedArray)]
    if equation.primitive.name in calls.LOOPS or calls.is_ours(equation):
        avals = sorted(avals, key=lambda aval: -aval.ndim)[:2]
    return notes.shapes_of(avals)


class _Form(NamedTuple):
    why_xla: str | None
    where: str = ""  # on a mesh, what the kernel runs on


def _form_of(equation: core.JaxprEqn, platform: str) -> _Form:
    """Asks one of our primitives the question that its lowering would."""
    primitive = PRIMITIVES[equation.primitive]
    operands, caller, params = arguments_of(equation)
    if platform == "cuda" and native.default_platform() != "cuda":
        caller = dataclasses.replace(caller, assumes_gpu=True)
    with equation.ctx.manager:  # In `shard_map`, the mesh's axes are manual.
        return _form_in_context(primitive, platform, operands, caller, params)


def _form_in_context(
    primitive: Primitive, platform: str, operands: object, caller: Caller, params: dict[str, Any]
) -> _Form:
    avals = jax.tree.leaves(operands)
    devices = device_count(avals)
    is_explicit = primitive.runs_on_shards(caller)
    is_auto = primitive.has_shards and not auto_axes.is_out_of_reach(avals)
    if devices == 1 or not (is_explicit or is_auto):
        reason = primitive.why_xla(platform, operands, caller, params, is_partitioned=devices > 1)
        return _Form(reason or primitive.why_plain)
    reason = primitive.why_xla_on_shards(platform, operands, caller, params, devices)
    where = "on each shard" if is_explicit else "on each shard, if the mesh divides only its batch"
    return _Form(reason or primitive.why_plain, where)


def op_rows(paths: Sequence[Path], platform: str) -> Iterator[Row]:
    """Of our primitives, whether the user or a rule bound them."""
    seen = set[Hashable]()
    for path in paths:
        if path[-1].primitive not in PRIMITIVES:
            continue
        why_xla, where = _form_of(path[-1], platform)
        # Our outermost call has the user's shapes. What is in it has the lines of its first caller.
        depth = next((i for i, equation in enumerate(path) if calls.is_ours(equation)), len(path))
        outer = path[: depth + 1]
        op = _named(path[-1].params["caller"].op, path)
        form = notes.XLA if why_xla else notes.KERNEL
        reason = why_xla or where
        row = _row(outer, op, _shapes_of(outer[-1]), form, reason)
        if (key := (row, *map(id, outer))) not in seen:
            seen.add(key)
            yield row


def site_rows(paths: Sequence[Path], decisions: Sequence[Decision]) -> dict[SiteId, Row]:
    """Of the tagged sites. One is taken if a kernel is among what became of it."""
    places = dict[SiteId, Path]()
    primitives = collections.defaultdict[SiteId, list[core.JaxprEqn]](list)
    for path in paths:
        if site := _site_id(path):
            places.setdefault(site, path[:-1])
            if path[-1].primitive in PRIMITIVES:
                primitives[site].append(path[-1])
    with_primitives = {site[-1] for site in primitives}
    # A part of a split loop is a site again, and its kernel is the whole loop's too.
    of_parts = collections.defaultdict[SiteId, list[core.JaxprEqn]](list)
    for site, found in primitives.items():
        if decisions[site[-1]].site.name == "scan":
            of_parts[site[:-1]] += found
    rows = {}
    for site, outer in places.items():
        if site[-1] in with_primitives and site not in primitives:
            continue  # A part of a replacement that JAX moved out of a loop, such as work on ids.
        decision = decisions[site[-1]]
        equation = decision.site.traced
        form, reason = _outcome(decision, primitives.get(site) or of_parts[site])
        if decision.site.name in ("dot_general", "div") and why_pinned(decision.site):
            continue  # No rule was asked whether it is more than plain arithmetic.
        is_bag = decision.site.name in ("reduce_sum", "convert_element_type")
        if is_bag and form == notes.LEFT:
            continue  # Its gather has a row.
        op = "reduce_sum" if is_bag else decision.site.name
        rows[site] = _row((*outer, equation), op, _shapes_of(equation), form, reason)
        if form != notes.LEFT and not isinstance(decision.verdict, LeftAloneError):
            rows[site].memory = decision.verdict.added_bytes
    return rows


def _outcome(decision: Decision, primitives: Sequence[core.JaxprEqn]) -> tuple[str, str]:
    """The form and the reason."""
    verdict = decision.verdict
    if isinstance(verdict, LeftAloneError):
        return notes.LEFT, verdict.with_obstacle
    # A loop's step may call our ops itself.
    inside = jaxprs.walk(decision.site.traced)
    called = {
        equation.params["caller"].op for equation in inside if equation.primitive in PRIMITIVES
    }
    emitted = [equation for equation in primitives if equation.params["caller"].op not in called]
    forms = [_form_of(equation, decision.platform) for equation in emitted]
    if not forms:
        return notes.LEFT, verdict.otherwise
    if kernel := next((form for form in forms if not form.why_xla), None):
        return notes.TAKEN, f"{verdict.reason}; {kernel.where}" if kernel.where else verdict.reason
    return notes.XLA, str(forms[0].why_xla)


def unentered_rows(paths: Sequence[Path]) -> Iterator[Row]:
    """Of the loops, float scatters and sparse products that the rewriter cannot reach."""
    scan_ends = set[int]()
    for path in paths:
        *outer, equation = path
        if not all(map(calls.is_entered, path)):
            scan_ends.update(map(id, _associative_scan_ends(equation)))
        is_scan = id(equation) in scan_ends
        if (
            outer
            and (is_scan or _must_have_row(equation))
            and not any(map(_is_accounted_for, path))
        ):
            # If all are of a kind that it enters, the innermost is one that it cannot wrap.
            holder = next((call for call in outer if not calls.is_entered(call)), outer[-1])
            reason = f"it lies in a {jaxprs.kind_of(holder)} that accelerate does not enter"
            if is_placed(holder):
                reason = "it is placed by compute_on"
            op = associative_sites.NAME if is_scan else equation.primitive.name
            yield _row(path, op, _shapes_of(equation), notes.LEFT, reason)


def _associative_scan_ends(holder: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for body in jaxprs.bodies_of(holder):
        graph = from_jaxpr(body, lambda _: False).pruned()
        yield from (end.traced for end in associative_sites.sites_in(graph))


def _must_have_row(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name.startswith("scatter"):
        result = equation.outvars[0].aval
        return isinstance(result, ShapedArray) and is_inexact(result.dtype)
    return name in calls.LOOPS or name in sparse_product.RULE.sites


def _is_accounted_for(equation: core.JaxprEqn) -> bool:
    return calls.is_ours(equation) or tags.has_tag(equation)
