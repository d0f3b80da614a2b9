"""Users' cells on each path, against `lax.scan` in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.primitives.recurrence import Path, forced_path
from tests.cells import cells
from tests.cells.problems import Problem
from tests.limits.graphs import compile_for
from tests.recurrent.problems import PRECISIONS, with_gradients
from tests.tolerance import assert_close, assert_equal


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "problem",
    [
        Problem("slstm", 40, 11, 44, "bfloat16", resets=True),
        Problem("peepholes", 7, 9, 20, resets=True, reverse=True),
        Problem("7 gates", 4, 3, 24, "tf32", ragged=False, time_major=True),
        Problem("spiking"),
        Problem("nan at zero"),
        Problem("linear", time=1),
        *(Problem(f"random {seed}") for seed in range(6)),
    ],
    ids=str,
)
def test_cells(problem, on_each_path, rng):
    problem.check(on_each_path, rng, plain=problem.resets)


@pytest.mark.sanitize
@pytest.mark.parametrize("first", range(0, len(cells.UNARY) + len(cells.BINARY), 4))
def test_each_function_with_ties_and_saturation(first, on_each_path, rng):
    if jax.default_backend() == "cpu" and first % 5:
        pytest.skip("test_translation.py has them all")
    cell, zeros = functools.partial(cells.of_functions(first), None), np.zeros((16, 16), np.float32)
    inputs = cells.special_values(rng, (16, 128))

    def ours(inputs):
        arguments = inputs[:, None], np.zeros((16, 128), np.float32), (zeros,) * 4
        return jaxops.scan_cell(cell, *arguments, implementation=on_each_path)[1]

    def both(function, inputs):
        results, pull_back = jax.vjp(function, inputs)
        return *results, *pull_back(tuple(map(jnp.ones_like, results)))

    actual = jax.jit(functools.partial(both, ours))(np.float32(inputs))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        plain = functools.partial(both, lambda x: cell(None, jnp.split(x, 8, 1), None))
        expected = jax.device_get(jax.jit(plain)(inputs))
    for one, other in zip(actual, expected, strict=True):
        # A power's condition number is its exponent.
        assert_close(one, other, 20**2)


def test_native_quick_functions_are_good_to_17_bits(gpu):
    def cell(state, inputs, products):
        return tuple(f(*inputs) for f in (jnp.exp, jnp.log1p, jnp.tanh, jax.nn.sigmoid))

    sizes = np.float32(np.geomspace(1e-20, 80, 4096))
    x, zeros = np.stack([sizes, -sizes]).reshape(-1, 8), np.zeros((1024, 8), np.float32)
    options = {"precision": "default", "implementation": "native"}
    _, actual = jaxops.scan_cell(cell, x[:, None], zeros[:8], (zeros,) * 4, **options)
    with np.errstate(invalid="ignore"):
        expected = np.exp(x := np.float64(x)), np.log1p(x), np.tanh(x), 1 / (1 + np.exp(-x))
    np.testing.assert_allclose(actual, expected, 2**-17)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("gates", range(1, 9))
def test_native_gates(gates, precision, paths, rng):
    """Each size is near the most that its path takes."""
    units = (1024 if gates <= 4 else 512) // np.dtype(PRECISIONS[precision][0]).itemsize
    path = paths[(gates + len(precision)) % len(paths)]
    for own in {path, paths[0]}:
        hidden = units - 12 if own is Path.CLUSTER else 500
        with forced_path(own):
            Problem(f"{gates} gates", 6, 21, hidden, precision).check("native", rng)


@pytest.mark.parametrize(
    "problem",
    [
        Problem("slstm", 9, 150, 512, "bfloat16", resets=True),  # two tiles
        Problem("peepholes", 9, 600, 128, "float16"),  # blocks that share a multiprocessor
        Problem("slstm", 9, 40, 1024, "bfloat16", reverse=True),  # pairs of blocks
        Problem("2 gates", 5, 64, 1536, "bfloat16"),
        Problem("8 gates", 5, 30, 1000, "float16"),
        Problem("8 gates", 3, 10, 2000, "tf32"),  # too large for the chip
        Problem("8 gates", precision="float64"),
        Problem("peepholes", precision="float64", resets=True),
    ],
    ids=str,
)
def test_native_large_layouts(problem, gpu, rng):
    problem.check("native", rng)


SUMS = [
    Problem("layer norm gru", resets=True),
    Problem("layer norm lstm", 6, 9, 20, reverse=True),
]


@pytest.mark.parametrize("problem", [*SUMS, Problem("mixing", resets=True, reverse=True)], ids=str)
def test_cells_whose_units_mix(problem, rng):
    problem.check("xla", rng, plain=True)


@pytest.mark.parametrize(
    "problem",
    [
        *(pytest.param(problem, marks=pytest.mark.sanitize) for problem in SUMS),
        Problem("layer norm gru", 20, 1, 256, "tf32"),
        Problem("layer norm gru", 20, 64, 250, "tf32"),
        Problem("layer norm gru", 9, 300, 512, "bfloat16", resets=True),
        Problem("layer norm gru", 9, 33, 460, "bfloat16"),
        Problem("layer norm gru", 9, 700, 72, "float16"),
        Problem("layer norm lstm", 9, 37, 136, "float32"),
        # These are too large for a cluster.
        Problem("layer norm gru", 9, 20, 260, "tf32", resets=True),
        Problem("layer norm gru", 5, 150, 1000, "bfloat16", reverse=True),
        Problem("layer norm lstm", 5, 3, 520, "float32"),
        Problem("layer norm lstm", 9, 12, 528, "float32", ragged=False),
    ],
    ids=str,
)
def test_native_sums_over_units(problem, paths, rng):
    if Path.CLUSTER not in paths:
        pytest.skip("this GPU has no clusters")
    problem.check("native", rng, plain=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("problem", SUMS, ids=str)
def test_sums_over_units_on_the_grid(problem, paths, rng):
    if Path.CLUSTER not in paths:
        pytest.skip("this GPU has no clusters")
    with forced_path(Path.GRID):
        problem.check("native", rng, plain=True)


@pytest.mark.parametrize("cell", ["slstm", "layer norm gru"])
def test_native_bits_repeat_in_and_out_of_graphs(cell, paths, rng):
    if "norm" in cell and Path.CLUSTER not in paths:
        pytest.skip("this GPU has no clusters")
    problem = Problem(cell, 30, 20, 88, "bfloat16")
    arguments, function = problem.draw(rng), with_gradients(problem.op("native"))
    programs = [compile_for(function, arguments, graphs=graphs) for graphs in (True, False)]
    first, *others = (program(*arguments) for program in programs for _ in range(3))
    problem.assert_close(first, problem.expected(*arguments))
    for other in others:
        jax.tree.map(assert_equal, other, first)


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_crosses_no_reset(reverse, on_each_path, rng):
    problem = Problem("lstm", 6, ragged=False, reverse=reverse)
    (closure, inputs, *rest), _, cotangents = problem.draw(rng)
    bounds = None, np.broadcast_to(np.arange(6)[:, None] == 3, (6, 4))
    spoiled, clean = (slice(3, 6), slice(0, 3)) if reverse else (slice(0, 3), slice(3, 6))
    (y, _), (_, dx, *_) = problem.expected((closure, inputs, *rest), bounds, cotangents)
    inputs[spoiled] = np.nan
    function = jax.jit(with_gradients(problem.op(on_each_path)))
    (own_y, _), (_, own_dx, *_) = function((closure, inputs, *rest), bounds, cotangents)
    problem.assert_close((own_y[clean], own_dx[clean]), (y[clean], dx[clean]))


@pytest.mark.parametrize("empty", [{"time": 0}, {"batch": 0}], ids=str)
def test_nothing_to_run(empty, best, rng):
    dataclasses.replace(Problem("peepholes"), **empty).check(best, rng)
