"""Decides whether to build the CUDA module on this machine, with which nvcc, and for which GPUs.

The build backend asks what to fetch from PyPI. As a script it answers CMake, which passes its
options as NAME=VALUE, or with `--extra` it tells scripts/install which JAX plugin suits.
"""

import dataclasses
import glob
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

OPTIONS = ("JAXOPS_CUDA", "JAXOPS_NVCC", "CMAKE_CUDA_COMPILER", "CMAKE_CUDA_ARCHITECTURES")
TOOLKITS = "/usr/local/cuda*/bin/nvcc"
_LEAST_CAPABILITY = 80  # for bfloat16 and TF32 products
_LEAST_NVCC = (12, 3)  # for 128-bit atomic loads
_LEAST_DRIVERS = {13: 580, 12: 525}  # of each CUDA release
_PORTABLE = "80-real;90"  # 90 brings PTX too, for later GPUs
# It fails where the host's compiler or C library does not suit nvcc.
_TRIAL = "#include <bit>\n#include <cmath>\n#include <cub/version.cuh>\n__global__ void f() {}\n"


class Unsuitable(Exception):
    """Why the module cannot be built, or would be of no use."""


def _output(*command: str) -> str:
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unsuitable(f"{command[0]} cannot be run ({error.strerror})") from None
    if run.returncode != 0:
        lines = (run.stderr + run.stdout).splitlines() or ["no message"]
        first = next((line for line in lines if "error" in line.lower()), lines[0])
        raise Unsuitable(f"{command[0]} fails here ({first.strip()})")
    return run.stdout


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


@dataclasses.dataclass(frozen=True)
class Gpus:
    capabilities: list[int]
    driver: int

    @classmethod
    def find(cls) -> "Gpus | None":
        query = "--query-gpu=compute_cap,driver_version"
        try:
            listed = _output("nvidia-smi", query, "--format=csv,noheader")
        except Unsuitable:
            return None
        rows = re.findall(r"(\d+)\.(\d), (\d+)", listed)
        return cls(sorted({int(a + b) for a, b, _ in rows}), int(rows[0][2])) if rows else None

    @property
    def newest_cuda(self) -> int:
        return max(
            (cuda for cuda, least in _LEAST_DRIVERS.items() if self.driver >= least), default=0
        )

    @property
    def served(self) -> list[int]:
        return [own for own in self.capabilities if own >= _LEAST_CAPABILITY]


def jax_extra() -> str:
    """For JAX's own plugin, which also serves GPUs that we do not. CUDA 13 starts at 7.5."""
    gpus = Gpus.find()
    if gpus is None or not gpus.newest_cuda:
        return ""
    return "cuda13" if gpus.newest_cuda == 13 and gpus.capabilities[0] >= 75 else "cuda12"


def _host_compiler() -> str:
    return os.environ.get("CUDAHOSTCXX") or "g++"


def pypi_requirement() -> str:
    """The oldest nvcc that suits the host, since a driver reads no PTX newer than itself."""
    try:
        gcc = _version(_output(_host_compiler(), "-dumpversion"))
    except Unsuitable:
        gcc = ()
    is_new = gcc >= (16,) or _version(platform.libc_ver()[1]) >= (2, 42)
    return f"cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]=={'13.4' if is_new else '13.0'}.*"


def _pypi_nvcc() -> str:
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        if (nvcc := Path(folder, "cu13/bin/nvcc")).exists():
            return str(nvcc)
    raise Unsuitable("PyPI's nvcc is not installed, as it would be in a build with isolation")


def _check(nvcc: str, newest_cuda: int) -> None:
    release = _version(_output(nvcc, "--version").partition("release")[2])
    name = f"{nvcc} is of CUDA {'.'.join(map(str, release))}"
    if release < _LEAST_NVCC:
        raise Unsuitable(f"{name}, and the kernels need 12.3")
    if release[0] > newest_cuda:
        raise Unsuitable(f"{name}, which is too new for the driver")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cu")).write_text(_TRIAL)
        flags = ["-ccbin", _host_compiler(), "-std=c++20", "-arch=sm_80", "-c"]
        _output(nvcc, *flags, str(source), "-o", f"{source}.o")


@dataclasses.dataclass(frozen=True)
class Request:
    """The build options, and the GPUs of the machine."""

    mode: str
    only_pypi: bool
    compiler: str
    architectures: str
    gpus: Gpus | None

    @classmethod
    def of(cls, options: Mapping[str, str]) -> "Request":
        mode, source, compiler, architectures = (options.get(name, "") for name in OPTIONS)
        mode, source = mode.upper() or "AUTO", source.upper() or "AUTO"
        if mode not in ("AUTO", "ON", "OFF"):
            sys.exit(f"JAXOPS_CUDA must be AUTO, ON or OFF, got {mode!r}")
        if source not in ("AUTO", "PYPI"):
            sys.exit(f"JAXOPS_NVCC must be AUTO or PYPI, got {source!r}")
        compiler = "" if source == "PYPI" else compiler or os.environ.get("CUDACXX", "")
        return cls(mode, source == "PYPI", compiler, architectures, Gpus.find())

    def check_gpus(self) -> None:
        if self.mode == "ON":
            return
        if self.gpus is None:
            raise Unsuitable("nvidia-smi showed no GPU")
        if not self.gpus.served:
            best = self.gpus.capabilities[-1] / 10
            raise Unsuitable(f"the GPU has compute capability {best}, and the kernels need 8.0")
        if not self.gpus.newest_cuda:
            raise Unsuitable(f"the driver is {self.gpus.driver}, and CUDA 12 needs 525")

    def toolkit(self) -> str | None:
        """The nvcc of a toolkit, or None for PyPI's."""
        if self.only_pypi:
            return None
        newest, problems = self.gpus.newest_cuda if self.gpus else sys.maxsize, []
        homes = [f"{home}/bin/nvcc" for home in [os.environ.get("CUDA_HOME")] if home]
        found = [shutil.which("nvcc"), *homes, *sorted(glob.glob(TOOLKITS), reverse=True)]
        if self.compiler and self.mode == "ON":  # It is for whichever machine the user has in mind.
            _check(self.compiler, sys.maxsize)
            return self.compiler
        for nvcc in dict.fromkeys(filter(None, [self.compiler, *found])):
            try:
                _check(nvcc, newest)
                return nvcc
            except Unsuitable as problem:
                problems.append(str(problem))
        if newest < 13 and self.mode == "AUTO":  # PyPI has no nvcc for CUDA 12.
            need = "the driver needs a CUDA toolkit from 12.3 to 12.9"
            raise Unsuitable(f"{need}, but {', and '.join(problems) or 'no nvcc was found'}")
        return None

    def architectures_for(self, nvcc: str) -> str:
        if self.architectures not in ("", "native"):
            numbers = map(int, re.findall(r"\d+", self.architectures))
            if "all" in self.architectures or min(numbers, default=0) < _LEAST_CAPABILITY:
                raise Unsuitable(
                    f"the kernels need architectures from 80 on, got {self.architectures}"
                )
            return self.architectures
        if (self.mode == "ON" and not self.architectures) or not (self.gpus and self.gpus.served):
            return _PORTABLE
        known = [*map(int, re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch")))]
        # A GPU that is newer than nvcc gets PTX.
        best = [max(number for number in known if number <= own) for own in self.gpus.served]
        pairs = zip(best, self.gpus.served, strict=True)
        return ";".join(dict.fromkeys(f"{n}-real" if n == own else str(n) for n, own in pairs))


def requirements(options: Mapping[str, str]) -> list[str]:
    request = Request.of(options)
    if request.mode == "OFF":
        return []
    try:
        request.check_gpus()
        return [] if request.toolkit() else [pypi_requirement()]
    except Unsuitable:
        return []  # `choose` gives the reason.


def choose(options: Mapping[str, str]) -> dict[str, str]:
    """The compiler and the architectures, or else a problem. OFF has neither."""
    request, choice = Request.of(options), dict.fromkeys(("nvcc", "architectures", "problem"), "")
    if request.mode == "OFF":
        return choice
    try:
        request.check_gpus()
        if (nvcc := request.toolkit()) is None:
            _check(nvcc := _pypi_nvcc(), sys.maxsize)
        return choice | {"nvcc": nvcc, "architectures": request.architectures_for(nvcc)}
    except Unsuitable as problem:
        return choice | {"problem": str(problem)}


if __name__ == "__main__":
    if sys.argv[1:] == ["--extra"]:
        print(jax_extra())
    else:
        print(json.dumps(choose(dict(argument.split("=", 1) for argument in sys.argv[1:]))))
