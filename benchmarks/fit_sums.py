"""Fits the estimate that chooses how to run a sum: `python -m benchmarks.fit_sums FILE`.

It times XLA and each of our routes on a grid of widths, counts and skews. It prints how the choices
of `accelerate` fare there, and the `RATES` of jaxops/_src/programs/sums/estimate.py that fit best.
"""

import argparse
import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from benchmarks.workload import draw_ids
from jaxops._src.core.graph import from_jaxpr
from jaxops._src.core.primitive import Caller
from jaxops._src.primitives import rows
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Route, Side
from jaxops._src.programs.rule import LeftAloneError, Settings
from jaxops._src.programs.rules import scatter_add
from jaxops._src.programs.sums import costs, estimate
from jaxops._src.programs.sums.estimate import Amounts, Rates, SortAmounts

WIDTHS = 1, 3, 8, 32, 128, 1024
COUNTS = 2**14, 2**17, 2**20, 2**23
ROWS = 16, 2**10, 2**16, 2**20
SKEWS = "even", "zipf", "half padding"
LEAST_GAIN, MOST_UNUSED = 0.9, 3  # on even ids, and on any
_MOST_ELEMENTS = 2**30
_CALLS = 2
_GAP = 1.0  # microseconds between two kernels

Sum = Callable[[Array, Array, Array], Array]  # of the values or their table, sources and targets


class Case(NamedTuple):
    width: int
    entries: int
    rows: int
    gathers: bool  # its values, from a table with as many rows as its result


class Timing(NamedTuple):
    case: Case
    microseconds: dict[str, dict[str, float]]  # by the kind of ids, and then by "XLA" or route


def cases() -> Iterator[Case]:
    for case in itertools.starmap(Case, itertools.product(WIDTHS, COUNTS, ROWS, (False, True))):
        if case.width * max(case.entries, 2 * case.rows) <= _MOST_ELEMENTS:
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
    return case.rows if case.gathers else case.entries, case.width


def _types(case: Case) -> list[jax.ShapeDtypeStruct]:
    ids = jax.ShapeDtypeStruct((case.entries,), np.int32)
    return [jax.ShapeDtypeStruct(_input_shape(case), np.float32), ids, ids]


def _compiled(case: Case) -> dict[str, Sum]:
    sums = {route.name: on_route(case, route) for route in Route}
    sums |= {"XLA": in_xla(case), "XLA sorted": in_xla(case, is_sorted=True)}
    return {name: jax.jit(total).lower(*_types(case)).compile() for name, total in sums.items()}


def _device_time(total: Sum, arguments: Sequence[Array]) -> float:
    from jax.experimental.mosaic.gpu import profiler

    profiled = profiler.Cupti(finalize=False).measure(total, aggregate=False, iterations=_CALLS)
    _, calls = profiled(*arguments)
    return min(sum(1e3 * milliseconds + _GAP for _, milliseconds in call) for call in calls)


def _timing(case: Case, sums: dict[str, Sum]) -> Timing:
    x, sources = jnp.ones(_input_shape(case)), _ids(case.entries, case.rows, "sources")
    contenders = dict.fromkeys(SKEWS, ("XLA", "SORT", "ATOMICS"))
    microseconds = {}
    for kind, names in (*contenders.items(), ("sorted", tuple(sums))):
        arguments = x, sources, _ids(case.entries, case.rows, kind)
        counts = np.bincount(arguments[2], minlength=case.rows)
        for name in set(names) & set(Route.__members__):
            np.testing.assert_array_equal(sums[name](*arguments)[:, -1], counts, f"{name} {case}")
        microseconds[kind] = {name: _device_time(sums[name], arguments) for name in names}
    return Timing(case, microseconds)


def measure() -> Iterator[Timing]:
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(_compiled, cases()))
    return map(_timing, cases(), compiled)


@functools.cache
def work_of(case: Case, *, is_sorted: bool = False) -> costs.Work:
    """As `accelerate` sees the sum."""
    graph = from_jaxpr(jax.make_jaxpr(in_xla(case, is_sorted=is_sorted))(*_types(case)))
    (site,) = (equation for equation in graph.equations if equation.name == "scatter-add")
    return scatter_add.RULE.match(site, graph).plan.work


def _best_rates(amounts: Sequence[Sequence[float]], times: Sequence[float]) -> list[float]:
    """Those with the least relative errors, and none negative."""
    relative = np.array(amounts) / np.array(times)[:, None]
    rates, _ = optimize.nnls(relative, np.ones(len(times)))
    return [float(f"{rate:.3g}") for rate in rates]


def fit(timings: Sequence[Timing]) -> Rates:
    sizes = [work_of(timing.case).sizes for timing in timings]
    amounts = [estimate.amounts_of(one) for one in sizes]

    def times(ids: str, contender: str) -> list[float]:
        return [timing.microseconds[ids][contender] for timing in timings]

    def rates(ids: str, contender: str) -> Amounts:
        return Amounts(*_best_rates(amounts, times(ids, contender)))

    def rates_of_atomics(ids: str, *, is_held: bool) -> Amounts:
        chosen = [estimate.holds_all_rows(one) == is_held for one in sizes]
        some_amounts = list(itertools.compress(amounts, chosen))
        some_times = list(itertools.compress(times(ids, "ATOMICS"), chosen))
        return Amounts(*_best_rates(some_amounts, some_times))

    both = [
        (*amount, *estimate.sort_amounts_of(one)[1:])
        for amount, one in zip(amounts, sizes, strict=True)
    ]
    calls, *with_sort = _best_rates(both, times("even", "SORT"))
    of_sum = len(Amounts._fields) - 1
    # The times do not tell a sort's launches from a sum's, which are about as many.
    return Rates(
        xla=rates("even", "XLA"),
        xla_padded=rates("half padding", "XLA"),
        xla_sorted=rates("sorted", "XLA sorted"),
        atomics=rates_of_atomics("even", is_held=False),
        held_atomics=rates_of_atomics("even", is_held=True),
        sorted_atomics=rates_of_atomics("sorted", is_held=False),
        checked=rates("sorted", "CHECKED"),
        after_sort=Amounts(calls / 2, *with_sort[:of_sum]),
        sort=SortAmounts(calls / 2, *with_sort[of_sum:]),
    )


def _choice(work: costs.Work, rates: Rates) -> str:
    settings = Settings("cuda")
    try:
        costs.why_faster_on_gpu(work, settings, rates)
    except LeftAloneError:
        return "XLA sorted" if work.promises_sorted_ids else "XLA"
    return costs.route_of(work, settings, rates).name


def report(timings: Sequence[Timing], rates: Rates) -> None:
    """Prints the cases in which a choice is too slow, and how all of them fare."""
    gains = collections.defaultdict[str, list[float]](list)
    unused = collections.defaultdict[str, list[float]](list)
    for (case, microseconds), ids in itertools.product(timings, (*SKEWS, "sorted")):
        times = microseconds[ids]
        choice = _choice(work_of(case, is_sorted=ids == "sorted"), rates)
        gains[ids].append(times.get("XLA sorted", times["XLA"]) / times[choice])
        unused[ids].append(times[choice] / min(times.values()))
        if (ids == "even" and gains[ids][-1] < LEAST_GAIN) or unused[ids][-1] >= MOST_UNUSED:
            print(f"{case}, {ids}: {choice}, of", {name: round(t, 1) for name, t in times.items()})
    print(
        "\n| Ids | Least gain over XLA | Median | Most | Most gain unused |\n|---|---|---|---|---|"
    )
    for ids, ratios in gains.items():
        figures = *np.percentile(ratios, [0, 50, 100]), max(unused[ids])
        print(f"| {ids} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_sums", description=__doc__)
    parser.add_argument("times", type=Path, help="a JSON file, which is measured unless it exists")
    path = parser.parse_args().times
    if not path.exists():
        path.write_text(json.dumps(list(measure())))
    timings = [Timing(Case(*case), times) for case, times in json.loads(path.read_text())]
    fitted = fit(timings)
    for title, rates in ("Today's rates", estimate.RATES), ("The fitted rates", fitted):
        print(f"\n{title}\n")
        report(timings, rates)
    print(f"\nRATES = {fitted}")


if __name__ == "__main__":
    main()
