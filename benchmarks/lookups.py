"""Embedding bags and embeddings."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.workload import (
    Call,
    Workload,
    count_distinct,
    draw_bags,
    draw_ids,
    normal,
    torch_gradients,
    with_gradients,
    xla_segment_sum,
    xla_take,
)

M = 1_000_000


def bags(
    rows: int,
    width: int,
    dtype: str,
    distribution: str,
    mode: str,
    count: int,
    mean: int,
    lengths: str = "uniform",
    *,
    backward: bool,
    weighted: bool = False,
) -> Call:
    ids, offsets, segments, sizes = draw_bags(rows, distribution, count, mean, lengths)
    table = normal((rows, width), dtype)
    weights = normal(ids.shape, dtype, 1)

    def ours(table: Array, weights: Array, ids: Array, offsets: Array, *_: Array) -> Array:
        return jaxops.embedding_bag(
            table, ids, offsets, mode=mode, per_sample_weights=weights if weighted else None
        )

    def xla(
        table: Array, weights: Array, ids: Array, _: Array, segments: Array, sizes: Array
    ) -> Array:
        values = xla_take(table, ids) * weights[:, None] if weighted else xla_take(table, ids)
        if mode == "max":
            out = jax.ops.segment_max(values, segments, count, indices_are_sorted=True)
            return jnp.where(sizes[:, None] > 0, out, 0).astype(dtype)
        out = xla_segment_sum(values, segments, count, True)
        return (out / jnp.maximum(sizes, 1)[:, None] if mode == "mean" else out).astype(dtype)

    def torch_call(table: Any, weights: Any, ids: Any, offsets: Any, *rest: Any) -> Any:
        from torch.nn.functional import embedding_bag

        forward = partial(
            embedding_bag,
            ids,
            table,
            offsets,
            mode=mode,
            per_sample_weights=weights if weighted else None,
        )
        return (
            torch_gradients(forward, [table, weights][: 1 + weighted], rest[-1])
            if backward
            else forward
        )

    arguments = [table, weights, *map(jnp.asarray, (ids, offsets, segments, sizes))]
    row_bytes = table.nbytes // rows
    least = (count_distinct(ids) + count) * row_bytes + ids.nbytes * (1 + weighted)
    if not backward:
        return Call(arguments, ours, [xla], torch_call, least)
    arguments.append(normal((count, width), dtype, 2))
    least += table.nbytes + count * row_bytes + ids.nbytes * (1 + 2 * weighted)
    floats = 1 + weighted
    return Call(
        arguments, with_gradients(ours, floats), [with_gradients(xla, floats)], torch_call, least
    )


def embedding(rows: int, width: int, count: int) -> Call:
    ids = draw_ids(count, rows, "zipf")
    table, cotangent = normal((rows, width), "bfloat16"), normal((count, width), "bfloat16", 1)

    def torch_call(table: Any, ids: Any, cotangent: Any) -> Any:
        import torch

        return torch_gradients(
            partial(torch.nn.functional.embedding, ids, table), [table], cotangent
        )

    xla = with_gradients(lambda table, ids: xla_take(table, ids).astype(table.dtype))
    least = table.nbytes + 2 * cotangent.nbytes + count_distinct(ids) * width * 2
    return Call(
        [table, jnp.asarray(ids), cotangent],
        with_gradients(jaxops.embedding),
        [xla],
        torch_call,
        least,
    )


def mapped_bags(examples: int, count: int, mean: int) -> Call:
    """The peer is one flat call of ours on the same bags."""
    rows, width, entries = 10_000, 64, count * mean
    ids = draw_ids(examples * entries, rows, "uniform").reshape(examples, entries)
    offsets = np.sort(draw_ids(examples * count, entries, "uniform", 1).reshape(examples, count))
    offsets[:, 0] = 0
    flat_offsets = (offsets + entries * np.arange(examples, dtype=np.int32)[:, None]).ravel()
    lookup = partial(jaxops.embedding_bag, mode="sum")

    def ours(table: Array, ids: Array, offsets: Array, _: Array) -> Array:
        return jax.vmap(lookup, (None, 0, 0))(table, ids, offsets)

    def flat(table: Array, ids: Array, _: Array, offsets: Array) -> Array:
        return lookup(table, ids.ravel(), offsets).reshape(examples, count, width)

    table, cotangent = normal((rows, width)), normal((examples, count, width), seed=1)
    arguments = [table, *map(jnp.asarray, (ids, offsets, flat_offsets)), cotangent]
    least = 2 * (table.nbytes + cotangent.nbytes + ids.nbytes)
    return Call(arguments, with_gradients(ours), [with_gradients(flat)], None, least)


BAGS: dict[str, tuple[Any, ...]] = {
    # The arguments of `bags`; then must and goal, forward and with gradients.
    "B1": ((4 * M, 128, "float32", "uniform", "sum", 65_536, 32), (1.1, 1.2), (1.4, 1.8)),
    "B2": ((4 * M, 128, "float32", "zipf", "sum", 65_536, 32), (1.2, 1.6), (1.7, 2.3)),
    "B3": ((4 * M, 128, "bfloat16", "zipf", "mean", 65_536, 32), (1.5, 2.6), (4, 6)),
    "B4": ((4 * M, 32, "float32", "zipf", "sum", 262_144, 16), (1.5, 2.8), (2.2, 3.5)),
    "B5": ((M, 128, "float32", "zipf", "max", 65_536, 32), (1.3, 1.9), (1.2, 2)),
    "B6": ((M, 100, "float32", "zipf", "mean", 4096, 512, "log-normal"), (1.2, 1.9), (2.5, 4)),
}


def workloads() -> list[Workload]:
    found = []
    for name, (setting, forward, both) in BAGS.items():
        rows, width, dtype, distribution, mode, count, mean, *lengths = setting
        text = (
            f"bag {mode}, {rows // M}M x {width} {dtype}, {distribution}, {count:,} bags of {mean}"
        )
        text += "".join(f", {kind}" for kind in lengths)
        found.append(
            Workload(f"{name} fwd", text, partial(bags, *setting, backward=False), *forward)
        )
        found.append(Workload(f"{name} f+b", text, partial(bags, *setting, backward=True), *both))
    wide = partial(bags, M, 300, *BAGS["B6"][0][2:], backward=False)
    found.append(Workload("B8 fwd", "B6 with a width of 300", wide, 1.1, target="xla"))
    weighted = partial(bags, *BAGS["B2"][0], backward=True, weighted=True)
    found.append(Workload("B2w f+b", "B2 with per_sample_weights", weighted, 1.5))
    text = "embedding, 128k x 4096 bfloat16, 16k zipf ids"
    found.append(Workload("B7 f+b", text, partial(embedding, 131_072, 4096, 16_384), 0.95))
    for thousands in (4, 16, 64, 256):
        small = partial(
            bags, 10_000, 64, "float32", "uniform", "sum", thousands * 64, 16, backward=True
        )
        text = f"bag sum f+b, 10k x 64, {thousands}k ids"
        found.append(
            Workload(
                f"S bag {thousands}k", text, small, 25 if thousands == 4 else 60, target="extra"
            )
        )
    for label, count in (("256", 16), ("4k", 256)):
        text = f"bag sum f+b, vmap over 64 x {label} ids"
        found.append(
            Workload(
                f"V bag {label}", text, partial(mapped_bags, 64, count, 16), 1.3, target="flat"
            )
        )
    return found
