"""Steps that are valid and unusual. Each is a kernel or is left, and gives the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.loops.checks import STEPS, normal
from tests.programs.loop_checks import assert_same_function


def inner_scan_of_keys(h):
    _, keys = lax.scan(lambda key, _: tuple(jax.random.split(key)), jax.random.key(0), length=6)
    key = lax.cond(h[0] > 0, lambda: keys[1], lambda: keys[(h[1] > 0).astype(np.int32)])
    return h * jax.random.uniform(key, h.shape, np.float32)


def keys_from_the_state(h):
    first = jax.random.fold_in(jax.random.key(0), (h[0] > 0).astype(np.int32))
    _, keys = lax.scan(lambda key, _: tuple(jax.random.split(key)), first, length=6)
    return h * jax.vmap(lambda key: jax.random.uniform(key, (), np.float32))(keys)


def inner_gradient_with_integers(h):
    def total(h):
        step = lambda c, x: ((c[0] + 1, jnp.sin(c[1] + x)), (c[0], c[1]))  # noqa: E731
        return lax.scan(step, (0, h[0]), h)[1][1].sum()

    return jax.grad(total)(h)


STEPS_BY_NAME = {
    "inner scan of keys": inner_scan_of_keys,
    "keys from the state": keys_from_the_state,
    "inner gradient": inner_gradient_with_integers,
    "inner scan of no steps": lambda h: h + lax.scan(lambda c, x: (c + x, x), h[0], h[:0])[0],
    "branch without results": lambda h: lax.cond(h[0] > 0, lambda: None, lambda: None) or h,
    "one branch": lambda h: lax.switch(h.argmax(), [jnp.sin], h),
    "by platform": lambda h: lax.platform_dependent(h, tpu=jnp.cos, default=jnp.sin),
    "empty pieces": lambda h: jnp.concatenate([h[:0], h]) + h[:0].sum() + h[:0].prod(),
    "wider bits": lambda h: h * lax.bitcast_convert_type(h.argmax().astype("i4"), "u1")[0],
    "applied scatter": lambda h: h + lax.stop_gradient(h).at[h.argmax()].apply(jnp.cos),
    "a window": lambda h: jnp.convolve(h, h[:3], "same"),
    "top two": lambda h: h * lax.top_k(h, 2)[0].sum(),
    "integer products": lambda h: (
        h * ((h > 0).astype(np.int32) @ jnp.arange(6, dtype=np.int32)) / 8
    ),
    "products of flags": lambda h: h * ((h > 0) @ (h < 1)),
    "searched": lambda h: jnp.interp(h, jnp.linspace(-2, 2, 9), jnp.arange(9.0) / 8),
    "small indices": lambda h: h[h.argsort().astype(np.uint8)] * h[h.argmax().astype(np.int8)],
    "placed": lambda h: jax.device_put(h) + jnp.asarray(h).copy() / 2,
    "constant": lambda h: jnp.ones_like(h),
    "determinant": lambda h: h * jnp.linalg.det(h[:4].reshape(2, 2) + jnp.eye(2)),
    "long chain": lambda h: [h := jnp.sin(h[::-1]) + 0.5 for _ in range(150)][-1],
}


@pytest.mark.parametrize("name", STEPS_BY_NAME)
def test_the_same_function(name, plans, rng):
    def loop(xs):
        return lax.scan(lambda h, x: (STEPS_BY_NAME[name](jnp.tanh(h + x)), h), xs[0], xs)

    assert_same_function(jax.vmap(loop), normal(rng, 3, STEPS, 6))
