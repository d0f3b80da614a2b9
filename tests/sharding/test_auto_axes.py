"""On Auto axes a call learns its layout while XLA compiles. All of these use the default choice."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import sparse
from jaxops._src.core import auto_axes
from tests import oracles
from tests.cases import normal, pull_back
from tests.recurrent.problems import Problem, with_gradients
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.sparse import oracle
from tests.tolerance import assert_all_close, assert_close

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("cpu_module")]

CALLBACK = "CustomSPMDPartitioning"
STEPS = jax.P(None, "data")


def place(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def draw_bags(rng, *batch):
    return normal(rng, (7, 32)), rng.integers(0, 7, (*batch, 3), np.int32)


def check_bags(program, table, indices):
    assert_close(program.result, oracles.embedding_bag(table, indices))
    assert program.is_native() and program.moved() == []


@pytest.mark.parametrize("given_by", ["arguments", "in_shardings", "a constraint"])
def test_without_a_current_mesh(given_by, rng):
    """With the devices out of order, too."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[[2, 0], [3, 1]]], ("model", "data"))
    arrays = draw_bags(rng, 8)
    whole, by_data = (jax.NamedSharding(mesh, spec) for spec in (WHOLE, DATA))

    def constrained(table, indices):
        return jaxops.embedding_bag(table, jax.lax.with_sharding_constraint(indices, by_data))

    if given_by == "arguments":
        program = Program.of(jaxops.embedding_bag, *place(mesh, arrays, (WHOLE, DATA)))
    elif given_by == "in_shardings":
        program = Program.of(jaxops.embedding_bag, *arrays, in_shardings=(whole, by_data))
    else:
        program = Program.of(constrained, *arrays)
    check_bags(program, *arrays)
    assert program.result.sharding.is_equivalent_to(by_data, 2)


def test_eagerly_in_float64(rng):
    table, indices = draw_bags(rng, 8)
    with jax.enable_x64(True):
        table = table.astype(np.float64) / 3
        out = jaxops.embedding_bag(*place(make_mesh("auto"), (table, indices), (WHOLE, DATA)))
    assert out.dtype == np.float64
    assert_close(out, oracles.embedding_bag(table, indices))


def test_a_reshape_that_divides_a_mesh_axis_in_a_loop(rng):
    def function(table, indices):
        def step(_, indices):
            bags = jax.vmap(jaxops.embedding_bag, (None, 0))(table, indices.reshape(2, 4, 3))
            return None, bags.reshape(8, 32)

        return jax.lax.scan(step, None, indices)[1]

    arrays = draw_bags(rng, 2, 8)
    check_bags(Program.of(function, *place(make_mesh("auto"), arrays, (WHOLE, STEPS))), *arrays)


def test_a_batch_that_the_devices_do_not_divide(rng):
    table, indices = draw_bags(rng, 8)
    placed = place(make_mesh("auto"), (table, indices), (WHOLE, DATA))
    out = jax.jit(lambda table, indices: jaxops.embedding_bag(table, indices[:7]))(*placed)
    assert_close(out, oracles.embedding_bag(table, indices[:7]))


def test_meshes_of_any_size_have_their_layouts_read():
    """Block b of device (i, j) in a 3 x 2 x 2 mesh, where the array's axis is divided by j, i."""
    i, j, _ = np.indices((3, 2, 2))
    assert auto_axes._axes_that_number(3 * j + i, ("i", "j", "k")) == ("j", "i")
    assert auto_axes._axes_that_number(i.reshape(2, 3, 2), ("i", "j", "k")) is None
    assert list(auto_axes._factorizations(12)) == [(2, 2, 3), (2, 3, 2), (3, 2, 2)]


@pytest.mark.parametrize(
    ("spec", "is_native"),
    [(DATA, True), (jax.P(None, None, "data"), True), (STEPS, False)],
    ids=["batch", "channels", "time"],
)
def test_linear_scan(spec, is_native, rng):
    floats = [normal(rng, 4) / 4, normal(rng, (4, 24, 4))]
    cotangent = normal(rng, (4, 24, 4))
    arguments = place(make_mesh("auto"), (floats, cotangent), ([WHOLE, spec], spec))

    def compiled(implementation):
        scan = functools.partial(jaxops.linear_scan, axis=1, implementation=implementation)
        return Program.of(lambda floats, g: pull_back(scan, floats, [], g), *arguments)

    def loss(a, b):
        return np.sum(oracles.linear_scan(a, b, axis=1) * cotangent)

    program = compiled(None)
    assert_close(program.result[0], oracles.linear_scan(*floats, axis=1), 24)
    assert_all_close(program.result[1], oracles.gradient(loss, floats), 96 * 24)
    assert program.is_native() == is_native
    if is_native:
        assert program.all_reduces() == ([4] if spec == DATA else [])
    else:
        assert program.moved() == compiled("xla").moved()


@pytest.mark.parametrize("weights_by", [None, "data", "model"])
def test_a_layers_weights_are_gathered_only_where_its_batch_is_divided(weights_by, rng):
    problem = Problem("lstm", time=12, batch=8, hidden=4)
    (_, params, _), _, _ = arguments = problem.draw(rng)
    weights = jax.tree.map(lambda w: jax.P(*[None] * (w.ndim - 1), weights_by), params)
    specs = ((STEPS, weights, STEPS), DATA, STEPS)
    placed = place(make_mesh("auto", data=2, model=2), arguments, specs)
    program = Program.of(with_gradients(problem.op(None)), *placed)
    problem.assert_close(program.result, problem.expected(*arguments))
    assert program.is_native() == (weights_by != "model")
    if weights_by is None:
        assert 0 < len(program.all_reduces()) <= len(jax.tree.leaves(params))


def test_attention_is_fused_on_each_graph(rng):
    x, edges = normal(rng, (4, 5, 2, 4)) / 2, rng.integers(0, 5, (2, 4, 12), np.int32)

    def attend(ops, x, sources, targets):
        return ops.gather_attention(x, x, x, sources, targets)

    def loss(*graphs):
        return (jax.vmap(functools.partial(attend, jaxops))(*graphs) ** 2).sum()

    program = Program.of(jax.grad(loss), *place(make_mesh("auto"), (x, *edges), DATA))
    for gradient, graph, *ends in zip(program.result, x, *edges, strict=True):
        squares = lambda x, ends=ends: (attend(oracles, x, *ends) ** 2).sum()  # noqa: E731
        assert_close(gradient, oracles.gradient(squares, [graph])[0], 1024)
    assert program.kernels() >= {"jaxops_attention_forward", "jaxops_attention_backward"}
    assert program.moved() == []


def test_a_sparse_step_of_a_replicated_table_is_fused_and_in_place(rng):
    table, indices = normal(rng, (512, 32)), rng.integers(0, 512, 8, np.int32)
    cotangent, sgd = oracle.quarters(rng, (8, 32)), sparse.sgd(1.0)

    def step(table, cotangent, indices):
        return sgd.step(table, sgd.init(table), sparse.embedding_grad(cotangent, table, indices))[0]

    placed = place(make_mesh("auto"), (table, cotangent, indices), (WHOLE, DATA, DATA))
    program = Program.of(step, *placed, donate_argnums=0)
    assert_close(program.result, oracles.index_add(table, indices, -cotangent))
    assert "jaxops_rows_step" in program.kernels()
    assert max(size for *_, size in program.moved()) == cotangent.size
    assert not [line for line in program.holds(512, 32) if " copy(" in line]


def test_only_a_call_that_may_gain_calls_back(rng):
    arrays = draw_bags(rng, 8)
    placed = place(make_mesh("auto"), arrays, (WHOLE, DATA))

    def calls_back(*arrays, **options):
        lookup = jax.jit(functools.partial(jaxops.embedding_bag, **options))
        return CALLBACK in lookup.lower(*arrays).as_text()

    assert calls_back(*placed)
    assert not calls_back(*arrays) and not calls_back(*placed, implementation="xla")


_CACHED = """
import sys, jax, numpy as np, jaxops
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mesh = jax.sharding.Mesh(jax.devices(), "data")
table = jax.device_put(np.arange(256.0).reshape(8, 32), jax.NamedSharding(mesh, jax.P()))
ids = jax.device_put(np.arange(8).reshape(4, 2), jax.NamedSharding(mesh, jax.P("data")))
for mode in sys.argv[1:]:
    hits.clear()
    out = jax.jit(lambda *arrays: jaxops.embedding_bag(*arrays, mode=mode))(table, ids)
    print(np.asarray(out)[0, 0], any(hits))
"""


def test_the_persistent_cache_finds_a_program_and_tells_it_from_another(tmp_path):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }

    def printed(*modes):
        command = [sys.executable, "-c", _CACHED, *modes]
        folder = Path(__file__).parents[2]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True).split()

    assert printed("max") == ["32.0", "False"]
    assert printed("max", "min") == ["32.0", "True", "0.0", "False"]


def test_explain_judges_one_shard():
    """On a GPU, a lookup has a kernel above 2^20 elements."""
    table = jax.ShapeDtypeStruct((9, 64), np.float32)

    def form(count, mesh):
        with jax.set_mesh(mesh):
            ids = jax.device_put(jnp.zeros(count, np.int32), DATA if mesh else None)
            lookup = jaxops.accelerate(jaxops.embedding, platform="cuda")
            (row,) = jaxops.explain(lookup, table, ids).rows
        return row.form

    assert form(2**15, None) == "kernel"
    for kind in ("auto", "explicit"):
        assert (form(2**15, make_mesh(kind)), form(2**17, make_mesh(kind))) == (
            "XLA form",
            "kernel",
        )
