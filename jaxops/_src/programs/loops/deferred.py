"""A primitive that holds a loop until JAX has shown how it is used.

Which form is quickest within the promise on memory depends on whether a derivative is taken, and on
how many copies `vmap` makes. `accelerate` runs inside those transformations and sees neither.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jaxops._src.core.derivatives import pull_back_linear
from jaxops._src.programs.loops.deferred_jvp import push_forward
from jaxops._src.programs.loops.mapped_forms import Batch, Forms, MappedForms


class _Axis(Protocol):
    size: int
    spmd_name: object
    explicit_mesh_axis: object


def run_loop(forms: Forms, operands: Sequence[Array]) -> list[Array]:
    return _bind(MappedForms(forms), operands)


def _bind(mapped: MappedForms, operands: Sequence[Array]) -> list[Array]:
    """The parameter `jaxpr` is what runs if nothing else happens to the call."""
    jaxpr = jax.make_jaxpr(mapped.without_derivative())(*map(jax.typeof, operands))
    return _loop_p.bind(*operands, mapped=mapped, jaxpr=jaxpr)


def _abstract_eval(
    *avals: ShapedArray, mapped: MappedForms, jaxpr: ClosedJaxpr
) -> list[ShapedArray]:
    return [aval.update(weak_type=False) for aval in jaxpr.out_avals]


def _run(*operands: Array, mapped: MappedForms, jaxpr: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _batch(
    axis: _Axis,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    mapped: MappedForms,
    jaxpr: ClosedJaxpr,
) -> tuple[Sequence[Array], list[int | None]]:
    if all(batch_axis is None for batch_axis in axes):
        return _loop_p.bind(*operands, mapped=mapped, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    more = MappedForms(mapped.forms, (*mapped.batches, Batch(axis.size, tuple(axes))))
    is_known = isinstance(axis.size, int) and axis.size > 0
    if not is_known or axis.spmd_name or axis.explicit_mesh_axis:
        results = more.original()(*operands)
    else:
        results = _bind(more, operands)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, mapped: MappedForms, jaxpr: ClosedJaxpr
) -> tuple[Sequence[Array], list[Array | ad.Zero]]:
    return push_forward(mapped, primals, tangents, _abstract_eval(mapped=mapped, jaxpr=jaxpr))


def _transpose(
    cotangents: Sequence[Array], *operands: Array, mapped: MappedForms, jaxpr: ClosedJaxpr
) -> list[Array | None]:
    """Of a loop that is linear itself."""
    original = mapped.original()
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    pairs = pull_back_linear(lambda arrays: list(original(*arrays)), operands, nonzero)
    found = iter(cotangent for _, cotangent in pairs)
    return [next(found) if ad.is_undefined_primal(operand) else None for operand in operands]


_loop_p = Primitive("jaxops_loop")
_loop_p.multiple_results = True
_loop_p.def_impl(functools.partial(xla.apply_primitive, _loop_p))
_loop_p.def_abstract_eval(_abstract_eval)
# JAX expands its upgraded calls before lowering, and asks each primitive around them to do so.
_loop_p.to_lojax = _run  # type: ignore[method-assign]
mlir.register_lowering(_loop_p, mlir.lower_fun(_run, multiple_results=True))
batching.fancy_primitive_batchers[_loop_p] = _batch
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
