"""The CUDA planner, given the capacities of other GPUs. It needs the CUDA module, but no GPU."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._src.primitives.recurrence import Cell, Path, plan_on_gpu
from tests.recurrent.problems import PRECISIONS

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cuda_module")]


def gpu(shared_kib, multiprocessors, cluster_groups=()):
    """How multiprocessors fall into cluster groups differs from chip to chip. These are samples."""
    assert sum(cluster_groups) in (0, multiprocessors)
    sizes = {"shared_bytes": shared_kib << 10, "multiprocessors": multiprocessors}
    return sizes | {"cluster_groups": list(cluster_groups)}


GPUS = {
    "A100": gpu(163, 108),
    "A100 slice": gpu(163, 14),
    "L4": gpu(99, 58),
    "H100": gpu(227, 132, [18] * 2 + [16] * 6),
    "H100 slice": gpu(227, 16, [16]),
    "B200": gpu(227, 148, [20] * 2 + [18] * 6),
    "RTX 5070": gpu(99, 48, [10] * 4 + [8]),
}
GATES = {Cell.LSTM: 4, Cell.GRU: 3, Cell.TANH: 1}
HIDDEN = [8, 40, 128, 136, 256, 264, 512, 520, 656, 1024, 1536, 2112, 4224, 20_000]
THREADS, CHUNK_BYTES = 256, 64


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", GPUS)
def test_every_plan_fits_the_gpu_and_covers_the_layer(name, precision):
    device, (dtype, products) = GPUS[name], PRECISIONS[precision]
    every = itertools.product(GATES, HIDDEN, [1, 9, 64, 1000], [False, True], [(1, 1), (3, 2)])
    for cell, hidden, batch, backward, (models, directions) in every:
        options = {"backward": backward, "models": models, "directions": directions}
        plan = plan_on_gpu(
            cell, dtype, batch, hidden, tf32=products == "default", **options, gpu=device
        )
        where = cell, hidden, batch, options
        assert plan.has_kernel and 0 < plan.shared_bytes <= device["shared_bytes"], where
        together = 2 if plan.is_paired else 1
        assert not plan.is_paired or (backward and device["cluster_groups"]), where
        assert plan.blocks == -(-hidden // (plan.units * together)) * together, where
        assert plan.parts == -(-batch // (plan.tiles * plan.sequences)), where
        assert plan.groups == models * directions * plan.parts, where
        if plan.path == Path.STEP:
            continue
        assert plan.units * plan.sequences <= THREADS and plan.resident_groups > 0, where
        if plan.path == Path.CLUSTER:
            assert plan.blocks <= min(2 * max(device["cluster_groups"]), 16), where
        else:  # Its blocks wait for each other, so one too many would hang.
            assert plan.resident_groups * plan.blocks <= device["multiprocessors"], where
            # Blocks of the fewest units, 16, would leave room for a collective. So these must too.
            if hidden / 16 <= 0.75 * device["multiprocessors"]:
                assert plan.roomy_groups > 0, where
            message = hidden * np.dtype(dtype).itemsize * (GATES[cell] if backward else 1)
            assert together * plan.splits * plan.chunks * CHUNK_BYTES >= message, where


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("A100", [Path.GRID, Path.GRID, Path.GRID, Path.STEP]),
        ("L4", [Path.GRID, Path.GRID, Path.STEP, Path.STEP]),
        ("H100", [Path.CLUSTER, Path.CLUSTER, Path.GRID, Path.GRID]),
        ("B200", [Path.CLUSTER, Path.CLUSTER, Path.GRID, Path.GRID]),
    ],
)
def test_a_layer_stays_on_the_chip_while_it_fits(name, paths):
    """A block has at least 16 units, so an L4 holds 928 at most, and an A100 1,728."""
    for backward in (False, True):
        plans = [
            plan_on_gpu(Cell.LSTM, jnp.bfloat16, 32, hidden, backward=backward, gpu=GPUS[name])
            for hidden in (128, 512, 1024, 2048)
        ]
        assert [plan.path for plan in plans] == paths
