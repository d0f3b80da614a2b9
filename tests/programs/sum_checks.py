"""For generated programs of gathers and sums, whose numbers sum exactly in any order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.programs.helpers import has_atomics, in_float64, lowered_for_cuda, sites, with_gradients
from tests.tolerance import assert_rounded_once

everything = functools.partial(jaxops.accelerate, reproducible=True)
MODES = ["promise_in_bounds", "clip", "fill", None]


def halves(rng, shape, dtype=np.float32):
    return np.asarray(rng.integers(-2, 3, shape) / 2, dtype)


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_ids(rng, shape, rows, dtype=None):
    """Negative, and out of range on both sides."""
    dtype = np.dtype(dtype or pick(rng, ["int32", "int32", "int8", "int16", "uint8", "uint32"]))
    return rng.integers(0 if dtype.kind == "u" else -rows - 2, rows + 2, shape).astype(dtype)


def check(function, *arguments, is_taken=True):
    """Inside a gradient and around it, and in forward mode."""

    def tangent(function):
        def push(x, *rest):
            return jax.jvp(lambda x: function(x, *rest), [x], [jnp.ones_like(x)])[1]

        return push

    # On a GPU, `reproducible` refuses some of the sums that it cannot take.
    accelerated = functools.partial(everything, platform=None if is_taken else "cpu")

    def all_ways(wrap):
        around, inside = wrap(with_gradients(function)), with_gradients(wrap(function))
        return lambda *a: (inside(*a), around(*a), tangent(wrap(function))(*a))

    actual, plain = jax.jit(all_ways(accelerated))(*arguments), all_ways(lambda f: f)
    types = jax.make_jaxpr(plain)(*arguments).out_avals
    assert [jax.typeof(leaf) for leaf in jax.tree.leaves(actual)] == list(types)
    jax.tree.map(assert_rounded_once, actual, in_float64(plain, *arguments))
    found = sites(with_gradients(accelerated(function)), *arguments)
    assert any(site.startswith("taken") for site in found) == is_taken, found
    if is_taken:
        text = lowered_for_cuda(with_gradients(everything(function, platform="cuda")), *arguments)
        assert "jaxops_rows_map" in text and not has_atomics(text)
    return found


def nested(function, rng):
    """In some control flow, for a first argument of any shape."""

    def scanned(x, *rest):
        return lax.scan(lambda _, own: (None, function(own, *rest)), None, jnp.stack([x, -x]))[1]

    def branching(x, *rest):
        return lax.cond(x.sum() > 0, function, lambda *a: -function(*a), x, *rest)

    @jax.custom_jvp
    def doubling(x):
        return x

    doubling.defjvps(lambda tangent, *_: 2 * tangent)

    def with_a_rule(x, *rest):
        custom = jax.custom_jvp(function)
        custom.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
        return custom(x, *rest)

    plain = [function, jax.jit(function), jax.checkpoint(function), scanned, branching, with_a_rule]
    return pick(rng, [*plain, lambda x, *rest: function(doubling(x), *rest)])
