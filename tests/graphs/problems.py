"""Graphs too large for the loop oracles, and checks of the message ops on them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.cases import normal
from tests.graphs.oracle import check_attention
from tests.ops.reductions import (
    check,
    draw,
    draw_for,
    draw_ids,
    draw_weights,
    reduce_entries,
    scatter_sum,
)
from tests.tolerance import assert_close


def draw_edges(rng, count, nodes, skew="zipf", is_sorted=False):
    """With a tenth of padding among the targets, on both sides."""
    sources, targets = (draw_ids(rng, count, nodes, skew) for _ in "st")
    targets = np.where(rng.random(count) < 0.1, rng.choice([-1, -nodes - 1, nodes], count), targets)
    return sources, (np.sort(targets) if is_sorted else targets).astype(np.int32)


def as_given(form, sources, targets, nodes):
    if "groups" not in form:
        return [sources, targets]
    return [
        jaxops.group(sources, nodes),
        jaxops.group(targets, nodes, indices_are_sorted="sorted" in form),
    ]


def check_messages(ops, rng, form, dtype, row, count, nodes, mode="sum", weight=None, skew="zipf"):
    """`weight` is the shape of an edge's weights."""
    sources, targets = draw_edges(rng, count, nodes, skew, "sorted" in form)
    x, cotangent = draw_for(mode, rng, (nodes, *row), dtype), draw(rng, (nodes, *row), dtype)
    floats = [x] if weight is None else [x, draw_weights(rng, (count, *weight), dtype)]
    (kept,) = np.nonzero((targets >= 0) & (targets < nodes))

    def oracle(cotangent, x, weights=None):
        if is_by_feature := weight == row:
            x, cotangent = x[..., None], cotangent[..., None]
        own = None if weights is None else weights[kept]
        out, gradients = reduce_entries(
            x, sources[kept], targets[kept], nodes, mode, cotangent, own
        )
        if is_by_feature:
            out, gradients[0] = out[..., 0], gradients[0][..., 0]
        return out, [gradients[0], *(scatter_sum(g, kept, count) for g in gradients[1:])]

    def reduce(x, *rest):
        options = {"weights": rest[0] if len(rest) == 3 else None, "mode": mode}
        return ops.gather_reduce(
            x, *rest[-2:], nodes, indices_are_sorted=form == "sorted", **options
        )

    check(reduce, floats, as_given(form, sources, targets, nodes), cotangent, oracle)


def attention_with_gradients(ops, is_sorted=False):
    def run(query, key, value, bias, sources, targets, cotangent):
        def attend(query, key, value, bias):
            options = {"bias": bias, "scale": 0.25, "indices_are_sorted": is_sorted}
            return ops.gather_attention(query, key, value, sources, targets, **options)

        out, vjp = jax.vjp(attend, query, key, value, bias)
        return attend(query, key, value, bias), out, *vjp(cotangent)

    return jax.jit(run)


def check_edges(ops, rng, form, dtype, heads, widths, edges, nodes, offset=0):
    key_width, value_width = widths
    shapes = [(nodes, heads, width) for width in (key_width, key_width, value_width, value_width)]
    query, key, value, cotangent = (normal(rng, shape).astype(jnp.dtype(dtype)) for shape in shapes)
    bias = normal(rng, (len(edges[0]), heads)) + np.float32(offset)
    bias[rng.random(bias.shape) < 0.1] = -np.inf
    floats = query, key, value, bias.astype(np.promote_types(query.dtype, np.float32))
    run = attention_with_gradients(ops, form == "sorted")
    plain, *results = run(*floats, *as_given(form, *edges, nodes), cotangent)
    check_attention([plain, *results[1:]], *floats, *edges, cotangent, 0.25)
    assert_close(results[0], plain)
