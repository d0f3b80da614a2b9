"""Times our ops on the GPU at ten times a usual size, and under the worst skews.

`python -m benchmarks.scaling --save results.json`
"""

import argparse
import dataclasses
import enum
import functools
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import report
from benchmarks.measure import Row, describe_machine
from benchmarks.timing import JaxContender
from benchmarks.workload import Call, Function, normal, with_gradients
from jaxops._src.core import native

GROWTH = 10
ROWS, WIDTH, BAGS, BAG_SIZE = 1 << 20, 128, 1 << 16, 32
TIME, BATCH, HIDDEN = 512, 64, 256
_SPACING = 1024  # between the bags that are not empty
_ADAGRAD = jaxops.sparse.adagrad(0.01, implementation="native")


class Skew(enum.Enum):
    EQUAL_IDS = "All ids equal"
    GIANT_BAG = "One giant bag"
    EMPTY_BAGS = "Nearly all bags empty"


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def skewed_ids(count: int, rows: int, skew: Skew | None) -> Array:
    if skew is Skew.EQUAL_IDS:
        return jnp.full(count, rows // 2, np.int32)
    return jax.random.randint(jax.random.key(0, impl="rbg"), (count,), 0, rows, np.int32)


def skewed_sizes(bags: int, mean: int, skew: Skew | None) -> np.ndarray:
    sizes = np.zeros(bags, np.int32)
    if skew is Skew.GIANT_BAG:
        sizes[bags // 2] = bags * mean
    elif skew is Skew.EMPTY_BAGS:
        sizes[::_SPACING] = _SPACING * mean
    else:
        sizes[:] = mean
    return sizes


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    grows: str
    function: Function
    arguments: Callable[[int, Skew | None], list[Any]]  # for a multiple of the usual size
    skews: tuple[Skew, ...] = ()
    donates: bool = False


def _bag_arguments(scale: int, skew: Skew | None) -> list[Any]:
    rows, bags = scale * ROWS, scale * BAGS
    sizes = skewed_sizes(bags, BAG_SIZE, skew)
    ids, offsets = skewed_ids(bags * BAG_SIZE, rows, skew), np.cumsum(sizes, dtype=np.int32) - sizes
    return [normal((rows, WIDTH)), ids, jnp.asarray(offsets), normal((bags, WIDTH))]


def _segment_arguments(scale: int, skew: Skew | None) -> list[Any]:
    rows, segments = scale * ROWS, scale * BAGS
    spacing = _SPACING if skew is Skew.EMPTY_BAGS else 1
    ids = skewed_ids(rows, segments // spacing, skew) * spacing
    return [normal((rows, WIDTH)), ids, normal((segments, WIDTH))]


def _segment_sum(data: Array, ids: Array) -> Array:
    return jaxops.segment_sum(data, ids, len(data) * BAGS // ROWS, implementation="native")


def _repeat_arguments(scale: int, skew: Skew | None) -> list[Any]:
    counts = jnp.asarray(skewed_sizes(scale * BAGS, ROWS // BAGS, skew))
    return [normal((scale * BAGS, WIDTH)), counts, normal((scale * ROWS, WIDTH))]


def _repeat(x: Array, counts: Array) -> Array:
    size = len(x) * ROWS // BAGS
    return jaxops.repeat_interleave(x, counts, 0, output_size=size, implementation="native")


def _step_arguments(scale: int, skew: Skew | None) -> list[Any]:
    table, *rest = _bag_arguments(scale, skew)
    return [(table, _ADAGRAD.init(table)), *rest]


def _step(carry: Any, ids: Array, offsets: Array, cotangent: Array) -> Any:
    table, state = carry
    gradient = jaxops.sparse.embedding_bag_grad(cotangent, table, ids, offsets, mode="sum")
    return _ADAGRAD.step(table, state, gradient)


def _lstm_arguments(time: int, batch: int) -> list[Any]:
    params = jaxops.init_rnn(jax.random.key(0), "lstm", HIDDEN, HIDDEN, dtype=jnp.bfloat16)
    x, cotangent = (normal((time, batch, HIDDEN), jnp.bfloat16, seed) for seed in (0, 1))
    return [x, params, cotangent]


def _lstm(x: Array, params: Any) -> Array:
    return jaxops.lstm(x, params, time_major=True, implementation="native")[0]


def _product_arguments(scale: int, skew: Skew | None) -> list[Any]:
    shape = (scale * ROWS, WIDTH)
    return [normal(shape), normal(shape[1:]), normal(shape, seed=1)]


def _cases() -> list[Case]:
    def bags(mode: str) -> Case:
        op = functools.partial(jaxops.embedding_bag, mode=mode, implementation="native")
        name = f"`embedding_bag`, {mode}, 2M ids, 1M x 128"
        return Case(name, "rows, bags and ids", with_gradients(op), _bag_arguments, tuple(Skew))

    lstm = "`lstm`, 512 x 64 x 256 bfloat16"
    lstm_gradients = with_gradients(_lstm, 2)
    multiply = functools.partial(jaxops.multiply, implementation="native")
    return [
        bags("sum"),
        bags("max"),
        Case(
            "`segment_sum`, 1M x 128 into 65,536",
            "rows and segments",
            with_gradients(_segment_sum),
            _segment_arguments,
            (Skew.EQUAL_IDS, Skew.EMPTY_BAGS),
        ),
        Case(
            "`repeat_interleave`, 65,536 x 128 into 1M",
            "rows",
            with_gradients(_repeat),
            _repeat_arguments,
            (Skew.GIANT_BAG, Skew.EMPTY_BAGS),
        ),
        Case(
            "An Adagrad step, 2M ids, 1M x 128",
            "rows, bags and ids",
            _step,
            _step_arguments,
            tuple(Skew),
            donates=True,
        ),
        Case(lstm, "steps", lstm_gradients, lambda n, _: _lstm_arguments(n * TIME, BATCH)),
        Case(lstm, "sequences", lstm_gradients, lambda n, _: _lstm_arguments(TIME, n * BATCH)),
        Case(
            "`multiply`, 1M x 128 by 128", "rows", with_gradients(multiply, 2), _product_arguments
        ),
    ]


CASES = _cases()


def _prepare(case: Case, scale: int, skew: Skew | None = None) -> JaxContender:
    call = Call(case.arguments(scale, skew), case.function, [], None, donates=case.donates)
    return JaxContender(case.function, call)


def _measure(contender: JaxContender) -> tuple[float, int]:
    return round(contender.wall_time(), 2), contender.temporary_bytes()


def _rows(case: Case) -> Iterator[Row]:
    def row(target: str, description: str, base: tuple[float, int], own: tuple[float, int]) -> Row:
        print(f"{case.name}; {description}: {base[0]:.0f}, {own[0]:.0f}", file=sys.stderr)
        labels = {"section": "scaling", "target": target, "name": case.name}
        times = {"description": description, "base": base[0], "ours": own[0]}
        return labels | times | {"base_temporary": base[1], "our_temporary": own[1]}

    # Both are compiled before either is timed.
    with ThreadPoolExecutor(2) as pool:
        usual, large = map(_measure, list(pool.map(_prepare, [case] * 2, [1, GROWTH])))
    yield row("growth", case.grows, usual, large)
    for skew in case.skews:
        yield row("skew", skew.value, large, _measure(_prepare(case, GROWTH, skew)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs an NVIDIA GPU and JAX's CUDA plugin.")
    if problem := native.problem_on("cuda"):
        sys.exit(f"This benchmark needs the native kernels, but {problem}.")

    results = describe_machine(with_torch=False)
    results["rows"] = [row for case in CASES for row in _rows(case)]
    if options.save:
        options.save.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables("scaling", results))


if __name__ == "__main__":
    main()
