"""The one tolerance policy: float32 (or float64) arithmetic, rounded once to the result's dtype."""

import jax
import jax.numpy as jnp
import numpy as np


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def effective_terms(terms, implementation):
    """The kernels block a long sum. XLA's scatter adds its terms one by one, so when they are
    equal their errors do not cancel, and grow with the length itself rather than its root."""
    return terms if implementation == "native" else terms**2


def assert_close(actual, expected, terms=16):
    """`terms` bounds the length of the sums. Their rounding errors grow with its root."""
    actual, expected = np.asarray(actual), wide(expected)
    assert actual.shape == expected.shape
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        np.testing.assert_array_equal(wide(actual), expected)
        return
    eps = float(jnp.finfo(actual.dtype).eps)
    arithmetic_eps = min(eps, float(np.finfo(np.float32).eps))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    atol = 2 * arithmetic_eps * np.sqrt(terms) * scale
    np.testing.assert_allclose(wide(actual), expected, rtol=eps / 2, atol=atol)


def assert_all_close(actual, expected, terms=16):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, terms)


def assert_equal(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_array_equal(wide(actual), wide(expected))


def assert_value_and_gradient(function, x, value, gradient, cotangent=1):
    """Exactly, with both flattened."""
    out, vjp = jax.vjp(function, jnp.asarray(x))
    assert_equal(out.ravel(), value)
    assert_equal(vjp(jnp.full_like(out, cotangent))[0].ravel(), gradient)


def assert_close_after_steps(actual, expected, operand_dtype, terms, name=""):
    """For a recurrence, which rounds its products' operands at every step.

    The cells forget old errors, so they stay at a few roundings of the largest value.
    """
    eps = float(jnp.finfo(operand_dtype).eps)
    arithmetic_eps = min(eps, float(np.finfo(np.float32).eps))
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    atol = (3 * eps + 2 * arithmetic_eps * np.sqrt(terms)) * scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=name)


def relative_error(actual, expected):
    return float(np.linalg.norm(wide(actual) - expected) / np.linalg.norm(expected))
