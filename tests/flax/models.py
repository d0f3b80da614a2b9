"""A model with sparse tables, and its twin in float64 NumPy. One loss serves both."""

import jax
import numpy as np
from flax import nnx

import jaxops.nnx
from tests import oracles
from tests.tolerance import assert_close, wide

WIDTH = 3
IDS = np.array([[4, 9], [4, 2], [1, 4], [9, 9]], np.int32)


def random_init(key, shape, dtype=np.float32):
    """Seeded by the shape, and with nothing to compile."""
    return jax.numpy.asarray(np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype))


class Model(nnx.Module):
    def __init__(self, implementation=None, **options):
        options |= {"sparse": True, "embedding_init": random_init, "rngs": nnx.Rngs(0)}
        self.words = jaxops.nnx.Embed(13, WIDTH, implementation=implementation, **options)
        self.bags = jaxops.nnx.EmbeddingBag(11, WIDTH, implementation=implementation, **options)
        # Shaped as a table is, which must not make it one.
        self.kernel = nnx.Param(random_init(None, (13, WIDTH))[::-1])


def arrays_of(model):
    """Also of a model's gradients."""
    get = model.__getitem__ if isinstance(model, nnx.State) else model.__getattribute__
    tables = [get(name) for name in ("words", "bags")]
    tables = [t["embedding"] if isinstance(t, nnx.State) else t.embedding for t in tables]
    return [np.asarray(variable[...]) for variable in (*tables, get("kernel"))]


class _TwinTable:
    def __init__(self, function, table):
        self.function, self.embedding = function, table

    def __call__(self, *arguments, **options):
        return self.function(self.embedding, *arguments, **options)

    def attend(self, query):
        return query @ self.embedding.T


class Twin:
    def __init__(self, words, bags, kernel):
        self.words = _TwinTable(oracles.embedding, wide(words))
        self.bags, self.kernel = _TwinTable(oracles.embedding_bag, wide(bags)), wide(kernel)


def features(model, ids):
    """`words` is looked up twice."""
    return model.words(ids[..., 0]) * model.bags(ids) + model.words(ids[..., 1])


def loss(model, ids):
    return ((features(model, ids) @ model.kernel[...].T) ** 2).sum() / 16


def expected_gradients(function, arrays, *arguments):
    return oracles.gradient(lambda *point: function(Twin(*point), *arguments), arrays)


def assert_gradients(dense, function, arrays, *arguments):
    expected = expected_gradients(function, arrays, *arguments)
    for actual, wanted in zip(arrays_of(dense), expected, strict=True):
        assert_close(actual, wanted, 64)


def makers_of_large_arrays(jaxpr, rows):
    """The primitives that compute an array with an axis of `rows`. A view does not count."""
    found = []
    for equation in jaxpr.eqns:
        bodies = [*jax.extend.core.jaxprs_in_params(equation.params)]
        sizes = [v.aval.size for v in equation.outvars if rows in getattr(v.aval, "shape", ())]
        name = equation.primitive.name
        is_view = name in ("broadcast_in_dim", "reshape") and sizes == [
            equation.invars[0].aval.size
        ]
        if bodies:
            found += [name for body in bodies for name in makers_of_large_arrays(body, rows)]
        elif any(sizes) and not is_view and name != "optimization_barrier":
            found.append(name)
    return found
