"""What runs a recurrence's cell: generated kernels on a GPU, and the built-in ones on a CPU."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.codegen.evaluation import bound, evaluate
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.primitives.cells import choice as cell_choice
from jaxops._src.primitives.cells.layout import UNITS
from jaxops._src.primitives.cells.operands import CellOperands, CellOptions, Results
from jaxops._src.primitives.cells.stages import run_stages, with_one_stage
from jaxops._src.primitives.recurrence import Layer, Options, choice, forced_path, run_layer
from jaxops._src.programs.loops.recurrence import Recurrence
from jaxops._src.programs.loops.runners.runner import Speed
from jaxops._src.programs.loops.stock_cells import StockCell, stock_cell
from jaxops._src.programs.rule import LeftAloneError, Settings

# On two cores of an AMD EPYC, a Flax LSTM or GRU trained 1.0 to 3.9 times as fast on the kernels
# with up to 32 sequences, and 0.8 to 1.2 times with 64 or 128, where XLA's products are as quick.
_MOST_SEQUENCES_ON_CPU = 32
# Of sequences x hidden^2, without a gradient. Below it, the kernels measured 0.7 to 1.3 times.
_LEAST_WORK_ON_CPU = 2**15


class Engine(Speed, Protocol):
    @property
    def description(self) -> str: ...

    @property
    def copies_streams(self) -> bool:
        """Whether it holds the steps' arrays in a second layout too."""

    def __call__(self, operands: CellOperands) -> Results[Array]: ...


def engine_for(recurrence: Recurrence, settings: Settings) -> Engine:
    """Raises `LeftAloneError` if none gains on the platform."""
    if reason := choice.why_no_kernel(recurrence.size(), recurrence.precision):
        raise LeftAloneError(reason)
    return (_cpu_engine if settings.platform == "cpu" else _gpu_engine)(recurrence, settings)


def _gpu_engine(recurrence: Recurrence, settings: Settings) -> Engine:
    size = recurrence.size()
    cell = with_one_stage(recurrence.cell)
    if reason := cell_choice.why_none_on(settings.platform, cell, size.hidden):
        raise LeftAloneError(reason)
    if size.dtype.itemsize > 4:
        raise LeftAloneError(f"the kernels cannot keep {size.dtype} weights on chip")
    if reason := choice.why_slower_for_models(size, recurrence.models):
        raise LeftAloneError(reason)
    if recurrence.part.loop.time < choice.FEWEST_STEPS:
        raise LeftAloneError(f"a kernel pays from {choice.FEWEST_STEPS} steps on")
    if reason := settings.problem(compiles=True):
        raise LeftAloneError(reason)
    return _GeneratedKernels(recurrence, settings.caller("scan_cell"))


def _cpu_engine(recurrence: Recurrence, settings: Settings) -> Engine:
    in_a_model = {None, UNITS, *recurrence.model_labels}
    shared = [hoisted for hoisted in recurrence.parameters if set(hoisted.labels) <= in_a_model]
    shared_symbols = {symbol for hoisted in shared for symbol in hoisted.symbols}
    found = stock_cell(recurrence.cell, shared_symbols)
    if found is None:
        raise LeftAloneError(
            "on a CPU, the kernels run only a plain LSTM, GRU or tanh RNN in float32 or float64 "
            "whose one output is h"
        )
    size = recurrence.size()
    one_model = size._replace(sequences=size.sequences // recurrence.models)
    if reason := choice.why_slower_on_cpu(one_model):
        raise LeftAloneError(reason)
    if one_model.sequences > _MOST_SEQUENCES_ON_CPU:
        raise LeftAloneError(
            f"on a CPU, XLA is as fast for over {_MOST_SEQUENCES_ON_CPU} sequences"
        )
    op = "rnn" if found.kind.gates == 1 else found.kind.name.lower()
    return _BuiltInKernels(recurrence, settings.caller(op), found)


@dataclasses.dataclass(frozen=True)
class _GeneratedKernels:
    recurrence: Recurrence
    caller: Caller
    copies_streams = False

    @property
    def trains_faster_without_kernel(self) -> bool:
        """It has one product for the weights' gradient, where a scan has one in every step.

        With several stages, its spare products would undo that gain.
        """
        return self.recurrence.cell.stage_count == 1

    @property
    def description(self) -> str:
        cell = self.recurrence.cell
        states = len(self.recurrence.retimed.places)
        stages = f", stages: {cell.stage_count}" if cell.later_stages else ""
        return f"scan_cell (gates: {cell.gates}, states: {states}{stages})"

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        size, precision = self.recurrence.size(copies), self.recurrence.precision
        reason = choice.why_no_kernel(size, precision)
        return not (reason or choice.why_slower(size, precision, trains=trains))

    def __call__(self, operands: CellOperands) -> Results[Array]:
        options = CellOptions(
            cell=self.recurrence.cell,
            is_checkpointed=self.recurrence.part.loop.has_checkpoint,
            time_major=True,
            reverse=self.recurrence.part.loop.is_reversed,
            precision=self.recurrence.precision,
            path=forced_path.value,
        )
        return run_stages(operands, options, self.caller)


@dataclasses.dataclass(frozen=True)
class _BuiltInKernels:
    recurrence: Recurrence
    caller: Caller
    stock: StockCell
    copies_streams = True
    trains_faster_without_kernel = False

    @property
    def description(self) -> str:
        return self.caller.op

    def has_kernel(self, copies: int, *, trains: bool) -> bool:
        size = self.recurrence.size(copies)
        sequences = size.sequences // self.recurrence.models
        is_large_enough = trains or sequences * size.hidden**2 >= _LEAST_WORK_ON_CPU
        gains = sequences <= _MOST_SEQUENCES_ON_CPU and is_large_enough
        return gains and not choice.why_no_kernel(size, self.recurrence.precision)

    def __call__(self, operands: CellOperands) -> Results[Array]:
        cell, gates = self.recurrence.cell, self.stock.gates
        shape = (*operands.steps_shape, operands.hidden)
        known = bound(cell.parameters, operands.parameters)
        for stream, array in zip(cell.inputs, operands.inputs, strict=True):
            known |= bound(stream.pieces, jnp.split(array.astype(cell.real), len(stream.pieces), 2))
        broadcast = [jnp.broadcast_to(array, shape) for array in known.values()]
        known = bound(known, vary_together(broadcast))
        inputs = evaluate([gate.input for gate in gates], known)
        blocks = jnp.split(operands.weights, cell.gates, 1)

        biases = [jnp.zeros_like(operands.state[0][0])] * cell.gates
        if self.stock.candidate_bias is not None:
            row = bound(cell.states[:1], [biases[0]])  # gives a number its shape
            row |= bound(cell.parameters, (array[0] for array in operands.parameters))
            biases += evaluate([self.stock.candidate_bias], row)
        layer = Layer(
            x=lax.concatenate([gate.sign * x for gate, x in zip(gates, inputs, strict=True)], 2),
            w_ih=None,
            w_hh=jnp.stack([gate.sign * blocks[gate.product] for gate in gates], -1)[None],
            bias=jnp.stack(biases, -1)[None],
            w_hr=None,
            state=tuple(array[None] for array in operands.state),
        )
        options = Options(
            cell=self.stock.kind,
            time_major=True,
            reverse=self.recurrence.part.loop.is_reversed,
            precision=self.recurrence.precision,
            path=forced_path.value,
        )
        y, state = run_layer(layer, options, self.caller)
        return Results((y[:, :, 0],), tuple(array[0] for array in state))
