"""With `reproducible=True`, a sum that is left to a GPU's atomics is an error."""

from collections.abc import Callable
from typing import NoReturn

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxops._src.core import graph, jaxprs, notes
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.graph import Equation
from jaxops._src.programs.placement import is_on_host
from jaxops._src.programs.rule import Settings
from jaxops._src.programs.rules import sparse_product
from jaxops._src.programs.sums.accesses import why_nothing_collides

_SCATTERS = {"scatter-add", "scatter-sub", "scatter-mul"}
_POOLS = {"reduce_window_max", "reduce_window_min"}
_POOL_GRADIENT = "select_and_scatter_add"
_POOL_TANGENT = "select_and_gather_add"
_SUMS = {*_SCATTERS, _POOL_GRADIENT, *sparse_product.RULE.sites}
# The gradient of their first operand is a sum.
_READS = {"gather", _POOL_TANGENT, *_POOLS}
SITES = frozenset(_SUMS | _READS)


def is_required(settings: Settings) -> bool:
    """On a CPU and a TPU, XLA adds in a fixed order."""
    return settings.reproducible and settings.platform not in ("cpu", "tpu")


def _may_collide(equation: Equation) -> bool:
    if equation.name not in SITES or is_on_host(equation.traced):
        return False
    if not is_inexact(equation.results[0].aval.dtype):
        return False
    if "window_dimensions" in equation.params:
        params = equation.params
        dilation = params.get("window_dilation") or [1] * len(params["window_strides"])
        windows = zip(params["window_dimensions"], dilation, params["window_strides"], strict=True)
        return any((size - 1) * gap >= stride for size, gap, stride in windows)
    return equation.name in sparse_product.RULE.sites or not why_nothing_collides(equation)


def _message(what: str, equation: Equation, reason: str | None) -> str:
    if "window_dimensions" in equation.params:
        reason = reason or "its windows overlap"
    source = notes.source_of(equation.traced.source_info) or notes.source_of()
    shapes = notes.shapes_of(operand.aval for operand in equation.operands)
    return (
        f"accelerate: reproducible is set, but {what} {equation.name} of {shapes} at "
        f"{source or 'an unknown line'} would not repeat bit for bit on a GPU: {reason}."
    )


def check_left(site: Equation, reason: str | None) -> Callable[..., list[Array]] | None:
    """Raises for a sum. For a read, gives a replacement that raises if it gets a gradient."""
    if not _may_collide(site):
        return None
    if site.name in _SUMS:
        raise ValueError(_message("the", site, reason))
    message = _message("the gradient of the", site, reason)

    def guarded(source: Array, *later_operands: Array) -> list[Array]:
        return graph.bind(site, [_without_gradient.bind(source, message=message), *later_operands])

    return guarded


def check_unentered(call: Equation) -> None:
    """Raises for a sum in the bodies of an equation that cannot be rewritten."""
    if is_on_host(call.traced):
        return
    for body in jaxprs.bodies_of(call.traced):
        for equation in graph.from_jaxpr(jaxprs.opened(body)).pruned().equations:
            if equation.name in _SUMS and _may_collide(equation):
                reason = f"it lies in a {call.name}, which accelerate does not enter"
                raise ValueError(_message("the", equation, reason))
            check_unentered(equation)


def first_collision(jaxpr: jaxprs.AnyJaxpr) -> Equation | None:
    """A sum or a read, at any depth, that XLA would run or differentiate with atomics."""
    for equation in graph.from_jaxpr(jaxprs.opened(jaxpr)).pruned().equations:
        inner = map(first_collision, jaxprs.bodies_of(equation.traced))
        if found := equation if _may_collide(equation) else next(filter(None, inner), None):
            return found
    return None


def _refuse_gradient(cotangent: Array, operand: object, *, message: str) -> NoReturn:
    raise ValueError(message)


# The identity, in every mode but the reverse one.
_without_gradient = core.Primitive("jaxops_without_gradient")
_without_gradient.def_impl(lambda operand, *, message: operand)
_without_gradient.def_abstract_eval(lambda aval, *, message: aval)
mlir.register_lowering(_without_gradient, lambda ctx, operand, *, message: [operand])
batching.defvectorized(_without_gradient)
ad.deflinear2(_without_gradient, _refuse_gradient)
