"""Times what a new cell costs before its first step: `python -m benchmarks.compiling`.

Each row runs in two new processes, with an empty cache and then with a full one. XLA's own
compilation is left out.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax

from benchmarks import cells


def _seconds(name: str) -> tuple[float, float]:
    """To trace and lower both passes, and what the first call takes more than the second."""

    def timed(function: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return jax.block_until_ready(function()), time.perf_counter() - start

    call = cells.ROWS[name][0]
    arguments = jax.block_until_ready(cells.draw(*call))
    step = jax.jit(cells.training_step(partial(cells.ours, call[0])))
    lowered, tracing = timed(partial(step.lower, *arguments))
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
        print(*pool.map(_line, cells.ROWS), sep="\n")


if __name__ == "__main__":
    main()
