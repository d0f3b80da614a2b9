"""Every kernel, with each operand and result at an odd offset in a larger array.

On a GPU, XLA passes such a slice without a copy if its size is a multiple of 256 bytes. So the
sizes here are, wherever a kernel may move more than an element at a time. It writes no result in
place there, so a probe shifts those.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxops import sparse
from jaxops._src.core import custom_call
from tests.cases import Ops
from tests.cells import problems as cells
from tests.limits.probes import probe, with_result_shifted
from tests.recurrent.problems import Problem, with_gradients
from tests.scan import problems as scans
from tests.tolerance import assert_close, assert_equal, fractions

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("kernels")]
NATIVE = Ops("native")
# Each larger array has neighbours of its own, or XLA would merge those that are alike.
GUARDS = itertools.cycle(range(1, 100))


def cut_from_a_larger(array):
    larger = lax.optimization_barrier(
        jnp.pad(array.ravel(), 1, constant_values=jnp.full((), next(GUARDS)).astype(array.dtype))
    )
    return larger[1:-1].reshape(array.shape)


def put_into_a_larger(array):
    """Read back from there. It is zero if the neighbours were written too."""
    guard = jnp.full((), next(GUARDS), array.dtype)
    larger = lax.optimization_barrier(jnp.full(array.size + 2, guard))
    larger = lax.optimization_barrier(lax.dynamic_update_slice(larger, array.ravel(), [1]))
    is_intact = (larger[0] == guard) & (larger[-1] == guard)
    return jnp.where(is_intact, larger[1:-1], jnp.zeros_like(guard)).reshape(array.shape)


@pytest.mark.usefixtures("gpu")
def test_that_xla_passes_such_operands_as_they_are():
    def run(x):
        return probe("misalignment", cut_from_a_larger(x), like=x)

    found = np.asarray(jax.jit(run)(np.ones((4, 64), np.float32))).view(np.uint8)
    assert found[0, 0] == 4


def is_real(array):
    """Not absent, and not a workspace."""
    return array is not None and array.size and array.dtype != np.uint8


@pytest.fixture
def shifted_runs(monkeypatch):
    """Runs a function with all of its calls' arrays shifted. On a GPU one of them may
    hide another from the kernels, so there it also shifts each alone."""
    plain, seen = custom_call.ffi_call, set()

    def shifted(wanted, target, operands, results, aliases=None, /, **attributes):
        def each(shift, arrays, kind):
            real = {i for i, array in enumerate(arrays) if is_real(array)}
            seen.update((kind, i) for i in real)
            chosen = {i for i in real if wanted in ("all", (kind, i))}
            return [shift(array) if i in chosen else array for i, array in enumerate(arrays)]

        operands = each(cut_from_a_larger, operands, "operand")
        for i, result in enumerate(results):
            if wanted == ("result", i) and is_real(result):
                return with_result_shifted(
                    plain, i, target, operands, results, aliases, **attributes
                )
        return each(
            put_into_a_larger, plain(target, operands, results, aliases, **attributes), "result"
        )

    def run(wanted, function, arguments):
        monkeypatch.setattr(custom_call, "ffi_call", functools.partial(shifted, wanted))
        return jax.jit(lambda *arguments: function(*arguments))(*arguments)  # lowered anew

    def runs(function, *arguments):
        yield run("all", function, arguments)
        assert seen
        for wanted in sorted(seen) if jax.default_backend() == "gpu" else []:
            yield run(wanted, function, arguments)

    return runs


def _rows(ops, table, data, weights, ids, sorted_ids, counts):
    def everything(table, data, weights):
        offsets, rows = jnp.arange(0, len(ids), len(ids) // 64), len(table)
        return [
            ops.embedding(table, ids, scale_grad_by_freq=True),
            ops.embedding_bag(table, ids, offsets, per_sample_weights=weights),
            ops.embedding_bag(table, ids, offsets, mode="max"),
            ops.segment_sum(data, sorted_ids, rows, indices_are_sorted=True),
            ops.segment_max(data, ids, rows),
            ops.index_add(table, ids, data),
            ops.index_update(table, ids, data),
            ops.repeat_interleave(data, counts, 0, output_size=len(ids)),
        ]

    out, pull_back = jax.vjp(everything, table, data, weights)
    return out, pull_back([jnp.ones_like(one) for one in out])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "width", "count"), [(jnp.bfloat16, 2, 1024), (np.float32, 8, 16384)]
)
def test_native_rows(dtype, width, count, shifted_runs, rng):
    floats = [fractions(rng, shape, dtype) for shape in [(128, width), (count, width), count]]
    ids = rng.permutation(count).astype(np.int32) % 128  # So that every sum is exact.
    arguments = *floats, ids, np.sort(ids), ids % 3
    expected = jax.jit(functools.partial(_rows, NATIVE))(*arguments)
    for actual in shifted_runs(functools.partial(_rows, NATIVE), *arguments):
        jax.tree.map(assert_equal, actual, expected)


@pytest.mark.sanitize
def test_native_messages(shifted_runs, rng):
    def messages(x, weights, sources, targets):
        def everything(x, weights):
            out = NATIVE.gather_reduce(x, sources, targets, 64, weights=weights)
            return out + NATIVE.gather_attention(x, x, x, sources, targets, bias=weights[..., 0])

        out, pull_back = jax.vjp(everything, x, weights)
        return out, pull_back(x)

    floats = [fractions(rng, (rows, 2, 8)) / 2 for rows in (64, 256)]
    arguments = *floats, *rng.integers(0, 64, (2, 256), np.int32)
    expected = jax.jit(messages)(*arguments)
    for actual in shifted_runs(messages, *arguments):
        jax.tree.map(assert_close, actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rule", "dtype"), [("adam", np.float32), ("rowwise_adagrad", jnp.bfloat16)]
)
def test_native_sparse_step(rule, dtype, shifted_runs, rng):
    optimizer = getattr(sparse, rule)(0.125, implementation="native")

    def step(table, cotangent, ids, weights):
        gradient = sparse.embedding_bag_grad(cotangent, table, ids, per_sample_weights=weights)
        return optimizer.step(table, optimizer.init(table), gradient)

    table, cotangent = (fractions(rng, (128, 8), dtype) for _ in "12")
    arguments = table, cotangent, rng.integers(0, 128, (128, 4), np.int32), np.ones((128, 4), dtype)
    expected = jax.jit(step)(*arguments)
    for actual in shifted_runs(step, *arguments):
        jax.tree.map(assert_close, actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shapes", [((1024, 128), (128,)), ((256, 1), (1, 512)), ((32768, 3), (32768, 1))], ids=str
)
def test_native_broadcasts(shapes, shifted_runs, rng):
    def gradients(ops, x, y, cotangent):
        return jax.vjp(ops.multiply, x, y)[1](cotangent)

    arguments = [fractions(rng, s, jnp.bfloat16) for s in (*shapes, np.broadcast_shapes(*shapes))]
    expected = jax.jit(functools.partial(gradients, Ops("xla")))(*arguments)
    for actual in shifted_runs(functools.partial(gradients, NATIVE), *arguments):
        jax.tree.map(assert_equal, actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "problem",
    [
        Problem("lstm", 2, 64, 4, 16, precision="bfloat16"),
        Problem("gru", 2, 8, 4, 64, directions=2),
        Problem("tanh", 2, 8, 4, 528, precision="float16", time_major=True),  # on the grid path
        Problem("tanh", 2, 8, 4, 8, precision="float64"),
    ],
    ids=str,
)
def test_native_recurrence(problem, shifted_runs, rng):
    arguments = problem.draw(rng)
    expected = problem.expected(*arguments)
    with jax.enable_x64(problem.precision == "float64"):
        for actual in shifted_runs(with_gradients(problem.op("native")), *arguments):
            problem.assert_close(actual, expected)


@pytest.mark.parametrize("cell", ["peepholes", "layer norm gru"])
def test_native_cells(cell, paths, shifted_runs, rng):
    if "norm" in cell and len(paths) < 3:
        pytest.skip("this GPU has no clusters")
    problem = cells.Problem(cell, 2, 8, 32, "bfloat16")
    arguments = problem.draw(rng)
    expected = problem.expected(*arguments)
    for actual in shifted_runs(with_gradients(problem.op("native")), *arguments):
        problem.assert_close(actual, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "problem",
    [scans.Problem((2, 8, 64), dtype="bfloat16"), scans.Problem((64, 16), (64, 1))],
    ids=str,
)
def test_native_scans(problem, shifted_runs, rng):
    arguments = problem.draw(rng)
    for actual in shifted_runs(problem.with_gradients("native"), *arguments):
        problem.assert_close(actual, *arguments)


@pytest.mark.parametrize("hidden", [64, 528])
@pytest.mark.parametrize("cell", ["tanh", "lstm"])
def test_parameters_and_state_from_one_flat_vector(cell, hidden, rng):
    problem = Problem(cell, 3, 8, 8, hidden, precision="tf32", time_major=True, biases=("b_ih",))
    inputs, lengths, cotangents = problem.draw(rng)
    flat, unravel = ravel_pytree({"a": np.float32(1), "rnn": inputs})

    @jax.jit
    def run(flat):
        op = with_gradients(lambda flat, n: problem.op(None)(*unravel(flat)["rnn"], n))
        results, (gradient,) = op([flat], lengths, cotangents)
        return results, unravel(gradient)["rnn"]

    problem.assert_close(run(flat), problem.expected(inputs, lengths, cotangents))
