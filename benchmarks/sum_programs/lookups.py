"""Lookups in language models, recommenders and point clouds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.recurrences.parts import Program, mean_square
from benchmarks.sum_programs.parts import even_ids, word_ids
from benchmarks.workload import normal


def token_embedding(rows: int, width: int, tokens: int) -> Program:
    """MaxText's default."""

    def loss(table: Array, ids: Array) -> Array:
        return mean_square(table.astype(jnp.bfloat16)[ids])

    return Program(loss, [normal((rows, width)), word_ids(rows, 4, tokens // 4)])


def one_hot_embedding(rows: int, width: int, tokens: int) -> Program:
    """MaxText's configurations for GPUs."""

    def loss(table: Array, ids: Array) -> Array:
        one_hot = jax.nn.one_hot(ids, rows, dtype=jnp.bfloat16)
        return mean_square(one_hot @ table.astype(jnp.bfloat16))

    return Program(loss, token_embedding(rows, width, tokens).arguments)


def padded_bags(rows: int, width: int, bags: int, length: int) -> Program:
    """Keras' EmbedReduce. Half of the ids are the padding, 0."""

    def loss(table: Array, ids: Array, weights: Array) -> Array:
        sums = (jnp.take(table, ids, 0) * weights[..., None]).sum(1)
        return mean_square(sums / weights.sum(1, keepdims=True))

    is_real = np.arange(length) < np.random.default_rng(0).integers(1, length + 1, (bags, 1))
    ids = word_ids(rows, bags, length) * is_real
    return Program(loss, [normal((rows, width)), ids, jnp.asarray(is_real, jnp.float32)])


def nearest_neighbours(batch: int, points: int, width: int, neighbours: int) -> Program:
    def loss(x: Array, ids: Array) -> Array:
        return mean_square(jnp.tanh(jnp.take_along_axis(x, ids, 1)))

    ids = even_ids(points, batch, points * neighbours, 1)
    return Program(loss, [normal((batch, points, width), jnp.bfloat16), ids])


def repeated_rows(rows: int, width: int, length: int) -> Program:
    """The counts fall short of the length, so `repeat` pads with the last row."""

    def loss(x: Array, counts: Array, factors: Array) -> Array:
        return jnp.tanh(jnp.repeat(x, counts, 0, total_repeat_length=length) * factors).mean()

    counts = jnp.full(rows, length // rows)
    return Program(loss, [normal((rows, width)), counts, normal((length, width), seed=1)])
