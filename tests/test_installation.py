"""Loading the CUDA module, falling back without it, and `python -m jaxops`."""

import dataclasses
import os
import re
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jaxops
from jaxops import __main__ as diagnostics
from jaxops._src.core import native

pytestmark = [pytest.mark.quick, pytest.mark.every_jax]


def lower_for_cuda(rows, **options):
    lookup = jax.jit(lambda table: jaxops.embedding(table, [0], **options))
    return lookup.trace(np.ones((rows, 1), np.float32)).lower(lowering_platforms=("cuda",))


@pytest.fixture
def no_cuda_module(monkeypatch):
    monkeypatch.setattr(native, "_folders", list)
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


@pytest.fixture
def cpu_lookup(monkeypatch):
    """Loads the CPU module again, and looks a row up."""
    native.warn_of_fallback.cache_clear()

    def look_up(rows, **options):
        monkeypatch.setattr(native, "cpu", native.load("CPU"))
        with jax.default_device(jax.devices("cpu")[0]):
            return jaxops.embedding_bag(np.ones((rows, 1)), [[0]], **options).tolist()

    return look_up


def test_a_cpu_module_that_was_left_out_on_purpose_is_no_cause_to_warn(cpu_lookup, monkeypatch):
    monkeypatch.setattr(native, "_folders", list)
    assert cpu_lookup(104) == [[1]]
    with pytest.raises(ValueError, match=r"without its CPU module.*JAXOPS_CPU=ON"):
        cpu_lookup(104, implementation="native")


def test_a_module_that_could_not_be_built_warns_once_with_the_reason(
    cpu_lookup, monkeypatch, tmp_path
):
    (tmp_path / "_cpu.missing").write_text("there was no C++ compiler")
    monkeypatch.setattr(native, "_folders", lambda: [tmp_path])
    with pytest.warns(RuntimeWarning, match=r"on this CPU: .* because there was no C") as caught:
        assert cpu_lookup(105) == cpu_lookup(106) == [[1]]
    assert len(caught) == 1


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
        (lambda name: types.SimpleNamespace(targets={}), "older jaxops"),
    ],
)
def test_an_unusable_module_is_not_registered(monkeypatch, importer, problem):
    monkeypatch.setattr(native, "_import_compiled", importer)
    extension = native.load("CUDA")
    assert extension.module is None
    assert problem in extension.problem


# A handler that only answers XLA's question for its version: frame -> extension -> metadata.
REFUSED_HANDLER = """
import ctypes, sys, types, jax, jaxops
from jaxops._src.core import native
@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.POINTER(ctypes.c_int))))
def handler(frame):
    frame[1][3][6], frame[1][3][7] = 0, int(sys.argv[1])
targets = dict.fromkeys(native.SHARED_TARGETS, jax.ffi.pycapsule(handler))
native._import_compiled = lambda name: types.SimpleNamespace(targets=targets)
native.cpu = native.load("CPU")
print(jaxops.embedding_bag([[1.0], [3.0]], [[0, 1]]).item())
"""


@pytest.mark.parametrize("minor", [0, 99], ids=["too old", "too new"])
def test_a_handler_that_xla_refuses_does_not_stop_jax(minor):
    command, cpu = [sys.executable, "-c", REFUSED_HANDLER, str(minor)], {"JAX_PLATFORMS": "cpu"}
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | cpu)
    assert child.stdout == "2.0\n", child.stderr
    assert re.search(
        rf"jaxlib refuses the CPU module .*\(0\.{minor}\).*no-build-isolation", child.stderr
    )


@dataclasses.dataclass(frozen=True)
class Gpu:
    compute_capability: str
    local_hardware_id: int = 0


@dataclasses.dataclass(frozen=True)
class CudaModule:
    errors: tuple  # what the driver says of each GPU
    architectures, cuda_version = "90a", (13, 0)

    def device_error(self, number):
        return self.errors[number]

    def driver_version(self):
        return 12, 4


@pytest.mark.parametrize(
    ("gpus", "errors", "problem"),
    [
        ([Gpu("9.0")], ("",), "None"),
        ([Gpu("7.5")], ("no kernel image",), "compute capability 7.5, and the kernels need 8.0"),
        ([Gpu("9.0")], ("insufficient",), r"CUDA 13.0 .* driver for CUDA 12.4 \(insufficient\)"),
        ([Gpu("9.0"), Gpu("10.0", 1)], ("", "no kernel image"), "for 90a, .* capability 10.0"),
    ],
    ids=["fits", "T4", "old driver", "another GPU"],
)
def test_the_driver_is_asked_whether_the_module_runs(gpus, errors, problem, monkeypatch):
    monkeypatch.setattr(native, "cuda", native.Extension(CudaModule(errors)))
    monkeypatch.setattr(native, "default_platform", lambda: "cuda")
    monkeypatch.setattr(jax, "local_devices", lambda: gpus)
    assert re.search(problem, str(native.problem_on("cuda")))


@pytest.mark.usefixtures("cuda_module")
def test_the_module_gives_the_drivers_answer():
    assert native.cuda.module.device_error(4096).startswith("CUDA failed: ")
    if jax.default_backend() == "gpu":
        assert native.cuda.module.device_error(0) == ""
        assert native.cuda.module.driver_version()[0] >= native.cuda.module.cuda_version[0]


@pytest.mark.usefixtures("cuda_module")
def test_every_target_may_be_exported():
    assert set(native.cuda.module.targets) == set(native.TARGETS)


def test_the_report_covers_every_op():
    result = subprocess.run([sys.executable, "-m", "jaxops"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    implementation = "native" if jax.default_backend() == "gpu" or native.cpu.module else "xla"
    others = {"Bags", "Groups", "__version__", "debug_checks", "export_checks", "pack_bags"}
    others |= {"LSTMState", "RNNWeights", "convert", "init_rnn", "sparse"}
    others |= {"Report", "accelerate", "explain"}
    for name in set(jaxops.__all__) - others:
        is_scan = name == "scan_cell" and jax.default_backend() != "gpu"
        assert [name, "xla" if is_scan else implementation, "ok"] in lines
    assert f"jax {jax.__version__}" in result.stdout


def test_the_self_check_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(
        diagnostics, "_CHECKS", {"embedding": (lambda op, x: op(x, [0]), [2], [1, 0, 0])}
    )
    assert not diagnostics.report()
    assert "FAILED" in capsys.readouterr().out
