"""Runs loop kernels on the host, through `host.h`, where there is no GPU."""

import ctypes
import functools
import mmap
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np

from jaxops._src.primitives.loop import ffi, rules

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++20", "-w", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
_one_at_a_time = threading.Lock()
_libc = ctypes.CDLL(None)


@functools.cache
def _folder():
    """With the headers compiled once, which takes most of a small kernel's time."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "all.h")
    header.write_text(f'#include "{HERE}/host.h"\n#include "loop/cuda/functions.cuh"\n')
    subprocess.run([*COMPILE, f"-I{HERE.parents[1]}/src", header], check=True)
    return folder


@functools.cache
def _library(source, array_count):
    folder = Path(_folder().name)
    pointers = ", ".join(f"AnyPointer{{{place}}}" for place in range(array_count))
    body = source.partition("\n")[2]
    text = f"{body}\nstatic void CallKernel() {{ jaxops::loop::jaxops_main({pointers}); }}"
    library = folder / f"{_library.cache_info().misses}.so"
    command = [*COMPILE, "-include", folder / "all.h", "-shared", "-o", library, "-xc++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(library)


def _guarded(array, *, at_end):
    """A copy next to a page that faults on any access."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    memory[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    return memory[start : start + array.nbytes]


def _launch(call, arguments):
    results = call.results
    library = _library(call.source, len(arguments) + len(results))

    def run(given, is_backward):
        poisoned = [np.full(one.size * one.dtype.itemsize, 0xFF, np.uint8) for one in results]
        arrays = [_guarded(np.asarray(one), at_end=is_backward) for one in (*given, *poisoned)]
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        library.Run(pointers, ctypes.c_long(call.blocks), call.threads, is_backward)
        return [array.copy() for array in arrays[len(given) :]]

    def in_both_orders(*given):
        with _one_at_a_time:  # Each device has a thread, and `host.h` has globals.
            first, second = run(given, False), run(given, True)
        assert all(map(np.array_equal, first, second)), "the order of the threads matters"
        return first

    # As bytes, since a callback's thread may not have x64.
    flat = [jax.ShapeDtypeStruct((one.size * one.dtype.itemsize,), np.uint8) for one in results]
    found = jax.pure_callback(in_both_orders, flat, *map(_as_bytes, arguments))
    return list(map(_from_bytes, found, results))


def _as_bytes(array):
    if jax.numpy.iscomplexobj(array):
        array = jax.numpy.stack([array.real, array.imag], -1)
    return array.astype(np.uint8) if array.dtype == bool else array.ravel().view(np.uint8)


def _from_bytes(array, like):
    if like.dtype.kind == "c":
        parts = array.view(np.finfo(like.dtype).dtype).reshape(*like.shape, 2)
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return (array != 0 if like.dtype == bool else array.view(like.dtype)).reshape(like.shape)


def _as_on_gpu(self, platform, operands, loop):
    return loop.refusal and str(loop.refusal)


def install(monkeypatch):
    """Gives the list to which each plan is added as it is lowered, on a GPU too."""
    plans = []
    run_plan = ffi.run_plan

    def recorded(plan, operands):
        plans.append(plan)
        return run_plan(plan, operands)

    monkeypatch.setattr(ffi, "run_plan", recorded)
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(ffi, "launch", _launch)
        monkeypatch.setattr(rules._WholeLoop, "why_none_on", _as_on_gpu)
    return plans
