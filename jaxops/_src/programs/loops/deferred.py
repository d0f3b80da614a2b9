"""A primitive that holds a loop until JAX has shown how it is used.

Which form is quickest within the promise on memory depends on whether a derivative is taken, and on
how many copies `vmap` makes. `accelerate` runs inside those transformations and sees neither.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jaxops._src.core.derivatives import pull_back_linear
from jaxops._src.core.primitive import with_moving
from jaxops._src.core.sharding import is_divided

Function = Callable[..., Sequence[Array]]


class Forms(Protocol):
    """Functions with the same results. `copies` is how many of them `vmap` runs side by side."""

    def original(self, *operands: Array) -> Sequence[Array]: ...

    def without_derivative(self, copies: int) -> Function: ...

    def for_derivative(self, copies: int, moving: Sequence[bool]) -> Function:
        """`moving` says which operands have tangents."""

    def results_reached(self, moving: Sequence[bool]) -> set[int]:
        """The places of the results that then have tangents."""


class _Batch(NamedTuple):
    size: int
    axes: tuple[int | None, ...]  # of the operands


@dataclasses.dataclass(frozen=True, repr=False)
class _Mapped:
    forms: Forms
    batches: tuple[_Batch, ...] = ()  # from the innermost `vmap` outwards

    def __repr__(self) -> str:
        return f"{self.copies} copies"

    @property
    def copies(self) -> int:
        return math.prod(batch.size for batch in self.batches)

    def __call__(self, function: Function) -> Function:
        for size, axes in self.batches:
            function = jax.vmap(function, axes, axis_size=size)
        return function


class _Axis(Protocol):
    size: int
    spmd_name: object


def run_loop(forms: Forms, operands: Sequence[Array]) -> list[Array]:
    return _bind(_Mapped(forms), operands)


def _bind(mapped: _Mapped, operands: Sequence[Array]) -> list[Array]:
    """The parameter `jaxpr` is what runs if nothing else happens to the call."""
    function = mapped(mapped.forms.without_derivative(mapped.copies))
    jaxpr = jax.make_jaxpr(function)(*map(jax.typeof, operands))
    return _loop_p.bind(*operands, mapped=mapped, jaxpr=jaxpr)


def _abstract_eval(*avals: ShapedArray, mapped: _Mapped, jaxpr: ClosedJaxpr) -> list[ShapedArray]:
    return [aval.update(weak_type=False) for aval in jaxpr.out_avals]


def _run(*operands: Array, mapped: _Mapped, jaxpr: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _batch(
    axis: _Axis,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    mapped: _Mapped,
    jaxpr: ClosedJaxpr,
) -> tuple[Sequence[Array], list[int | None]]:
    if all(one is None for one in axes):
        return _loop_p.bind(*operands, mapped=mapped, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    more = _Mapped(mapped.forms, (*mapped.batches, _Batch(axis.size, tuple(axes))))
    is_known = isinstance(axis.size, int) and axis.size > 0
    if not is_known or axis.spmd_name or is_divided(map(jax.typeof, operands)):
        results = more(more.forms.original)(*operands)
    else:
        results = _bind(more, operands)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, mapped: _Mapped, jaxpr: ClosedJaxpr
) -> tuple[Sequence[Array], list[Array | ad.Zero]]:
    moving = [not isinstance(one, ad.Zero) and one.dtype != jax.dtypes.float0 for one in tangents]
    function = mapped(mapped.forms.for_derivative(mapped.copies, moving))
    restricted, points = with_moving(function, primals, moving)
    directions = [tangent for tangent, moves in zip(tangents, moving, strict=True) if moves]
    results, derivatives = jax.jvp(restricted, points, directions)
    # An array of zeros would turn an infinite slope further on to NaN, as JAX's own does not.
    reached = mapped.forms.results_reached(moving)
    return results, [
        derivative if place in reached else ad.Zero(jax.typeof(derivative))
        for place, derivative in enumerate(derivatives)
    ]


def _transpose(
    cotangents: Sequence[Array], *operands: Array, mapped: _Mapped, jaxpr: ClosedJaxpr
) -> list[Array | None]:
    """Of a loop that is linear itself."""
    original = mapped(mapped.forms.original)
    nonzero = [None if isinstance(one, ad.Zero) else one for one in cotangents]
    pairs = pull_back_linear(lambda arrays: list(original(*arrays)), operands, nonzero)
    found = iter(cotangent for _, cotangent in pairs)
    return [next(found) if ad.is_undefined_primal(operand) else None for operand in operands]


_loop_p = Primitive("jaxops_loop")
_loop_p.multiple_results = True
_loop_p.def_impl(functools.partial(xla.apply_primitive, _loop_p))
_loop_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_loop_p, mlir.lower_fun(_run, multiple_results=True))
batching.fancy_primitive_batchers[_loop_p] = _batch
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
