"""Each op with its own batch axis sharded, and everything else replicated."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import Case, ids, normal, pull_back
from tests.recurrent.problems import Problem, with_gradients
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.tolerance import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.every_jax

TABLE, EDGES, HEADS = (7, 3), ids(-1, 6, 12), jax.P(None, "data")


@dataclasses.dataclass
class Call:
    case: Case
    specs: list  # of the floats and then the integers
    result: jax.P
    # The sizes of all the arrays that are all-reduced in both passes, or None to allow any.
    all_reduces: list | None
    # What a user adds in `shard_map`. None if shards do not give parts of the whole.
    finish: Callable | None = lambda out: out


def _call(name, function, floats, integers, *rest, **options):
    return Call(Case(name, function, floats, integers), *rest, **options)


def _lookup(name, function, shape):
    return _call(name, function, [TABLE], [ids(0, 7, *shape)], [WHOLE, DATA], DATA, [21])


def _segments(name, all_reduces=None, result=WHOLE, finish=None, **options):
    def function(o, x, i):
        return getattr(o, name)(x, i, 5, **options)

    return _call(name, function, [(12, 2)], [EDGES], [DATA] * 2, result, all_reduces, finish)


def _psum(out):
    return jax.lax.psum(out, "data")


CALLS = [
    _lookup("embedding", lambda o, t, i: o.embedding(t, i), (4, 3)),
    _lookup("index_select", lambda o, t, i: o.index_select(t, i), (8,)),
    *(
        _lookup(
            f"bag_{m}", lambda o, t, i, m=m: o.embedding_bag(t, i, mode=m, padding_idx=2), (8, 3)
        )
        for m in ("sum", "mean", "max")
    ),
    _call(
        "bag_weighted",
        lambda o, t, w, i: o.embedding_bag(t, i, per_sample_weights=w),
        [TABLE, (4, 2, 3)],
        [ids(0, 7, 4, 2, 3)],
        *([WHOLE, DATA, DATA], DATA, [21]),
    ),
    Call(
        Case(
            "embedding_by_frequency",
            lambda o, t, i: o.embedding(t, i, scale_grad_by_freq=True),
            [TABLE],
            [ids(0, 7, 12)],
            plain=lambda o, t, i: o.embedding(t, i),
            table_tangent=oracles.divided_by_frequency,
        ),
        *([WHOLE, DATA], DATA, [7, 21], None),
    ),
    _call(
        "renorm_rows",
        lambda o, t, i: o.renorm_rows(t, i, 1.25),
        *([TABLE], [ids(0, 5, 8)], [WHOLE, DATA], WHOLE, [7], None),
    ),
    _call(
        "select_in_each_example",
        lambda o, x, i: o.index_select(x, i, axis=1),
        *([(4, 5, 2)], [ids(-5, 5, 3)], [DATA, WHOLE], DATA, []),
    ),
    _call(
        "update_in_each_example",
        lambda o, x, v, i: o.index_update(x, i, v, axis=1),
        *([(4, 5), (4, 3)], [ids(-5, 5, 3)], [DATA, DATA, WHOLE], DATA, []),
    ),
    _call(
        "index_add",
        lambda o, x, v, i: o.index_add(x, i, v),
        *([(5, 2), (12, 2)], [EDGES], [WHOLE, DATA, DATA], WHOLE, [10], None),
    ),
    _call(
        "index_update",
        lambda o, x, v, i: o.index_update(x, i, v),
        *([(9, 2), (12, 2)], [EDGES], [WHOLE, DATA, DATA], WHOLE, None, None),
    ),
    _segments("segment_sum", [10], finish=_psum),
    _segments("segment_mean", [5, 10]),
    _segments("segment_max", fill_value=-2),
    _segments("segment_min", fill_value=2),
    _segments("segment_softmax", result=DATA),
    _call(
        "gather_reduce",
        lambda o, x, w, s, t: o.gather_reduce(x, s, t, 5, weights=w),
        *([TABLE, (12,)], [ids(0, 7, 12), EDGES], [WHOLE, DATA, DATA, DATA], WHOLE, None, _psum),
    ),
    _call(
        "gather_reduce_max",
        lambda o, x, s, t: o.gather_reduce(x, s, t, 5, mode="max"),
        *([TABLE], [ids(0, 7, 12), EDGES], [WHOLE, DATA, DATA], WHOLE, None, None),
    ),
    _segments("segment_var"),
    _call(
        "gather_dot",
        lambda o, x, y, s, t: o.gather_dot(x, y, s, t),
        *([TABLE, (5, 3)], [ids(0, 7, 12), EDGES], [WHOLE, WHOLE, DATA, DATA], DATA, [15, 21]),
    ),
    _call(
        "gather_attention",
        lambda o, x, b, s, t: o.gather_attention(x, x, x, s, t, bias=b),
        *([(5, 2, 2), (12, 2)], [ids(0, 5, 12), EDGES], [WHOLE, *[DATA] * 3], WHOLE, None, None),
    ),
    _call(
        "groups_in_each_head",
        lambda o, x, s, t: o.gather_attention(x, x, x, o.group(s, 5), o.group(t, 5)),
        *([(5, 4, 2)], [EDGES, EDGES], [HEADS, WHOLE, WHOLE], HEADS, []),
    ),
    _call(
        "repeat_interleave",
        lambda o, x, r: o.repeat_interleave(x, r, 1, output_size=6),
        *([(4, 3, 2)], [ids(0, 4, 3)], [DATA, WHOLE], DATA, []),
    ),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.case.name)
@pytest.mark.quick
def test_row_ops(call, kind, best, rng):
    case, (floats, integers) = call.case, call.case.draw(rng)
    expected, function = case.oracle(*floats, *integers), case.op(best)
    cotangent = normal(rng, expected.shape)
    if kind == "shard_map":
        if call.finish is None:
            pytest.skip("in shard_map each shard is a call of its own")
        function = jax.shard_map(
            lambda *arrays: call.finish(case.op(best)(*arrays)),
            in_specs=tuple(call.specs),
            out_specs=call.result,
        )
    *arrays, sharded = jax.device_put([*floats, *integers, cotangent], [*call.specs, call.result])
    program = Program.of(
        lambda *all_: pull_back(function, *all_),
        arrays[: len(floats)],
        arrays[len(floats) :],
        sharded,
    )
    assert_close(program.result[0], expected)
    assert_all_close(program.result[1], case.oracle_gradient(floats, integers, cotangent))
    assert program.is_native()
    sizes = program.all_reduces()
    assert call.all_reduces in (None, sizes)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_ragged_bags_packed_in_shards(mode, kind, best, rng):
    lists = [rng.integers(0, 7, size) for size in (3, 0, 1, 5, 0, 0, 2, 4)]
    weights = [normal(rng, len(bag)) for bag in lists] if mode == "mean" else None
    table, cotangent = normal(rng, TABLE), normal(rng, (8, 3))

    def function(table, bags):
        return jaxops.embedding_bag(table, bags, mode=mode, implementation=best)

    def oracle(table):
        flat = jaxops.pack_bags(lists, weights)
        options = {"mode": mode, "per_sample_weights": flat.weights, "include_last_offset": True}
        return oracles.embedding_bag(table, *flat[:2], **options)

    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(WHOLE, DATA), out_specs=DATA)
    bags, sharded = jax.device_put((jaxops.pack_bags(lists, weights, shards=4), cotangent), DATA)
    program = Program.of(lambda *arrays: pull_back(function, *arrays), [table], [bags], sharded)
    assert_close(program.result[0], oracle(table))
    assert_all_close(
        program.result[1], oracles.gradient(lambda t: np.sum(oracle(t) * cotangent), [table])
    )
    assert program.all_reduces() == [table.size]


@pytest.mark.parametrize("name", ["add", "divide"])
def test_arithmetic(name, kind, best, rng):
    x, y, cotangent = normal(rng, (8, 3)), normal(rng, 3) + 4, normal(rng, (8, 3))

    def function(x, y):
        return getattr(jaxops, name)(x, y, implementation=best)

    def oracle(x, y):
        return getattr(np, name)(x, y)

    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(DATA, WHOLE), out_specs=DATA)
    arrays = jax.device_put(([x, y], cotangent), ([DATA, WHOLE], DATA))
    program = Program.of(lambda floats, g: pull_back(function, floats, [], g), *arrays)
    assert_close(program.result[0], oracle(x, y))
    assert_all_close(
        program.result[1], oracles.gradient(lambda *p: np.sum(oracle(*p) * cotangent), [x, y])
    )
    assert (program.all_reduces(), program.is_native()) == ([3], True)


@pytest.mark.parametrize(
    "problem",
    [
        Problem("lstm", batch=8, directions=2, projection=2),
        Problem("gru", time=16, batch=8, layers=2, time_major=True),
        Problem("tanh", batch=4, precision="bfloat16", reverse=True),
    ],
    ids=str,
)
def test_recurrent_layers(problem, kind, best, rng):
    (_, params, _), _, _ = arguments = problem.draw(rng)
    op, by_batch = problem.op(best), jax.P(None, "data")
    specs = (by_batch, WHOLE, by_batch)
    if kind == "shard_map":
        op = jax.shard_map(op, in_specs=(*specs, DATA), out_specs=by_batch)
    program = Program.of(with_gradients(op), *jax.device_put(arguments, (specs, DATA, by_batch)))
    problem.assert_close(program.result, problem.expected(*arguments))
    assert program.is_native()
    assert 0 < len(program.all_reduces()) <= len(jax.tree.leaves(params))


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
def test_dropout_does_not_depend_on_the_devices(kind, rng):
    params, x = Problem("gru", layers=2).draw(rng)[0][1], normal(rng, (8, 5, 2))

    def function(x):
        return jaxops.gru(x, params, dropout=0.5, key=jax.random.key(1))[0]

    program = Program.of(function, jax.device_put(x, DATA))
    with jax.set_mesh(None):
        assert_close(program.result, function(x))
    assert program.all_reduces() == []


@pytest.mark.parametrize("spec", [WHOLE, jax.P(None, "data")], ids=["whole", "sharded"])
def test_a_scan_can_carry_a_state(spec, rng):
    problem = Problem("gru", time=6, batch=4, ragged=False)
    (x, params, (h,)), _, _ = problem.draw(rng)

    def chunk(h, x):
        return jaxops.gru(x, params, h, time_major=True)[::-1]

    with jax.set_mesh(make_mesh("explicit")):
        chunks = jax.device_put(x.reshape(2, 3, 4, 2), jax.P(None, None, "data"))
        final, _ = jax.jit(lambda h, x: jax.lax.scan(chunk, h, x))(jax.device_put(h, spec), chunks)
    problem.assert_close((final,), problem.oracle(x, params, (h,), None)[0][1])


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
def test_extrema_across_devices_keep_their_rules(kind, best):
    """A tie, a NaN, a segment that is all -inf, and an empty one."""
    data = np.array([1, 5, -np.inf, 2, 5, np.nan, 5, -np.inf], np.float32)
    data, segments = jax.device_put((data, np.array([1, 0, 2, 1, 0, 1, 0, 2])), DATA)

    def function(data):
        return jaxops.segment_max(data, segments, 4, fill_value=7, implementation=best)

    out, (gradient,) = pull_back(function, [data], [], jnp.ones(4))
    assert_equal(out, [5, np.nan, -np.inf, 7])
    assert_equal(gradient, [0, 1, 1, 0, 0, 1, 0, 0])


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
def test_half_precision_is_rounded_once(kind, best):
    """Each device's part of these gradients overflows float16."""
    cotangent = jax.device_put(np.repeat([6e4, -6e4], 4).astype(np.float16)[:, None], DATA)
    one, zeros = jnp.ones((1, 1), np.float16), jax.device_put(np.zeros(8, np.int32), DATA)
    for function in (
        lambda y: jaxops.embedding(y, zeros, implementation=best),
        lambda y: jaxops.multiply(jnp.ones_like(cotangent), y, implementation=best),
    ):
        assert_equal(pull_back(function, [one], [], cotangent)[1][0], [[0]])


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_index_update_keeps_every_bit(dtype, kind, best):
    values = np.array([-0.0, np.finfo(dtype).smallest_subnormal, -np.inf, -1.5], dtype)
    updates = jax.device_put((np.arange(4), values), DATA)
    out = jaxops.index_update(np.ones(4, dtype), *updates, implementation=best)
    assert np.asarray(out).tobytes() == values.tobytes()


@pytest.mark.parametrize("form", ["constant", "groups"])
def test_edges_whose_order_is_known(form, kind, best, rng):
    x, edges = normal(rng, (5, 4, 2)), rng.integers(0, 5, (2, 12), np.int32)

    def loss(o, x, **options):
        ends = [o.group(own, 5) if form == "groups" else own for own in edges]
        out = o.gather_attention(x, x, o.gather_reduce(x, *ends, 5, **options), *ends, **options)
        return (out**2).sum()

    gradient = jax.grad(lambda x: loss(jaxops, x, implementation=best))
    if kind == "shard_map":
        gradient = jax.shard_map(gradient, in_specs=HEADS, out_specs=HEADS)
    expected = oracles.gradient(lambda x: loss(oracles, x), [x / 4])[0]
    assert_close(jax.jit(gradient)(jax.device_put(x / 4, HEADS)), expected, terms=1024)
