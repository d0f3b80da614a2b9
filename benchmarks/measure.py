"""Checks our result for each row, and times it beside the peers."""

import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks import timing
from benchmarks.timing import JaxContender
from benchmarks.workload import Call, Workload

Row = dict[str, Any]
Prepared = tuple[Call, JaxContender, list[JaxContender]]
# How many rows of a section fit in memory together, if not four.
_TOGETHER = {
    "recurrent": 16,
    "policies": 24,
    "cells": 16,
    "programs": 11,
    "public shapes": 8,
    "sums": 7,
    "loops": 11,
    "scans": 5,
    "training": 1,
}


def describe_machine(*, with_torch: bool) -> dict[str, Any]:
    versions = f"jax {jax.__version__}"
    if with_torch:
        try:
            import torch
        except ImportError:
            sys.exit("PyTorch is not installed. Install its CUDA build, or pass --no-torch.")
        versions += f", torch {torch.__version__}"
    bandwidth = round(timing.copy_bandwidth())
    return {"device": jax.devices()[0].device_kind, "versions": versions, "bandwidth": bandwidth}


def _groups(workloads: list[Workload]) -> Iterator[list[Workload]]:
    for section, same in itertools.groupby(workloads, lambda workload: workload.section):
        while group := list(itertools.islice(same, _TOGETHER.get(section, 4))):
            yield group


def _compile(calls: list[Call], pool: ThreadPoolExecutor) -> list[list[JaxContender]]:
    """For each call: ours, the peers, and any reference that is not a peer.

    A row's contenders are compiled in turn, so that later ones find XLA's tuning in its cache.
    """

    def one_row(call: Call) -> list[JaxContender]:
        contenders = [JaxContender(function, call) for function in (call.ours, *call.xla)]
        if call.reference is not None:
            contenders.append(JaxContender(call.reference, call, {"xla_gpu_autotune_level": 0}))
        return contenders

    return list(pool.map(one_row, calls))


def _for_each(workloads: list[Workload], measure: Callable[[Workload, Prepared], None]) -> None:
    """Compiling takes longer than timing, so it is done in parallel, while nothing is timed."""

    def one_group(group: list[Workload]) -> None:
        print("Compiling", ", ".join(w.name for w in group), file=sys.stderr, flush=True)
        with ThreadPoolExecutor() as pool:
            calls = list(pool.map(lambda workload: workload.build(), group))
            compiled = _compile(calls, pool)
        for workload, call, (ours, *others) in zip(group, calls, compiled, strict=True):
            reference = others[0] if call.reference is None else others.pop()
            checked = JaxContender(call.checked, call) if call.checked else ours
            actual, expected = call.observe(checked), call.observe(reference)
            timing.check(workload.name, actual, expected, call.tolerance)
            measure(workload, (call, ours, others))

    for group in _groups(workloads):
        one_group(group)
        gc.collect()  # The next group needs the memory.


def _time_on_host(workload: Workload, prepared: Prepared, with_torch: bool) -> Row:
    call, ours, peers = prepared
    best = min((peer.wall_time(), peer.temporary_bytes()) for peer in peers)
    row = {key: value for key, value in vars(workload).items() if key != "build"}
    row |= {"clock": "wall", "ours": ours.wall_time(), "xla": best[0], "bytes": call.least_bytes}
    row |= {"our_temporary": ours.temporary_bytes(), "xla_temporary": best[1]}
    if call.without_gradient:
        our_forward, xla_forward = call.without_gradient
        row["our_forward_temporary"] = JaxContender(our_forward, call).temporary_bytes()
        row["xla_forward_temporary"] = JaxContender(xla_forward, call).temporary_bytes()
    if call.on_cpu:
        row["cpu"] = timing.cpu_time(call.on_cpu, call.arguments)
    if call.path:
        row["path"] = call.path
    if with_torch and call.torch and workload.target != "extra":
        row["torch"] = timing.torch_time(call.torch, call.torch_arguments or call.arguments)
    if workload.target == "deterministic":
        options = {"xla_gpu_deterministic_ops": True}
        times = [JaxContender(peer, call, options).wall_time() for peer in call.xla]
        if with_torch and call.torch:
            times.append(timing.torch_time(call.torch, call.arguments, deterministic=True))
        row["deterministic"] = min(times)
    return row


def measure_all(workloads: list[Workload], *, with_torch: bool, with_kernels: bool) -> list[Row]:
    rows: dict[str, Row] = {}

    def on_host(workload: Workload, prepared: Prepared) -> None:
        row = rows[workload.name] = _time_on_host(workload, prepared, with_torch)
        times = [f"{who} {row[who]:.0f}" for who in ("ours", "xla", "torch") if who in row]
        print(
            f"[{len(rows)}/{len(workloads)}] {workload.name}:", *times, file=sys.stderr, flush=True
        )

    def is_short(workload: Workload) -> bool:
        if workload.section == "lazy":  # Device time would leave out its loop's waits for the host.
            return False
        return (
            workload.target in ("extra", "flat")
            or min(rows[workload.name][who] for who in ("ours", "xla")) < timing.HOST_BOUND
        )

    def on_device(workload: Workload, prepared: Prepared) -> None:
        _, ours, peers = prepared
        if with_kernels:
            print(
                workload.name, *(f"{us:9.1f}  {name[:90]}" for name, us in ours.kernels()), sep="\n"
            )
        if is_short(workload):
            xla = min(peer.device_time() for peer in peers)
            # Kernels that run side by side add up to more than the call's wall time.
            on_gpu = min(ours.device_time(), rows[workload.name]["ours"])
            rows[workload.name] |= {"clock": "device", "ours": on_gpu, "xla": xla}

    _for_each(workloads, on_host)
    # The profiler slows every later launch, so it comes after all wall times.
    _for_each([w for w in workloads if with_kernels or is_short(w)], on_device)
    return [
        {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
        for row in rows.values()
    ]
