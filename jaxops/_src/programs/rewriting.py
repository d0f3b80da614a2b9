"""Swaps a jaxpr's sites for calls of the same types, at any depth."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxops._src.core import flat as jaxprs
from jaxops._src.core import notes
from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.programs import scans, sums
from jaxops._src.programs.sites import LeftAloneError, Replacement, Settings

_CONTAINERS = jaxprs.CALLS | jaxprs.CUSTOM_CALLS | {"scan", "cond", "while", "shard_map"}
_SITES = {"gather", "scatter-add", "scan"}
# So that a function which was compiled stays one that JAX knows. None means unchanged.
_REWRITTEN = weakref.WeakKeyDictionary[Any, dict[Settings, Any]]()


def _is_entered(equation: Any) -> bool:
    is_ours = jaxprs.file_of(equation).startswith(notes.OWN_FOLDER)
    return equation.primitive.name in _CONTAINERS and not is_ours


def _is_inlined(equation: Any) -> bool:
    """Such as `jnp.take` and `jnp.where`, which a chain runs through. A user's own `jit` may have
    shardings, donations and options."""
    is_of_jax = jaxprs.file_of(equation).startswith(f"{notes.JAX_FOLDER}_src/numpy/")
    return is_of_jax and not equation.effects and not jaxprs.body_of(equation).consts


def _has_sites(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in _SITES
        or (_is_entered(equation) and any(map(_has_sites, jaxprs.bodies_of(equation))))
        for equation in jaxpr.eqns
    )


def _without_donating(step: Step, needed: set[Atom]) -> Step:
    """A sum that took in an earlier gather now reads the table later."""
    donated = step.params.get("donated_invars", ())
    if not any(donated):
        return step
    flags = tuple(flag and a not in needed for flag, a in zip(donated, step.operands, strict=True))
    equation = step.equation.replace(params=step.params | {"donated_invars": flags})
    return Step(equation, step.operands, step.results)


def _in_manual_mesh(step: Step, function: Callable[[], Any]) -> Any:
    """Calls it as if from the body of this `shard_map`, where its axes have names."""
    params, results = step.params, []
    options = {"mesh": params["mesh"], "check_vma": params["check_vma"]}
    options["axis_names"] = params.get("newly_manual_axes") or params["manual_axes"]
    body = jax.shard_map(lambda: results.append(function()), in_specs=(), out_specs=None, **options)
    jax.make_jaxpr(body)()
    return results[0]


def _traced(function: Callable[..., Any], context: Any, *avals: Any) -> Any:
    with context.manager:
        return jax.make_jaxpr(function)(*avals)


class Rewriter:
    def __init__(self, settings: Settings, taken: str = notes.TAKEN) -> None:
        self.settings, self.taken = settings, taken
        self._traced = functools.cache(_traced)  # for a model's equal layers

    def __call__(self, jaxpr: Any) -> Any:
        """It is returned as it is if no site is taken."""
        known = {} if notes.current() else _REWRITTEN.setdefault(jaxpr, {})
        if self.settings not in known:
            known[self.settings] = self._rewritten(jaxpr) if _has_sites(jaxpr) else None
        return known[self.settings] or jaxpr

    def _rewritten(self, jaxpr: Any) -> Any:
        arguments, steps, results = jaxprs.flatten(jaxprs.opened(jaxpr), _is_inlined)
        # From the end, so that a gather is no site once its only sum has taken it in.
        needed, kept, has_changed = set(results), list[Step](), False
        for step in reversed(steps):
            if not step.equation.effects and needed.isdisjoint(step.results):
                continue
            new = self._changed(step, needed)
            has_changed |= new is not None
            kept.append(_without_donating(new or step, needed))
            needed.update(kept[-1].operands)
        return jaxprs.rebuilt(jaxpr, Flat(arguments, kept[::-1], results)) if has_changed else None

    def _changed(self, step: Step, needed: set[Atom]) -> Step | None:
        if step.name not in _SITES and not _is_entered(step.equation):
            return None
        with step.equation.ctx.manager:
            if step.name in _SITES and (new := self._taken(step, needed)):
                return new
            if step.name == "shard_map":
                return _in_manual_mesh(step, lambda: self._with_new_bodies(step))
            return self._with_new_bodies(step) if step.name in _CONTAINERS else None

    def _with_new_bodies(self, step: Step) -> Step | None:
        bodies = {body: self(body) for body in jaxprs.bodies_of(step.equation)}
        if all(old is new for old, new in bodies.items()):
            return None

        def swapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(swapped, value))
            return bodies[value] if isinstance(value, core.Jaxpr | core.ClosedJaxpr) else value

        params = {name: swapped(value) for name, value in step.params.items()}
        return Step(step.equation.replace(params=params), step.operands, step.results)

    def _taken(self, step: Step, needed: set[Atom]) -> Step | None:
        shown = [atom.aval for atom in step.operands]
        try:
            if step.name == "scan":
                shown = scans.shown(step)
                replacement = scans.replace_scan(step, needed)
            else:
                rule = sums.replace_gather if step.name == "gather" else sums.replace_scatter_add
                replacement = rule(step, self.settings)
            new = self._spliced(step, replacement)
        except LeftAloneError as reason:
            notes.add(step.name, shown, notes.LEFT, str(reason), step.equation)
            return None
        notes.add(step.name, shown, self.taken, replacement.reason, step.equation)
        # What a scan has hoisted may hold sites.
        return (step.name == "scan" and self._with_new_bodies(new)) or new

    def _spliced(self, site: Step, replacement: Replacement) -> Step:
        avals = (atom.aval for atom in replacement.operands)
        traced = self._traced(replacement.function, site.equation.ctx, *avals)
        if traced.consts or traced.out_avals != [atom.aval for atom in site.results]:
            raise LeftAloneError("its result would not keep its type")
        flat, atoms = (
            jaxprs.flatten(traced, lambda _: False),
            [*replacement.operands, *site.results],
        )
        own = dict(zip(flat.arguments + flat.results, atoms, strict=True))
        (call,) = flat.steps
        equation = call.equation.replace(source_info=site.equation.source_info)
        return Step(equation, [own[a] for a in call.operands], [own[a] for a in call.results])
