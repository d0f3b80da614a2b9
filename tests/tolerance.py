"""The one tolerance policy: float32 (or float64) arithmetic, rounded once to the result's dtype.

Each element is bounded by its own terms, never by the array's largest. A long sum is best tested on
`fractions`, which add up exactly in any order.
"""

import jax
import jax.numpy as jnp
import numpy as np


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def fractions(rng, shape, dtype=np.float32):
    """In [-2, 2], with so few bits that 250,000 of them, or 4,000 products, sum exactly. They have
    enough that a sum in any narrower type does not."""
    unit = 2**18 if np.dtype(dtype) == np.float64 else 2**5
    return (rng.integers(-2 * unit, 2 * unit + 1, shape) / unit).astype(dtype)


def _assert_within(actual, expected, bound, name=""):
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite], name)
    actual, expected, bound = (a[is_finite] for a in np.broadcast_arrays(actual, expected, bound))
    (wrong,) = np.nonzero(~(abs(actual - expected) <= bound))
    assert wrong.size == 0, (
        f"{name} has {wrong.size} wrong elements of {actual.size}, such as {actual[wrong[:3]]} for "
        f"{expected[wrong[:3]]}, which may be off by {bound[wrong[:3]]}"
    )


def _arithmetic_eps(dtype):
    return min(float(jnp.finfo(dtype).eps), float(np.finfo(np.float32).eps))


def assert_close(actual, expected, terms=16, sizes=None, *, at_random=False):
    """An element is a sum of up to `terms` terms, whose magnitudes add up to its item of `sizes`.

    Its rounding errors grow with the root of `terms`. The default suits a short sum of terms that
    are about 1. Rounding `at_random` gives either neighbour, not the nearer.
    """
    actual, expected = np.asarray(actual), wide(expected)
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        return assert_equal(actual, expected)
    info, own = jnp.finfo(actual.dtype), np.where(np.isfinite(expected), abs(expected), 0)
    sizes = np.maximum(own, 1) if sizes is None else sizes
    rounding = (
        float(info.eps) / (1 if at_random else 2) * np.maximum(own, float(info.smallest_normal))
    )
    _assert_within(
        actual, expected, rounding + 2 * _arithmetic_eps(info.dtype) * np.sqrt(terms) * sizes
    )


def assert_all_close(actual, expected, terms=16):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, terms)


def assert_rounded_once(actual, exact):
    """For sums that are exact in the accumulation dtype."""
    with np.errstate(over="ignore"):
        assert_equal(actual, wide(exact).astype(actual.dtype))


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

    An element's terms come from all units, so they are as large as those of its row, its column or
    its array typically are. Their errors mostly cancel, and the cells forget old ones: no element
    is off by more than a few roundings, and the whole by less than one.
    """
    expected = wide(expected)
    own = np.where(np.isfinite(expected), abs(expected), 0)

    def rms(axes):  # A few elements may all be small by chance, whatever their terms are.
        counts = np.count_nonzero(own, axes, keepdims=True)
        return np.sqrt(
            ((own**2).sum(axes, keepdims=True) + 0.25 * (axes is None)) / np.maximum(counts, 1)
        )

    rows, columns = (-1, tuple(range(own.ndim - 1))) if own.ndim > 1 else (None, None)
    typical = np.maximum(rms(None), np.maximum(rms(rows), rms(columns)))
    error = float(jnp.finfo(operand_dtype).eps) + _arithmetic_eps(operand_dtype) * np.sqrt(terms)
    # Errors are products of rounded factors, so the largest of n grows with the log of n.
    roundings = 2 + np.log(max(own.size, 1)) / 2
    _assert_within(
        actual, expected, np.where(own > 0, error * (own + roundings * typical), 0), name
    )
    if np.count_nonzero(own) >= 100:
        assert relative_error(wide(actual)[own > 0], expected[own > 0]) < error, name


def relative_error(actual, expected):
    return float(np.linalg.norm(wide(actual) - expected) / np.linalg.norm(expected))
