"""The ids that the programs share."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workload import draw_ids

CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))  # of the unit cube


def even_ids(rows: int, *shape: int, seed: int = 0) -> Array:
    return jnp.asarray(draw_ids(int(np.prod(shape)), rows, "uniform", seed).reshape(shape))


def word_ids(rows: int, *shape: int) -> Array:
    """The row of rank k has a share of about 1 / k."""
    rng = np.random.default_rng(0)
    ranks = (float(rows) ** rng.random(shape)).astype(np.int64) - 1
    return jnp.asarray(rng.permutation(rows)[ranks], jnp.int32)


def random_edges(nodes: int, edges: int) -> list[Array]:
    """Senders and receivers."""
    return [even_ids(nodes, edges, seed=seed) for seed in (1, 2)]


def local_edges(nodes: int, edges: int, reach: int) -> list[Array]:
    """As in a mesh or a neighbour list: the receivers are sorted, and the senders near them."""
    rng = np.random.default_rng(0)
    receivers = np.sort(rng.integers(0, nodes, edges))
    senders = (receivers + rng.integers(-reach, reach + 1, edges)) % nodes
    return [jnp.asarray(ids, jnp.int32) for ids in (senders, receivers)]
