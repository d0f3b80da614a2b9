"""Writes src/recurrence/cells.h from the built-in cells: `python -m tools.write_cells`."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array

from jaxops._src.codegen import expression as ex
from jaxops._src.codegen.expression import Expression
from jaxops._src.codegen.source import function_source, struct_source
from jaxops._src.primitives.cells import translation
from jaxops._src.primitives.recurrence import Cell
from jaxops._src.primitives.recurrence.cells import FORMULAS, Arrays, Option

HEADER = Path(__file__).parents[1] / "src/recurrence/cells.h"
_FRAME = """\
// Written by tools/write_cells.py from jaxops/_src/primitives/recurrence/cells.py. Do not edit.
// clang-format off
#pragma once

#include "core/arithmetic.h"

namespace jaxops::recurrence {{

{}

}}  // namespace jaxops::recurrence
"""
_REAL = np.dtype(np.float32)

NamedExpressions = dict[str, tuple[Expression, ...]]


def _translated(
    formula: Callable[..., object], inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> tuple[NamedExpressions, NamedExpressions]:
    """`inputs` and `outputs` give the name and the size of each array."""
    arguments = {name: ex.symbols(name, count, _REAL) for name, count in inputs.items()}

    def flat(*arrays: Array) -> list[Array]:
        rest = iter(arrays)
        return jax.tree.leaves(formula(*([*itertools.islice(rest, n)] for n in inputs.values())))

    rest = iter(translation.trace(flat, [*itertools.chain(*arguments.values())], _REAL))
    return arguments, {name: tuple(itertools.islice(rest, n)) for name, n in outputs.items()}


def _struct(name: str, cell: Cell) -> str:
    formulas = FORMULAS[cell]
    gates, links = cell.saved
    biases = gates + (cell is Cell.GRU)

    def step(option: Arrays, *arrays: Arrays) -> object:
        return formulas.forward(Option(*option), *arrays)

    forward = _translated(
        step,
        {"option": len(Option._fields), "state": cell.states, "input": biases, "product": gates},
        {"next": cell.states, "slope": gates, "link": links},
    )
    backward = _translated(
        formulas.backward,
        {"slope": gates, "link": links, "d_next": cell.states},
        {"d_state": cell.states, "d_input": gates, "d_product": gates},
    )
    gradients = backward[1]
    constants = {
        "Gates": gates,
        "States": cell.states,
        "Biases": biases,
        "HasLinks": links > 0,
        "HasInputGradients": gradients["d_input"] != gradients["d_product"],
    }
    functions = function_source("Forward", *forward), function_source("Backward", *backward)
    return struct_source(name, constants, *functions)


def header() -> str:
    cells = {"Lstm": Cell.LSTM, "Gru": Cell.GRU, "Rnn": Cell.TANH}
    return _FRAME.format("\n\n".join(_struct(*named) for named in cells.items()))


if __name__ == "__main__":
    HEADER.write_text(header(), encoding="utf-8")
