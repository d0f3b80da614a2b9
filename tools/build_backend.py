"""scikit-build-core, with nvcc from PyPI when JAXOPS_CUDA=ON finds no toolkit."""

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


def _compiler_requirements(settings: dict[str, Any] | None) -> list[str]:
    settings = settings or {}
    option = settings.get("cmake.define.JAXOPS_CUDA", os.environ.get("JAXOPS_CUDA", "AUTO"))
    has_toolkit = (
        settings.get("cmake.define.CMAKE_CUDA_COMPILER")
        or os.environ.get("CUDACXX")
        or shutil.which("nvcc")
        or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return _PYPI_NVCC if option.upper() == "ON" and not has_toolkit else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_wheel(config_settings)
    return usual + _compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _compiler_requirements(config_settings)
