"""Training steps of graph networks: the loss and the weights' gradients of three layers."""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import torch_graphs
from benchmarks.workload import Call, Workload, normal, xla_segment_sum, xla_take

LAYERS, HEADS, BASIS = 3, 4, 32


@dataclasses.dataclass(frozen=True)
class Edges:
    """Message passing in jaxops."""

    sources: Any
    targets: Any
    nodes: int

    def ends(self, x: Array, y: Array) -> tuple[Array, Array]:
        return jaxops.index_select(x, self.sources), jaxops.index_select(y, self.targets)

    def sum(self, x: Array, weights: Array) -> Array:
        return jaxops.gather_reduce(x, self.sources, self.targets, self.nodes, weights=weights)

    def attend_by_logits(self, logits: Array, value: Array) -> Array:
        return jaxops.gather_attention(None, None, value, self.sources, self.targets, bias=logits)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        return jaxops.gather_attention(query, key, value, self.sources, self.targets)


@dataclasses.dataclass(frozen=True)
class XlaEdges(Edges):
    is_sorted: bool

    def ends(self, x: Array, y: Array) -> tuple[Array, Array]:
        return xla_take(x, self.sources), xla_take(y, self.targets, self.is_sorted)

    def sum(self, x: Array, weights: Array) -> Array:
        messages = xla_take(x, self.sources) * jnp.expand_dims(weights, range(weights.ndim, x.ndim))
        return xla_segment_sum(messages, self.targets, self.nodes, self.is_sorted)

    def attend_by_logits(self, logits: Array, value: Array) -> Array:
        ids, hint = self.targets, self.is_sorted
        constant = jax.lax.stop_gradient(logits)
        largest = jax.ops.segment_max(constant, ids, self.nodes, indices_are_sorted=hint)
        powers = jnp.exp(logits - xla_take(largest, ids, hint))
        totals = xla_segment_sum(powers, ids, self.nodes, hint)
        return self.sum(value, powers / xla_take(totals, ids, hint))

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        logits = jnp.multiply(*self.ends(key, query)).sum(-1) * query.shape[-1] ** -0.5
        return self.attend_by_logits(logits, value)


def _heads(x: Array) -> Array:
    return x.reshape(len(x), HEADS, -1)


def gcn(layers: Any, x: Array, norms: Array, edges: Edges) -> Array:
    for (w,) in layers:
        x = jax.nn.relu(edges.sum(x @ w, norms))
    return jnp.mean(x**2)


def gat(layers: Any, x: Array, _: Array, edges: Edges) -> Array:
    for w, as_source, as_target in layers:
        logits = jax.nn.leaky_relu(jnp.add(*edges.ends(x @ as_source, x @ as_target)), 0.2)
        x = jax.nn.relu(edges.attend_by_logits(logits, _heads(x @ w)).reshape(x.shape))
    return jnp.mean(x**2)


def transformer(layers: Any, x: Array, _: Array, edges: Edges) -> Array:
    for layer in layers:
        x = jax.nn.relu(edges.attend(*(_heads(x @ w) for w in layer)).reshape(x.shape))
    return jnp.mean(x**2)


def force_field(layers: Any, atoms: Any, _: Array, edges: Edges) -> Array:
    """As SchNet: each edge's length gives a weight for each feature. The loss is of the forces."""

    def energy(x: Array, positions: Array) -> Array:
        lengths = jnp.linalg.norm(jnp.subtract(*edges.ends(positions, positions)), axis=1)
        basis = jnp.exp(-4 * (lengths[:, None] - jnp.linspace(0, 5, BASIS)) ** 2)
        for w, of_basis, out in layers:
            x += jax.nn.silu(edges.sum(x @ w, basis @ of_basis)) @ out
        return x.sum()

    return jnp.mean(jax.grad(energy, 1)(*atoms) ** 2)


@functools.cache
def skewed_graph(nodes: int, count: int) -> np.ndarray:
    """Sources and targets, in no order. Degrees follow a power law of exponent 0.6."""
    rng, mass = np.random.default_rng(0), np.arange(1, nodes + 1) ** -0.6
    names = rng.permutation(nodes).astype(np.int32)
    ends = [np.repeat(names, rng.multinomial(count, mass / mass.sum())) for _ in range(2)]
    return np.stack([rng.permutation(end) for end in ends])


def cliques(count: int, size: int) -> np.ndarray:
    pairs = np.argwhere(~np.eye(size, dtype=bool))
    edges = (pairs + size * np.arange(count)[:, None, None]).reshape(-1, 2)
    return np.random.default_rng(0).permutation(edges).T.astype(np.int32)


def step(network: Callable[..., Array], nodes: int, count: int, width: int, plain: bool) -> Call:
    """With `plain`, ours gets unsorted ids, and its peer is ours on `Groups`."""
    square, to_heads = (width, width), (width, HEADS)
    shapes = {gcn: [square], gat: [square, to_heads, to_heads], transformer: [square] * 3}
    layers = [
        [normal(shape, seed=9 * i + j + 1) / shape[0] ** 0.5 for j, shape in enumerate(own)]
        for i, own in enumerate([shapes.get(network, [square, (BASIS, width), square])] * LAYERS)
    ]
    x: Any = normal((nodes, width))
    if network is force_field:
        x, unsorted = (x, normal((nodes, 3), seed=99)), cliques(nodes // 20, 20)
    else:
        unsorted = skewed_graph(nodes, count)
    groups = jaxops.group(unsorted[1], nodes)
    degrees = np.maximum(groups.counts, 1).astype(np.float32)
    norms, order = degrees[unsorted].prod(axis=0) ** -0.5, groups.order
    sources, targets = unsorted[:, order]
    forms = {
        "unsorted": (norms, *unsorted),
        "sorted": (norms[order], sources, targets),
        "groups": (
            norms[order],
            jaxops.group(sources, nodes),
            jaxops.group(targets, nodes, indices_are_sorted=True),
        ),
    }

    def contender(form: str, edges: Callable[..., Edges]) -> Callable[..., Any]:
        def run(layers: Any, x: Any, forms: Any) -> Any:
            norms, sources, targets = forms[form]
            return jax.value_and_grad(network)(layers, x, norms, edges(sources, targets, nodes))

        return run

    on_device, grouped = jax.device_put(forms), contender("groups", Edges)
    arguments = [layers, x, on_device]
    # Products are in TF32, so a difference in a last bit grows to one in the eleventh.
    if plain:
        return Call(arguments, contender("unsorted", Edges), [grouped], None, tolerance=2e-2)
    peers = [
        contender(f, partial(XlaEdges, is_sorted=f == "sorted")) for f in ("sorted", "unsorted")
    ]
    in_torch = {gcn: torch_graphs.gcn, gat: torch_graphs.gat, transformer: torch_graphs.transformer}
    return Call(
        arguments,
        grouped,
        peers,
        in_torch.get(network),
        tolerance=2e-2,
        torch_arguments=[layers, x, *on_device["sorted"]],
    )


def workloads() -> list[Workload]:
    small, large = (2708, 13_264, 64), (170_000, 2_500_000, 128)
    rows = [
        ("GCN", gcn, small, 0.9, 1.2),
        ("GCN", gcn, large, 1.25, 1.6),
        ("GCN", gcn, (230_000, 12_000_000, 128), 1.1, 1.5),
        ("GAT", gat, small, 1.1, 2),
        ("GAT", gat, large, 10, 15),
        ("Graph transformer", transformer, large, 6, 9),
        ("SchNet-like, on its forces", force_field, (2560, 48_640, 128), 0.95, 1.5),
    ]
    found, row = [], partial(Workload, section="graphs")
    for number, (name, network, sizes, must, goal) in enumerate(rows, 1):
        text, build = "{}, {:,} x {:,} x {}".format(name, *sizes), partial(step, network, *sizes)
        found.append(row(f"N{number} groups", text, partial(build, False), must, goal))
        found.append(row(f"N{number} plain", text, partial(build, True), 1.15, target="plain"))
    return found
