"""Broadcast arithmetic's operands and oracle."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.cases import Ops, pull_back
from tests.tolerance import assert_close, wide

NAMES = ["add", "subtract", "multiply", "divide"]
FLOATS = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]


def draw(rng, shape, dtype=np.float32):
    """Signed, and away from zero."""
    return np.asarray(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def oracle(name, x, y, cotangent):
    """The result and both gradients."""
    x, y, cotangent = wide(x), wide(y), wide(cotangent)
    slopes = {"add": (1, 1), "subtract": (1, -1), "multiply": (y, x), "divide": (1 / y, -x / y**2)}

    def gradient(operand, slope):
        aligned = (1,) * (cotangent.ndim - operand.ndim) + operand.shape
        axes = tuple(axis for axis, size in enumerate(aligned) if size == 1)
        return np.sum(cotangent * slope, axes).reshape(operand.shape)

    return getattr(np, name)(x, y), tuple(map(gradient, (x, y), slopes[name]))


def value_and_gradients(op, x, y, cotangent):
    return jax.jit(lambda *arguments: pull_back(op, arguments[:2], [], arguments[2]))(
        x, y, cotangent
    )


def check_kernel(name, shapes, dtypes):
    rng = np.random.default_rng(0)
    x, y = (draw(rng, *operand) for operand in zip(shapes, dtypes, strict=True))
    with jax.enable_x64(True):
        cotangent = draw(rng, np.broadcast_shapes(*shapes), jnp.promote_types(*dtypes))
        first, again = (
            value_and_gradients(getattr(Ops("native"), name), x, y, cotangent)[1] for _ in "12"
        )
    assert [a.tobytes() for a in first] == [a.tobytes() for a in again]
    # The kernels block their sums, so a long one errs no more than a short one of its sizes.
    sizes = oracle(name, abs(x), abs(y), abs(cotangent))[1]
    for actual, expected, size in zip(first, oracle(name, x, y, cotangent)[1], sizes, strict=True):
        assert_close(actual, expected, terms=4, sizes=abs(size))
