"""Loads the compiled modules, registers their handlers, and says when they cannot be used."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Literal

import jax
import numpy as np

from jaxops._src.core.dtypes import NATIVE_DTYPES

Implementation = Literal["native", "xla"] | None

TARGETS = (
    "jaxops_rows_map",
    "jaxops_rows_dot",
    "jaxops_rows_duplicates",
    "jaxops_rows_offsets",
    "jaxops_rows_step",
    "jaxops_recurrence_forward",
    "jaxops_recurrence_backward",
    "jaxops_broadcast_gradients",
)
SIMD_LEVELS = ("portable", "AVX2", "AVX-512")  # as in src/cpu/level.h


def _rebuild(kind: str) -> str:
    return (
        f"To build it, run `JAXOPS_{kind}=ON pip install --force-reinstall --no-deps .` in the "
        "jaxops source folder"
    )


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs to accept the native kernels."""
    return tuple(jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS)


@dataclasses.dataclass(frozen=True)
class Extension:
    """A compiled module whose handlers are registered, or the reason why there is none."""

    module: ModuleType | None = None
    problem: str | None = None


def _import_compiled(name: str) -> ModuleType | None:
    """Also looks in the installed package, which a checkout in the current folder shadows."""
    folders = [str(Path(__file__).parents[1])]
    folders += [
        str(installed.locate_file("jaxops"))
        for installed in importlib.metadata.distributions(name="jaxops")
    ]
    spec = importlib.machinery.PathFinder.find_spec(f"jaxops.{name}", folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def load(kind: Literal["CPU", "CUDA"]) -> Extension:
    def failed(problem: str) -> Extension:
        return Extension(problem=f"{problem}. {_rebuild(kind)}")

    try:
        module = _import_compiled(f"_{kind.lower()}")
        if module is None:
            return failed(f"jaxops was installed without its {kind} module")
        # Registering a handler that is newer than jaxlib would stop JAX from starting at all.
        is_too_new = module.ffi_version > _jaxlib_ffi_version()
    except (ImportError, OSError) as error:
        return failed(f"the {kind} module failed to load ({error})")
    if is_too_new:
        return failed(f"the {kind} module was built for a newer jaxlib")
    if not set(TARGETS) <= set(module.targets):
        return failed(f"the {kind} module is from an older jaxops")
    for name, handler in module.targets.items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu" if kind == "CPU" else kind)
    return Extension(module)


# Loaded on import, so that a deserialized export finds its handlers.
cpu, cuda = load("CPU"), load("CUDA")


@contextlib.contextmanager
def forced_on_cpu(level: int = len(SIMD_LEVELS), threads: int = 0) -> Iterator[None]:
    """For tests: limits the SIMD level, and sets the threads, of all calls that run meanwhile."""
    assert cpu.module is not None, cpu.problem
    cpu.module.force(level, threads)
    try:
        yield
    finally:
        cpu.module.force(len(SIMD_LEVELS), 0)


def runs_on(architectures: str, compute_capability: str) -> bool:
    """Whether code built for CMake's `architectures`, such as "80-real 90", runs on a GPU."""
    capability = int(compute_capability.replace(".", ""))
    built = re.findall(r"(\d+)[af]?(-real)?", architectures)
    # Machine code serves later minor versions; PTX serves every later GPU.
    return not built or any(
        int(number) <= capability and (not only_real or int(number) // 10 == capability // 10)
        for number, only_real in built
    )


def _cuda_problem() -> str | None:
    """Why this installation cannot use the GPU at hand, and how to mend that."""
    if cuda.module is None:
        return cuda.problem
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    if capability is None or runs_on(cuda.module.architectures, capability):
        return None
    return (
        f"the CUDA module was built for {cuda.module.architectures}, and this GPU has compute "
        f"capability {capability}. {_rebuild('CUDA')}, with CMAKE_CUDA_ARCHITECTURES=native"
    )


def problem_on(platform: str) -> str | None:
    """Why this installation has no kernels that run on "cpu" or "cuda"."""
    return cpu.problem if platform == "cpu" else _cuda_problem()


def default_platform() -> str:
    return "cuda" if jax.default_backend() == "gpu" else jax.default_backend()


def why_no_kernel(platform: str, dtype: np.dtype | None) -> str | None:
    """Why jaxops has no kernel for such a call, however it was installed."""
    if dtype is not None and dtype not in NATIVE_DTYPES:
        return f"there are no native kernels for {dtype}"
    if platform not in ("cpu", "cuda"):
        return f"there are no native kernels for the {platform} platform"
    return None


@functools.cache
def warn_of_fallback(problem: str) -> None:
    message = f"jaxops is using its slower XLA forms on this GPU: {problem}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
