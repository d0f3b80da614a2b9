"""A cell as a C++ struct. Only numbers and our own identifiers reach it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.primitives.recurrence.translation.statements import (
    Statements,
    UntranslatableError,
    Value,
)
from jaxops._src.primitives.recurrence.translation.tracing import TracedCell

MOST_GATES, MOST_STATES = 8, 4
_ARGUMENTS = ("parameter", "state", "input", "product")


def _values(name: str, count: int, **flags: bool) -> list[Value]:
    return [Value(f"{name}[{i}]", **flags) for i in range(count)]


def _function(name: str, inputs: Sequence[str], outputs: Sequence[str], lines: list[str]) -> str:
    arguments = [*(f"const Real* {own}" for own in inputs), *(f"Real* {own}" for own in outputs)]
    return "\n".join(
        [
            "  template <typename F, typename Real>",
            f"  JAXOPS_HOST_DEVICE static void {name}({', '.join(arguments)}) {{",
            *(f"    {line}" for line in lines),
            "  }",
        ]
    )


def _assignments(places: list[Value], values: list[Value]) -> list[str]:
    return [f"{place.code} = {value.code};" for place, value in zip(places, values, strict=True)]


def cell_source(cell: TracedCell) -> str:
    """`Forward` gives the next state. `Backward` takes its cotangent, and gives each argument's.

    The parameters are what the cell closes over, for this unit. Their gradients are one unit's
    and one sequence's terms. Raises `UntranslatableError` for a cell that has no such form.
    """
    if cell.gates > MOST_GATES or cell.states > MOST_STATES:
        raise UntranslatableError(f"more than {MOST_GATES} gates or {MOST_STATES} states")
    like, parameters = cell.jaxpr.invars[0].aval, [own.aval for own in cell.jaxpr.constvars]
    for aval in parameters:
        is_by_unit = aval.ndim < 2 or (aval.ndim == 2 and aval.shape[0] == 1)
        if not is_by_unit or not jnp.issubdtype(aval.dtype, jnp.floating):
            raise UntranslatableError(f"a closed-over {aval.dtype} array of shape {aval.shape}")
    counts = dict(
        zip(_ARGUMENTS, (len(parameters), cell.states, cell.gates, cell.gates), strict=True)
    )
    arguments = [value for name, count in counts.items() for value in _values(name, count)]
    forward, backward = Statements(like), Statements(like)
    state = forward.add(cell.jaxpr, arguments[: len(parameters)], arguments[len(parameters) :])

    def pull_back(primals: Any, cotangents: Any) -> Any:
        return jax.vjp(cell.__call__, *primals)[1](cotangents)

    primals = parameters, (like,) * cell.states, (like,) * cell.gates, (like,) * cell.gates
    closed = jax.make_jaxpr(pull_back)(primals, primals[1])
    cotangents = _values("d_next", cell.states, is_cotangent=True)
    gradients = backward.add(
        closed.jaxpr, [*map(backward.number, closed.consts)], arguments + cotangents
    )
    places = [value for name, count in counts.items() for value in _values(f"d_{name}", count)]
    return "\n".join(
        [
            "struct TranslatedCell {",
            *(
                f"  static constexpr int k{name.title()}s = {count};"
                for name, count in counts.items()
            ),
            _function(
                "Forward",
                _ARGUMENTS,
                ["next"],
                forward.lines + _assignments(_values("next", cell.states), state),
            ),
            _function(
                "Backward",
                [*_ARGUMENTS, "d_next"],
                [f"d_{name}" for name in _ARGUMENTS],
                backward.lines + _assignments(places, gradients),
            ),
            "};",
        ]
    )
