"""Potentials, grids and histograms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ops import segment_sum

from benchmarks.recurrences.parts import Program, draw_matrix, mean_square
from benchmarks.sum_programs.parts import CORNERS, even_ids, local_edges
from benchmarks.workload import normal


class _Potential(NamedTuple):
    embeddings: Array
    layers: list[tuple[Array, Array]]  # the radial weights, and those that mix the channels


def equivariant_forces(atoms: int, edges: int, width: int) -> Program:
    """As in NequIP and MACE, a message is channels x radial weights x harmonics."""

    def energy(positions: Array, model: _Potential, senders: Array, receivers: Array) -> Array:
        vectors = positions[receivers] - positions[senders] + 0.1
        lengths = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
        units = jnp.concatenate([jnp.ones_like(lengths), vectors / lengths], -1)
        harmonics = (units[:, :, None] * units[:, None, :]).reshape(edges, 16)
        h = model.embeddings
        for radial, mix in model.layers:
            weights = (jnp.sin(lengths * jnp.arange(1, 9)) / lengths) @ radial
            messages = (h[senders] * weights)[:, :, None] * harmonics[:, None, :]
            h = jnp.tanh(segment_sum(messages.reshape(edges, -1), receivers, atoms) / 50 @ mix)
        return h.sum()

    def loss(model: _Potential, positions: Array, *ends: Array) -> Array:
        return mean_square(jax.grad(energy)(positions, model, *ends))

    layers = [
        (draw_matrix(8, width, seed=seed), draw_matrix(16 * width, width, seed=seed + 1))
        for seed in (2, 4)
    ]
    model = _Potential(normal((atoms, width)), layers)
    return Program(loss, [model, normal((atoms, 3), seed=1), *local_edges(atoms, edges, 100)])


def finite_elements(side: int) -> Program:
    """As in JAX-FEM, hexahedra gather their nodes, apply a matrix and scatter."""

    def loss(displacements: Array, stiffness: Array, cells: Array) -> Array:
        forces = jnp.tanh(displacements[cells].reshape(-1, 24)) @ stiffness
        zeros = jnp.zeros_like(displacements)
        return mean_square(zeros.at[cells.ravel()].add(forces.reshape(-1, 3)))

    places = np.indices((side,) * 3).reshape(3, -1).T[:, None] + CORNERS
    cells = jnp.asarray(places @ [(side + 1) ** 2, side + 1, 1], jnp.int32)
    return Program(loss, [normal(((side + 1) ** 3, 3)), draw_matrix(24, 24, seed=1), cells])


def particle_in_cell(particles: int, side: int) -> Program:
    """Clustered particles are deposited on a grid, which `map_coordinates` reads back."""

    def loss(positions: Array) -> Array:
        corners = jnp.floor(positions)[:, None] + CORNERS
        shares = (1 - jnp.abs(positions[:, None] - corners)).prod(-1)
        coordinates = tuple(jnp.moveaxis(corners.astype(int) % side, -1, 0))
        grid = jnp.zeros((side,) * 3).at[coordinates].add(shares)
        read = jax.scipy.ndimage.map_coordinates(grid, list(positions.T), 1, mode="wrap")
        return mean_square(read)

    return Program(loss, [side / 2 + side * 3 / 32 * normal((particles, 3))])


def _hash_grid(points: int, levels: int, rows: int, dtype: str) -> Program:
    """Instant-NGP, with a table of `rows` for each level. The coarse ones are crowded."""
    sides = np.geomspace(16, 2048, levels).astype(np.float32)

    def loss(table: Array, positions: Array) -> Array:
        scaled = positions[None, :, None] * sides[:, None, None, None]
        corners = jnp.floor(scaled) + CORNERS
        x, y, z = jnp.moveaxis(corners.astype(jnp.uint32), -1, 0)
        ids = (x ^ y * np.uint32(2654435761) ^ z * np.uint32(805459861)) % rows
        ids += np.arange(levels, dtype=np.uint32)[:, None, None] * np.uint32(rows)
        shares = (1 - jnp.abs(scaled - corners)).prod(-1)
        return points * mean_square((table[ids] * shares[..., None]).sum(2) - 1)

    positions = jax.nn.sigmoid(normal((points, 3), seed=1))
    return Program(loss, [normal((levels * rows, 2), dtype), positions])


def hash_grid(points: int, levels: int, rows: int) -> Program:
    return _hash_grid(points, levels, rows, "float32")


def half_hash_grid(points: int, levels: int, rows: int) -> Program:
    return _hash_grid(points, levels, rows, "float16")


def weighted_histogram(count: int, bins: int) -> Program:
    def loss(weights: Array, ids: Array) -> Array:
        return mean_square(jnp.bincount(ids, weights, length=bins))

    return Program(loss, [normal((count,)), even_ids(bins, count)])
