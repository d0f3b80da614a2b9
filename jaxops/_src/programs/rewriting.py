"""Applies the rules to a jaxpr, at any depth.

A site is swapped for one `jit` whose results have exactly the site's types, so nothing around it
has to change.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxops._src.core import graph as graphs
from jaxops._src.core import jaxprs, notes
from jaxops._src.core.graph import Equation, Graph, Value
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.core.picking import pick
from jaxops._src.programs import (
    bodies,
    calls,
    explicit_axes,
    inlining,
    reproducibility,
    splicing,
    tags,
)
from jaxops._src.programs.associative.sites import site_at
from jaxops._src.programs.placement import why_pinned
from jaxops._src.programs.rule import Gain, LeftAloneError, Match, Rule, Settings
from jaxops._src.programs.rules import RULES
from jaxops._src.programs.splicing import Splice
from jaxops._src.programs.sums import shared_tables

Result = TypeVar("Result")
Jaxpr = TypeVar("Jaxpr", bound=AnyJaxpr)

# So that a function which was compiled stays one that JAX knows. None means unchanged.
_REWRITTEN = weakref.WeakKeyDictionary[AnyJaxpr, dict[Settings, Any]]()


def run_rewritten(settings: Settings, function: Callable[..., Result], *tangents: Array) -> Result:
    """`function(*tangents)`. It closes over all else that it needs, so what is static stays so."""
    rebuilds = []

    def arrays_of_result(*tangents: Array) -> list[Array]:
        arrays, rebuild = pick(function(*tangents), lambda leaf: isinstance(leaf, Array))
        rebuilds.append(rebuild)
        return arrays

    traced = jax.make_jaxpr(arrays_of_result)(*tangents)
    program = _rewritten(traced, for_program(settings, traced), len(tangents)) or traced
    results = jax.core.eval_jaxpr(program.jaxpr, program.consts, *tangents)
    return rebuilds[0](map(jnp.asarray, results))


def for_program(settings: Settings, program: AnyJaxpr) -> Settings:
    """With what only the whole program shows."""
    sizes = shared_tables.shared_sizes(jaxprs.opened(program))
    return dataclasses.replace(settings, shared_sizes=settings.shared_sizes | sizes)


def rewrite(jaxpr: Jaxpr, settings: Settings) -> Jaxpr:
    """It is returned as it is if no site is taken."""
    known = {} if notes.current() else _REWRITTEN.setdefault(jaxpr, {})
    if settings not in known:
        known[settings] = _rewritten(jaxpr, settings)
    return known[settings] or jaxpr


def _rewritten(jaxpr: Jaxpr, settings: Settings, tangent_count: int = 0) -> Jaxpr | None:
    """The last arguments may be the tangents of a custom JVP rule."""
    graph = inlining.graph_of(jaxprs.opened(jaxpr), functools.partial(_operands_taken, settings))
    tangents = graph.reached_from(graph.arguments[-tangent_count:]) if tangent_count else set()
    on_tangents = dataclasses.replace(settings, on_tangents=True)

    # From the end, so that a gather is no site once its only sum has taken it in.
    needed = set(graph.results)
    splices = []
    has_changed = False
    for equation in reversed(graph.equations):
        if not equation.traced.effects and needed.isdisjoint(equation.results):
            continue
        is_plain = tangents.isdisjoint(equation.operands)
        splice = _changed(equation, graph, settings if is_plain else on_tangents)
        has_changed |= splice is not None
        splice = splicing.without_donating(splice or splicing.kept(equation), needed)
        needed.difference_update(splice.equation.results)  # It may give earlier equations' too.
        needed.update(splice.operands)
        splices.append(splice)
    if not has_changed:
        return None
    return cast(Jaxpr, graphs.to_jaxpr(splicing.assemble(graph, splices[::-1]), jaxpr))


def _rules_for(site: Equation, graph: Graph) -> list[Rule[Any]]:
    return [explicit_axes.for_site(rule, site, graph) for rule in RULES if site.name in rule.sites]


def _operands_taken(settings: Settings, site: Equation, graph: Graph) -> Sequence[Value] | None:
    """Those of the first rule that would take the site."""
    for rule in _rules_for(site, graph):
        with contextlib.suppress(LeftAloneError), site.traced.ctx.manager:
            if judged := _judged(rule, site, graph, settings):
                return judged[0].operands
    return None


def _changed(equation: Equation, graph: Graph, settings: Settings) -> Splice | None:
    site = _site(equation, graph)
    rules = _rules_for(site, graph)
    is_checked = reproducibility.is_required(settings)
    if not (rules or is_checked or calls.is_entered(equation.traced)):
        return None
    if settings.skips_tagged and tags.has_tag(equation.traced):
        return None
    with equation.traced.ctx.manager:
        splice, verdict = _by_first_rule(rules, site, graph, settings)
        if splice is None:
            rewrite_body = functools.partial(rewrite, settings=settings)
            run = functools.partial(run_rewritten, settings)
            splice = bodies.with_new_bodies(equation, settings, rewrite_body, run)
        if splice is None and is_checked:
            reason = str(verdict) if verdict else None
            if guarded := reproducibility.check_left(equation, reason):
                splice = splicing.replaced(equation, guarded, equation.operands)
    if verdict is None or notes.current() is None:
        return splice
    source_info = tags.tagged(site, verdict, settings.platform)
    return (splice or splicing.kept(equation))._replace(source_info=source_info)


def _site(equation: Equation, graph: Graph) -> Equation:
    """As the rules see it. An associative scan and cuDNN's LSTM get names of their own."""
    if (name := calls.site_name(equation.traced)) == equation.name:
        return site_at(equation, graph)
    site = Equation(equation.traced, equation.operands, equation.results)
    site.name = name
    return site


def _by_first_rule(
    rules: Sequence[Rule[Any]], site: Equation, graph: Graph, settings: Settings
) -> tuple[Splice | None, Gain | LeftAloneError | None]:
    """The replacement and its gain, or else the refusal, if there is any."""
    refusals = dict[str, LeftAloneError]()
    for rule in rules:
        try:
            if found := _by_rule(rule, site, graph, settings):
                return found
        except LeftAloneError as refusal:
            refusals.setdefault(str(refusal), refusal)
    if len(refusals) > 1:
        return None, LeftAloneError("; and ".join(one.with_obstacle for one in refusals.values()))
    return None, next(iter(refusals.values()), None)


def _judged(
    rule: Rule[Any], site: Equation, graph: Graph, settings: Settings
) -> tuple[Match[Any], Gain] | None:
    if reason := why_pinned(site):
        raise LeftAloneError(reason)
    if settings.on_tangents and site.name in calls.LOOPS:
        raise LeftAloneError("it runs on the tangents of a custom JVP, which JAX must transpose")
    if (match := rule.match(site, graph)) is None:
        return None
    if reason := settings.problem():
        raise LeftAloneError(reason)
    return match, rule.cost(match.plan, settings)


def _by_rule(
    rule: Rule[Any], site: Equation, graph: Graph, settings: Settings
) -> tuple[Splice, Gain] | None:
    if (judged := _judged(rule, site, graph, settings)) is None:
        return None
    match, gain = judged
    types = tuple(result.aval for result in site.results)
    replacement = _replacement(rule, match.plan, settings, types)
    jaxpr = replacement.trace(*(operand.aval for operand in match.operands)).jaxpr
    splice = Splice(site, match.operands, site.traced.source_info, jaxpr)
    if not splicing.has_same_types(splice):
        raise LeftAloneError("its result would not keep its type")
    return splice, gain


@functools.lru_cache(maxsize=256)
def _replacement(
    rule: Rule[Any], plan: Hashable, settings: Settings, types: tuple[ShapedArray, ...]
) -> jax.stages.Wrapped:
    """One function for equal sites, such as those of a model's layers, so JAX traces it once."""

    @jax.jit
    def accelerated(*operands: Array) -> list[Array]:
        # A rule may ask again for each derivative, and `explain` must not count that twice.
        rewrite_part = functools.cache(functools.partial(rewrite, settings=settings))
        results = rule.emit(plan, operands, settings, rewrite_part)
        return [splicing.with_weak_type_of(*pair) for pair in zip(types, results, strict=True)]

    # The trace of `accelerated` itself would be its body, and not a call of it.
    return jax.jit(lambda *operands: accelerated(*operands))
