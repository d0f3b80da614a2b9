"""What earlier releases stored still opens, and runs as it did. No file here is ever rewritten."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jaxops
from jaxops._src.core import native
from tests.recurrent import oracle
from tests.stored import programs
from tests.tolerance import assert_close, assert_equal

HERE = Path(__file__).parent
FORMATS = sorted(HERE.glob("format*"))
pytestmark = [
    pytest.mark.quick,
    pytest.mark.every_jax,
    pytest.mark.all_cases,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax"),  # its own use of JAX
]


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def folder(request):
    return request.param


def check_export(name, serialized, request):
    program, exported = programs.PROGRAMS[name], jax.export.deserialize(bytearray(serialized))
    assert "@jaxops_" in exported.mlir_module()
    (platform,), rng = exported.platforms, request.getfixturevalue("rng")
    request.getfixturevalue("cpu_module" if platform == "cpu" else "gpu")
    with jax.default_device(jax.devices(platform)[0]):
        for size in program.sizes:
            arguments = program.draw(rng, size)
            program.check(exported.call(*arguments), *arguments)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("format*/*.export")), ids=lambda path: str(path.relative_to(HERE))
)
def test_exports_run(path, request):
    check_export(path.name.split(".")[0], path.read_bytes(), request)


@pytest.mark.usefixtures("kernels")
def test_every_target_is_stored_or_ready_for_the_next_format(request):
    platform = native.default_platform()
    modules = [
        jax.export.deserialize(bytearray(path.read_bytes())).mlir_module()
        for path in HERE.glob("format*/*.cuda.export")
    ]
    for name, program in programs.PROGRAMS.items():
        if platform in program.platforms and not any(HERE.glob(f"format*/{name}.*.export")):
            exported = program.export(platform)
            check_export(name, exported.serialize(), request)
            modules.append(exported.mlir_module())
    # Only `accelerate` has ties, and its export for a CPU holds no kernel.
    on_cpu = [target for target in native.SHARED_TARGETS if "_ties_" not in target]
    targets = native.TARGETS if platform == "cuda" else on_cpu
    assert set(re.findall(r"@(jaxops_\w+)\(", "".join(modules))) >= set(targets)


def restore(folder, name, like):
    import orbax.checkpoint  # here, where its warning is filtered

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / name, like)


def assert_as_stored(folder, name, part, tree, compare):
    facts = serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())
    expected = {path: array for path, array in facts.items() if path.startswith(f"{part}.")}
    actual = programs.by_path({part: tree})
    assert {path: a.dtype for path, a in actual.items()} == {
        p: a.dtype for p, a in expected.items()
    }
    jax.tree.map(compare, actual, expected)


@pytest.mark.parametrize("rule", programs.RULES)
def test_nnx_resumes_from_a_checkpoint(folder, rule):
    name, nodes = f"nnx_{rule}", programs.training(rule, programs.nnx_modules(1))
    nnx.update(nodes, restore(folder, name, nnx.state(nodes)))
    assert_as_stored(folder, name, "saved", nnx.state(nodes), assert_equal)
    programs.train(**nodes)
    assert_as_stored(folder, name, "next", nnx.state(nodes), assert_close)


def test_linen_applies_a_checkpoint(folder):
    variables = restore(folder, "linen", programs.linen_variables(jax.random.key(1)))
    assert_as_stored(folder, "linen", "saved", variables, assert_equal)
    assert_as_stored(folder, "linen", "next", programs.linen_outputs(variables), assert_close)


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda path: path.name)
def test_combine_resumes_from_a_checkpoint_or_a_pickle(folder, standard_promotion):
    pickled = pickle.loads((folder / "trees.pickle").read_bytes())["combined"]
    for training in (restore(folder, "combined", programs.combined_start(1)), pickled):
        assert_as_stored(folder, "combined", "saved", training, assert_equal)
        assert_as_stored(folder, "combined", "next", programs.combined_step(training), assert_close)


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda path: path.name)
def test_pickled_groups_still_sum(folder):
    groups = pickle.loads((folder / "trees.pickle").read_bytes())["groups"]
    assert_equal(jaxops.segment_sum(np.float32([1, 2, 4]), groups, 3), [2, 0, 5])


def test_pickled_trees_keep_their_types_and_values(folder):
    trees = pickle.loads((folder / "trees.pickle").read_bytes())
    assert type(trees["params"][0][0]) is jaxops.RNNWeights
    assert type(trees["state"]) is jaxops.LSTMState
    assert type(trees["optimizer_state"]) is jaxops.sparse.OptimizerState
    zeros = (np.zeros((1, 2, 4)),) * 2
    (_, state), _ = oracle.layers("lstm", programs.X.swapaxes(0, 1), trees["params"], zeros)
    jax.tree.map(assert_close, tuple(trees["state"]), state)
    assert_equal(jaxops.embedding_bag(np.float32([[1], [2], [5]]), trees["bags"]), [[3], [2]])


def test_pickled_modules_run(folder):
    model, expected = pickle.loads((folder / "nnx.pickle").read_bytes())
    assert type(model["LSTM"]) is jaxops.nnx.LSTM
    jax.tree.map(assert_close, programs.nnx_outputs(model), expected)


def test_pickles_open_before_jaxops_is_imported(folder):
    load = "import pickle, sys; [pickle.load(open(path, 'rb')) for path in sys.argv[1:]]"
    command = [sys.executable, "-c", load, folder / "nnx.pickle", folder / "trees.pickle"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
