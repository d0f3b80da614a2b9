"""Attention and its gradients in float64, for graphs too large for the loop oracles."""

import numpy as np

from tests.ops.reductions import scatter_sum
from tests.tolerance import assert_close, wide


def check_attention(results, query, key, value, bias, sources, targets, cotangent, scale):
    """`results` are the output and the four gradients. An end out of range drops an edge."""
    (kept,) = np.nonzero(
        (sources >= 0) & (sources < len(key)) & (targets >= 0) & (targets < len(query))
    )
    s, t, rows = sources[kept], targets[kept], len(query)
    q, k, v, g = wide(query)[t], wide(key)[s], wide(value)[s], wide(cotangent)[t]
    logits = scale * (q * k).sum(-1) + wide(bias)[kept]
    largest = np.full((rows, value.shape[1]), -1e300)
    np.maximum.at(largest, t, logits)
    powers = np.exp(logits - largest[t])
    weights = powers / np.maximum(scatter_sum(powers, t, rows), 1)[t]

    def everything(weights, q, k, v, g, sign):
        pulls = weights * (g * v).sum(-1)
        slopes = pulls + sign * weights * scatter_sum(pulls, t, rows)[t]
        return [
            scatter_sum(weights[..., None] * v, t, rows),
            scatter_sum(scale * slopes[..., None] * k, t, rows),
            scatter_sum(scale * slopes[..., None] * q, s, len(key)),
            scatter_sum(weights[..., None] * g, s, len(key)),
            scatter_sum(slopes, kept, len(sources)),
        ]

    # A weight's relative error is the absolute one of its logit, and so follows that one's terms.
    spread = scale * abs(q * k).sum(-1) + np.where(weights > 0, abs(logits - largest[t]), 0)
    spread += scatter_sum(weights * spread, t, rows)[t]
    sizes = everything(weights * (1 + spread), abs(q), abs(k), abs(v), abs(g), 1)
    for actual, expected, size in zip(
        results, everything(weights, q, k, v, g, -1), sizes, strict=True
    ):
        assert_close(actual, expected, sizes=size + 1e-30)  # below which powers underflow
