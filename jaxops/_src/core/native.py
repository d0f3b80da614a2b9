"""Loads the compiled modules, registers their handlers, and says when they cannot be used."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import jax
import jaxlib.xla_client
import numpy as np

from jaxops._src.core.dtypes import NATIVE_DTYPES

Implementation = Literal["native", "xla"] | None

SHARED_TARGETS = (
    "jaxops_rows_map",
    "jaxops_rows_dot",
    "jaxops_rows_sort",
    "jaxops_rows_starts",
    "jaxops_rows_duplicates",
    "jaxops_rows_offsets",
    "jaxops_rows_step",
    "jaxops_attention_forward",
    "jaxops_attention_backward",
    "jaxops_ties_extremum",
    "jaxops_ties_sum",
    "jaxops_recurrence_forward",
    "jaxops_recurrence_backward",
    "jaxops_scan_forward",
    "jaxops_scan_backward",
    "jaxops_broadcast_gradients",
)
_CUDA_TARGETS = (
    "jaxops_cell_forward",
    "jaxops_cell_backward",
    "jaxops_loop_kernel",
    "jaxops_rows_atomic_sum",
)
TARGETS = (*SHARED_TARGETS, *_CUDA_TARGETS)
SIMD_LEVELS = ("portable", "AVX2", "AVX-512")  # as in src/cpu/level.h
_LEAST_CAPABILITY = 8.0
_trials = itertools.count()


def _rebuild(kind: str, options: str = "") -> str:
    return (
        f"To build it here, run `JAXOPS_{kind}=ON pip install --force-reinstall --no-deps "
        f"{options}.` in the jaxops source folder"
    )


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs to accept the native kernels."""
    return tuple(jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS)


class Compiler(Protocol):
    def problem(self) -> str | None:
        """Why it cannot compile, and how to mend that."""

    def __call__(self, program: str, capability: int) -> bytes: ...


@dataclasses.dataclass
class Extension:
    """A compiled module whose handlers are registered, or the reason why there is none."""

    module: ModuleType | None = None
    problem: str | None = None
    is_left_out: bool = False  # on purpose, or because nothing was built
    compiler: Compiler | None = None  # of users' cells and loops, which codegen/nvrtc.py sets


def _folders() -> list[Path]:
    """Also the installed package's, which a checkout in the current folder shadows."""
    installed = importlib.metadata.distributions(name="jaxops")
    return [Path(__file__).parents[2], *(Path(str(one.locate_file("jaxops"))) for one in installed)]


def _import_compiled(name: str) -> ModuleType | None:
    spec = importlib.machinery.PathFinder.find_spec(f"jaxops.{name}", [*map(str, _folders())])
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _missing(kind: str) -> Extension:
    problem = f"jaxops was installed without its {kind} module"
    for folder in _folders():
        if (note := folder / f"_{kind.lower()}.missing").exists():  # see cmake/ChooseModules.cmake
            reason = note.read_text(encoding="utf-8")
            return Extension(
                problem=f"{problem}, because {reason}. Once that is mended, reinstall it"
            )
    return Extension(problem=f"{problem}. {_rebuild(kind)}", is_left_out=True)


def _try_registering(handler: Any) -> None:
    """XLA takes handlers from headers that are no newer than its own, and promises it for a year.

    `jax.ffi` would hold this one back until JAX starts, and a refusal would then stop JAX itself.
    """
    name = f"jaxops_trial_{next(_trials)}"
    jaxlib.xla_client._xla.register_custom_call_target(name, handler, "cpu", 1)


def load(kind: Literal["CPU", "CUDA"]) -> Extension:
    try:
        module = _import_compiled(f"_{kind.lower()}")
    except (ImportError, OSError) as error:
        return Extension(problem=f"the {kind} module failed to load ({error}). {_rebuild(kind)}")
    if module is None:
        return _missing(kind)
    if not set(TARGETS if kind == "CUDA" else SHARED_TARGETS) <= set(module.targets):
        return Extension(problem=f"the {kind} module is from an older jaxops. {_rebuild(kind)}")
    try:
        _try_registering(module.targets[TARGETS[0]])
    except Exception as error:  # Whatever a later jaxlib does, JAX must still start.
        remedy = _rebuild(kind, "--no-build-isolation ")
        return Extension(problem=f"this jaxlib refuses the {kind} module ({error}). {remedy}")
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


@functools.cache
def _device_problem(module: Any, device: Any) -> str | None:
    capability = device.compute_capability
    if float(capability) < _LEAST_CAPABILITY:
        return f"the GPU has compute capability {capability}, and the kernels need 8.0"
    if module is None or not (error := module.device_error(device.local_hardware_id)):
        return None
    built, driver = (".".join(map(str, v)) for v in (module.cuda_version, module.driver_version()))
    return (
        f"the CUDA module was built with CUDA {built} for {module.architectures}, and does not run "
        f"on compute capability {capability} under a driver for CUDA {driver} ({error}). To build "
        "one that does, run `pip install --force-reinstall --no-deps .` in the jaxops source folder"
    )


def _gpus() -> list[Any]:
    return jax.local_devices() if default_platform() == "cuda" else []


@functools.cache
def most_cluster_blocks() -> int:
    """On every GPU at hand. Without one, an H100's."""
    ask = cuda.module.most_cluster_blocks if cuda.module else lambda _: 0
    return min((ask(gpu.local_hardware_id) for gpu in _gpus()), default=16)


def fewest_multiprocessors() -> int:
    """Of the GPUs at hand. Without one, an H100's."""
    return min((gpu.core_count for gpu in _gpus()), default=132)


def _cuda_problem() -> str | None:
    """Why this installation cannot use the GPUs at hand, and how to mend that."""
    problems = (_device_problem(cuda.module, gpu) for gpu in _gpus())
    return next(filter(None, problems), cuda.problem)


def problem_on(platform: str, *, compiles: bool = False) -> str | None:
    """Why this installation has no kernels that run on "cpu" or "cuda"."""
    if platform == "cpu":
        return cpu.problem
    return _cuda_problem() or (cuda.compiler.problem() if compiles and cuda.compiler else None)


def default_platform() -> str:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if (backend := getattr(chosen, "platform", chosen) or jax.default_backend()) != "gpu":
        return backend
    return "cuda" if "cuda" in jax.local_devices()[0].client.platform_version.lower() else "rocm"


def why_no_kernel(platform: str, dtype: np.dtype | None) -> str | None:
    """Why jaxops has no kernel for such a call, however it was installed."""
    if dtype is not None and dtype not in NATIVE_DTYPES:
        return f"there are no native kernels for {dtype}"
    if platform not in ("cpu", "cuda"):
        return f"there are no native kernels for the {platform} platform"
    return None


@functools.cache
def warn_of_fallback(platform: str, problem: str) -> None:
    if platform == "cuda" or not cpu.is_left_out:
        device = "GPU" if platform == "cuda" else "CPU"
        message = f"jaxops is using its slower XLA forms on this {device}: {problem}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
