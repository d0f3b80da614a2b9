"""Writes src/recurrence/cells.h from the built-in cells: `python -m tools.write_cells`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._src.core.flat import Flat
from jaxops._src.primitives.recurrence import Cell, translation
from jaxops._src.primitives.recurrence.cells import FORMULAS, Option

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


def _struct(name: str, cell: Cell) -> str:
    formulas, gates, states, links = FORMULAS[cell], cell.gates, cell.states, cell.saved[1]
    biases = gates + (cell is Cell.GRU)

    def forward(option: Any, *arrays: Any) -> Any:
        return formulas.forward(Option(*option), *arrays)

    def translated(name: str, function: Any, inputs: Any, outputs: Any) -> tuple[Flat, list[str]]:
        program = translation.trace_program(function, inputs.values(), _REAL)
        return program, translation.function_source(name, program, inputs, outputs, real=_REAL)

    _, step = translated(
        "Forward",
        forward,
        {"option": len(Option._fields), "state": states, "input": biases, "product": gates},
        {"next": states, "slope": gates, "link": links},
    )
    transpose, step_back = translated(
        "Backward",
        formulas.backward,
        {"slope": gates, "link": links, "d_next": states},
        {"d_state": states, "d_input": gates, "d_product": gates},
    )
    constants = {"Gates": gates, "States": states, "Biases": biases, "HasLinks": links > 0}
    constants["HasInputGradients"] = transpose.results[states:-gates] != transpose.results[-gates:]
    return translation.struct_source(name, constants, step, step_back)


def header() -> str:
    cells = {"Lstm": Cell.LSTM, "Gru": Cell.GRU, "Rnn": Cell.TANH}
    with jax.enable_x64(False):
        return _FRAME.format("\n\n".join(_struct(*named) for named in cells.items()))


if __name__ == "__main__":
    HEADER.write_text(header(), encoding="utf-8")
