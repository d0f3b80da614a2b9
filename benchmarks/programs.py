"""The loss and gradients of programs in plain JAX, as they stand and under `accelerate`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

import jaxops
from benchmarks.graphs import skewed_graph
from benchmarks.policies import ENDING
from benchmarks.workload import Call, Function, Workload, draw_ids, normal

Program = tuple[Function, list[Any]]  # a model, and its arguments with the parameters first


def embed(rows: int, width: int, ids: int, dtype: str) -> Program:
    variables = {"params": {"embedding": normal((rows, width), dtype)}}
    return linen.Embed(rows, width).apply, [variables, jnp.asarray(draw_ids(ids, rows, "zipf"))]


def graph(nodes: int, edges: int, width: int, dtype: str) -> Program:
    def network(layers: list[Array], h: Array, sources: Array, targets: Array) -> Array:
        for weights in layers:
            h = jnp.tanh(jax.ops.segment_sum((h @ weights)[sources], targets, nodes) / 64)
        return h

    layers = [normal((width, width), dtype, seed) / width**0.5 for seed in (1, 2, 3)]
    return network, [
        layers,
        normal((nodes, width), dtype),
        *map(jnp.asarray, skewed_graph(nodes, edges)),
    ]


def lstm(time: int, batch: int, hidden: int) -> Program:
    model, x = linen.RNN(linen.OptimizedLSTMCell(hidden)), normal((batch, time, hidden))
    return model.apply, [jax.jit(model.init)(jax.random.key(0), x), x]


class _Policy(linen.Module):
    @partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        x, is_reset = now
        return linen.GRUCell(h.shape[1])(jnp.where(is_reset[:, None], jnp.zeros_like(h), h), x)


def policy(time: int, batch: int, hidden: int) -> Program:
    resets = jax.random.bernoulli(jax.random.key(0), ENDING, (time, batch))
    arguments = normal((batch, hidden)), (normal((time, batch, hidden)), resets)
    variables = jax.jit(_Policy().init)(jax.random.key(0), *arguments)
    return lambda *arguments: _Policy().apply(*arguments)[1], [variables, *arguments]


def step(program: Any, *sizes: Any, reproducible: bool = False) -> Call:
    model, arguments = program(*sizes)

    def loss(*arguments: Any) -> Array:
        return jnp.mean(model(*arguments).astype(np.float32) ** 2)

    def widened(array: Array) -> Array:
        return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array

    ours, plain = map(
        jax.value_and_grad, (jaxops.accelerate(loss, reproducible=reproducible), loss)
    )
    return Call(
        arguments,
        ours,
        [plain],
        None,
        reference=lambda *arguments: plain(*jax.tree.map(widened, arguments)),
        tolerance=2e-2 if "bfloat16" in sizes else 5e-3,
    )


def workloads() -> list[Workload]:
    table, large, small = (32_768, 1024, 65_536), (170_000, 2_500_000, 128), (2708, 13_264, 64)
    rows = {
        "U1": (embed, (*table, "bfloat16"), 13, 50),
        "U2": (embed, (256, 512, 262_144, "bfloat16"), 24, 90),
        "U3": (embed, (*table, "float32"), 0.97, 1.2),
        "U4": (graph, (*large, "float32"), 2.4, 3.2),
        "U5": (graph, (*large, "bfloat16"), 45, 100),
        "U6": (graph, (*small, "float32"), 0.97, 1.1),
        "U7": (lstm, (512, 64, 256), 19, 30),
        "U8": (policy, (128, 64, 128), 25, 35),
    }
    texts = {
        embed: "`nn.Embed`, {:,} x {:,}, {:,} zipf ids, {}",
        graph: "3 layers of `segment_sum(h[s], t)`, {:,} x {:,} x {}, {}",
        lstm: "`nn.RNN(OptimizedLSTMCell)`, {} x {} x {}",
        policy: "`nn.scan` of a `GRUCell` with resets, {} x {} x {}",
    }
    found = []
    for name, (program, sizes, must, goal) in rows.items():
        row = partial(Workload, description=texts[program].format(*sizes), section="programs")
        build = partial(step, program, *sizes)
        found.append(row(name, build=build, must=must, goal=goal))
        if name in ("U3", "U4", "U6"):
            build = partial(build, reproducible=True)
            found.append(row(f"{name} reproducible", build=build, must=10, target="deterministic"))
    return found
