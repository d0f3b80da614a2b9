"""Tells equal jaxprs, so that a model's equal layers are rewritten once."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.programs.loops import traced_rule


class _Same:
    """Equal only to one of the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def fingerprint(flat: Flat, orders: int = 2) -> Hashable:
    """Custom rules are compared by what they trace to, for so many orders of derivatives."""
    parts: list[Any] = [atom.aval for atom in flat.arguments]

    def constant(atom: Atom) -> Hashable:
        is_number = jaxprs.number_of(atom) is not None
        return atom.aval, np.asarray(atom.value).tobytes() if is_number else _Same(atom.value)

    def apply(step: Step, operands: list[Any]) -> list[Any]:
        params: Any = tuple(step.params.items())
        if step.name in jaxprs.CUSTOM_CALLS:
            body = fingerprint(jaxprs.flatten(jaxprs.body_of(step.equation)), 0)
            params = body, orders and fingerprint(traced_rule(step), orders - 1)
        parts.append((step.equation.primitive, params, *operands))
        return [(len(parts), i) for i in range(len(step.results))]

    results = jaxprs.run(flat, range(len(flat.arguments)), apply, constant)
    return *parts, *results
