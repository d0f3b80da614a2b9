"""Gives an equation that holds jaxprs their rewritten forms."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation
from jaxops._src.core.jaxprs import AnyJaxpr
from jaxops._src.programs import calls, custom_rules, reproducibility, splicing
from jaxops._src.programs.rule import Rewrite, Settings
from jaxops._src.programs.splicing import Splice
from jaxops._src.programs.sums import loop_sorts

Result = TypeVar("Result")


def with_new_bodies(
    equation: Equation, settings: Settings, rewrite: Rewrite, run: custom_rules.Run
) -> Splice | None:
    """None if it stays as it is."""
    if not _is_entered(equation, settings):
        if calls.has_separate_value(equation) and not settings.reproducible:
            return _with_swapped_bodies(equation, rewrite)
        if reproducibility.is_required(settings) and not calls.is_ours(equation.traced):
            reproducibility.check_unentered(equation)
        return None
    if equation.name in calls.WITH_RULES:
        return _with_new_rules(equation, settings, rewrite, run)
    if equation.name == "shard_map":
        return _in_manual_mesh(equation, lambda: _with_swapped_bodies(equation, rewrite))
    if equation.name in calls.LOOPS and settings.platform == "cuda":
        loop = _with_swapped_bodies(equation, rewrite)
        return loop and loop_sorts.with_sorts_before(loop)
    is_expanded = equation.name in calls.EXPANDED
    if not is_expanded and "_prim" not in equation.params:
        return _with_swapped_bodies(equation, rewrite)

    old = calls.definition_of(equation) if is_expanded else jaxprs.closed_body_of(equation.traced)
    if (new := rewrite(old)) is old:
        return None
    function = core.jaxpr_as_fun(new) if is_expanded else checkpoint_of(new, equation)
    return splicing.replaced(equation, function, equation.operands)


def _is_entered(equation: Equation, settings: Settings) -> bool:
    if not calls.is_entered(equation.traced):
        return False
    if equation.name not in calls.WITH_RULES:
        return True
    loses_zeros = calls.tells_zeros_apart(equation)
    return calls.can_be_wrapped(equation) and (settings.reproducible or not loses_zeros)


def _with_new_rules(
    call: Equation, settings: Settings, rewrite: Rewrite, run: custom_rules.Run
) -> Splice | None:
    old = calls.definition_of(call)
    new = rewrite(old)
    # A user's rule may hold sites that the value lacks. JAX's, such as that of `relu`, do not.
    sites_matter = not settings.problem() or reproducibility.is_required(settings)
    if new is old and (calls.is_of_jax(call.traced) or not sites_matter):
        return None
    return splicing.replaced(call, custom_rules.with_rewritten_rules(call, new, run), call.operands)


def _with_swapped_bodies(equation: Equation, rewrite: Callable[[Any], AnyJaxpr]) -> Splice | None:
    """None if `rewrite` changes none of the jaxprs among its parameters."""
    bodies = {body: rewrite(body) for body in jaxprs.bodies_of(equation.traced)}
    if all(old is new for old, new in bodies.items()):
        return None

    def swapped(param: object) -> object:
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return bodies[param]
        if type(param) is tuple:
            return tuple(map(swapped, param))
        if hasattr(param, "_make"):  # a named tuple
            return param._make(map(swapped, param))  # type: ignore[call-overload]
        return param

    params = {name: swapped(param) for name, param in equation.params.items()}
    traced = equation.traced.replace(params=params)
    return splicing.kept(Equation(traced, equation.operands, equation.results))


def checkpoint_of(body: core.ClosedJaxpr, like: Equation) -> Callable[..., list[Array]]:
    """For `jax_remat3`, under which a checkpoint's body is no parameter that could be swapped."""
    holder = like.params["_prim"]
    prevent_cse = getattr(holder, "prevent_cse", True)
    return jax.checkpoint(core.jaxpr_as_fun(body), policy=holder.policy, prevent_cse=prevent_cse)


def _in_manual_mesh(shard_map: Equation, function: Callable[[], Result]) -> Result:
    """Calls `function` as if from the body of `shard_map`, where the mesh's axes have names."""
    params = shard_map.params
    results = []
    body = jax.shard_map(
        lambda: results.append(function()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=params["check_vma"],
    )
    jax.make_jaxpr(body)()
    return results[0]
