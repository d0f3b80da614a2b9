"""scikit-build-core, with nvcc from PyPI when JAXOPS_CUDA=ON has no toolkit to use."""

import os
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that need no change)

# The five must come from one CUDA release.
_PYPI_NVCC = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]


def _option(name: str, settings: dict[str, Any]) -> str:
    return settings.get(f"cmake.define.{name}", os.environ.get(name, "AUTO")).upper()


def _compiler_requirements(settings: dict[str, Any] | None) -> list[str]:
    settings = settings or {}
    cuda = _option("JAXOPS_CUDA", settings)
    if _option("JAXOPS_NVCC", settings) == "PYPI":
        return [] if cuda == "OFF" else _PYPI_NVCC
    has_toolkit = (
        settings.get("cmake.define.CMAKE_CUDA_COMPILER")
        or os.environ.get("CUDACXX")
        or shutil.which("nvcc")
        or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return _PYPI_NVCC if cuda == "ON" and not has_toolkit else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_wheel(config_settings)
    return usual + _compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _compiler_requirements(config_settings)
