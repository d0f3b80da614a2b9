"""Checks our result for each row, and times it beside the peers."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks import timing
from benchmarks.timing import JaxContender
from benchmarks.workload import Call, Workload

Row = dict[str, Any]
Prepared = tuple[Call, JaxContender, list[JaxContender]]
_PREPARED_TOGETHER = 4  # as many as fit in memory; compiling takes longer than timing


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


def _prepare(workload: Workload) -> Prepared:
    call = workload.build()
    ours, peers = JaxContender(call.ours, call), [JaxContender(peer, call) for peer in call.xla]
    reference = peers[0] if call.reference is None else JaxContender(call.reference, call)
    timing.check(workload.name, ours(), reference())
    return call, ours, peers


def _prepared(workloads: list[Workload]) -> Iterator[tuple[Workload, Prepared]]:
    """Nothing else runs while the caller times a row."""
    with ThreadPoolExecutor(_PREPARED_TOGETHER) as pool:
        for first in range(0, len(workloads), _PREPARED_TOGETHER):
            group = workloads[first : first + _PREPARED_TOGETHER]
            yield from zip(group, list(pool.map(_prepare, group)), strict=True)


def _time_on_host(workload: Workload, prepared: Prepared, with_torch: bool) -> Row:
    call, ours, peers = prepared
    best = min((peer.wall_time(), peer.temporary_bytes()) for peer in peers)
    row = {key: getattr(workload, key) for key in ("name", "description", "target", "must", "goal")}
    row |= {"clock": "wall", "ours": ours.wall_time(), "xla": best[0], "bytes": call.least_bytes}
    row |= {"our_temporary": ours.temporary_bytes(), "xla_temporary": best[1]}
    if with_torch and call.torch and workload.target != "extra":
        row["torch"] = timing.torch_time(call.torch, call.arguments)
    if workload.target == "deterministic":
        options = {"xla_gpu_deterministic_ops": True}
        times = [JaxContender(peer, call, options).wall_time() for peer in call.xla]
        if with_torch and call.torch:
            times.append(timing.torch_time(call.torch, call.arguments, deterministic=True))
        row["deterministic"] = min(times)
    return row


def measure_all(workloads: list[Workload], *, with_torch: bool, with_kernels: bool) -> list[Row]:
    rows: dict[str, Row] = {}
    for workload, prepared in _prepared(workloads):
        row = rows[workload.name] = _time_on_host(workload, prepared, with_torch)
        times = [f"{who} {row[who]:.0f}" for who in ("ours", "xla", "torch") if who in row]
        print(
            f"[{len(rows)}/{len(workloads)}] {workload.name}:", *times, file=sys.stderr, flush=True
        )

    def is_short(workload: Workload) -> bool:
        return (
            workload.target in ("extra", "flat") or rows[workload.name]["ours"] < timing.HOST_BOUND
        )

    # The profiler slows every later launch, so it comes after all wall times.
    for workload, (_, ours, peers) in _prepared(
        [w for w in workloads if with_kernels or is_short(w)]
    ):
        if with_kernels:
            print(
                workload.name, *(f"{us:9.1f}  {name[:90]}" for name, us in ours.kernels()), sep="\n"
            )
        if is_short(workload):
            xla = min(peer.device_time() for peer in peers)
            rows[workload.name] |= {"clock": "device", "ours": ours.device_time(), "xla": xla}
    return [
        {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
        for row in rows.values()
    ]
