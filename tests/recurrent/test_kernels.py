"""Both sides of each size at which the kernels change, and what only they promise."""

import bisect
import functools

import jax
import pytest

from benchmarks.scan import scan_layers
from jaxops._src.primitives.recurrence import Cell, Path, forced_path, path_on_gpu
from tests.recurrent.problems import PRECISIONS, Problem, with_gradients
from tests.tolerance import assert_equal, relative_error

pytestmark = pytest.mark.usefixtures("gpu")


def case(path, cell, precision, hidden, batch, *, sanitize=False, **options):
    problem = Problem(cell, 4, batch, 8, hidden, precision=precision, **options)
    marks = [pytest.mark.sanitize] * sanitize
    return pytest.param(path, problem, id=f"native-{path.name}-{problem}", marks=marks)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        # The small cluster kernel holds an h of 512 bytes, and the large one of 1,024.
        case(Path.CLUSTER, "lstm", "bfloat16", 256, 9),
        case(Path.CLUSTER, "lstm", "bfloat16", 257, 9, sanitize=True),
        case(Path.CLUSTER, "gru", "float16", 512, 19),
        case(Path.CLUSTER, "gru", "float32", 128, 3),
        case(Path.CLUSTER, "tanh", "float32", 129, 3, sanitize=True),
        case(Path.CLUSTER, "lstm", "float32", 256, 111),
        # On an H100 these are tiles of 1 to 8 sequences, then shared multiprocessors, then waves.
        *(case(Path.CLUSTER, "lstm", "tf32", 250, 15 * n - 1) for n in (1, 2, 4, 5, 6, 8)),
        case(Path.CLUSTER, "gru", "bfloat16", 40, 11, directions=2, sanitize=True),
        case(Path.CLUSTER, "lstm", "float16", 250, 70, directions=2, sanitize=True),
        case(Path.CLUSTER, "gru", "tf32", 111, 989),
        case(Path.CLUSTER, "tanh", "bfloat16", 19, 2500, time_major=True),
        # Backward, an odd last sequence sends two slabs at once. Here the last block has only one.
        *(case(Path.CLUSTER, "gru", "bfloat16", 464, 7 * n - 1) for n in (1, 3, 5, 7)),
        case(Path.CLUSTER, "tanh", "bfloat16", 200, 89, sanitize=True),
        # A group of one block, which is launched with an idle companion.
        case(Path.CLUSTER, "lstm", "bfloat16", 16, 11, directions=2, sanitize=True),
        case(Path.CLUSTER, "gru", "float32", 7, 2500),
        # Two tiles, with the second full and then partly empty.
        case(Path.CLUSTER, "lstm", "bfloat16", 512, 70),
        case(Path.CLUSTER, "gru", "tf32", 250, 75, directions=2, sanitize=True),
        # Weights in registers, then in shared memory too, then messages of several windows.
        case(Path.GRID, "gru", "bfloat16", 40, 11, directions=2, sanitize=True),
        case(Path.GRID, "lstm", "bfloat16", 1024, 3),
        case(Path.GRID, "lstm", "bfloat16", 1032, 19, sanitize=True),
        case(Path.GRID, "gru", "float16", 1300, 33),
        case(Path.GRID, "lstm", "tf32", 650, 20, cell_clip=(-9, 9)),
        case(Path.GRID, "gru", "tf32", 989, 41, directions=2),
        case(Path.GRID, "tanh", "tf32", 2100, 9, reverse=True),
        case(Path.GRID, "lstm", "float32", 520, 50, sanitize=True),
        case(Path.GRID, "gru", "float32", 700, 5),
        case(Path.GRID, "tanh", "float16", 111, 989, directions=2, sanitize=True),
        # Backward in pairs, with a last block that has no units, and with two tiles.
        case(Path.GRID, "lstm", "bfloat16", 2056, 9, sanitize=True),
        case(Path.GRID, "gru", "float16", 1400, 32, directions=2),
        # A block of the step path takes 32 sequences, or 8 without tensor cores.
        case(Path.STEP, "lstm", "bfloat16", 530, 32),
        case(Path.STEP, "gru", "tf32", 270, 33, directions=2, sanitize=True),
        case(Path.STEP, "tanh", "float32", 140, 8),
        case(Path.STEP, "lstm", "float64", 70, 9, sanitize=True),
    ],
)
def test_sizes(path, problem, paths, rng):
    dtype, precision = PRECISIONS[problem.precision]
    cell, tf32 = Cell[problem.cell.upper()], precision == "default"
    fits = path_on_gpu(cell, dtype, 1, problem.hidden, tf32=tf32) is not Path.STEP
    if path not in paths or not (fits or path is Path.STEP):
        pytest.skip("this GPU cannot take that path")
    with forced_path(path):
        problem.check("native", rng)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_both_sides_of_the_largest_layer_on_chip(precision, rng):
    def leaves_the_chip(hidden):
        return path_on_gpu(Cell.LSTM, PRECISIONS[precision][0], 1, hidden) is Path.STEP

    first = bisect.bisect(range(1 << 14), False, lo=1, key=leaves_the_chip)
    assert 256 < first < 1 << 14
    for hidden in (first - 1, first):
        Problem(time=3, hidden=hidden, precision=precision).check("native", rng)


def test_a_path_that_cannot_run_is_an_error_not_a_hang(rng):
    problem = Problem("tanh", hidden=600)
    inputs, lengths, _ = problem.draw(rng)
    with forced_path(Path.CLUSTER), pytest.raises(jax.errors.JaxRuntimeError, match="forced path"):
        jax.block_until_ready(problem.op("native")(*inputs, lengths))


def test_results_repeat_bit_for_bit(paths, rng):
    problem = Problem(time=200, batch=70, hidden=200, directions=2, precision="bfloat16")
    arguments = jax.device_put(problem.draw(rng))
    for path in paths:
        with forced_path(path):
            call = jax.jit(with_gradients(problem.op("native")))
            first, *others = [call(*arguments) for _ in range(8)]
        for other in others:
            jax.tree.map(assert_equal, other, first)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_training_takes_no_more_memory_than_scan(cell, precision, rng):
    problem = Problem(cell, 256, 64, 128, 128, precision=precision, ragged=False, time_major=True)
    arguments = problem.draw(rng)

    def temporary_bytes(function):
        compiled = jax.jit(with_gradients(function)).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(problem.op(None)) <= temporary_bytes(
        functools.partial(scan_layers, cell)
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("cell", "time", "spare"),
    [("lstm", 2, -1), ("lstm", 2, 1), ("tanh", 16, 1)],
    ids=["under", "over", "y over too"],
)
def test_about_2_to_the_31_gates(cell, time, spare, paths, rng):
    small = Problem(cell, time, batch=8, features=8, hidden=64, precision="bfloat16", ragged=False)
    inputs, _, cotangents = small.draw(rng)
    (y, _), (dx, _, _) = small.expected(inputs, None, cotangents)
    copies = 2**31 // (time * 8 * 64 * (4 if cell == "lstm" else 1)) + spare

    def last_sequences(inputs, cotangents):
        (x, state), cotangents = jax.tree.map(
            lambda array: jax.numpy.tile(array, (1, copies, 1)), (inputs[::2], cotangents)
        )
        results, gradients = with_gradients(small.op("native"))(
            (x, inputs[1], state), None, cotangents
        )
        return results[0][:, -8:], gradients[0][:, -8:]

    for path in paths:
        with forced_path(path):
            small.assert_close(jax.jit(last_sequences)(inputs, cotangents), (y, dx))


def test_long_weight_gradients_are_as_exact_as_those_of_scan(rng):
    """Scan sums each step apart, which blocks its sum."""
    problem = Problem("lstm", 512, 64, 64, 256, ragged=False, time_major=True)
    arguments = problem.draw(rng)
    expected = problem.expected(*arguments)[1][1][0][0].w_hh
    ours, of_scan = (
        relative_error(jax.jit(with_gradients(function))(*arguments)[1][1][0][0].w_hh, expected)
        for function in (problem.op("native"), functools.partial(scan_layers, "lstm"))
    )
    assert ours <= 2 * of_scan
