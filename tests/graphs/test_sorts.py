"""How often a compiled program sorts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.cases import Ops, normal
from tests.tolerance import assert_close

pytestmark = pytest.mark.every_jax

NODES, EDGES = 400, 300  # With more edges, a CPU would sum narrow rows without their order.


def count_sorts(function, *arguments):
    """Ours, XLA's, and those of kernels that get unsorted ids (addressing 1) for a reduction."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    own = r"operation = [^2].*target = \{addressing = 1|jaxops_rows_duplicates.*addressing = 1"
    patterns = ['custom_call_target="jaxops_rows_sort"', r" sort\(|RadixSort", own]
    return sum(len(re.findall(pattern, text)) for pattern in patterns)


def network(ops):
    """Every op that takes `Groups`, with its gradient and that one's."""

    def loss(x, sources, targets):
        edges = ops.index_select(x, sources) * ops.index_select(x, targets, fill_value=0)
        weights = ops.segment_softmax(edges, targets, NODES)
        x += ops.gather_reduce(x, sources, targets, NODES, weights=weights)
        x += ops.gather_reduce(x, sources, targets, NODES, mode="max")
        x = ops.index_add(ops.index_update(x, targets, edges), sources, weights)
        bias = ops.gather_dot(x, x, sources, targets)
        x += ops.gather_attention(x, x, x, sources, targets, bias=bias)
        return jnp.sin(x + ops.segment_var(edges, targets, NODES)).sum()

    return jax.value_and_grad(loss)


@pytest.fixture
def graph(rng):
    sources = rng.integers(0, NODES, EDGES, np.int32)
    return normal(rng, (NODES, 2, 4)) / 4, sources, rng.integers(-50, NODES + 50, EDGES, np.int32)


@pytest.mark.usefixtures("kernels")
def test_that_a_kernels_own_sort_is_counted():
    def gradient(table, ids):
        return jax.grad(lambda t: Ops("native").embedding_bag(t, ids).sum())(table)

    assert count_sorts(gradient, np.ones((9, 8), np.float32), np.zeros((2, 3), np.int32)) == 1


@pytest.mark.usefixtures("kernels")
def test_each_array_of_plain_ids_is_sorted_once(graph):
    assert count_sorts(network(Ops("native")), *graph) == 2


@pytest.mark.usefixtures("kernels")
def test_once_under_vmap_too(graph):
    ops = Ops("native")

    def loss(x, ids):
        return ops.segment_softmax(ops.index_select(x, ids), ids, NODES).var()

    batch = [np.stack([array] * 3) for array in graph[:2]]
    assert count_sorts(jax.vmap(jax.grad(loss)), *batch) == 1


@pytest.mark.usefixtures("kernels")
def test_constant_ids_are_sorted_while_tracing(graph):
    step, (x, sources, targets) = network(Ops("native")), graph

    def closed(x):
        return step(x, sources, on_device)

    on_device = jnp.asarray(targets)
    assert count_sorts(closed, x) == 0
    orders = [
        c
        for c in jax.make_jaxpr(closed)(x).consts
        if c.shape == (EDGES,) and len(set(c.tolist())) == EDGES
    ]
    assert len(orders) <= 3  # The targets are both wrapped and not.
    for actual, expected in zip(jax.jit(closed)(x), jax.jit(step)(*graph), strict=True):
        assert_close(actual, expected, sizes=abs(expected).max())


@pytest.mark.parametrize("in_axes", [None, (None, 0, 0)])
def test_groups_are_never_sorted(graph, ops, in_axes):
    x, groups = graph[0], [jaxops.group(ids, NODES) for ids in graph[1:]]
    step = network(ops)
    if in_axes:  # The examples share `x`, so its gradient merges their orders.
        groups = jax.tree.map(lambda array: np.stack([array] * 2), groups)
        mapped = jax.vmap(
            lambda x, s, t: ops.gather_attention(x, x, x, s, t) + ops.gather_reduce(x, s, t),
            in_axes,
        )
        step = jax.grad(lambda *arguments: mapped(*arguments).var())
    assert count_sorts(step, x, *groups) == 0


def test_nor_in_second_derivatives_or_few_updates(graph, ops):
    def loss(x, groups):
        return ops.gather_attention(x, x, x, groups, groups).var()

    def curvature(x, groups):
        return jax.grad(lambda x: jax.grad(loss)(x, groups).var())(x)

    assert count_sorts(curvature, graph[0], jaxops.group(graph[1], NODES)) == 0
    table, few = jnp.ones((1000, 32), jnp.bfloat16), jaxops.group([7, 3, 7], 1000)
    assert count_sorts(ops.index_add, table, few, table[:3]) == 0
