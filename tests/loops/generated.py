"""Seeded random steps on arrays [batch, rows, columns]. Some mix the batch, and most do not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _shifted(x, y, w, axis):
    padding = [(int(i == axis), -int(i == axis), 0) for i in range(3)]
    return lax.pad(x, y.dtype.type(0.5), padding) * y


def _joined(x, y, w, axis):
    first, second = (lax.slice_in_dim(x, 0, 1, axis=axis), lax.slice_in_dim(y, 1, None, axis=axis))
    return jnp.concatenate([second, first], axis)


def _picked(x, y, w, axis):
    return x * jnp.take_along_axis(y, x.argmax(axis, keepdims=True), axis)


def _regrouped(x, y, w, axis):
    shape = [(x.shape[1], len(x), -1), (len(x), -1), (len(x), x.shape[2], -1)][axis]
    return jnp.roll(x.reshape(shape), 1, -1).reshape(x.shape) + y


def _relaxed(x, y, w, axis):
    return lax.fori_loop(0, 5, lambda i, z: jnp.sin(z + y.mean(axis, keepdims=True)), x)


OPERATIONS = [
    lambda x, y, w, axis: x * y + w[0],
    lambda x, y, w, axis: jnp.where(x > y, jnp.exp(-x * x), y / 2),
    lambda x, y, w, axis: jnp.logaddexp(x, y),
    lambda x, y, w, axis: jax.nn.softmax(x, axis) + y,
    lambda x, y, w, axis: x - y.mean(axis, keepdims=True),
    lambda x, y, w, axis: x * lax.stop_gradient(y).max(axis, keepdims=True),
    lambda x, y, w, axis: jnp.cumsum(x, axis) / 4,
    lambda x, y, w, axis: jnp.flip(x, axis) - y,
    lambda x, y, w, axis: x * lax.broadcasted_iota(x.dtype, x.shape, axis) / 8,
    lambda x, y, w, axis: x @ w,
    lambda x, y, w, axis: x @ y.mT @ x / 8,
    _shifted,
    _joined,
    _picked,
    _regrouped,
    _relaxed,
]


def generate(seed):
    """A loop, and its arguments in float64."""
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(2, 6)), int(rng.integers(2, 5)), int(rng.choice([2, 3, 7, 12]))
    steps, reverse = int(rng.integers(8, 14)), bool(rng.integers(2))
    recipe = [
        (OPERATIONS[rng.integers(len(OPERATIONS))], *rng.integers(3 + i, size=2), axis)
        for i, axis in enumerate(rng.choice(3, 6, p=[0.1, 0.4, 0.5]).tolist())
    ]

    def loop(weights, first, xs):
        def step(carry, x):
            *states, total = carry
            values = [*states, x]
            for operation, left, right, axis in recipe:
                values.append(operation(values[left], values[right], weights, axis))
            states = [jnp.tanh(values[-1] + x), jnp.tanh(values[-2] / 2 + values[-3] / 2)]
            return [*states, total + values[-4].sum(0)], values[4]

        return lax.scan(step, [first, -first, first[0]], xs, reverse=reverse)

    shapes = (shape[2], shape[2]), shape, (steps, *shape)
    return loop, [rng.standard_normal(one) / 2 for one in shapes]
