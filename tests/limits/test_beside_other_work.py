"""A cooperative launch runs while another stream holds part of the GPU, as a collective does."""

import jax
import numpy as np
import pytest

from benchmarks.workload import with_gradients
from jaxops._src.core import native
from jaxops._src.primitives.recurrence import Path, forced_path
from tests.cases import normal
from tests.cells import problems as cells
from tests.limits.graphs import compile_for
from tests.limits.test_threads import NATIVE, bits, draw_bags, lookups, messages
from tests.recurrent import problems

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.parametrize("graphs", [False, True])]
HELD_SHARE = 16 / 132  # of the multiprocessors


def check(function, arguments, graphs):
    arguments = jax.device_put(arguments)
    compiled = compile_for(function, arguments, graphs=graphs)
    # Loading a kernel or allocating memory may wait for the whole GPU, so that comes first.
    alone = [bits(compiled(*arguments)) for _ in range(3)][-1]
    probes = native.cuda.module.probes
    probes.occupy(round(HELD_SHARE * jax.devices()[0].core_count))
    try:
        results = jax.block_until_ready(compiled(*arguments))
    finally:
        were_held = probes.release()
    assert were_held, "the call waited until the other kernel gave up"
    assert bits(results) == alone


@pytest.mark.parametrize("function", [lookups, messages])
def test_walks_and_small_sorts(function, graphs, rng):
    arguments = draw_bags(rng)
    check(with_gradients(function, 2), arguments, graphs)


def test_a_walk_with_more_blocks_than_the_gpu_holds(graphs, rng):
    table, ids = normal(rng, (500, 128)), rng.integers(0, 500, 40_000, np.int32)
    offsets = np.arange(0, len(ids), 4, dtype=np.int32)
    check(NATIVE.embedding_bag, (table, ids, offsets), graphs)


@pytest.mark.parametrize(
    "problem",
    [
        problems.Problem("lstm", batch=64, hidden=1024, precision="bfloat16"),
        problems.Problem("gru", batch=300, hidden=256, directions=2),
        problems.Problem("tanh", batch=8, hidden=2048, precision="bfloat16"),
        cells.Problem("layer norm gru", batch=64, hidden=512, precision="bfloat16"),
    ],
    ids=str,
)
def test_recurrences_on_the_grid(problem, graphs, rng):
    with forced_path(Path.GRID):
        check(problems.with_gradients(problem.op("native")), problem.draw(rng), graphs)
        if not graphs:
            problem.check("native", rng)
