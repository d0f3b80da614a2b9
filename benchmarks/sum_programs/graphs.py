"""Graph networks and sparse matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, nn
from jax.experimental.sparse import BCOO
from jax.ops import segment_max, segment_sum

from benchmarks.recurrences.parts import Program, draw_matrix, mean_square
from benchmarks.sum_programs.parts import local_edges, random_edges
from benchmarks.workload import normal


def gcn(nodes: int, edges: int, width: int) -> Program:
    """jraph's GraphConvolution."""

    def loss(layers: list[Array], x: Array, *ends: Array) -> Array:
        senders, receivers = (jnp.concatenate([ids, jnp.arange(nodes)]) for ids in ends)
        for weights in layers:
            degrees = (segment_sum(jnp.ones_like(ids), ids, nodes) for ids in (senders, receivers))
            sent, received = (degree[:, None] ** -0.5 for degree in degrees)
            x = segment_sum((nn.relu(x @ weights) * sent)[senders], receivers, nodes) * received
        return mean_square(x)

    shapes = (width, 2 * width), (2 * width, 2 * width), (2 * width, 40)
    layers = [draw_matrix(*shape, seed=seed) for seed, shape in enumerate(shapes, 1)]
    return Program(loss, [layers, normal((nodes, width)), *random_edges(nodes, edges)])


def sorted_sum(nodes: int, edges: int, width: int) -> Program:
    """One weighted sum, with a true promise of sorted receivers."""

    def loss(x: Array, weights: Array, senders: Array, receivers: Array) -> Array:
        messages = x[senders] * weights[:, None]
        return mean_square(segment_sum(messages, receivers, nodes, indices_are_sorted=True))

    senders, receivers = random_edges(nodes, edges)
    x, weights = normal((nodes, width)), normal((edges,), seed=1)
    return Program(loss, [x, weights, senders, jnp.sort(receivers)])


def _softmax(logits: Array, receivers: Array, nodes: int) -> Array:
    powers = jnp.exp(logits - segment_max(logits, receivers, nodes)[receivers])
    return powers / segment_sum(powers, receivers, nodes)[receivers]


def gat(nodes: int, edges: int, width: int) -> Program:
    """jraph's GAT."""

    def loss(layers: list[list[Array]], x: Array, senders: Array, receivers: Array) -> Array:
        for weights, scorer in layers:
            h = x @ weights
            logits = jnp.concatenate([h[senders], h[receivers]], -1) @ scorer
            messages = h[senders] * _softmax(logits, receivers, nodes)
            x = nn.leaky_relu(segment_sum(messages, receivers, nodes))
        return mean_square(x)

    layers = [
        [draw_matrix(width, width, seed=seed), draw_matrix(2 * width, 1, seed=seed + 1)]
        for seed in (1, 3)
    ]
    return Program(loss, [layers, normal((nodes, width)), *random_edges(nodes, edges)])


def graph_transformer(nodes: int, edges: int, width: int, heads: int) -> Program:
    def loss(weights: Array, x: Array, senders: Array, receivers: Array) -> Array:
        queries, keys, values = (x @ weights).reshape(nodes, 3, heads, -1).swapaxes(0, 1)
        logits = (queries[receivers] * keys[senders]).sum(-1) / (width // heads) ** 0.5
        messages = _softmax(logits, receivers, nodes)[..., None] * values[senders]
        return mean_square(segment_sum(messages, receivers, nodes))

    weights = draw_matrix(width, 3 * width, seed=1)
    return Program(loss, [weights, normal((nodes, width)), *random_edges(nodes, edges)])


def max_aggregation(nodes: int, edges: int, width: int) -> Program:
    """As in GraphSAGE, PNA and PointNet++."""

    def loss(x: Array, senders: Array, receivers: Array) -> Array:
        return mean_square(nn.relu(segment_max(x[senders], receivers, nodes)))

    return Program(loss, [normal((nodes, width)), *random_edges(nodes, edges)])


class _Interaction(NamedTuple):
    edge_in: Array
    edge_out: Array
    node: Array


def _interaction_network(nodes: int, edges: int, width: int, graphs: int, dtype: str) -> Program:
    """Four layers. With `graphs`, each graph has a context that sums its edges."""

    def loss(layers: list[_Interaction], x: Array, features: Array, *layout: Array) -> Array:
        senders, receivers, edge_counts = layout
        context = jnp.zeros((graphs, width), dtype)
        if graphs:
            graph_of = jnp.repeat(jnp.arange(graphs), edge_counts, total_repeat_length=edges)
        for layer in layers:
            hidden = jnp.concatenate([features, x[senders], x[receivers]], -1) @ layer.edge_in
            if graphs:
                hidden += context[graph_of]
            messages = nn.standardize(nn.silu(hidden) @ layer.edge_out)
            received = segment_sum(messages, receivers, nodes)
            x += jnp.tanh(jnp.concatenate([x, received], -1) @ layer.node)
            features += messages
            if graphs:
                context += segment_sum(messages, graph_of, graphs) * (graphs / edges)
        return mean_square(x)

    def draw_layer(seed: int) -> _Interaction:
        matrices = (draw_matrix(k * width, width, seed=seed + k) for k in (3, 1, 2))
        return _Interaction(*(matrix.astype(dtype) for matrix in matrices))

    layers = [draw_layer(seed) for seed in range(1, 13, 3)]
    arrays = normal((nodes, width), dtype), normal((edges, width), dtype, seed=1)
    edge_counts = jnp.full(graphs, edges // max(graphs, 1))
    return Program(loss, [layers, *arrays, *local_edges(nodes, edges, 200), edge_counts])


def graph_network(nodes: int, edges: int, width: int, graphs: int) -> Program:
    """jraph's GraphNetwork, on a few large meshes."""
    return _interaction_network(nodes, edges, width, graphs, "float32")


def graphcast_processor(nodes: int, edges: int, width: int) -> Program:
    return _interaction_network(nodes, edges, width, 0, "bfloat16")


def paired_custom_rules(nodes: int, edges: int, width: int) -> Program:
    """As in WeatherNext, a gather and a sum are each other's `custom_vjp`."""
    senders, receivers = local_edges(nodes, edges, 200)
    read = jax.custom_vjp[Array](lambda x: x[senders])
    read.defvjp(lambda x: (read(x), None), lambda _, g: (segment_sum(g, senders, nodes),))
    add = jax.custom_vjp[Array](lambda m: segment_sum(m, receivers, nodes, indices_are_sorted=True))
    add.defvjp(lambda m: (add(m), None), lambda _, g: (g[receivers],))

    def loss(parameters: list[Array]) -> Array:
        x, weights = parameters
        return mean_square(add(jnp.tanh(read(x) @ weights)))

    weights = draw_matrix(width, width, seed=1).astype(jnp.bfloat16)
    return Program(loss, [[normal((nodes, width), jnp.bfloat16), weights]])


def sparse_product(nodes: int, edges: int, width: int) -> Program:
    def loss(x: Array, weights: Array, places: Array) -> Array:
        return mean_square(BCOO((weights, places), shape=(nodes, nodes)) @ x)

    places = jnp.stack(random_edges(nodes, edges), 1)
    return Program(loss, [normal((nodes, width)), normal((edges,), seed=1), places])


def implicit_diffusion(nodes: int, edges: int, width: int) -> Program:
    """Five steps of `cg`, which is a `custom_linear_solve`."""

    def loss(start: Array, first: Array, second: Array) -> Array:
        senders, receivers = jnp.concatenate([first, second]), jnp.concatenate([second, first])

        def apply(x: Array) -> Array:
            return x - 0.01 * segment_sum(x[senders], receivers, nodes)

        return mean_square(jax.scipy.sparse.linalg.cg(apply, start, tol=0, maxiter=5)[0])

    return Program(loss, [normal((nodes, width)), *random_edges(nodes, edges // 2)])
