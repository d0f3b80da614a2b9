"""A call of `linear_scan` with random inputs, made on jaxops and on the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests import oracles
from tests.tolerance import assert_close, wide


def summed_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def expected(a, b, initial, dh, axis, reverse):
    """h, and the gradients of a, b and `initial`. JAX's cotangents are not conjugated."""
    h = oracles.linear_scan(a, b, initial, axis=axis, reverse=reverse)

    def in_order(array):
        return np.moveaxis(np.broadcast_to(wide(array), b.shape), axis, 0)[:: -1 if reverse else 1]

    def as_given(array):
        return np.moveaxis(array[:: -1 if reverse else 1], 0, axis)

    factors, states, db = in_order(a), in_order(h), in_order(dh).astype(h.dtype)
    for t in reversed(range(len(db) - 1)):
        db[t] += factors[t + 1] * db[t + 1]
    first = np.broadcast_to(0 if initial is None else wide(initial), (1, *states.shape[1:]))
    da = summed_to(as_given(db * np.concatenate([first, states[:-1]])), a.shape)
    d_initial = None if initial is None else summed_to(factors[0] * db[0], initial.shape)
    return h, da, as_given(db), d_initial


@dataclasses.dataclass(frozen=True)
class Problem:
    shape: tuple
    a_shape: tuple | None = None  # if not that of b
    dtype: str = "float32"
    axis: int = 1
    reverse: bool = False
    has_initial: bool = True

    def __str__(self):
        return "-".join(str(value).replace(" ", "") for value in dataclasses.astuple(self))

    def draw(self, rng):
        """a, b, initial and the cotangent. Some factors are past 1, and some are 0."""
        dtype = jnp.dtype(self.dtype)

        def turned(values):
            turn = np.exp(2j * np.pi * rng.random(values.shape)) if dtype.kind == "c" else 1
            return np.asarray(values * turn).astype(dtype)

        shape = self.shape if self.a_shape is None else self.a_shape
        is_constant = ((1,) * (len(self.shape) - len(shape)) + shape)[self.axis] == 1
        a = rng.uniform(0.8, 0.99 if is_constant else 1.05, shape)
        a = a * rng.choice([-1, 0, 1], shape, p=[0.3, 0.01, 0.69])
        b, dh = (turned(rng.standard_normal(self.shape)) for _ in "12")
        initial = turned(rng.standard_normal(np.delete(self.shape, self.axis)))
        return turned(a), b, initial if self.has_initial else None, dh

    def op(self, implementation):
        options = {"axis": self.axis, "reverse": self.reverse, "implementation": implementation}
        return lambda *arguments: jaxops.linear_scan(*arguments, **options)

    def with_gradients(self, implementation):
        def both(a, b, initial, dh):
            h, pull_back = jax.vjp(self.op(implementation), a, b, initial)
            return h, *pull_back(dh)

        return both

    def assert_close(self, actual, *arguments):
        """Each element is bounded by the sizes of its own terms."""
        values = expected(*arguments, self.axis, self.reverse)
        sizes = expected(*jax.tree.map(lambda x: abs(wide(x)), arguments), self.axis, self.reverse)
        # The gradient of `a` is a product with the stored h, and at times with the stored db.
        coarseness = max(float(jnp.finfo(self.dtype).eps / np.finfo(np.float32).eps) / 8, 1)
        for i, (one, value, size) in enumerate(zip(actual, values, sizes, strict=True)):
            if value is not None:
                assert one.dtype == self.dtype
                assert_close(one, value, 64, size * (coarseness if i == 1 else 1))

    def check(self, implementation, rng):
        arguments = self.draw(rng)
        with jax.enable_x64(self.dtype in ("float64", "complex128")):
            self.assert_close(jax.jit(self.with_gradients(implementation))(*arguments), *arguments)
