"""The modes and orders of differentiation, each as a transform in a function's first argument."""

import jax
import jax.numpy as jnp


def direction(array):
    """A tangent or cotangent that is exact in any dtype, and differs along every axis."""
    numbers = (jnp.arange(array.size) % 5 - 2) / 2
    return numbers.astype(array.dtype).reshape(array.shape)


def along_direction(arrays):
    """A scalar to which each element of a tree adds its share."""
    terms = (array * direction(array) for array in jax.tree.leaves(arrays))
    return sum(jnp.sum(term, dtype=jnp.promote_types(term.dtype, jnp.float32)) for term in terms)


def forward_mode(function):
    def with_tangents(first, *others):
        tangents = jax.tree.map(direction, first)
        return jax.jvp(lambda first: function(first, *others), (first,), (tangents,))

    return with_tangents


def reverse_mode(function):
    """Gives the results and a gradient, as `forward_mode` gives them and their tangents."""

    def loss(*arguments):
        results = function(*arguments)
        return along_direction(results), results

    def with_gradient(*arguments):
        gradient, results = jax.grad(loss, has_aux=True)(*arguments)
        return results, gradient

    return with_gradient
