"""The loss and gradient of programs of public shapes, as they stand and under `accelerate`.

To add a row, write its program beside those of `recurrences.py`, and give it a line in `ROWS`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

import jaxops
from benchmarks import recurrences
from benchmarks.recurrences import Program
from benchmarks.workload import Call, Workload


class Row(NamedTuple):
    description: str  # with a place for each size
    program: Callable[..., Program]
    sizes: tuple[int, ...]
    must: float
    goal: float
    tolerance: float = 5e-3  # By default, a GPU multiplies float32 as TensorFloat-32.


ROWS = {
    "Q1": Row(
        "GRU with resets, {} x {} x {}",
        recurrences.reset_gru,
        (128, 160, 128),
        must=15,
        goal=22,
    ),
    "Q2": Row(
        "GRU with resets, {} x {} x {}",
        recurrences.reset_gru,
        (128, 256, 512),
        must=3,
        goal=5,
    ),
    "Q3": Row(
        "GRU under `vmap`, {} x {} x {:,}, inputs of {}",
        recurrences.gru_large_batch,
        (32, 512, 1024, 272),
        must=1.3,
        goal=2,
    ),
    "Q4": Row(
        "LSTM with a mask, {} x {} x {}, inputs of {}",
        recurrences.masked_lstm,
        (256, 64, 256, 128),
        must=13,
        goal=18,
    ),
    "Q5": Row(
        "LSTM under `nn.remat`, {:,} x {} x {}, inputs of {}",
        recurrences.remat_lstm,
        (2048, 64, 256, 32),
        must=12,
        goal=18,
    ),
    "Q6": Row(
        "LSTM that keeps its last state, {:,} x {} x {}, inputs of {}",
        recurrences.long_lstm_last_state,
        (16_000, 64, 256, 1),
        must=15,
        goal=20,
    ),
    "Q7": Row(
        "bfloat16 LSTM that returns its carry, {} x {} x {}, inputs of {}",
        recurrences.bf16_encoder,
        (128, 64, 512, 256),
        must=4,
        goal=10,
        tolerance=2e-2,
    ),
}


def training(row: Row) -> Call:
    loss, arguments = row.program(*row.sizes)
    accelerated = jaxops.accelerate(loss)

    def reference(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.value_and_grad(loss)(*arguments)

    return Call(
        arguments,
        ours=jax.value_and_grad(accelerated),
        xla=[jax.value_and_grad(loss)],
        torch=None,
        reference=reference,
        tolerance=row.tolerance,
        without_gradient=(accelerated, loss),
    )


def workloads() -> list[Workload]:
    return [
        Workload(
            name,
            row.description.format(*row.sizes),
            partial(training, row),
            row.must,
            row.goal,
            section="public shapes",
        )
        for name, row in ROWS.items()
    ]
