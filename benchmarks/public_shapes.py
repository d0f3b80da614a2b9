"""The loss and gradient of programs of public shapes, as they stand and under `accelerate`.

To add a row, write its program in `recurrences/`, and give it a line in `ROWS`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.recurrences import dense_cells, large_states, linear, small_states, stock_cells
from benchmarks.recurrences.parts import Program
from benchmarks.workload import Call, Function, Workload


class Row(NamedTuple):
    description: str  # with a place for each size
    program: Callable[..., Program]
    sizes: tuple[int, ...]
    must: float
    goal: float
    tolerance: float = 5e-3  # By default, a GPU multiplies float32 as TensorFloat-32.
    # If so, any other rounding fires other spikes, so ours is checked at the highest precision too.
    has_thresholds: bool = False
    # XLA rounds each part of a bfloat16 sigmoid, which puts its gradient 3% off that in float32.
    is_checked_in_float32: bool = False
    reference: Callable[..., Program] | None = None  # the same function, where XLA runs it exactly


ROWS = {
    "Q1": Row(
        "GRU with resets, {} x {} x {}",
        stock_cells.reset_gru,
        (128, 160, 128),
        must=15,
        goal=22,
    ),
    "Q2": Row(
        "GRU with resets, {} x {} x {}",
        stock_cells.reset_gru,
        (128, 256, 512),
        must=3,
        goal=5,
    ),
    "Q3": Row(
        "GRU under `vmap`, {} x {} x {:,}, inputs of {}",
        stock_cells.gru_large_batch,
        (32, 512, 1024, 272),
        must=1.3,
        goal=2,
    ),
    "Q4": Row(
        "LSTM with a mask, {} x {} x {}, inputs of {}",
        stock_cells.masked_lstm,
        (256, 64, 256, 128),
        must=13,
        goal=18,
    ),
    "Q5": Row(
        "LSTM under `nn.remat`, {:,} x {} x {}, inputs of {}",
        stock_cells.remat_lstm,
        (2048, 64, 256, 32),
        must=12,
        goal=18,
    ),
    "Q6": Row(
        "LSTM that keeps its last state, {:,} x {} x {}, inputs of {}",
        stock_cells.long_lstm_last_state,
        (16_000, 64, 256, 1),
        must=15,
        goal=20,
    ),
    "Q7": Row(
        "bfloat16 LSTM that returns its carry, {} x {} x {}, inputs of {}",
        stock_cells.bf16_encoder,
        (128, 64, 512, 256),
        must=4,
        goal=10,
        tolerance=2e-2,
    ),
    "Q8": Row(
        "Two LSTMs in one step, {} x {} x {}, inputs of {}",
        dense_cells.stacked_cells,
        (256, 64, 256, 128),
        must=13,
        goal=22,
    ),
    "Q9": Row(
        "GRUs with resets, {} x {} x {}, under a `vmap` over {} sets of weights",
        dense_cells.ensemble_gru,
        (128, 32, 128, 4),
        must=14,
        goal=20,
    ),
    "Q10": Row(
        "RNN of firing rates, {} x {} x {}",
        dense_cells.rate_rnn,
        (500, 64, 256),
        must=10,
        goal=15,
    ),
    "Q11": Row(
        "LSTM with recurrent dropout, {} x {} x {}, inputs of {}",
        dense_cells.recurrent_dropout_lstm,
        (256, 64, 256, 128),
        must=11,
        goal=17,
    ),
    "Q12": Row(
        "GRU that resets before its product, {} x {} x {}, inputs of {}",
        dense_cells.reset_first_gru,
        (256, 64, 256, 128),
        must=5,
        goal=10,
    ),
    "Q13": Row(
        "bfloat16 GRU with an RMS norm, {} x {} x {}",
        dense_cells.normed_gru,
        (64, 16, 512),
        must=3.5,
        goal=8,
        tolerance=2e-2,
    ),
    "Q14": Row(
        "Complex LRU by `associative_scan`, {:,} x {} x {}, inputs of {}",
        linear.lru_associative,
        (1024, 32, 256, 256),
        must=1.2,
        goal=1.6,
    ),
    "Q15": Row(
        "bfloat16 RG-LRU, {:,} x {} x {:,}, unrolled {} times",
        linear.rg_lru,
        (2048, 4, 2560, 128),
        must=6,
        goal=8,
        tolerance=2e-2,
        is_checked_in_float32=True,
    ),
    "Q16": Row(
        "Mamba by `associative_scan`, {:,} x {} x {:,}, {} states",
        linear.mamba_associative,
        (1024, 8, 1536, 16),
        must=1.5,
        goal=6,
    ),
    "Q17": Row(
        "Mamba by `scan`, {:,} x {} x {:,}, {} states",
        linear.mamba_scan,
        (1024, 8, 1536, 16),
        must=4.5,
        goal=18,
    ),
    "Q18": Row(
        "Discounted returns, {} x {:,}",
        linear.discounted_returns,
        (128, 1024),
        must=12,
        goal=30,
    ),
    "Q19": Row(
        "Spiking layer, {} x {} x {}, inputs of {}",
        small_states.lif_layer,
        (256, 256, 512, 128),
        must=5,
        goal=10,
        has_thresholds=True,
    ),
    "Q20": Row(
        "Two spiking layers and a readout, {} x {} x {}, {} classes",
        small_states.lif_stack,
        (256, 256, 128, 20),
        must=9,
        goal=25,
        has_thresholds=True,
    ),
    "Q21": Row(
        "Optax's CTC, {} x {} x {}, {:,} classes",
        small_states.ctc,
        (500, 32, 100, 1024),
        must=6,
        goal=20,
    ),
    "Q22": Row(
        "Bidirectional LSTM with CTC, {} x {} x {}, {} labels, {:,} classes",
        small_states.speech_model,
        (500, 32, 256, 100, 1024),
        must=11,
        goal=17,
    ),
    "Q23": Row(
        "bfloat16 world model, {} x {} x {:,}, layers of {}, {} classes, inputs of {:,}",
        large_states.rssm,
        (64, 16, 2048, 256, 16, 1024),
        must=0.97,
        goal=3,
        tolerance=0.1,  # Another rounding can sample another class, which all later steps see.
    ),
    "Q24": Row(
        "Gated delta rule, {} chunks of {} steps, {} heads of {}",
        large_states.chunked_delta_rule,
        (64, 64, 64, 128),
        must=0.97,
        goal=1.5,
        tolerance=2e-2,
    ),
}


def at_highest_precision(loss: Function) -> Function:
    def step(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.value_and_grad(loss)(*arguments)

    return step


def _in_float32(step: Function) -> Function:
    def widened(array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array

    return lambda *arguments: step(*jax.tree.map(widened, arguments))


def training(row: Row) -> Call:
    loss, arguments = row.program(*row.sizes)
    accelerated = jaxops.accelerate(loss)
    reference = at_highest_precision(row.reference(*row.sizes).loss if row.reference else loss)
    return Call(
        arguments,
        ours=jax.value_and_grad(accelerated),
        xla=[jax.value_and_grad(loss)],
        torch=None,
        reference=_in_float32(reference) if row.is_checked_in_float32 else reference,
        checked=at_highest_precision(accelerated) if row.has_thresholds else None,
        tolerance=row.tolerance,
        without_gradient=(accelerated, loss),
    )


def workloads_of(rows: dict[str, Row], section: str) -> list[Workload]:
    return [
        Workload(
            name,
            row.description.format(*row.sizes),
            partial(training, row),
            row.must,
            row.goal,
            section=section,
        )
        for name, row in rows.items()
    ]


def workloads() -> list[Workload]:
    return workloads_of(ROWS, "public shapes")
