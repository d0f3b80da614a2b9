"""Loading the CUDA module, falling back without it, and `python -m jaxops`."""

import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxops
from jaxops import __main__ as diagnostics
from jaxops._src.core import native


def lower_for_cuda(rows, **options):
    lookup = jax.jit(lambda table: jaxops.embedding(table, [0], **options))
    return lookup.trace(np.ones((rows, 1), np.float32)).lower(lowering_platforms=("cuda",))


@pytest.fixture
def no_cuda_module(monkeypatch):
    monkeypatch.setattr(native, "_import_compiled", lambda name: None)
    monkeypatch.setattr(native, "cuda", native.load("CUDA"))
    native.warn_of_fallback.cache_clear()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("no_cuda_module")
def test_a_gpu_without_the_module_warns_once_and_says_what_to_do():
    with pytest.warns(RuntimeWarning, match="without its CUDA module.*JAXOPS_CUDA=ON") as caught:
        programs = [lower_for_cuda(rows).as_text() for rows in (101, 102)]
    assert len(caught) == 1
    assert not any("jaxops_rows_map" in program for program in programs)
    with pytest.raises(ValueError, match=r"embedding: .*'native'.*without its CUDA module"):
        lower_for_cuda(103, implementation="native")


def test_a_cpu_without_its_module_falls_back_quietly(monkeypatch):
    monkeypatch.setattr(native, "_import_compiled", lambda name: None)
    monkeypatch.setattr(native, "cpu", native.load("CPU"))
    with jax.default_device(jax.devices("cpu")[0]):
        assert jaxops.embedding(np.ones((104, 1)), [0]).tolist() == [[1]]
        with pytest.raises(ValueError, match=r"without its CPU module.*JAXOPS_CPU=ON"):
            jaxops.embedding(np.ones((104, 1)), [0], implementation="native")


def test_native_is_refused_on_other_platforms():
    lookup = jax.jit(lambda table: jaxops.embedding(table, [0], implementation="native"))
    with pytest.raises(ValueError, match="tpu platform"):
        lookup.trace(np.ones((1, 1))).lower(lowering_platforms=("tpu",))


def _fail_to_import(name):
    raise ImportError("undefined symbol")


@pytest.mark.parametrize(
    ("importer", "problem"),
    [
        (_fail_to_import, "failed to load (undefined symbol)"),
        (lambda name: types.SimpleNamespace(ffi_version=(99, 0)), "newer jaxlib"),
        (lambda name: types.SimpleNamespace(ffi_version=(0, 0), targets={}), "older jaxops"),
    ],
)
def test_an_unusable_module_is_not_registered(monkeypatch, importer, problem):
    monkeypatch.setattr(native, "_import_compiled", importer)
    extension = native.load("CUDA")
    assert extension.module is None
    assert problem in extension.problem


@pytest.mark.parametrize(
    ("architectures", "runs_on"),
    [("80-real 90", ["8.0", "8.6", "9.0", "12.0"]), ("86-real", ["8.6"]), ("90-real", ["9.0"])],
)
def test_architectures(architectures, runs_on):
    gpus = ["7.5", "8.0", "8.6", "9.0", "12.0"]
    assert [gpu for gpu in gpus if native.runs_on(architectures, gpu)] == runs_on


@pytest.mark.usefixtures("cuda_module")
def test_every_target_may_be_exported():
    assert set(native.cuda.module.targets) == set(native.TARGETS)


def test_the_report_covers_every_op():
    result = subprocess.run([sys.executable, "-m", "jaxops"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    implementation = "native" if jax.default_backend() == "gpu" or native.cpu.module else "xla"
    others = {"Bags", "__version__", "debug_checks", "export_checks", "pack_bags"}
    others |= {"LSTMState", "RNNWeights", "convert", "init_rnn", "sparse"}
    for name in set(jaxops.__all__) - others:
        assert [name, implementation, "ok"] in lines
    assert f"jax {jax.__version__}" in result.stdout


def test_the_self_check_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(
        diagnostics, "_CHECKS", {"embedding": (lambda op, x: op(x, [0]), [2], [1, 0, 0])}
    )
    assert not diagnostics.report()
    assert "FAILED" in capsys.readouterr().out
