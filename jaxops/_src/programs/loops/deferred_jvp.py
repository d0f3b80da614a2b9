"""A primitive that holds a loop's JVP until JAX has shown which mode it is for.

Reverse mode splits a JVP, by partial evaluation, into a forward pass and a linear rest. Only then
do the kernels gain. A JVP that stays whole is the user's own loop, which saves nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray, Trace
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxops._src.core.held_functions import is_nonzero, results_with_tangents, split_as
from jaxops._src.core.primitive import with_moving
from jaxops._src.programs.loops.mapped_forms import Function, MappedForms


@dataclasses.dataclass(frozen=True, repr=False)
class _Jvp:
    """Takes the operands and the moving ones' tangents. Gives the results and the reached ones'."""

    mapped: MappedForms
    moving: tuple[bool, ...]
    reached: tuple[bool, ...]
    types: tuple[ShapedArray, ...]  # of the loop's results

    def __repr__(self) -> str:
        return repr(self.mapped)

    def whole(self, *arrays: Array) -> list[Array]:
        return self._through(self.mapped.original(), arrays)

    def to_split(self, *arrays: Array) -> list[Array]:
        return self._through(self.mapped.for_gradient(self.moving), arrays)

    def _through(self, function: Function, arrays: Sequence[Array]) -> list[Array]:
        count = len(self.moving)
        restricted, points = with_moving(function, arrays[:count], self.moving)
        results, tangents = jax.jvp(restricted, points, list(arrays[count:]))
        return [*results, *itertools.compress(tangents, self.reached)]


def push_forward(
    mapped: MappedForms,
    primals: Sequence[Array],
    tangents: Sequence[Array],
    types: Sequence[ShapedArray],
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """The loop's JVP rule."""
    moving = tuple(map(is_nonzero, tangents))
    reached = results_with_tangents(mapped.original(), primals, moving)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in types]
    jvp = _Jvp(mapped, moving, reached, tuple(types))
    both = _jvp_p.bind(*primals, *itertools.compress(tangents, moving), jvp=jvp)
    found = iter(both[len(types) :])
    return both[: len(types)], [
        next(found) if flag else zero for flag, zero in zip(reached, zeros, strict=True)
    ]


def _abstract_eval(*avals: ShapedArray, jvp: _Jvp) -> list[ShapedArray]:
    tangents = [aval.to_tangent_aval() for aval in itertools.compress(jvp.types, jvp.reached)]
    return [*jvp.types, *tangents]


def _whole(*arrays: Array, jvp: _Jvp) -> list[Array]:
    return jvp.whole(*arrays)


def _split(trace: Trace, *tracers: Array, jvp: _Jvp) -> list[Array]:
    with core.set_current_trace(trace):
        return jvp.to_split(*tracers)


def _split_in_checkpoint(
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    is_kept: Sequence[bool],
    equation: core.JaxprEqn,
) -> tuple[Any, ...]:
    return split_as(equation.params["jvp"].to_split, policy, unknown, is_kept, equation)


def _second_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, jvp: _Jvp
) -> tuple[Sequence[Array], Sequence[Array]]:
    moving = list(map(is_nonzero, tangents))
    restricted, points = with_moving(jvp.whole, primals, moving)
    return jax.jvp(restricted, points, list(itertools.compress(tangents, moving)))


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, jvp: _Jvp
) -> tuple[list[Array], list[int | None]]:
    """As in `jacfwd`. The results stay unmapped if only tangents are mapped, as JAX expects."""
    count = len(jvp.types)
    is_shared = all(axis is None for axis in axes[: len(jvp.moving)])
    out_axes = [None if is_shared else 0] * count + [0] * sum(jvp.reached)
    return jax.vmap(jvp.whole, tuple(axes), out_axes)(*arrays), out_axes


_jvp_p = core.Primitive("jaxops_loop_jvp")
_jvp_p.multiple_results = True
_jvp_p.def_impl(functools.partial(xla.apply_primitive, _jvp_p))
_jvp_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_jvp_p, mlir.lower_fun(_whole, multiple_results=True))
batching.primitive_batchers[_jvp_p] = _batch
ad.primitive_jvps[_jvp_p] = _second_jvp
partial_eval.custom_partial_eval_rules[_jvp_p] = _split
partial_eval.partial_eval_jaxpr_custom_rules[_jvp_p] = _split_in_checkpoint
