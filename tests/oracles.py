"""Each op as a float64 NumPy loop, written from the API reference and not from the engine."""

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


def _places(x, indices, axis):
    """Each entry's index into x, or None if it is out of range; and the selection's shape."""
    axis %= x.ndim
    coordinates = np.atleast_2d(np.array(indices, object))
    sizes = x.shape[axis : axis + len(coordinates)]
    places = [
        (slice(None),) * axis + tuple(point)
        if all(-size <= c < size for c, size in zip(point, sizes, strict=True))
        else None
        for point in coordinates.T
    ]
    return places, (*x.shape[:axis], len(places), *x.shape[axis + len(sizes) :]), axis


def index_select(x, indices, *, axis=0, fill_value=np.nan):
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
    groups = [[] for _ in range(segments)]
    for row, segment in zip(rows, ids, strict=True):
        if 0 <= segment < segments:
            groups[segment].append(row)
    return groups


def _segment_op(mode, identity):
    def op(data, ids, segments, *, indices_are_sorted=False, fill_value=identity):
        return _reduce(_by_segment(wide(data), ids, segments), data.shape[1:], mode, fill_value)

    return op


segment_sum, segment_mean = _segment_op("sum", 0), _segment_op("mean", 0)
segment_max, segment_min = _segment_op("max", -np.inf), _segment_op("min", np.inf)


def segment_softmax(logits, ids, segments, *, indices_are_sorted=False):
    out = np.zeros(logits.shape)
    for members in _by_segment(range(len(ids)), ids, segments):
        if members:
            powers = np.exp(wide(logits[members]) - wide(logits[members]).max(axis=0))
            out[members] = powers / powers.sum(axis=0)
    return out


def gather_reduce(
    x, sources, targets, segments, *, weights=None, mode="sum", indices_are_sorted=False
):
    weights = np.ones(len(sources)) if weights is None else wide(weights)
    rows = [_row(x, s) * w[..., None] for s, w in zip(sources, weights, strict=True)]
    rows = [row.reshape(x.shape[1:]) for row in rows]
    return _reduce(_by_segment(rows, targets, segments), x.shape[1:], mode)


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
