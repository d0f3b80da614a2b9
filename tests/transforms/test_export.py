import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import Ops, normal, pull_back
from tests.recurrent.problems import Problem, with_gradients
from tests.sparse import oracle as sparse_oracle
from tests.tolerance import assert_all_close, assert_close, wide
from tests.transforms.helpers import draw_batch, round_trip

pytestmark = pytest.mark.every_jax

# Nothing is traced here, so the import alone must register the kernels and the pytrees.
LOAD_AND_CALL = """
import pathlib, pickle, sys, jax, jaxops
folder = pathlib.Path(sys.argv[1])
call = jax.export.deserialize(bytearray((folder / "export").read_bytes())).call
batches = pickle.loads((folder / "arguments").read_bytes())
results = [jax.device_get(call(*arguments)) for arguments in batches]
(folder / "results").write_bytes(pickle.dumps(results))
"""


@pytest.mark.takes_turns
def test_symbolic_batch_with_gradients(case, implementation, rng):
    floats = case.draw(rng)[0]
    integers = draw_batch(case, rng)[len(floats) :]
    op = jax.vmap(case.op(implementation), [None] * len(floats) + [0] * len(integers))
    specs = jax.export.symbolic_args_specs(
        [*floats, *integers], ["..."] * len(floats) + ["b, ..."] * len(integers)
    )
    examples = list(zip(*integers, strict=True))
    expected = np.array([case.oracle(*floats, *own) for own in examples])
    cotangent = normal(rng, expected.shape)

    def function(cotangent, *arguments):
        return pull_back(op, arguments[: len(floats)], arguments[len(floats) :], cotangent)

    spec = jax.ShapeDtypeStruct((specs[-1].shape[0], *expected.shape[1:]), np.float32)
    out, gradients = round_trip(function, spec, *specs)(cotangent, *floats, *integers)
    assert_close(out, expected)
    parts = [case.oracle_gradient(floats, *pair) for pair in zip(examples, cotangent, strict=True)]
    assert_all_close(gradients, [sum(part) for part in zip(*parts, strict=True)])


def test_bags_with_symbolic_sizes(implementation, rng):
    table, bags = normal(rng, (7, 3)), jaxops.pack_bags([[1, 2], [], [6]], [[1.0, 2], [], [3]])
    shapes = ["rows, 3", jaxops.Bags("n", "b + 1", "n")]
    specs = jax.export.symbolic_args_specs([table, bags], shapes)
    call = round_trip(Ops(implementation).embedding_bag, *specs)
    expected = oracles.embedding_bag(
        table, bags.indices, bags.offsets, per_sample_weights=bags.weights, include_last_offset=True
    )
    assert_close(call(table, bags), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda o, x, i: o.embedding(x, i),
        lambda o, x, i: o.embedding_bag(x, i[None], padding_idx=-1),
        lambda o, x, i: o.repeat_interleave(x, x.shape[0]),
        lambda o, x, i: o.index_select(x, i),
        lambda o, x, i: o.index_add(x, i, x),
        lambda o, x, i: o.index_update(x, i, x),
        lambda o, x, i: o.segment_mean(x, i, x.shape[0]),
        lambda o, x, i: o.segment_softmax(x, i, x.shape[0]),
        lambda o, x, i: o.gather_reduce(x, i, i, x.shape[0], mode="max"),
        lambda o, x, i: o.renorm_rows(x, i, 1.0),
        lambda o, x, i: o.linear_scan(x / 2, x, x[0], reverse=True),
        lambda o, x, i: o.repeat_interleave(x, i, 0, output_size=2 * x.shape[0]),
    ],
)
def test_symbolic_rows_and_width(call, implementation, rng):
    x, ids = normal(rng, (5, 3)), np.array([4, 0, 0, 2, 1], np.int32)
    specs = jax.export.symbolic_args_specs([x, ids], ["n, width", "n"])
    exported = round_trip(lambda *arguments: call(Ops(implementation), *arguments), *specs)
    assert_close(exported(x, ids), call(oracles, x, ids))


def test_an_export_can_be_differentiated(implementation):
    table, ids = np.ones((3, 2), np.float32), np.array([[0, 2, 2]], np.int32)
    call = round_trip(
        lambda t: Ops(implementation).embedding_bag(t, ids, mode="sum").sum(), table, vjp_order=1
    )
    assert_close(jax.grad(call)(table), [[1, 1], [0, 0], [2, 2]])


@pytest.fixture
def in_a_new_process(kernels, tmp_path, monkeypatch):
    """Exports a function that uses `targets`, and has another process call it on each batch."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The two share a GPU.

    def run(function, shapes, batches, targets):
        specs = jax.export.symbolic_args_specs(batches[0], shapes)
        export = jax.export.export(jax.jit(function), disabled_checks=jaxops.export_checks())
        exported = export(*specs)
        assert [name for name in targets if f"@jaxops_{name}(" not in exported.mlir_module()] == []
        (tmp_path / "export").write_bytes(exported.serialize())
        (tmp_path / "arguments").write_bytes(pickle.dumps(batches))
        command = [sys.executable, "-c", LOAD_AND_CALL, tmp_path]
        child = subprocess.run(command, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        return zip(batches, pickle.loads((tmp_path / "results").read_bytes()), strict=True)

    return run


def test_a_new_process_runs_the_row_kernels(in_a_new_process, rng):
    def function(table, ids, cotangent):
        return pull_back(Ops("native").embedding_bag, [table], [ids], cotangent)

    batches = [
        (normal(rng, (7, 3)), rng.integers(0, 7, (b, 4), np.int32), normal(rng, (b, 3)))
        for b in (2, 5)
    ]
    runs = in_a_new_process(function, (None, "b, _", "b, _"), batches, ["rows_map"])
    for (table, ids, cotangent), (out, (gradient,)) in runs:
        assert_close(out, oracles.embedding_bag(table, ids))
        assert_close(gradient, sparse_oracle.bag_gradient(cotangent, table, ids)[0])


def test_a_new_process_runs_the_recurrent_kernels(in_a_new_process, rng):
    problems = [Problem("lstm", batch=b) for b in (2, 5)]
    runs = in_a_new_process(
        with_gradients(problems[0].op("native")),
        (("_, b, _", None, "_, b, _"), "b", "_, b, _"),
        [problem.draw(rng) for problem in problems],
        ["recurrence_forward", "recurrence_backward"],
    )
    for problem, (arguments, actual) in zip(problems, runs, strict=True):
        problem.assert_close(actual, problem.expected(*arguments))


def test_a_new_process_runs_the_broadcast_gradient(in_a_new_process, rng):
    def function(x, y, cotangent):
        return pull_back(Ops("native").multiply, [x, y], [], cotangent)[1]

    batches = [(normal(rng, (b, 3)), normal(rng, 3), normal(rng, (b, 3))) for b in (2, 5)]
    runs = in_a_new_process(function, ("b, _", None, "b, _"), batches, ["broadcast_gradients"])
    for arguments, gradients in runs:
        x, y, cotangent = map(wide, arguments)
        assert_all_close(gradients, [cotangent * y, (cotangent * x).sum(axis=0)])


def test_a_new_process_runs_the_sparse_step(in_a_new_process, rng):
    optimizer, table = jaxops.sparse.adam(0.1, implementation="native"), normal(rng, (20, 3))
    old = table, sparse_oracle.warm_state(rng, optimizer, table)

    def function(old, ids, cotangent):
        gradient = jaxops.sparse.embedding_bag_grad(cotangent, old[0], ids, implementation="native")
        return optimizer.step(*old, gradient)

    batches = [
        (old, rng.integers(0, 20, (b, 4), np.int32), sparse_oracle.quarters(rng, (b, 3)))
        for b in (2, 5)
    ]
    runs = in_a_new_process(function, (None, "b, _", "b, _"), batches, ["rows_step"])
    for (_, ids, cotangent), new in runs:
        gradient, is_used = sparse_oracle.bag_gradient(cotangent, table, ids)
        sparse_oracle.assert_step("adam", new, old, gradient, is_used, 0.1)


def test_debug_checks_cannot_be_exported():
    with jaxops.debug_checks(), pytest.raises(NotImplementedError, match="callback"):
        round_trip(jaxops.embedding, np.ones((3, 2), np.float32), np.zeros(2, np.int32))
