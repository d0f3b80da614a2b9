"""Each op as a float64 NumPy loop, written from the API reference and not from the engine."""

import dataclasses

import numpy as np

from tests.tolerance import wide

_REDUCERS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


def _reduce(groups, row_shape, mode, empty=0):
    out = np.full((len(groups), *row_shape), empty, np.float64)
    for position, rows in enumerate(groups):
        if rows:
            out[position] = _REDUCERS[mode](rows, axis=0)
    return out


def _row(table, index):
    return wide(table[index]) if 0 <= index < len(table) else np.full(table.shape[1:], np.nan)


def embedding(table, indices):
    rows = [_row(table, index) for index in np.ravel(indices)]
    return np.reshape(rows, (*np.shape(indices), table.shape[1]))


def embedding_bag(
    table,
    indices,
    offsets=None,
    *,
    mode="mean",
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=None,
):
    ids = np.ravel(indices)
    weights = np.ones(len(ids)) if per_sample_weights is None else wide(per_sample_weights).ravel()
    if offsets is None:
        shape, length = indices.shape[:-1], indices.shape[-1]
        bounds = [bag * length for bag in range(int(np.prod(shape)) + 1)]
    else:
        bounds = list(offsets) if include_last_offset else [*offsets, len(ids)]
        shape = (len(bounds) - 1,)
    padding = None if padding_idx is None else padding_idx % len(table)
    bags = [
        [
            weights[e] * _row(table, ids[e])
            for e in range(bounds[b], bounds[b + 1])
            if ids[e] != padding
        ]
        for b in range(len(bounds) - 1)
    ]
    return _reduce(bags, table.shape[1:], mode).reshape(*shape, table.shape[1])


def divided_by_frequency(table, used_ids):
    counts = [max(list(np.ravel(used_ids)).count(row), 1) for row in range(len(table))]
    return table / np.array(counts)[:, None]


def renorm_rows(table, indices, max_norm, norm_type=2.0):
    out = wide(table)
    for index in set(np.ravel(indices)):
        norm = np.linalg.norm(out[index], norm_type)
        if norm > max_norm:
            out[index] *= max_norm / (norm + 1e-7)
    return out


@dataclasses.dataclass
class Grouped:
    ids: np.ndarray
    rows: int


def group(ids, rows, *, indices_are_sorted=False):
    return Grouped(ids, rows)


def _plain(ids, rows):
    return (ids.ids, ids.rows) if isinstance(ids, Grouped) else (ids, rows)


def _places(x, indices, axis):
    """Each entry's index into x, or None if it is out of range; and the selection's shape."""
    axis %= x.ndim
    if isinstance(indices, Grouped):
        indices = [i if i >= 0 else indices.rows for i in indices.ids]
    coordinates = np.atleast_2d(np.array(indices, object))
    sizes = x.shape[axis : axis + len(coordinates)]
    places = [
        (slice(None),) * axis + tuple(point)
        if all(-size <= c < size for c, size in zip(point, sizes, strict=True))
        else None
        for point in coordinates.T
    ]
    return places, (*x.shape[:axis], len(places), *x.shape[axis + len(sizes) :]), axis


def index_select(x, indices, *, axis=0, fill_value=None):
    if fill_value is None:
        fill_value = 0 if isinstance(indices, Grouped) else np.nan
    places, shape, axis = _places(x, indices, axis)
    out = np.full(shape, fill_value, np.float64)
    for entry, place in enumerate(places):
        if place is not None:
            np.moveaxis(out, axis, 0)[entry] = x[place]
    return out


def _write(x, indices, values, axis, combine):
    places, shape, axis = _places(x, indices, axis)
    out, values = wide(x), np.moveaxis(np.broadcast_to(wide(values), shape), axis, 0)
    for place, value in zip(places, values, strict=True):
        if place is not None:
            out[place] = combine(out[place], value)
    return out


def index_add(x, indices, values, *, axis=0, indices_are_sorted=False):
    return _write(x, indices, values, axis, lambda old, new: old + new)


def index_update(x, indices, values, *, axis=0):
    return _write(x, indices, values, axis, lambda old, new: new)


def _by_segment(rows, ids, segments):
    ids, segments = _plain(ids, segments)
    groups = [[] for _ in range(segments)]
    for row, segment in zip(rows, ids, strict=True):
        if 0 <= segment < segments:
            groups[segment].append(row)
    return groups


def _segment_op(mode, identity):
    def op(data, ids, segments=None, *, indices_are_sorted=False, fill_value=identity):
        return _reduce(_by_segment(wide(data), ids, segments), data.shape[1:], mode, fill_value)

    return op


segment_sum, segment_mean = _segment_op("sum", 0), _segment_op("mean", 0)
segment_max, segment_min = _segment_op("max", -np.inf), _segment_op("min", np.inf)


def _softmax(logits):
    """Along the first axis. It is 0 where all are -inf."""
    largest = logits.max(axis=0)
    powers = np.exp(logits - np.where(largest == -np.inf, 0, largest))
    return powers / np.where(largest == -np.inf, 1, powers.sum(axis=0))


def segment_softmax(logits, ids, segments=None, *, indices_are_sorted=False):
    out = np.zeros(logits.shape)
    for members in filter(None, _by_segment(range(len(logits)), ids, segments)):
        out[members] = _softmax(wide(logits[members]))
    return out


def segment_logsumexp(data, ids, segments=None, *, indices_are_sorted=False):
    start = np.full(data.shape[1:], -np.inf)
    return np.array(
        [np.logaddexp.reduce([start, *rows]) for rows in _by_segment(wide(data), ids, segments)]
    )


def segment_var(data, ids, segments=None, *, ddof=0, indices_are_sorted=False):
    return np.array(
        [
            np.var(rows, axis=0, ddof=ddof) if len(rows) > ddof else np.zeros(data.shape[1:])
            for rows in _by_segment(wide(data), ids, segments)
        ]
    )


def _edges(sources, targets, segments):
    """The sources, and the edges into each target. An edge from padding is none."""
    edges = _by_segment(range(len(_plain(sources, 0)[0])), targets, segments)
    if not isinstance(sources, Grouped):
        return sources, edges
    return sources.ids, [[e for e in own if 0 <= sources.ids[e] < sources.rows] for own in edges]


def gather_reduce(
    x, sources, targets, segments=None, *, weights=None, mode="sum", indices_are_sorted=False
):
    sources, edges = _edges(sources, targets, segments)
    weights = np.ones(len(sources)) if weights is None else wide(weights)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - weights.ndim))
    rows = [[_row(x, sources[e]) * weights[e] for e in own] for own in edges]
    return _reduce(rows, x.shape[1:], mode)


def gather_dot(x, y, sources, targets, *, indices_are_sorted=False):
    sources, edges = _edges(sources, targets, len(y))
    out = np.zeros((len(sources), *x.shape[1:-1]))
    for target, own in enumerate(edges):
        for e in own:
            out[e] = (_row(x, sources[e]) * wide(y[target])).sum(-1)
    return out


def gather_attention(
    query, key, value, sources, targets, *, bias=None, scale=None, indices_are_sorted=False
):
    sources, edges = _edges(sources, targets, len(value if query is None else query))
    heads = (value if query is None else query).shape[1]
    logits = np.zeros((len(sources), heads)) + (0 if bias is None else wide(bias))
    repeats = heads // value.shape[1]
    out = np.zeros((len(edges), heads, value.shape[2]))
    for target, own in enumerate(edges):
        for e in own if query is not None else []:
            products = np.repeat(_row(key, sources[e]), repeats, 0) * wide(query[target])
            logits[e] += products.sum(-1) * (query.shape[2] ** -0.5 if scale is None else scale)
        for e, weight in zip(own, _softmax(logits[own]) if own else [], strict=True):
            out[target] += weight[:, None] * np.repeat(_row(value, sources[e]), repeats, 0)
    return out


def repeat_interleave(x, repeats, axis=None, *, output_size=None, fill_value=0):
    slices = wide(x).ravel() if axis is None else np.moveaxis(wide(x), axis, 0)
    counts = np.broadcast_to(repeats, len(slices))
    repeated = [piece for piece, count in zip(slices, counts, strict=True) for _ in range(count)]
    out = np.full(
        (len(repeated) if output_size is None else output_size, *slices.shape[1:]),
        fill_value,
        float,
    )
    for position, piece in enumerate(repeated[: len(out)]):
        out[position] = piece
    return np.moveaxis(out, 0, axis or 0)


def linear_scan(a, b, initial=None, *, axis=0, reverse=False):
    a, b = (np.moveaxis(array, axis, 0) for array in np.broadcast_arrays(wide(a), wide(b)))
    state = wide(0 if initial is None else initial)
    out = np.zeros(b.shape, np.result_type(a, b, state))
    with np.errstate(all="ignore"):
        for t in range(len(b))[:: -1 if reverse else 1]:
            out[t] = state = np.where(a[t] == 0, 0, a[t] * state) + b[t]
    return np.moveaxis(out, 0, axis)


def derivative(function, point, direction, step=2.0**-12):
    """By a fourth-order central difference: exact for cubics, and good to 1e-11 otherwise."""

    def at(distance):
        return function(
            *(wide(x) + distance * step * wide(d) for x, d in zip(point, direction, strict=True))
        )

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def gradient(function, point):
    """Of a scalar function, one element at a time."""
    gradients = [np.zeros(np.shape(x)) for x in point]
    for which, result in enumerate(gradients):
        for position in np.ndindex(result.shape):
            direction = [np.zeros(np.shape(x)) for x in point]
            direction[which][position] = 1
            result[position] = derivative(function, point, direction)
    return gradients
