"""Fits the estimate that sizes a loop kernel's teams: `python -m benchmarks.fit_loops`.

It times every size of team on the loops of the K rows. It prints the times, and the `CYCLES` of
jaxops/_src/primitives/loop/estimate.py that fit them best.
"""

import functools
import itertools
import multiprocessing
import os
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun
from scipy import optimize

import jaxops
from benchmarks import loops
from jaxops._src.core import jaxprs, native
from jaxops._src.primitives.loop import ffi, traced
from jaxops._src.primitives.loop.estimate import CYCLES, Cycles, Profile, Work
from jaxops._src.primitives.loop.plan import plans_for
from jaxops._src.primitives.loop.reading.program import read_program

# A row with a batch under this also runs with this one, in a quarter of its steps.
_LARGE_BATCH = 2048
_CALLS = 4
_FEWEST_INSTRUCTIONS = 32


class Candidate(NamedTuple):
    loop: str
    team_size: int
    profile: Profile
    call: ffi.Call


class Timing(NamedTuple):
    loop: str
    team_size: int
    profile: Profile
    microseconds: float


def candidates_of(name: str, sizes: Sequence[int]) -> list[Candidate]:
    loss, arguments = loops.ROWS[name].program(lax.scan, *sizes)
    step = jax.make_jaxpr(jax.value_and_grad(jaxops.accelerate(loss, platform="cuda")))(*arguments)
    live = traced(jaxpr_as_fun(step), step.in_avals)
    equations = (inner for outer in live.eqns for inner in jaxprs.walk(outer))
    held = [equation.params["loop"] for equation in equations if "loop" in equation.params]
    return [
        Candidate(f"{name} {sizes} pass {number}", plan.team_size, plan.profile, ffi.call_of(plan))
        for number, one in enumerate(held)
        for plan in plans_for(read_program(one.loops[0], one.graph))
        # No shape tells how long a `while` runs, and a short step is bound by memory.
        if plan.program.loop.steps and plan.profile.work.instructions > _FEWEST_INSTRUCTIONS
    ]


def jobs() -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, row in loops.ROWS.items():
        steps, batch, *rest = row.sizes
        yield name, row.sizes
        if batch < _LARGE_BATCH and rest:
            yield name, (steps // 4, _LARGE_BATCH, *rest)


def _fill_cache(capability: int, source: str) -> None:
    assert native.cuda.compiler is not None
    native.cuda.compiler(source, capability)


def _timing(candidate: Candidate) -> Timing:
    arrays = [jnp.full(one.shape, 0.1, one.dtype) for one in candidate.call.arguments]
    run = jax.jit(functools.partial(ffi.launch, candidate.call))
    times = timeit.repeat(
        lambda: jax.block_until_ready([run(arrays) for _ in range(_CALLS)]), repeat=3, number=1
    )
    return Timing(*candidate[:3], 1e6 * min(times) / _CALLS)


def _pool() -> ProcessPoolExecutor:
    """Its processes leave the GPU alone."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def measure(candidates: Sequence[Candidate]) -> list[Timing]:
    capability = round(10 * float(jax.devices()[0].compute_capability))
    with _pool() as pool:
        sources = [candidate.call.source for candidate in candidates]
        list(pool.map(functools.partial(_fill_cache, capability), sources))
    return list(map(_timing, candidates))


def _cycles(numbers: Sequence[float]) -> Cycles:
    rounded = [round(float(number), 2) for number in numbers]
    return Cycles(Work(*rounded[:3]), Work(*rounded[3:]))


def fit(timings: Sequence[Timing]) -> Cycles:
    """The last number that it varies is what a call costs the host."""

    def errors(numbers: np.ndarray) -> list[float]:
        cycles = Cycles(Work(*numbers[:3]), Work(*numbers[3:6]))
        times = [one.profile.microseconds(cycles) + numbers[-1] for one in timings]
        return [np.log(time / one.microseconds) for time, one in zip(times, timings, strict=True)]

    start = np.append(CYCLES, 50) + 0.01
    best = optimize.least_squares(errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.2)
    return _cycles(best.x[:-1])


def _line(same: Sequence[Timing], fitted: Cycles) -> str:
    best = min(one.microseconds for one in same)
    chosen = (min(same, key=lambda one: one.profile.microseconds(c)) for c in (CYCLES, fitted))
    losses = " | ".join(f"{one.microseconds / best:.2f}" for one in chosen)
    times = ", ".join(f"{one.team_size}: {one.microseconds:,.0f}" for one in same)
    return f"| {same[0].loop} | {times} | {losses} |"


def report(timings: Sequence[Timing]) -> None:
    fitted = fit(timings)
    print("| Loop | Team: microseconds | Today's choice over the best | The fitted choice |")
    print("|---|---|---|---|")
    for _, same in itertools.groupby(timings, lambda one: one.loop):
        print(_line(list(same), fitted))
    print(f"\nCYCLES = {fitted}")


def main() -> None:
    with _pool() as pool:
        candidates = list(itertools.chain(*pool.map(candidates_of, *zip(*jobs(), strict=True))))
    report(measure(candidates))


if __name__ == "__main__":
    main()
