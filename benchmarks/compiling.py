"""Times what a new cell or loop costs before its first step: `python -m benchmarks.compiling`.

Each row runs in two new processes, with an empty cache and then with a full one. XLA's own
compilation is left out.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax

import jaxops
from benchmarks import cells, loops


def _training_step(name: str) -> tuple[Callable[..., object], Sequence[object]]:
    if name in loops.ROWS:
        loss, arguments = loops.ROWS[name].program(jax.lax.scan, *loops.ROWS[name].sizes)
        return jax.value_and_grad(jaxops.accelerate(loss)), arguments
    call = cells.ROWS[name][0]
    return cells.training_step(partial(cells.ours, call[0])), cells.draw(*call)


def _seconds(name: str) -> tuple[float, float]:
    """To trace and lower both passes, and what the first call takes more than the second."""

    def timed(function: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return jax.block_until_ready(function()), time.perf_counter() - start

    step, arguments = _training_step(name)
    lowered, tracing = timed(partial(jax.jit(step).lower, *jax.block_until_ready(arguments)))
    run = partial(lowered.compile(), *arguments)
    return tracing, timed(run)[1] - timed(run)[1]


def _line(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.compiling", name]
        own = os.environ | {"JAXOPS_CACHE_DIR": folder, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        own["CUDA_CACHE_PATH"] = folder  # NVRTC may keep a cache of its own there
        new, cached = (subprocess.check_output(command, env=own).split() for _ in range(2))
    return f"| {name} | {' | '.join(f'{float(time):.2f}' for time in (*new, cached[1]))} |"


def main() -> None:
    if sys.argv[1:]:
        print(*_seconds(sys.argv[1]))
        return
    print("| Row | Tracing | Kernels, new | Kernels, from the cache |\n|---|---|---|---|")
    with ThreadPoolExecutor() as pool:
        print(*pool.map(_line, [*cells.ROWS, *loops.ROWS]), sep="\n")


if __name__ == "__main__":
    main()
