"""Checks and times one row's contenders on the GPU. Times are in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workload import Call, Function

ROUNDS = 5
# Below this, dispatch on the host hides the GPU's time, so kernel durations are summed instead.
HOST_BOUND = 150


def wall_time(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median over rounds of back-to-back asynchronous calls."""

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls * 1e6

    one_round(1)
    if (once := one_round(1)) > 200_000:  # Repeats would only make the run long.
        return once
    calls = int(np.clip(60_000 / once, 2, 400))
    return statistics.median(one_round(calls) for _ in range(ROUNDS))


class JaxContender:
    def __init__(self, function: Function, call: Call, options: Any = None) -> None:
        arguments = (
            call.arguments if function is call.ours else call.xla_arguments or call.arguments
        )
        self.donates, self.arguments = call.donates, list(arguments)
        if self.donates:
            self.arguments[0] = jax.tree.map(jnp.copy, self.arguments[0])
        jitted = jax.jit(function, donate_argnums=[0] if self.donates else [])
        # The profiler then takes us for a jitted function, and leaves the donated array to us.
        self.trace, self.lower = jitted.trace, jitted.lower
        self.compiled = jitted.lower(*self.arguments).compile(options)

    def __call__(self) -> Any:
        out = self.compiled(*self.arguments)
        if self.donates:
            self.arguments[0] = out
        return out

    def temporary_bytes(self) -> int:
        analysis: Any = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes

    def wall_time(self) -> float:
        return wall_time(self, jax.block_until_ready)

    def kernels(self) -> list[tuple[str, float]]:
        """Each kernel's name and duration, in the median of several calls."""
        from jax.experimental.mosaic.gpu import profiler

        runs = []
        for _ in range(ROUNDS):
            _, timings = profiler.Cupti(finalize=False).measure(self, aggregate=False)()
            runs.append([(name, milliseconds * 1e3) for name, milliseconds in timings])
        return sorted(runs, key=lambda run: sum(duration for _, duration in run))[ROUNDS // 2]

    def device_time(self) -> float:
        return sum(duration for _, duration in self.kernels())


@jax.jit
def _relative_error(actual: Array, expected: Array) -> Array:
    actual, expected = (
        a.astype(jnp.promote_types(a.dtype, np.float32)) for a in (actual, expected)
    )
    return jnp.sqrt(jnp.sum(abs(actual - expected) ** 2) / jnp.sum(abs(expected) ** 2))


def check(name: str, actual: Any, expected: Any, tolerance: float | None) -> None:
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # The reference sums millions of terms one after another, and rounds halves separately.
        limit = tolerance or (1e-3 if ours.dtype.itemsize >= 4 else 1e-2)
        if not (error := float(_relative_error(ours, theirs))) < limit:
            raise AssertionError(f"{name}: our result is off by {error:.2g}, relative to XLA's")


def cpu_time(function: Function, arguments: Sequence[Any]) -> float:
    on_host = jax.device_put(arguments, jax.devices("cpu")[0])
    jitted = jax.jit(function)
    return wall_time(lambda: jitted(*on_host), jax.block_until_ready)


def torch_time(
    build: Callable[..., Callable[[], Any]], arguments: Sequence[Any], deterministic: bool = False
) -> float:
    import torch

    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    call = build(*jax.tree.map(lambda array: torch.from_dlpack(array).clone(), arguments))
    microseconds = wall_time(call, lambda _: torch.cuda.synchronize())
    del call
    torch.cuda.empty_cache()
    return microseconds


def copy_bandwidth() -> float:
    """Bytes read and written per microsecond, by the GPU's own copy of 2 GiB."""
    x, copy = jnp.ones(1 << 29), jax.jit(jnp.copy)
    return 2 * x.nbytes / wall_time(lambda: copy(x), jax.block_until_ready)
