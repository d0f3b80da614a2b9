"""What the message and segment ops give at their edges: masks, padding, options and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import Ops, normal, pull_back
from tests.tolerance import (
    assert_all_close,
    assert_close,
    assert_equal,
    assert_value_and_gradient,
)
from tests.transforms.helpers import round_trip

INF, NAN = np.inf, np.nan
VALUES = np.float32([1, 10, 100])[:, None, None]


@pytest.mark.quick
def test_attention_on_a_complete_graph_is_jax_nns(ops, rng):
    query, (key, value), bias = (
        normal(rng, (5, 4, 8)),
        normal(rng, (2, 6, 2, 8)),
        normal(rng, (4, 5, 6)),
    )
    targets, sources = np.indices((5, 6)).reshape(2, -1)
    out = ops.gather_attention(query, key, value, sources, targets, bias=bias.reshape(4, -1).T)
    assert_close(out, jax.nn.dot_product_attention(query, key, value, bias))
    expected = oracles.gather_attention(
        query, key, value, sources, targets, bias=bias.reshape(4, -1).T
    )
    assert_close(out, expected)


def test_a_traced_scale_gets_a_gradient(ops, rng):
    x, (sources, targets) = normal(rng, (4, 2, 3)), rng.integers(0, 4, (2, 11))

    def loss(o, scale):
        return o.gather_attention(x, x, x, sources, targets, scale=scale).sum()

    expected = oracles.gradient(lambda scale: loss(oracles, scale), [0.7])[0]
    assert_close(jax.jit(jax.grad(lambda scale: loss(ops, scale)))(0.7), expected, terms=256)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("bias", "out", "gradient"),
    [
        ([-INF, -INF, -INF], [0, 0, 0], [0, 0, 0]),
        ([1e4, 1e4, -INF], [5.5, 0, 0], [-2.25, 2.25, 0]),
        ([-3e38, 3e38, 0], [10, 0, 100], [0, 0, 0]),
        ([NAN, 0, 0], [NAN, 0, 100], [NAN, NAN, 0]),
    ],
)
def test_masked_and_extreme_logits(ops, bias, out, gradient):
    def attend(bias):
        return ops.gather_attention(None, None, VALUES, [0, 1, 2], [0, 0, 2], bias=bias[:, None])

    assert_value_and_gradient(attend, np.float32(bias), out, gradient)


def test_an_invalid_source_is_nan_and_has_no_gradient(ops):
    sources, targets = jnp.array([0, 3, 2, -1]), jnp.array([0, 0, 1, 3])
    assert_value_and_gradient(
        lambda v: ops.gather_attention(0 * v, VALUES, v, sources, targets),
        VALUES,
        [NAN, 100, 0],
        [1, 0, 1],
    )
    assert_value_and_gradient(
        lambda x: ops.gather_dot(x, VALUES, sources, targets), VALUES, [1, NAN, 1000, 0], [1, 0, 10]
    )
    for op in (ops.gather_dot, lambda x, *rest: ops.gather_attention(x, x, *rest)):
        with pytest.raises(ValueError, match=r"sources must be in \[0, 3\), but sources\[1\] is 3"):
            op(VALUES, VALUES, *map(np.asarray, (sources, targets)))


@pytest.mark.parametrize(("edges", "nodes", "heads"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty_arrays(ops, edges, nodes, heads):
    x, ids = jnp.ones((nodes, heads, 4)), jaxops.group(np.zeros(edges, np.int32), nodes)

    def everything(x):
        weights = jnp.ones((edges, heads, 4))
        return ops.gather_attention(x, x, x, ids, ids) + ops.gather_reduce(
            x, ids, ids, weights=weights
        )

    out, (gradient,) = pull_back(everything, [x], [], x)
    assert_equal(out, np.zeros(x.shape))
    assert_equal(gradient, np.zeros(x.shape))
    assert_equal(ops.gather_dot(x, x, ids, ids), np.zeros((edges, heads)))


@pytest.mark.every_jax
def test_the_transpose_of_attentions_gradient_is_its_tangent(ops, rng):
    (x, tangent), edges = normal(rng, (2, 4, 2, 4)), rng.integers(0, 4, (2, 11))
    _, vjp = jax.vjp(lambda x: ops.gather_attention(x, x, x, *edges), x)
    expected = oracles.derivative(
        lambda x: oracles.gather_attention(x, x, x, *edges), [x], [tangent]
    )
    assert_close(jax.linear_transpose(vjp, x)((tangent,))[0], expected, terms=256)


@pytest.mark.every_jax
def test_attention_on_symbolic_sizes(ops, rng):
    x, edges = normal(rng, (4, 2, 4)), rng.integers(0, 4, (2, 11), np.int32)

    def loss(o, x, edges):
        return (o.gather_attention(x, x, x, edges[0], edges[1]) ** 2).sum()

    specs = jax.export.symbolic_args_specs([x, edges], ["n, 2, 4", "2, e"])
    gradient = round_trip(jax.grad(lambda *arguments: loss(ops, *arguments)), *specs)(x, edges)
    assert_close(gradient, oracles.gradient(lambda x: loss(oracles, x, edges), [x])[0], terms=1024)


@pytest.mark.quick
def test_logsumexp_at_the_extremes(ops):
    data, ids = np.float32([-INF, -INF, 1e30, 1e30, -1e4, NAN]), [0, 0, 2, 2, 3, -1]
    assert_value_and_gradient(
        lambda x: ops.segment_logsumexp(x, ids, 4),
        data,
        np.float32([-INF, -INF, 1e30, -1e4]),
        [0, 0, 0.5, 0.5, 1, 0],
    )
    assert_equal(ops.segment_logsumexp([INF, 1, NAN, 1], [0, 0, 1, 1]), [INF, NAN])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("centre", [0, 1e6])
def test_variance_far_from_zero(ops, rng, dtype, centre):
    data, ids = (normal(rng, (3000, 2)) + centre).astype(dtype), rng.integers(0, 7, 3000)
    out, expected = ops.segment_var(data, ids, 7, ddof=1), oracles.segment_var(data, ids, 7, ddof=1)
    assert out.dtype == dtype
    assert_close(out, expected, terms=400, sizes=expected)


@pytest.mark.quick
def test_variance_of_few_equal_and_dropped_entries(ops):
    data, ids = np.float32([5, 0.1, 0.1, 0.1, 1, 3, NAN]), [0, 2, 2, 2, 3, 3, 9]
    assert_value_and_gradient(
        lambda x: ops.segment_var(x, ids, 4, ddof=1), data, [0, 0, 0, 2], [0, 0, 0, 0, -2, 2, 0]
    )
    assert_equal(ops.segment_var([1, 2], [0, 0]), [0.25])
    assert_equal(jaxops.segment_var([1j, -1j], [0, 0]), [1])


def _padded_loss(o, x, edge_data, sources, targets, graph_of_node, nodes, graphs):
    """Only the first `nodes` and `graphs` are real."""
    size = len(x)
    bias = o.gather_dot(x, x, sources, targets)
    x = x + o.gather_attention(x, x, x, sources, targets, bias=bias)
    x = x + o.gather_reduce(
        x, sources, targets, size, weights=o.segment_softmax(edge_data, targets, size)
    )
    x = x + o.gather_reduce(x, sources, targets, size, mode="max")
    x = x + o.segment_var(edge_data * o.index_select(x, sources), targets, size, ddof=1)
    pooled = [o.segment_logsumexp, o.segment_max, o.segment_mean]
    return x[:nodes].sum() + sum(
        pool(x, graph_of_node, graphs + 2)[:graphs].sum() for pool in pooled
    )


@pytest.mark.takes_turns
@pytest.mark.parametrize("padding", ["to a node", "out of range"])
def test_padded_batches_have_the_gradients_of_their_real_graphs(ops, rng, padding):
    """jraph adds a graph whose first node gets all padding edges, and then empty graphs."""
    floats, edges = (
        [normal(rng, (6, 2, 2)) / 2, normal(rng, (12, 2, 2))],
        rng.integers(0, 6, (2, 12)),
    )
    graphs = np.repeat([0, 1], 3)
    expected = oracles.gradient(lambda *f: _padded_loss(oracles, *f, *edges, graphs, 6, 2), floats)
    padded = [
        np.pad(one, [(0, more), (0, 0), (0, 0)]) for one, more in zip(floats, (3, 600), strict=True)
    ]
    edges = np.pad(edges, [(0, 0), (0, 600)], constant_values=6 if padding == "to a node" else -1)
    ids = [*(jaxops.group(own, 9) for own in edges), jaxops.group(np.append(graphs, [2] * 3), 4)]
    gradients = jax.jit(jax.grad(lambda f, ids: _padded_loss(ops, *f, *ids, 6, 2)))(padded, ids)
    padded_with_zeros = [
        np.pad(one, [(0, more), (0, 0), (0, 0)])
        for one, more in zip(expected, (3, 600), strict=True)
    ]
    assert_all_close(gradients, padded_with_zeros, terms=4096)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("weight_dtype", [None, jnp.bfloat16, np.float32])
def test_no_array_has_a_row_for_each_edge(weight_dtype):
    x, ids = jnp.zeros((100, 2, 64)), jnp.zeros(100_000, np.int32)
    weights = weight_dtype and jax.ShapeDtypeStruct((ids.size, 2, 64), weight_dtype)

    def loss(x, weights, ids):
        ops = Ops("native")
        if weights is not None:
            return (ops.gather_reduce(x, ids, ids, 100, weights=weights) ** 2).sum()
        return (
            ops.gather_attention(x, x, x, ids, ids, bias=ops.gather_dot(x, x, ids, ids)) ** 2
        ).sum()

    memory = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ids.size * 128 * 2 / 2


X, IDS = np.ones((3, 2, 4), np.float32), [0, 1]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.gather_reduce(X, IDS, IDS), "num_segments is needed, unless"),
        (lambda: jaxops.gather_reduce(X, IDS, IDS, 3, weights=X[:2, :1]), r"shape \(2, 2, 4\)"),
        (
            lambda: jaxops.gather_dot(X[:, 0, 0], X[:, 0, 0], IDS, IDS),
            r"x must be \[nodes, width\]",
        ),
        (lambda: jaxops.gather_dot(X, X[..., :3], IDS, IDS), "with rows like those of x"),
        (lambda: jaxops.gather_attention(X[0], X, X, IDS, IDS), r"query must be \[nodes, heads"),
        (lambda: jaxops.gather_attention(None, X, X, IDS, IDS), "both be given, or both be None"),
        (
            lambda: jaxops.gather_attention(X, X[:2], X, IDS, IDS),
            r"key must have shape \(3, 2, 4\)",
        ),
        (lambda: jaxops.gather_attention(X[:, :1], X, X, IDS, IDS), "2 heads of key must divide"),
        (lambda: jaxops.gather_attention(X, X, X * 1j, IDS, IDS), "value must be real"),
        (lambda: jaxops.gather_attention(X, X, X, IDS, IDS, bias=[0, 0]), r"bias must have shape"),
        (lambda: jaxops.gather_attention(X, X, X, IDS, IDS, scale="1"), "scale must be a real"),
        (lambda: jaxops.segment_logsumexp([1j], [0]), "data must be real"),
        (lambda: jaxops.segment_var([1.0], [0], ddof=-1), "ddof must not be negative"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
