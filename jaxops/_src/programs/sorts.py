"""Counts a program's sorts as XLA leaves them, with equal ones merged."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._src.core import custom_call
from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Step
from jaxops._src.core.primitive import PRIMITIVES
from jaxops._src.core.sharding import is_divided
from jaxops._src.primitives.rows.ffi import SORT_SCOPE

_NEVER_SORT = ("jaxops_recurrence", "jaxops_scan", "jaxops_broadcast")


def _is_inlined(equation: Any) -> bool:
    is_call = equation.primitive.name in jaxprs.CALLS | jaxprs.CUSTOM_CALLS
    return is_call and not equation.params.get("prevent_cse")


def _keeps_elements(step: Step) -> bool:
    old, new = step.operands[0].aval, step.results[0].aval
    is_reshape = step.name in ("squeeze", "broadcast_in_dim", "convert_element_type", "pvary")
    is_reshape |= step.name == "reshape" and not step.params["dimensions"]
    return is_reshape and (old.size, old.dtype) == (new.size, new.dtype)


def _lowered(step: Step, platform: str) -> Any:
    """The jaxpr that one of our primitives lowers to, on one device."""
    params, primitive = dict(step.params), PRIMITIVES[step.equation.primitive]
    tree, caller, avals = params.pop("tree"), params.pop("caller"), [a.aval for a in step.operands]
    is_partitioned = is_divided(avals) and not primitive.runs_on_shards(caller)
    is_native = not primitive.why_xla(
        platform, tree.unflatten(avals), caller, params, is_partitioned=is_partitioned
    )

    def compute(*leaves: Any) -> Any:
        return primitive.compute(
            primitive.settled(tree.unflatten(leaves)), native=is_native, **params
        )

    with jax.enable_x64(True), custom_call.lowering(caller.op, platform):
        return jax.make_jaxpr(compute)(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))


class _Counter:
    """Gives each value a number, and equal values the same one."""

    def __init__(self, platform: str) -> None:
        self.platform, self.sorts = platform, 0
        self.numbers, self.fresh = dict[Any, list[int]](), itertools.count()

    def run(self, jaxpr: Any, operands: Sequence[int] | None = None) -> list[Any]:
        flat = jaxprs.flatten(jaxpr, _is_inlined)
        given = [next(self.fresh) for _ in flat.arguments] if operands is None else operands
        return jaxprs.run(
            jaxprs.between(flat.steps, flat.arguments, flat.results),
            given,
            self._apply,
            self._constant,
        )

    @staticmethod
    def _constant(atom: Atom) -> Any:
        return (
            id(atom.value)
            if isinstance(atom.value, jax.Array | jax.Ref)
            else (atom.aval.dtype, np.asarray(atom.value).tobytes())
        )

    def _apply(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.equation.primitive in PRIMITIVES and not step.name.startswith(_NEVER_SORT):
            return self.run(_lowered(step, self.platform), operands)
        if operands and step.results and _keeps_elements(step):
            return operands[:1]
        key = step.name, *step.params.items(), *operands
        if key not in self.numbers:
            self.numbers[key] = [next(self.fresh) for _ in step.results]
            is_ours = step.name == "ffi_call" and SORT_SCOPE in str(
                step.equation.source_info.name_stack
            )
            bodies = jaxprs.bodies_of(step.equation)
            self.sorts += (
                is_ours + (step.name == "sort") + sum(count_sorts(b, self.platform) for b in bodies)
            )
        return self.numbers[key]


def count_sorts(jaxpr: Any, platform: str) -> int:
    """One in a loop's body counts once."""
    (counter := _Counter(platform)).run(jaxpr)
    return counter.sorts
