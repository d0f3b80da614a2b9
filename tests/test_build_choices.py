"""Which compiler, architectures and JAX plugin a machine gets. Its tools are shell scripts here."""

import functools
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools import choose_cuda

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parents[1]


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        monkeypatch.setenv("PATH", str(folder / "bin"))
        for name in ("CUDACXX", "CUDA_HOME", "CUDAHOSTCXX"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(choose_cuda, "TOOLKITS", f"{folder}/cuda*/nvcc")
        monkeypatch.setattr(choose_cuda, "_pypi_nvcc", lambda: self.nvcc("13.0", "pypi"))
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", self.glibc))
        self.glibc = "2.39"
        self.tool("bin/g++", "echo 13")

    def tool(self, name, script):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def gpus(self, capabilities, driver):
        lines = (f"echo '{own}, {driver}.54.15'" for own in capabilities.split())
        self.tool("bin/nvidia-smi", "\n".join(lines))

    def nvcc(self, release, place="bin", error=None):
        known = "80 86 89 90" + " 100 120" * (float(release) >= 12.8)
        return self.tool(
            f"{place}/nvcc",
            f"""case $1 in
            --version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;
            --list-gpu-arch) printf 'compute_%s\\n' {known} ;;
            *) {f"echo '{error}' >&2; exit 2" if error else ":"} ;;
            esac""",
        )

    def choice(self, **options):
        """Where nvcc is from and the architectures, or else the problem."""
        choice = choose_cuda.choose(options)
        place = Path(choice["nvcc"]).parent.name
        assert bool(choose_cuda.requirements(options)) == (place == "pypi")
        return choice["problem"] or (place, choice["architectures"])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("gpus", "driver", "nvcc", "expected", "extra"),
    [
        ("9.0 9.0", 580, "13.0", ("bin", "90-real"), "cuda13"),
        ("9.0", 580, "12.4", ("bin", "90-real"), "cuda13"),
        ("8.0", 590, None, ("pypi", "80-real"), "cuda13"),
        ("8.6 7.5 8.9", 580, "13.0", ("bin", "86-real;89-real"), "cuda13"),
        ("8.9", 580, "12.0", ("pypi", "89-real"), "cuda13"),  # Ubuntu 24.04's
        ("10.0", 580, "12.4", ("bin", "90"), "cuda13"),
        ("8.0", 535, "12.3", ("bin", "80-real"), "cuda12"),
        ("7.5", 580, "13.0", "compute capability 7.5, and the kernels need 8.0", "cuda13"),
        ("7.0", 580, "12.8", "compute capability 7.0", "cuda12"),
        ("8.0", 550, "13.0", "from 12.3 to 12.9, but .* 13.0, which is too new", "cuda12"),
        ("8.0", 550, "12.2", "12.2, and the kernels need 12.3", "cuda12"),
        ("8.0", 550, None, "no nvcc was found", "cuda12"),
        ("8.0", 470, "12.4", "the driver is 470", ""),
        ("", 580, "13.0", "no GPU", ""),
    ],
)
def test_the_default(machine, gpus, driver, nvcc, expected, extra):
    machine.gpus(gpus, driver)
    if nvcc:
        machine.nvcc(nvcc)
    if isinstance(expected, str):
        assert re.search(expected, machine.choice())
    else:
        assert machine.choice() == expected
    assert choose_cuda.jax_extra() == extra


def test_an_older_toolkit_is_found_for_an_older_driver(machine):
    machine.gpus("9.0", 570)
    for release in ("13.0", "12.1", "12.8"):
        machine.nvcc(release, f"cuda-{release}")
    assert machine.choice() == ("cuda-12.8", "90-real")
    assert machine.choice(JAXOPS_CUDA="ON") == ("cuda-12.8", "80-real;90")


def test_a_toolkit_that_does_not_suit_the_host_is_passed_over(machine):
    machine.gpus("9.0", 580)
    machine.nvcc("13.0", error="error: exception specification is incompatible")
    assert machine.choice() == ("pypi", "90-real")
    machine.gpus("9.0", 570)
    machine.nvcc("12.8", error="error: unsupported GNU version")
    assert "unsupported GNU version" in machine.choice()


@pytest.mark.parametrize(
    ("glibc", "gcc", "release"),
    [("2.41", "15.2.0", "13.0"), ("2.42", "15", "13.4"), ("2.39", "16", "13.4")],
)
def test_pypis_nvcc_suits_the_host(machine, glibc, gcc, release):
    machine.glibc = glibc
    machine.tool("bin/g++", f"echo {gcc}")
    (requirement,) = choose_cuda.requirements({"JAXOPS_CUDA": "ON"})
    assert requirement.endswith(f"=={release}.*")


def test_options(machine):
    machine.nvcc("13.0")
    assert machine.choice(JAXOPS_CUDA="OFF") == ("", "")
    assert machine.choice(JAXOPS_CUDA="on") == ("bin", "80-real;90")
    assert machine.choice(JAXOPS_CUDA="ON", JAXOPS_NVCC="PYPI") == ("pypi", "80-real;90")
    insisting = functools.partial(machine.choice, JAXOPS_CUDA="ON")
    assert "need 12.3" in insisting(CMAKE_CUDA_COMPILER=machine.nvcc("12.0", "old"))
    assert insisting(CMAKE_CUDA_ARCHITECTURES="90a") == ("bin", "90a")
    assert "from 80 on" in insisting(CMAKE_CUDA_ARCHITECTURES="75;80")
    for gpu, architectures in [("8.9", "89-real"), ("7.5", "80-real;90")]:
        machine.gpus(gpu, 580)
        assert insisting(CMAKE_CUDA_ARCHITECTURES="native") == ("bin", architectures)
    with pytest.raises(SystemExit, match="JAXOPS_CUDA must be AUTO, ON or OFF, got 'YES'"):
        machine.choice(JAXOPS_CUDA="yes")


def test_cmake_leaves_the_reason_in_place_of_the_module(tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '7.5, 550.54.15'\n")
    smi.chmod(0o755)
    cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR, "cmake")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    options = ["-DJAXOPS_CPU=OFF", f"-DPython_EXECUTABLE={sys.executable}"]
    for command in (
        ["-S", ROOT, "-B", "build", *options],
        ["--install", "build", "--prefix", "out"],
    ):
        subprocess.run([cmake, *command], cwd=tmp_path, env=environment, check=True)
    assert "capability 7.5" in (tmp_path / "out/jaxops/_cuda.missing").read_text()


@pytest.mark.parametrize(
    ("python", "jaxlib"),
    [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1"), ("3.16", "")],
)
def test_each_python_builds_against_a_jaxlib_that_it_has(python, jaxlib):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    own = [need for need in map(Requirement, needs) if need.name == "jaxlib"]
    assert [str(n.specifier) for n in own if n.marker.evaluate({"python_version": python})] == [
        jaxlib
    ]
