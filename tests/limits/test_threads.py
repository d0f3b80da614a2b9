"""Calls from several threads give the bits of a lone call, with and without CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from benchmarks.workload import with_gradients
from jaxops import sparse
from jaxops._src.primitives.recurrence import Path, forced_path
from tests.cases import Ops, normal
from tests.limits.graphs import compile_for, is_recorded
from tests.recurrent import problems

NATIVE = Ops("native")
THREADS, CALLS = 4, 20
ROWS, WIDTH, BAGS, IDS = 500, 64, 300, 20_000  # Enough ids for the radix sort.
ADAM = sparse.adam(0.1, implementation="native")


def draw_bags(rng):
    offsets = np.sort(rng.integers(0, IDS, BAGS, np.int32))
    layout = rng.integers(0, ROWS, IDS, np.int32), offsets - offsets[0]
    return normal(rng, (ROWS, WIDTH)), normal(rng, IDS), *layout, normal(rng, (BAGS, WIDTH))


def lookups(table, weights, ids, offsets):
    """Its gradients call every target of the row engine, apart from the step."""
    options = {"per_sample_weights": weights, "scale_grad_by_freq": True}
    bags = NATIVE.embedding_bag(table, ids, offsets, **options)
    bags += NATIVE.embedding_bag(table, ids, offsets, mode="max")
    return NATIVE.repeat_interleave(bags, offsets % 3, 0, output_size=BAGS)


def messages(table, weights, ids, offsets):
    """In one launch each, whose blocks wait for each other: half of the edges end in one hub."""
    x, targets = table.reshape(ROWS, 2, -1), ids[::-1] * (ids % 2)
    out = NATIVE.gather_attention(x, x, x, ids, targets)
    return NATIVE.gather_reduce(out, ids, targets, BAGS, weights=weights).reshape(BAGS, WIDTH)


def step(table, weights, ids, offsets, cotangent):
    gradient = sparse.embedding_bag_grad(cotangent, table, ids, offsets, per_sample_weights=weights)
    return ADAM.step(table, ADAM.init(table), gradient)


def draw_factors(rng):
    return normal(rng, (3000, 1)), normal(rng, 700), normal(rng, (3000, 700))


def bits(results):
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(results)]


def check(function, draw, rng, *, graphs):
    """Each thread has inputs of its own, so that one call's data cannot pass for another's."""
    inputs = jax.device_put([draw(rng) for _ in range(THREADS)])
    plain = compile_for(function, inputs[0], graphs=False)
    shared = compile_for(function, inputs[0], graphs=True) if graphs else plain
    start = threading.Barrier(THREADS)

    def call_often(arguments):
        start.wait(timeout=60)
        return [bits(results) for results in [shared(*arguments) for _ in range(CALLS)]]

    with ThreadPoolExecutor(THREADS) as pool:
        actual = list(pool.map(call_often, inputs))
    if jax.default_backend() == "gpu":
        assert is_recorded(function, inputs[0], graphs=graphs) == graphs
    expected = [bits(plain(*arguments)) for arguments in inputs]
    assert expected[0] != expected[1]
    wrong = [CALLS - calls.count(lone) for calls, lone in zip(actual, expected, strict=True)]
    assert wrong == [0] * THREADS


@pytest.fixture(params=[False, True], ids=["launches", "graphs"])
def graphs(request):
    request.getfixturevalue("gpu" if request.param else "kernels")
    return request.param


@pytest.mark.parametrize(
    ("function", "draw"),
    [
        (with_gradients(lookups, 2), draw_bags),
        (with_gradients(messages, 2), draw_bags),
        (step, draw_bags),
        (with_gradients(NATIVE.multiply, 2), draw_factors),
    ],
    ids=["rows", "messages", "step", "broadcast"],
)
def test_rows_and_broadcasts(function, draw, graphs, rng):
    check(function, draw, rng, graphs=graphs)


@pytest.mark.parametrize("path", Path, ids=lambda path: path.name)
def test_recurrence(path, graphs, rng, request):
    if path is not Path.AUTO and path not in request.getfixturevalue("paths"):
        pytest.skip("this GPU has no clusters")
    problem = problems.Problem("lstm", time=12, batch=20, hidden=96, directions=2)
    with forced_path(path):
        check(problems.with_gradients(problem.op("native")), problem.draw, rng, graphs=graphs)
