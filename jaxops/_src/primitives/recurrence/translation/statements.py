"""Translates a jaxpr on [batch, hidden] arrays into C++ statements on one element of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.extend.core
import numpy as np

from jaxops._src.primitives.recurrence.translation import expressions

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_INTEGERS = {np.dtype(name): f"{name}_t" for name in ("int32", "uint32", "int64", "uint64")}


class UntranslatableError(Exception):
    """Its message names what is in the way."""


class Value(NamedTuple):
    code: str
    is_cotangent: bool = False  # or computed from one
    # The gradient of a closed-over value is a sum over units or sequences. That sum is linear in
    # the cotangents, so it is left for last, and this is one element's term.
    is_term: bool = False


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


def _keeps_places(equation: Any) -> bool:
    """Whether a change of shape is one that NumPy's broadcasting would make."""
    old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive.name != "broadcast_in_dim":
        is_permuted = equation.params.get("dimensions") and equation.primitive.name == "reshape"
        return not is_permuted and _without_leading_ones(old) == _without_leading_ones(new)
    places = zip(old, equation.params["broadcast_dimensions"], strict=True)
    return all(size == 1 or to == i + len(new) - len(old) for i, (size, to) in enumerate(places))


class Statements:
    def __init__(self, like: Any) -> None:
        self.like, self.lines = like, list[str]()

    def type_of(self, aval: Any) -> str:
        sizes = zip(aval.shape[::-1], self.like.shape[::-1], strict=False)
        if aval.ndim > self.like.ndim or any(own not in (1, size) for own, size in sizes):
            raise UntranslatableError(f"an array of shape {aval.shape}")
        types = {self.like.dtype: "Real", np.dtype(bool): "bool", **_INTEGERS}
        if aval.dtype not in types and not (aval.weak_type and aval.dtype.kind == "f"):
            raise UntranslatableError(f"an array of {aval.dtype}")
        return types.get(aval.dtype, "Real")

    def add(self, jaxpr: Any, constants: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(atom: Any) -> Value:
            return (
                self.number(atom.val) if isinstance(atom, jax.extend.core.Literal) else known[atom]
            )

        for equation in jaxpr.eqns:
            results = self._translate(equation, [*map(read, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    @staticmethod
    def number(value: Any) -> Value:
        if isinstance(value, jax.core.Tracer) or np.size(value) != 1 or np.iscomplexobj(value):
            raise UntranslatableError("an array that a function inside the cell closes over")
        return Value(expressions.literal(value))

    def _translate(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            constants = [*map(self.number, getattr(inner, "consts", ()))]
            return self.add(getattr(inner, "jaxpr", inner), constants, operands)
        for operand, atom in zip(operands, equation.invars, strict=True):
            if operand.is_term and any(own.aval.size > atom.aval.size for own in equation.outvars):
                raise UntranslatableError("a derivative rule that sums over units")
        if name == "reduce_sum" and operands[0].is_cotangent:
            shape = equation.invars[0].aval.shape
            is_sum = any(shape[axis] != 1 for axis in params["axes"])
            return [operands[0]._replace(is_term=operands[0].is_term or is_sum)]
        if name in ("broadcast_in_dim", "reshape", "squeeze") and _keeps_places(equation):
            self.type_of(equation.outvars[0].aval)
            return operands[:1]
        if (
            name == "bitcast_convert_type"
            and params["new_dtype"].itemsize != equation.invars[0].aval.dtype.itemsize
        ):
            raise UntranslatableError(f"the operation {name} between two widths")
        template = expressions.template(name, params, len(operands))
        if template is None:
            raise UntranslatableError(f"the operation {name}")
        types = [self.type_of(atom.aval) for atom in (*equation.invars, *equation.outvars)]
        if set(types) & set(_INTEGERS.values()) and name not in expressions.FOR_INTEGERS:
            raise UntranslatableError(f"the operation {name} on integers")
        variable, codes = f"v{len(self.lines)}", [operand.code for operand in operands]
        self.lines.append(
            f"const {types[-1]} {variable} = {template.format(*codes, result=types[-1])};"
        )
        return [Value(variable, *(any(flags) for flags in list(zip(*operands, strict=True))[1:]))]
