"""The loss and gradient of loops with a small state, as they stand and under `accelerate`.

To add a row, write its program in `small_loops/`, and give it a line in `ROWS`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax

import jaxops
from benchmarks.public_shapes import Row, at_highest_precision
from benchmarks.small_loops import filters, signals, simulations
from benchmarks.workload import Call, Workload, torch_gradients

ROWS = {
    "K1": Row("Bounded returns, {:,} x {:,}", signals.bounded_returns, (1024, 4096), 7, 15),
    "K2": Row("Spiking neurons, {} x {} x {}", signals.spiking_neurons, (512, 64, 512), 3.3, 8),
    "K3": Row("Runge-Kutta, {:,} x {:,}", simulations.predator_and_prey, (1024, 1024), 13, 40),
    "K4": Row("HMM, {:,} x {} x {}", filters.hidden_markov_model, (1024, 64, 32), 4, 12),
    "K5": Row("Optax's CTC, {} x {} x {}, {} classes", filters.ctc, (800, 32, 150, 256), 0.8, 2),
    "K6": Row("Kalman filter, {:,} x {} x {}", filters.kalman_filter, (1024, 256, 4), 10, 30),
    "K7": Row("Audio envelope, {:,} x {}", signals.audio_envelope, (16_000, 32), 15, 50),
    "K8": Row("Neural ODE, {} x {} x {}", simulations.neural_ode, (256, 128, 32), 7, 14),
    "K9": Row("Random paths, {} x {:,}", simulations.random_paths, (512, 16_384), 10, 25),
    "K10": Row(
        "Policy and pendulum, {} x {:,} x {}", simulations.pendulum, (256, 2048, 64), 2.5, 8
    ),
    "K11": Row("Adaptive steps up to time {}, {:,}", simulations.adaptive_steps, (10, 4096), 6, 15),
}
_WITH_OWN_LOOP = (filters.ctc, simulations.adaptive_steps)


def _torch_ctc(logits: Any, text: Any) -> Callable[[], Any]:
    import torch

    batch, steps, _ = logits.shape
    lengths = [steps] * batch, [text.shape[1]] * batch
    targets = text.long()

    def loss() -> Any:
        scores = logits.log_softmax(-1).transpose(0, 1)
        return torch.nn.functional.ctc_loss(scores, targets, *lengths, reduction="sum") / steps

    return torch_gradients(loss, [logits], None)


def training(row: Row) -> Call:
    loss, arguments = row.program(lax.scan, *row.sizes)
    peers = [loss]
    if row.program not in _WITH_OWN_LOOP:
        peers.append(row.program(partial(lax.scan, unroll=8), *row.sizes).loss)
    accelerated = jaxops.accelerate(loss)
    return Call(
        arguments,
        ours=jax.value_and_grad(accelerated),
        xla=list(map(jax.value_and_grad, peers)),
        torch=_torch_ctc if row.program is filters.ctc else None,
        reference=at_highest_precision(loss),
        tolerance=row.tolerance,
        without_gradient=(accelerated, loss),
        on_cpu=jax.value_and_grad(loss),
    )


def workloads() -> list[Workload]:
    return [
        Workload(
            name,
            row.description.format(*row.sizes),
            partial(training, row),
            row.must,
            row.goal,
            section="loops",
        )
        for name, row in ROWS.items()
    ]
