"""The one table of cases. Each is a call written once, made on jaxops and on the oracles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

import jaxops
from tests import oracles


class Ops:
    """The public functions, with `implementation` filled in."""

    def __init__(self, implementation):
        self.implementation = implementation

    def __getattr__(self, name):
        return functools.partial(getattr(jaxops, name), implementation=self.implementation)


def normal(rng, shape):
    return rng.standard_normal(shape).astype(np.float32)


def normal_like(rng, arrays):
    return [normal(rng, np.shape(array)) for array in arrays]


def distinct(rng, shape):
    """Signed values far enough apart that finite differences do not change a maximum."""
    size = int(np.prod(shape))
    return (
        ((rng.permutation(size) - size / 2 + 0.3) * 3 / max(size, 1))
        .astype(np.float32)
        .reshape(shape)
    )


def ids(low, high, *shape, sort=False):
    def draw(rng):
        values = rng.integers(low, high, shape, np.int32)
        return np.sort(values) if sort else values

    return draw


def offsets(count, highest):
    def draw(rng):
        values = np.sort(rng.integers(0, highest + 1, count, np.int32))
        values[0] = 0
        return values

    return draw


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    call: Callable  # (ops, *floats, *integers)
    float_shapes: list
    integers: list
    linear: bool = True  # in the first float, with any others fixed
    # For a convention: the plain call, and what to do to the table's tangent first.
    plain: Callable | None = None
    table_tangent: Callable = lambda tangent, *integers: tangent

    def draw(self, rng):
        return [distinct(rng, shape) for shape in self.float_shapes], [
            d(rng) for d in self.integers
        ]

    def op(self, implementation):
        return functools.partial(self.call, Ops(implementation))

    def oracle(self, *arguments):
        return (self.plain or self.call)(oracles, *arguments)

    def oracle_near(self, floats, integers):
        """A function of the floats that has the stated derivatives at `floats`."""

        def function(first, *others):
            if self.name.startswith("renorm"):  # whose stated derivative is the identity's
                return self.oracle(*floats, *integers) + (first - floats[0])
            moved = floats[0] + self.table_tangent(first - floats[0], *integers)
            return self.oracle(moved, *others, *integers)

        return function

    def oracle_gradient(self, floats, integers, cotangent):
        function = self.oracle_near(floats, integers)
        return oracles.gradient(lambda *point: np.sum(function(*point) * cotangent), floats)


def pull_back(function, floats, integers, cotangent):
    """The result and the gradients."""
    out, vjp = jax.vjp(lambda *point: function(*point, *integers), *floats)
    return out, vjp(cotangent)


def _bag(name, integers, weights=None, **options):
    def call(ops, table, *rest):
        sample_weights, rest = (rest[0], rest[1:]) if weights else (None, rest)
        return ops.embedding_bag(table, *rest, per_sample_weights=sample_weights, **options)

    shapes = [(6, 4), weights] if weights else [(6, 4)]
    return Case(name, call, shapes, integers, options.get("mode") not in ("max", "min"))


def _grouped(o, nodes, sources, targets, is_sorted=False):
    return o.group(sources, nodes), o.group(targets, 4, indices_are_sorted=is_sorted)


def _with_resets(a, flags):
    return a / 2 * (flags > 0).astype(a.dtype)


def _without_row_two(tangent, *integers):
    return tangent * (np.arange(len(tangent)) != 2)[:, None]


_RAGGED = [ids(0, 6, 11), offsets(5, 11)]
_PADDED = [ids(0, 6, 11), offsets(5, 9)]
_WEIGHTED = _bag("bag_weighted_mean", _PADDED, (11,), include_last_offset=True, padding_idx=-1)

CASES = [
    Case("embedding", lambda o, t, i: o.embedding(t, i), [(6, 4)], [ids(0, 6, 2, 5)]),
    Case(
        "embedding_conventions",
        lambda o, t, i: o.embedding(t, i, padding_idx=2, scale_grad_by_freq=True),
        [(4, 3)],
        [ids(0, 4, 11)],
        plain=lambda o, t, i: o.embedding(t, i),
        table_tangent=lambda t, i: _without_row_two(oracles.divided_by_frequency(t, i)),
    ),
    _bag("bag_sum", _RAGGED, mode="sum"),
    _bag("bag_mean_fixed_length", [ids(0, 6, 2, 2, 3)]),
    _bag("bag_max", _PADDED, mode="max", include_last_offset=True),
    _bag("bag_min_padding", _RAGGED, mode="min", padding_idx=1),
    _WEIGHTED,
    dataclasses.replace(
        _bag(
            "bag_by_frequency",
            _PADDED,
            (11,),
            include_last_offset=True,
            padding_idx=-1,
            scale_grad_by_freq=True,
        ),
        plain=_WEIGHTED.call,
        table_tangent=lambda t, i, bounds: oracles.divided_by_frequency(t, i[: bounds[-1]]),
    ),
    Case("renorm", lambda o, t, i: o.renorm_rows(t, i, 1.25), [(7, 3)], [ids(0, 7, 5)], False),
    Case(
        "select_middle_axis",
        lambda o, x, i: o.index_select(x, i, axis=1, fill_value=0),
        [(2, 5, 3)],
        [ids(-7, 7, 9)],
    ),
    Case(
        "select_coordinates",
        lambda o, x, i, j: o.index_select(x, (i, j)),
        [(3, 4, 2)],
        [ids(-3, 3, 9), ids(-4, 4, 9)],
    ),
    Case("add", lambda o, x, v, i: o.index_add(x, i, v), [(5, 4), (9, 4)], [ids(-7, 7, 9)], False),
    Case(
        "add_sorted_last_axis",
        lambda o, x, v, i: o.index_add(x, i, v, axis=-1, indices_are_sorted=True),
        [(3, 5), (3, 9)],
        [ids(-7, 7, 9, sort=True)],
        False,
    ),
    Case(
        "add_coordinates_broadcast",
        lambda o, x, v, i: o.index_add(x, i, v, axis=1),
        [(2, 3, 3, 2), (2,)],
        [ids(-4, 4, 2, 9)],
        False,
    ),
    Case(
        "update",
        lambda o, x, v, i: o.index_update(x, i, v, axis=1),
        [(2, 5, 2), (2, 9, 2)],
        [ids(-7, 7, 9)],
        False,
    ),
    Case("segment_sum", lambda o, x, i: o.segment_sum(x, i, 6), [(11,)], [ids(-1, 8, 11)]),
    Case(
        "segment_mean_sorted",
        lambda o, x, i: o.segment_mean(x, i, 6, indices_are_sorted=True),
        [(11, 2, 2)],
        [ids(-1, 8, 11, sort=True)],
    ),
    Case(
        "segment_max",
        lambda o, x, i: o.segment_max(x, i, 6, fill_value=-2),
        [(11, 3)],
        [ids(-1, 8, 11)],
        False,
    ),
    Case(
        "segment_min_sorted",
        lambda o, x, i: o.segment_min(x, i, 6, fill_value=3, indices_are_sorted=True),
        [(11, 2)],
        [ids(-1, 8, 11, sort=True)],
        False,
    ),
    Case("softmax", lambda o, x, i: o.segment_softmax(x, i, 4), [(11, 2)], [ids(-1, 5, 11)], False),
    Case(
        "gather_reduce_heads",
        lambda o, x, w, s, t: o.gather_reduce(x, s, t, 4, weights=w, mode="mean"),
        [(5, 2, 3), (9, 2)],
        [ids(0, 5, 9), ids(-1, 5, 9)],
    ),
    Case(
        "gather_reduce_max",
        lambda o, x, s, t: o.gather_reduce(x, s, t, 6, mode="max", indices_are_sorted=True),
        [(5, 4)],
        [ids(0, 5, 9), ids(0, 7, 9, sort=True)],
        False,
    ),
    Case(
        "logsumexp",
        lambda o, x, i: o.segment_logsumexp(x, i, 3),
        [(9, 2)],
        [lambda rng: rng.permutation(np.int32([-1, 0, 0, 0, 1, 2, 2, 2, 3]))],  # none is empty
        False,
    ),
    Case(
        "var_grouped",
        lambda o, x, i: o.segment_var(x, o.group(i, 4), ddof=1),
        [(11, 2)],
        [ids(-1, 5, 11)],
        False,
    ),
    Case(
        "index_grouped",
        lambda o, x, v, i: o.index_select(
            o.index_add(o.index_update(x, g := o.group(i, 4), v, axis=1), g, v, axis=1), g, axis=1
        ),
        [(2, 4), (2, 7)],
        [ids(-2, 6, 7)],
        False,
    ),
    Case(
        "gather_reduce_features_grouped",
        lambda o, x, w, s, t: o.gather_reduce(
            x, *_grouped(o, 3, s, t, True), weights=w, mode="mean"
        ),
        [(3, 4), (7, 4)],
        [ids(-1, 4, 7), ids(-1, 5, 7, sort=True)],
    ),
    Case(
        "gather_dot",
        lambda o, x, y, s, t: o.gather_dot(x, y, s, t),
        [(3, 2, 3), (4, 2, 3)],
        [ids(0, 3, 7), ids(-1, 5, 7)],
    ),
    Case(
        "attention",
        lambda o, x, b, s, t: o.gather_attention(x[:4], x[4:7], x[7:], s, t, bias=b),
        [(10, 2, 2), (9, 2)],
        [ids(0, 3, 9), ids(-1, 5, 9)],
        False,
    ),
    Case(
        "attention_by_bias_grouped",
        lambda o, v, b, s, t: o.gather_attention(None, None, v, *_grouped(o, 3, s, t), bias=b),
        [(3, 2, 4), (9, 2)],
        [ids(-1, 4, 9), ids(-1, 5, 9)],
    ),
    Case(
        "scan",
        lambda o, b, a, i: o.linear_scan(_with_resets(a, i), b, axis=1),
        [(2, 5, 2), (2, 5, 2)],
        [ids(0, 5, 2, 5, 1)],
    ),
    Case(
        "scan_constant_reversed",
        lambda o, b, a, h, i: o.linear_scan(_with_resets(a, i), b, h, reverse=True),
        [(6, 2, 3), (3,), (2, 1)],
        [ids(0, 5, 3)],
        False,
    ),
    Case(
        "repeat",
        lambda o, x, r: o.repeat_interleave(x, r, 1, output_size=8),
        [(2, 5, 2)],
        [ids(0, 4, 5)],
    ),
]
