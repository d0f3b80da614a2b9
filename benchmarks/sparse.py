"""A whole Adagrad step on one table: lookup, gradient and update, in place."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxops
from benchmarks.workload import Call, Workload, draw_bags, normal, xla_segment_sum, xla_take
from jaxops.sparse import LazyOptimizer

ROWS, WIDTH, BAGS, MEAN = 4_000_000, 128, 65_536, 32
RATE, INITIAL, EPS = 0.01, 0.1, 1e-7
OPTIMIZER = jaxops.sparse.adagrad(RATE, INITIAL, EPS)

Carry = tuple[Array, optax.OptState]


# The loss is half the sum of the bags' squares, so the bags are their own cotangent.
def _ours(carry: Any, ids: Array, offsets: Array, _: Array) -> Any:
    table, state = carry
    bags = jaxops.embedding_bag(table, ids, offsets, mode="sum")
    gradient = jaxops.sparse.embedding_bag_grad(bags, table, ids, offsets, mode="sum")
    return OPTIMIZER.step(table, state, gradient)


def _xla(carry: Any, ids: Array, _: Array, segments: Array) -> Any:
    table, state = carry
    bags = xla_segment_sum(xla_take(table, ids), segments, BAGS, True)
    rows, slots = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=len(table))
    gradient = xla_segment_sum(xla_take(bags, segments, True), slots, ids.size, False)
    hints: Any = {"indices_are_sorted": True, "wrap_negative_indices": False}
    squares = state.squares.at[rows].get(mode="clip", **hints) + gradient**2
    hints |= {"mode": "drop", "unique_indices": True}
    table = table.at[rows].add(-RATE * gradient * lax.rsqrt(squares + EPS), **hints)
    return table, state._replace(
        steps=state.steps + 1, squares=state.squares.at[rows].set(squares, **hints)
    )


def _torch(table: Any, ids: Any, offsets: Any) -> Any:
    import torch

    options = {"initial_accumulator_value": INITIAL, "eps": EPS}
    optimizer = torch.optim.Adagrad([table.requires_grad_()], RATE, **options)

    def step() -> None:
        optimizer.zero_grad()
        bags = torch.nn.functional.embedding_bag(ids, table, offsets, mode="sum", sparse=True)
        bags.backward(bags.detach())
        optimizer.step()

    return step


def _arguments(table: Array, *indices: np.ndarray) -> list[Any]:
    return [(table, OPTIMIZER.init(table)), *map(jnp.asarray, indices)]


def step(distribution: str) -> Call:
    table = normal((ROWS, WIDTH))
    arguments = _arguments(table, *draw_bags(ROWS, distribution, BAGS, MEAN)[:3])
    return Call(
        arguments, _ours, [_xla], _torch, donates=True, torch_arguments=[table, *arguments[1:3]]
    )


def _named_rows(run: Callable[[], Carry]) -> Array:
    table, _ = run()
    return table[:: len(table) * 10 // ROWS]


def larger_table(distribution: str) -> Call:
    """The peer is our own step on every tenth row, which are the ones that the ids name."""
    table, (ids, *rest) = normal((ROWS, WIDTH)), draw_bags(ROWS // 10, distribution, BAGS, MEAN)[:3]
    call = Call(_arguments(table, 10 * ids, *rest), _ours, [partial(_ours)], None, donates=True)
    return dataclasses.replace(
        call, xla_arguments=_arguments(table[::10], ids, *rest), observe=_named_rows
    )


def half_precision(distribution: str) -> Call:
    """The peer is our own step on a float32 table, which is not rounded at random."""
    table, indices = (
        normal((ROWS, WIDTH), "bfloat16"),
        draw_bags(ROWS, distribution, BAGS, MEAN)[:3],
    )
    return Call(
        _arguments(table, *indices),
        _ours,
        [partial(_ours)],
        None,
        donates=True,
        xla_arguments=_arguments(table.astype(np.float32), *indices),
        observe=lambda run: run()[0],
    )


def _lazy(optimizer: LazyOptimizer, carry: Carry, ids: Array, offsets: Array, _: Array) -> Carry:
    table, state = carry
    bags = jaxops.embedding_bag(table, ids, offsets, mode="sum")
    gradient = jaxops.sparse.embedding_bag_grad(bags, table, ids, offsets, mode="sum")
    return optimizer.step(table, state, gradient)


def lazy_step(distribution: str) -> Call:
    """The peer is the fused step."""
    optimizer = jaxops.sparse.lazy(optax.adagrad(RATE, INITIAL, EPS), True)
    table = normal((ROWS, WIDTH))
    indices = draw_bags(ROWS, distribution, BAGS, MEAN)[:3]
    return Call(
        [(table, optimizer.init(table)), *map(jnp.asarray, indices)],
        partial(_lazy, optimizer),
        [_ours],
        None,
        donates=True,
        xla_arguments=_arguments(table, *indices),
        observe=lambda run: run()[0],
    )


def lazy_larger_table(distribution: str) -> Call:
    """As `larger_table`, with an optimizer that also reduces the gradient."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    optimizer = jaxops.sparse.lazy(tx, True)
    table = normal((ROWS, WIDTH))
    ids, *rest = map(jnp.asarray, draw_bags(ROWS // 10, distribution, BAGS, MEAN)[:3])
    return Call(
        [(table, optimizer.init(table)), 10 * ids, *rest],
        partial(_lazy, optimizer),
        [partial(_lazy, optimizer)],
        None,
        donates=True,
        xla_arguments=[(table[::10], optimizer.init(table[::10])), ids, *rest],
        observe=_named_rows,
    )


def workloads() -> list[Workload]:
    row, table = partial(Workload, section="training"), "Adagrad, 4M x 128 float32"
    lazy_row = partial(Workload, section="lazy", target="flat")
    return [
        row("B1 step", f"{table}, 2M uniform ids", partial(step, "uniform"), 2.3, 3.1),
        row("B2 step", f"{table}, 2M zipf ids", partial(step, "zipf"), 4, 6.5),
        row(
            "T1",
            "2M uniform ids of 400k rows: in a table of 4M rows, and of 400k",
            partial(larger_table, "uniform"),
            1.3,
            target="flat",
        ),
        row(
            "T4",
            "B1's step: on bfloat16, and on float32",
            partial(half_precision, "uniform"),
            1,
            target="flat",
        ),
        lazy_row(
            "B1 lazy",
            "B1's step: with lazy(optax.adagrad), and fused",
            partial(lazy_step, "uniform"),
            2,
            1.1,
        ),
        lazy_row(
            "B2 lazy",
            "B2's step: with lazy(optax.adagrad), and fused",
            partial(lazy_step, "zipf"),
            2,
            1.1,
        ),
        lazy_row(
            "T1 lazy",
            "T1 with lazy(chain(clip_by_global_norm, adamw)): 4M rows, and 400k",
            partial(lazy_larger_table, "uniform"),
            1.1,
        ),
    ]
