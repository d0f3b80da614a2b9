"""Index and segment ops."""

import dataclasses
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
    draw_ids,
    normal,
    torch_gradients,
    with_gradients,
    xla_add,
    xla_segment_sum,
    xla_take,
)

COUNT, ROWS = 4 << 20, 250_000


def index_add(
    dtype: str,
    distribution: str,
    count: int = COUNT,
    rows: int = ROWS,
    width: int = 128,
    *,
    is_sorted: bool = False,
    donates: bool = False,
) -> Call:
    ids = draw_ids(count, rows, distribution)
    x, values = normal((rows, width), dtype), normal((count, width), dtype, 1)

    def torch_call(x: Any, ids: Any, values: Any) -> Any:
        return partial(x.index_add_ if donates else x.index_add, 0, ids, values)

    return Call(
        [x, jnp.asarray(np.sort(ids) if is_sorted else ids), values],
        partial(jaxops.index_add, indices_are_sorted=is_sorted),
        [partial(xla_add, is_sorted=is_sorted)],
        torch_call,
        2 * (count_distinct(ids) if donates else rows) * x[0].nbytes + values.nbytes + ids.nbytes,
        donates,
    )


def grouped_index_add(count: int) -> Call:
    call = index_add("float32", "uniform", count, 10_000, 64, donates=True)
    x, ids, values = call.arguments
    arguments = [x, jaxops.group(ids, len(x)), values]
    return dataclasses.replace(call, arguments=arguments, xla_arguments=call.arguments)


def index_add_last_axis(outer: int, count: int, rows: int) -> Call:
    x, values = normal((outer, rows)), normal((outer, count), seed=1)
    return Call(
        [x, jnp.asarray(draw_ids(count, rows, "uniform")), values],
        partial(jaxops.index_add, axis=-1),
        [jax.vmap(xla_add, (0, None, 0)), lambda x, ids, values: xla_add(x.T, ids, values.T).T],
        lambda x, ids, values: partial(x.index_add, 1, ids, values),
        2 * x.nbytes + values.nbytes,
    )


def mapped_index_add(examples: int, count: int) -> Call:
    """The peer is one flat call of ours, on the examples' tables laid end to end."""
    rows, width = 10_000, 64
    ids = draw_ids(examples * count, rows, "uniform").reshape(examples, count)
    flat_ids = (ids + rows * np.arange(examples, dtype=np.int32)[:, None]).ravel()
    x, values = normal((examples, rows, width)), normal((examples, count, width), seed=1)

    def flat(x: Array, _: Array, ids: Array, values: Array) -> Array:
        return jaxops.index_add(x.reshape(-1, width), ids, values.reshape(-1, width)).reshape(
            x.shape
        )

    return Call(
        [x, jnp.asarray(ids), jnp.asarray(flat_ids), values],
        lambda x, ids, _, values: jax.vmap(jaxops.index_add)(x, ids, values),
        [flat],
        None,
        values.nbytes + 2 * count_distinct(flat_ids) * width * 4,
        donates=True,
    )


def index_update() -> Call:
    ids, x, values = (
        draw_ids(COUNT, ROWS, "uniform"),
        normal((ROWS, 128)),
        normal((COUNT, 128), seed=1),
    )

    def last_wins(x: Array, ids: Array, values: Array) -> Array:
        last = jnp.full(ROWS, -1).at[ids].max(jnp.arange(COUNT))
        return jnp.where(last[:, None] >= 0, values[last], x)

    return Call(
        [x, jnp.asarray(ids), values],
        jaxops.index_update,
        [lambda x, ids, values: x.at[ids].set(values, mode="promise_in_bounds")],
        lambda x, ids, values: partial(x.index_copy, 0, ids.long(), values),
        2 * x.nbytes + ids.nbytes,
        reference=last_wins,
    )


def index_select(dtype: str, count: int = COUNT, rows: int = ROWS) -> Call:
    ids, x = draw_ids(count, rows, "uniform"), normal((rows, 128), dtype)
    return Call(
        [x, jnp.asarray(ids)],
        jaxops.index_select,
        [lambda x, ids: x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)],
        lambda x, ids: partial(x.index_select, 0, ids),
        x.nbytes + count * x[0].nbytes + ids.nbytes,
    )


def gather_reduce(count: int = COUNT, rows: int = ROWS) -> Call:
    x, edges = normal((rows, 128)), [draw_ids(count, rows, "uniform", seed) for seed in (0, 1)]

    def torch_call(x: Any, sources: Any, targets: Any) -> Any:
        return lambda: x.new_zeros(x.shape).index_add_(0, targets, x.index_select(0, sources))

    return Call(
        [x, *map(jnp.asarray, edges)],
        partial(jaxops.gather_reduce, num_segments=rows),
        [lambda x, sources, targets: xla_segment_sum(xla_take(x, sources), targets, rows, False)],
        torch_call,
        2 * x.nbytes + 8 * count,
    )


def segment_softmax(width: int) -> Call:
    logits, ids = normal((COUNT, width)), np.sort(draw_ids(COUNT, ROWS, "uniform"))

    def xla(logits: Array, ids: Array) -> Array:
        largest = jax.ops.segment_max(
            jax.lax.stop_gradient(logits), ids, ROWS, indices_are_sorted=True
        )
        powers = jnp.exp(logits - xla_take(largest, ids, True))
        return powers / xla_take(xla_segment_sum(powers, ids, ROWS, True), ids, True)

    def torch_call(logits: Any, ids: Any, cotangent: Any) -> Any:
        spread = ids.long()[:, None].expand_as(logits)

        def forward() -> Any:
            zeros = logits.new_zeros(ROWS, width)
            largest = zeros.scatter_reduce(0, spread, logits.detach(), "amax", include_self=False)
            powers = (logits - largest.index_select(0, ids)).exp()
            return powers / zeros.index_add(0, ids, powers).index_select(0, ids)

        return torch_gradients(forward, [logits], cotangent)

    return Call(
        [logits, jnp.asarray(ids), normal(logits.shape, seed=1)],
        with_gradients(partial(jaxops.segment_softmax, num_segments=ROWS, indices_are_sorted=True)),
        [with_gradients(xla)],
        torch_call,
        4 * logits.nbytes + ids.nbytes,
    )


def workloads() -> list[Workload]:
    add, million = "index_add, 4M into 250k x 128", 1_000_000
    scalars = partial(index_add, "float32", "zipf", 32 << 20, million, 1)
    points = partial(index_add, "float32", "uniform", 8 << 20, million, 3)
    last_axis = partial(index_add_last_axis, 4096, 32_768, 8192)
    found = [
        Workload("I1", f"{add} float32, uniform", partial(index_add, "float32", "uniform"), 2, 2.5),
        Workload("I2", f"{add} float32, zipf", partial(index_add, "float32", "zipf"), 2.7, 3.4),
        Workload("I3", f"{add} bfloat16, zipf", partial(index_add, "bfloat16", "zipf"), 3.8, 5.3),
        Workload(
            "I4", f"{add} bfloat16, uniform", partial(index_add, "bfloat16", "uniform"), 2.8, 3.8
        ),
        Workload(
            "I5",
            "I2, sorted and declared so",
            partial(index_add, "float32", "zipf", is_sorted=True),
            1.1,
            1.35,
        ),
        Workload("I6", "index_add, 32M into 1M x 1 float32, zipf", scalars, 2.2, 5),
        Workload(
            "I7", "index_add, 8M into 1M x 3 float32, uniform", points, 3, target="deterministic"
        ),
        Workload("I8", "gather_reduce, 4M edges, 250k x 128 float32", gather_reduce, 2.2, 3.2),
        Workload("I9", "index_update on I1", index_update, 0.95),
        Workload("I10", "index_add on the last axis, 4,096 x 32k into 4,096 x 8k", last_axis, 0.95),
        Workload(
            "I11 f+b",
            "segment_softmax, 4M x 8 into 250k, sorted",
            partial(segment_softmax, 8),
            0.95,
        ),
        Workload(
            "G1", "index_select with I1's indices", partial(index_select, "float32"), 0.97, 1.2
        ),
        Workload(
            "G2", "index_select with I4's indices", partial(index_select, "bfloat16"), 0.97, 1.3
        ),
    ]
    for thousands in (4, 16, 64, 256):
        small = partial(index_add, "float32", "uniform", thousands << 10, 10_000, 64, donates=True)
        text = f"index_add, donated, 10k x 64, {thousands}k ids"
        found.append(
            Workload(
                f"S add {thousands}k", text, small, 25 if thousands == 4 else 60, target="extra"
            )
        )
        grouped = partial(grouped_index_add, thousands << 10)
        found.append(
            Workload(f"S groups {thousands}k", f"{text} as Groups", grouped, 10, target="extra")
        )
    for label, count in (("256", 256), ("4k", 4096)):
        text = f"index_add, donated, vmap over 64 x {label} ids"
        found.append(
            Workload(
                f"V add {label}", text, partial(mapped_index_add, 64, count), 1.3, target="flat"
            )
        )
    return found
