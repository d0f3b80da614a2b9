"""scikit-build-core, with nvcc from PyPI where the CUDA module has no toolkit to use."""

import os
from typing import Any

import choose_cuda
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that need no change)


def _compiler_requirements(settings: dict[str, Any] | None) -> list[str]:
    options = {
        name: (settings or {}).get(f"cmake.define.{name}", os.environ.get(name, ""))
        for name in choose_cuda.OPTIONS
    }
    return choose_cuda.requirements(options)


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_wheel(config_settings)
    return usual + _compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:  # type: ignore[no-redef]
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _compiler_requirements(config_settings)
