"""Moves the axis of a `vmap` into and out of another, for every array of a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def join_axis(tree: Any, axis: int) -> Any:
    """Merges the first axis into the one that is then at `axis`, as its major part."""

    def join(array: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)

    return jax.tree.map(join, tree)


def split_axis(tree: Any, axis: int, size: int, each: int) -> Any:
    """Undoes `join_axis`, where the two axes had sizes `size` and `each`."""

    def split(array: Array) -> Array:
        shape = (*array.shape[:axis], size, each, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    return jax.tree.map(split, tree)


def leading_shape(tree: Any, count: int) -> tuple[int, ...]:
    """What the first `count` axes broadcast to."""
    return jnp.broadcast_shapes(*(array.shape[:count] for array in jax.tree.leaves(tree)))


def over_leading_axes(function: Callable[[Any], Any], tree: Any, count: int) -> Any:
    """Maps `function` over the first `count` axes. An array is shared along an axis of size 1."""
    if count == 0:
        return function(tree)
    leaves, structure = jax.tree.flatten(tree)
    axes = [None if leaf.shape[0] == 1 else 0 for leaf in leaves]

    def one(*leaves: Array) -> Any:
        return over_leading_axes(function, jax.tree.unflatten(structure, leaves), count - 1)

    mapped = jax.vmap(one, axes, axis_size=leading_shape(tree, 1)[0])
    return mapped(*(leaf[0] if leaf.shape[0] == 1 else leaf for leaf in leaves))
