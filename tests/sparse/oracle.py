"""Tables' gradients and the optimizers' steps in float64 NumPy, from the documented formulas."""

import numpy as np

from jaxops import Bags
from tests.tolerance import assert_close, wide

RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def bag_gradient(
    cotangent,
    table,
    indices,
    offsets=None,
    *,
    mode="mean",
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=None,
    scale_grad_by_freq=False,
):
    """The dense gradient, and which rows were looked up."""
    if isinstance(indices, Bags):
        (indices, offsets, per_sample_weights), include_last_offset = indices, True
    ids, table = np.ravel(indices).tolist(), wide(table)
    weights = np.ones(len(ids)) if per_sample_weights is None else wide(per_sample_weights).ravel()
    if offsets is None:
        *shape, length = np.shape(indices)
        bounds = [bag * length for bag in range(int(np.prod(shape)) + 1)]
    else:
        bounds = np.asarray(offsets).tolist() + ([] if include_last_offset else [len(ids)])
    padding = None if padding_idx is None else padding_idx % len(table)
    gradient, counts = np.zeros(table.shape), np.zeros(len(table), int)
    for bag, own in enumerate(wide(cotangent).reshape(len(bounds) - 1, table.shape[1])):
        members = [e for e in range(bounds[bag], bounds[bag + 1]) if ids[e] != padding]
        valid = [e for e in members if 0 <= ids[e] < len(table)]
        for place, e in enumerate(valid):
            share = weights[e] / (len(members) if mode == "mean" else 1)
            if mode in ("max", "min"):
                share = getattr(np, f"arg{mode}")(table[[ids[e] for e in valid]], axis=0) == place
            gradient[ids[e]] += share * own
            counts[ids[e]] += 1
    return gradient / (np.maximum(counts, 1)[:, None] if scale_grad_by_freq else 1), counts > 0


def embedding_gradient(cotangent, table, indices, **options):
    return bag_gradient(cotangent, table, np.reshape(indices, (-1, 1)), mode="sum", **options)


def step(rule, table, state, gradient, is_used, rate, b1=0.9, b2=0.999, eps=None, weight_decay=0):
    """The next table and (steps, means, squares). Adam is `torch.optim.SparseAdam`."""
    steps, table, g = int(state[0]) + 1, wide(table), gradient[is_used]
    means, squares = (None if array is None else wide(array) for array in state[1:])
    if rule == "sgd":
        direction = g
    elif rule == "adam":
        means[is_used] = m = b1 * means[is_used] + (1 - b1) * g
        squares[is_used] = v = b2 * squares[is_used] + (1 - b2) * g**2
        direction = np.sqrt(1 - b2**steps) / (1 - b1**steps) * m / (np.sqrt(v) + (eps or 1e-8))
    else:
        squares[is_used] += g**2 if rule == "adagrad" else (g**2).mean(axis=1)
        own = squares[is_used] if rule == "adagrad" else squares[is_used, None]
        direction = g / np.sqrt(own + (eps or 1e-7))
    table[is_used] -= rate * (direction + weight_decay * table[is_used])
    return table, (steps, means, squares)


def assert_step(rule, new, old, gradient, is_used, rate, terms=16, **options):
    """`new` and `old` are (table, state). Rows that were not looked up must keep their bits."""
    table, (steps, *arrays) = step(rule, *old, gradient, is_used, rate, **options)
    assert new[1].steps == steps
    each = zip([new[0], *new[1][1:]], [old[0], *old[1][1:]], [table, *arrays], strict=True)
    for actual, before, expected in each:
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert actual.dtype == before.dtype
            assert_close(actual, expected, terms, at_random=actual.dtype.itemsize == 2)
            assert np.asarray(actual)[~is_used].tobytes() == np.asarray(before)[~is_used].tobytes()


def quarters(rng, shape, dtype=np.float32):
    """Values whose sums are exact in any order, so that a step's errors are its formula's alone."""
    return (rng.integers(-8, 9, shape) / 4).astype(dtype)


def warm_state(rng, optimizer, table):
    """As after some training. Under Adam a row then moves even if its gradient is zero."""
    state = optimizer.init(table)

    def draw(like, low):
        return None if like is None else rng.uniform(low, 1, like.shape).astype(like.dtype)

    return type(state)(np.int32(3), draw(state.means, -1), draw(state.squares, 0.25))
