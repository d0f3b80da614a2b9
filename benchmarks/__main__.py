"""Runs the benchmarks on the GPU: `python -m benchmarks [pattern]`."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # leaves room for PyTorch

import jax

from benchmarks import (
    arithmetic,
    cells,
    frameworks,
    graphs,
    indexing,
    linear_scans,
    lookups,
    loops,
    policies,
    programs,
    public_shapes,
    recurrent,
    repeat,
    report,
    sparse,
    sums,
    training,
)
from benchmarks.measure import describe_machine, measure_all
from jaxops._src.core import native


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument("--no-torch", action="store_true", help="compare with XLA alone")
    parser.add_argument("--kernels", action="store_true", help="also print our kernels' times")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    options = parser.parse_args()

    if jax.default_backend() != "gpu":
        sys.exit(
            "The benchmarks need an NVIDIA GPU and JAX's CUDA plugin. For CPUs: benchmarks.cpu"
        )
    if problem := native.problem_on("cuda"):
        sys.exit(f"The benchmarks need the native kernels, but {problem}.")
    suites = (
        lookups,
        indexing,
        repeat,
        arithmetic,
        sparse,
        training,
        frameworks,
        graphs,
        linear_scans,
        policies,
        recurrent,
        cells,
        programs,
        public_shapes,
        sums,
        loops,
    )
    everything = [row for suite in suites for row in suite.workloads()]
    chosen = [workload for workload in everything if re.match(options.pattern, workload.name)]
    if not chosen:
        sys.exit(f"No row matches {options.pattern!r}: {', '.join(w.name for w in everything)}")

    machine = describe_machine(with_torch=not options.no_torch)
    rows = measure_all(chosen, with_torch=not options.no_torch, with_kernels=options.kernels)
    results = {**machine, "rows": rows}
    if options.save:
        options.save.write_text(json.dumps(results, indent=1) + "\n")
    for section in report.sections(results).items():
        print(report.tables(*section))


if __name__ == "__main__":
    main()
