"""Compiles CUDA programs with NVRTC, and keeps the results on disk."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from jaxops._src.core import native

_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}  # in NVIDIA's packages, by CUDA's major version
_OLDEST = (12, 4)
# XLA divides and takes roots so too.
_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--prec-div=false",
    "--prec-sqrt=false",
)
_PRELUDE = "cuda/nvrtc_prelude.cuh"
# What the prelude stands in for.
_EMPTY_HEADERS = (
    b"cmath cstdint cstring type_traits cuda/std/limits cuda_runtime.h cuda_fp16.h cuda_bf16.h"
)


def _candidates(newest: int) -> Iterator[str]:
    """Those of NVIDIA's packages, and then the system's."""
    package = importlib.util.find_spec("nvidia")
    majors = [major for major in _FOLDERS if major <= newest]
    for major in majors:
        for root in (package and package.submodule_search_locations) or ():
            folder = Path(root, _FOLDERS[major], "lib")
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))  # Not every NVRTC looks for it there.
            yield str(folder / f"libnvrtc.so.{major}")
    yield from (f"libnvrtc.so.{major}" for major in majors)


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _strings(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*strings)


def _cache_folder() -> Path:
    if folder := os.environ.get("JAXOPS_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxops")


def _read(key: str) -> bytes | None:
    """A file is the digest of the key and the image, and then the image."""
    with contextlib.suppress(OSError, RuntimeError):  # There may be no home.
        stored = (_cache_folder() / key).read_bytes()
        if hashlib.sha256(key.encode() + stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write(key: str, image: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (folder := _cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            Path(temporary, key).write_bytes(hashlib.sha256(key.encode() + image).digest() + image)
            Path(temporary, key).replace(folder / key)


class Compiler:
    """`driver` gives the major version of CUDA that the driver has, or 0 if there is none."""

    def __init__(self, headers: Path, driver: Callable[[], int]) -> None:
        self._headers, self._driver = headers, lambda: driver() or max(_FOLDERS)
        self._images, self._lock = dict[tuple[str, int], bytes](), threading.Lock()

    @functools.cached_property
    def _found(self) -> ctypes.CDLL | None:
        for name in _candidates(self._driver()):
            with contextlib.suppress(OSError):
                if _version(library := ctypes.CDLL(name)) >= _OLDEST:
                    return library
        return None

    @property
    def _library(self) -> ctypes.CDLL:
        assert self._found is not None, "`problem` comes first"
        return self._found

    @functools.cached_property
    def _context(self) -> bytes:
        """All but the program and the GPU that an image follows from."""
        files = sorted(path for path in self._headers.rglob("*") if path.is_file())
        return repr((_version(self._library), _OPTIONS, [f.read_bytes() for f in files])).encode()

    def problem(self) -> str | None:
        if not (self._headers / _PRELUDE).is_file():
            return f"jaxops' headers are missing from {self._headers}. Reinstall it"
        if self._found is None:
            package = "nvidia-cuda-nvrtc" + "-cu12" * (self._driver() < 13)
            return (
                f"cells and loops need NVRTC 12.4 or later. To get it, run `pip install {package}`"
            )
        return None

    def __call__(self, program: str, capability: int) -> bytes:
        """A cubin, or PTX for a GPU that this NVRTC does not know. `capability` is such as 90."""
        if problem := self.problem():
            raise RuntimeError(problem)
        with self._lock:  # Each GPU asks from its own thread.
            if (program, capability) not in self._images:
                key = hashlib.sha256(self._context + f"{capability}{program}".encode()).hexdigest()
                if (image := _read(key)) is None:
                    _write(key, image := self._compile(program, capability))
                self._images[program, capability] = image
            return self._images[program, capability]

    def _capabilities(self) -> list[int]:
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int()))
        self._library.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
        return [*known]

    def _compile(self, program: str, capability: int) -> bytes:
        library, handle, names = self._library, ctypes.c_void_p(), _EMPTY_HEADERS.split()

        def fetch(what: str) -> bytes:
            getattr(library, f"nvrtcGet{what}Size")(handle, ctypes.byref(size := ctypes.c_size_t()))
            getattr(library, f"nvrtcGet{what}")(
                handle, text := ctypes.create_string_buffer(size.value)
            )
            return text.raw

        nearest = max(known for known in self._capabilities() if known <= capability)
        target = f"sm_{nearest}" if nearest == capability else f"compute_{nearest}"
        options = [*_OPTIONS, f"-arch={target}", f"-I{self._headers}", f"--pre-include={_PRELUDE}"]
        headers = len(names), _strings([b""] * len(names)), _strings(names)
        library.nvrtcCreateProgram(ctypes.byref(handle), program.encode(), b"kernel.cu", *headers)
        try:
            if library.nvrtcCompileProgram(
                handle, len(options), _strings([*map(os.fsencode, options)])
            ):
                log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
                raise RuntimeError(f"NVRTC could not compile the kernel:\n{log}")
            return fetch("CUBIN" if nearest == capability else "PTX")
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(handle))


def _compiler_for(module: ModuleType) -> Compiler:
    """The CUDA module's handlers call it when they first meet a program."""
    headers = Path(str(module.__file__)).with_name("include")
    compiler = Compiler(headers, lambda: module.driver_version()[0])
    module.set_compiler(compiler)
    return compiler


if native.cuda.module is not None:
    native.cuda.compiler = _compiler_for(native.cuda.module)
