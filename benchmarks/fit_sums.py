"""Fits the estimate that chooses how to run a sum: `python -m benchmarks.fit_sums`.

It times XLA and each of our routes on a grid of widths, counts and skews. It prints how the choices
of `accelerate` fare there, and the `RATES` of jaxops/_src/programs/sums/estimate.py that fit best.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workload import draw_ids
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Route, Side

WIDTHS = 1, 3, 8, 32, 128, 1024
COUNTS = 2**14, 2**17, 2**20, 2**23
ROWS = 16, 2**10, 2**16, 2**20
SKEWS = "even", "zipf", "half padding"
_MOST_ELEMENTS = 2**30
_CALLS = 2
_GAP = 1.0  # microseconds between two kernels

Sum = Callable[[Array, Array, Array], Array]  # of the values or their table, sources and targets


class Case(NamedTuple):
    width: int
    count: int
    rows: int
    gathers: bool  # its values, from a table with as many rows as its result


class Timing(NamedTuple):
    case: Case
    microseconds: dict[str, dict[str, float]]  # by the kind of ids, and then by "XLA" or route


def cases() -> Iterator[Case]:
    for case in itertools.starmap(Case, itertools.product(WIDTHS, COUNTS, ROWS, (False, True))):
        if case.width * max(case.count, 2 * case.rows) <= _MOST_ELEMENTS:
            yield case


def in_xla(case: Case, *, is_sorted: bool = False) -> Sum:
    def total(x: Array, sources: Array, targets: Array) -> Array:
        values = x[sources] if case.gathers else x
        return jax.ops.segment_sum(values, targets, case.rows, indices_are_sorted=is_sorted)

    return total


def on_route(case: Case, route: Route) -> Sum:
    def total(x: Array, sources: Array, targets: Array) -> Array:
        source = Side(Addressing.INDICES, (sources,)) if case.gathers else BY_POSITION
        entries = Entries(source, Side(Addressing.INDICES, (targets,), route=route))
        shape = case.rows, 1, case.width
        return rows.sum_rows(x[:, None], entries, shape, Caller("segment_sum", "native"))[:, 0]

    return total


@functools.cache
def _ids(count: int, rows: int, kind: str) -> Array:
    if kind == "zipf":
        return jnp.asarray(draw_ids(count, rows, "zipf"))
    ids = draw_ids(count, rows, "uniform", seed=kind == "sources")
    if kind == "half padding":
        ids = ids * np.random.default_rng(2).integers(2, size=count, dtype=np.int32)
    return jnp.asarray(np.sort(ids) if kind == "sorted" else ids)


def _input_shape(case: Case) -> tuple[int, int]:
    return case.rows if case.gathers else case.count, case.width


def _compiled(case: Case) -> dict[str, Sum]:
    sums = {route.name: on_route(case, route) for route in Route}
    sums |= {"XLA": in_xla(case), "XLA sorted": in_xla(case, is_sorted=True)}
    x = jax.ShapeDtypeStruct(_input_shape(case), np.float32)
    ids = jax.ShapeDtypeStruct((case.count,), np.int32)
    return {name: jax.jit(total).lower(x, ids, ids).compile() for name, total in sums.items()}


def _device_time(total: Sum, arguments: Sequence[Array]) -> float:
    from jax.experimental.mosaic.gpu import profiler

    profiled = profiler.Cupti(finalize=False).measure(total, aggregate=False, iterations=_CALLS)
    _, calls = profiled(*arguments)
    return min(sum(1e3 * milliseconds + _GAP for _, milliseconds in call) for call in calls)


def _timing(case: Case, sums: dict[str, Sum]) -> Timing:
    x, sources = jnp.ones(_input_shape(case)), _ids(case.count, case.rows, "sources")
    contenders = dict.fromkeys(SKEWS, ("XLA", "SORT", "ATOMICS"))
    microseconds = {}
    for kind, names in (*contenders.items(), ("sorted", tuple(sums))):
        arguments = x, sources, _ids(case.count, case.rows, kind)
        counts = np.bincount(arguments[2], minlength=case.rows)
        for name in set(names) & set(Route.__members__):
            np.testing.assert_array_equal(sums[name](*arguments)[:, -1], counts, f"{name} {case}")
        microseconds[kind] = {name: _device_time(sums[name], arguments) for name in names}
    return Timing(case, microseconds)


def measure() -> Iterator[Timing]:
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(_compiled, cases()))
    return map(_timing, cases(), compiled)
