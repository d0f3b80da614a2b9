"""Compares a function under `accelerate` with itself, in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.tolerance import wide


def is_float(array):
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def with_gradients(function):
    """In every float argument, for cotangents that are exact in any dtype."""

    def both(*arguments):
        leaves, tree = jax.tree.flatten(arguments)
        floats = {i: leaf for i, leaf in enumerate(leaves) if is_float(leaf)}

        def own(floats):
            return function(*tree.unflatten(floats.get(i, leaf) for i, leaf in enumerate(leaves)))

        def cotangent(array):
            numbers = (np.arange(array.size).reshape(array.shape) % 5 - 2) / 2
            return jnp.zeros_like(array) + numbers.astype(array.dtype)

        results, pull_back = jax.vjp(own, floats)
        return results, pull_back(jax.tree.map(cotangent, results))

    return both


def in_float64(function, *arguments):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        widened = jax.tree.map(lambda array: wide(array) if is_float(array) else array, arguments)
        return jax.device_get(jax.jit(function)(*widened))


def sites(function, *arguments, op=None):
    """What `accelerate` did with each."""
    rows = jaxops.explain(function, *arguments).rows
    sums = ["gather", "scatter-add", "scatter-sub", "reduce_sum", "dot_general"]
    kinds = [op] if op else [*sums, "scan"]
    return [f"{row.form}: {row.reason}" for row in rows if row.op in kinds]


def lowered_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def has_atomics(text):
    """Whether StableHLO has a scatter of floats."""
    return bool(re.search(r'"stablehlo\.scatter"[^^]*\^bb0\(%\w+: tensor<b?f', text))
