"""The same rows at a sixteenth of their size, on the CPU: `python -m benchmarks.cpu [pattern]`."""

import argparse
import dataclasses
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

from benchmarks import (
    arithmetic,
    indexing,
    linear_scans,
    lookups,
    policies,
    recurrent,
    repeat,
    report,
    timing,
)
from benchmarks.workload import Call
from jaxops._src.core import native

SCALE, TIME_SCALE = 16, 8
# A name, how to build the call, and the least ratios over XLA and over PyTorch.
Row = tuple[str, Callable[[], Call], float, float]


def _row_engine() -> Iterator[Row]:
    for name, ((rows, *kind), *_) in lookups.BAGS.items():
        setting: Any = rows // SCALE, *kind[:4], kind[4] // SCALE, *kind[5:]
        bags = partial(lookups.bags, *setting)
        yield f"{name} fwd", partial(bags, backward=False), 10, 0.8
        yield f"{name} f+b", partial(bags, backward=True), 0.9, 0
    for width in (24, 112):
        setting = 250_000, width, "float32", "zipf", "sum", 4096, 32
        yield f"B2 fwd, width {width}", partial(lookups.bags, *setting, backward=False), 0.9, 0.8
    sizes, million = (indexing.COUNT // SCALE, indexing.ROWS // SCALE), 1_000_000 // SCALE
    calls: dict[str, Callable[[], Call]] = {
        "I1": partial(indexing.index_add, "float32", "uniform", *sizes),
        "I2": partial(indexing.index_add, "float32", "zipf", *sizes),
        "I3": partial(indexing.index_add, "bfloat16", "zipf", *sizes),
        "I4": partial(indexing.index_add, "bfloat16", "uniform", *sizes),
        "I5": partial(indexing.index_add, "float32", "zipf", *sizes, is_sorted=True),
        "I6": partial(indexing.index_add, "float32", "zipf", (32 << 20) // SCALE, million, 1),
        "I7": partial(indexing.index_add, "float32", "uniform", (8 << 20) // SCALE, million, 3),
        "I8": partial(indexing.gather_reduce, *sizes),
        "G1": partial(indexing.index_select, "float32", *sizes),
        "G2": partial(indexing.index_select, "bfloat16", *sizes),
    }
    for name, (_, (rows, *rest), *_) in repeat.REPEATS.items():
        for label in ("fwd", "bwd"):
            calls[f"{name} {label}"] = partial(
                repeat.repeat, rows // SCALE, *rest, backward=label == "bwd"
            )
    yield from ((name, call, 0.9, 0) for name, call in calls.items())


def _broadcast() -> Iterator[Row]:
    for name, (op, x, y, *_) in arithmetic.PATTERNS.items():
        x, y = (
            ((shape[0] // SCALE, *shape[1:]) if len(shape) == len(x[0]) else shape, dtype)
            for shape, dtype in [x, y]
        )
        yield f"{name} bwd", partial(arithmetic.gradients, op, x, y, None), 0.9, 0


def _recurrent() -> Iterator[Row]:
    """In float32, L3 and L15 are L2."""
    for name in ("L1", "L2", *(f"L{number}" for number in range(4, 12))):
        model = recurrent.MODELS[name][0]
        model = dataclasses.replace(model, time=model.time // TIME_SCALE, dtype="float32")
        must = 1.5 if model.batch <= 32 and model.hidden <= 256 else 0.9
        for label in ("fwd", "f+b"):
            yield (
                f"{name} {label}",
                partial(recurrent.build, model, backward=label == "f+b"),
                must,
                0,
            )


def _few_steps_and_scans() -> Iterator[Row]:
    for name in ("D1", "D2"):
        for steps in policies.STEPS:
            yield (
                f"{name} by {steps}",
                partial(policies.acting, steps, *policies.ACTING[name][:2]),
                0.95,
                0,
            )
    for name in ("S2", "S5"):
        (batch, *rest), dtype, *_ = linear_scans.SCANS[name]
        for label in ("fwd", "f+b"):
            build = partial(
                linear_scans.build, (batch // SCALE, *rest), dtype, backward=label == "f+b"
            )
            yield f"{name} {label}", build, 1.5, 0


def _microseconds(call: Callable[[], Any]) -> float:
    """The median of the calls that fit in a tenth of a second."""
    time.sleep(0.02)  # Another contender's threads may still spin.
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def measure(name: str, call: Call) -> dict[str, float]:
    import torch

    ours, *peers = (timing.JaxContender(function, call) for function in (call.ours, *call.xla))
    reference = peers[0] if call.reference is None else timing.JaxContender(call.reference, call)
    timing.check(name, ours(), reference(), call.tolerance)
    contenders: list[Callable[[], Any]] = [ours, *peers]
    if call.torch:
        tensors = jax.tree.map(lambda array: torch.from_dlpack(array).clone(), call.arguments)
        contenders.append(call.torch(*tensors))
    jax.block_until_ready([contender() for contender in contenders])
    # They take turns, so that a slow spell of the machine falls on all.
    rounds = [list(map(_microseconds, contenders)) for _ in range(3)]
    own, *others = map(statistics.median, zip(*rounds, strict=True))
    pytorch = {"torch": others.pop()} if call.torch else {}
    return {"ours": own, "xla": min(others), **pytorch}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    options = parser.parse_args()
    if native.cpu.module is None:
        sys.exit(f"The benchmarks need the native kernels, but {native.cpu.problem}.")
    try:
        import torch
    except ImportError:
        sys.exit("The benchmarks need PyTorch, which is not installed.")

    rows: list[dict[str, Any]] = []
    for name, build, must, over_torch in (
        *_row_engine(),
        *_broadcast(),
        *_recurrent(),
        *_few_steps_and_scans(),
    ):
        if re.match(options.pattern, name):
            times = measure(name, build())
            print(
                name, *(f"{who} {us:.0f}" for who, us in times.items()), file=sys.stderr, flush=True
            )
            targets = {
                "section": "cpu",
                "target": "xla",
                "must": must,
                "must_over_torch": over_torch,
            }
            rows.append({"name": name, **targets, **times})
    ratios = [
        min(row["xla"], row["torch"]) / row["ours"] for row in rows if row["name"][0] in "BIR"
    ]
    level = native.SIMD_LEVELS[native.cpu.module.best_level]
    results = {
        "device": f"{torch.get_num_threads()} cores with {level}",
        "versions": f"jax {jax.__version__}, torch {torch.__version__}",
        "bandwidth": None,
        "mean": statistics.geometric_mean(ratios) if ratios else float("nan"),
        "rows": rows,
    }
    if options.save:
        options.save.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables("cpu", results))


if __name__ == "__main__":
    main()
