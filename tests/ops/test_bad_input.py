import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.tolerance import assert_close, assert_equal, assert_value_and_gradient

W = np.array([[1], [10], [100], [1000]], np.float32)
X = np.array([1, 2, 3], np.float32)
NAN = np.nan

# (call, good values, invalid values, their error, their result, their gradient)
INVALID = {
    "embedding": (
        lambda o, x, v: o.embedding(x, v),
        [1, 0],
        [1, -1],
        r"embedding: indices must be in \[0, 4\), but indices\[1\] is -1",
        [10, NAN],
        [0, 1, 0, 0],
    ),
    "bag_index": (
        lambda o, x, v: o.embedding_bag(x, v, [0, 1], mode="sum"),
        [0, 1, 2],
        [0, 4, 2],
        r"embedding_bag: .*indices\[1\] is 4",
        [1, NAN],
        [1, 0, 1, 0],
    ),
    "bag_index_max": (
        lambda o, x, v: o.embedding_bag(x, v, [0, 1, 2], mode="max", include_last_offset=True),
        [0, 1, 9],
        [0, 4, 9],
        r"indices\[1\] is 4",
        [1, NAN],
        [1, 0, 0, 0],
    ),
    "offsets_decrease": (
        lambda o, x, v: o.embedding_bag(x, [0, 1, 2], v),
        [0, 1, 3],
        [0, 3, 1],
        r"embedding_bag: offsets must not decrease, but offsets\[2\] is 1",
        [NAN] * 3,
        [0] * 4,
    ),
    "offsets_start": (
        lambda o, x, v: o.embedding_bag(x, [0, 1, 2], v, mode="min"),
        [0, 2],
        [1, 2],
        r"offsets must start at 0, but offsets\[0\] is 1",
        [NAN] * 2,
        [0] * 4,
    ),
    "offsets_pass": (
        lambda o, x, v: o.embedding_bag(x, [0, 1, 2], v, include_last_offset=True),
        [0, 3],
        [0, 4],
        r"not pass the 3 indices, but offsets\[1\] is 4",
        [NAN],
        [0] * 4,
    ),
    "index_select": (
        lambda o, x, v: o.index_select(x, v),
        [-4, 3],
        [-5, 3],
        r"index_select: indices must be in \[-4, 4\), but indices\[0\] is -5",
        [NAN, 1000],
        [0, 0, 0, 1],
    ),
    "source": (
        lambda o, x, v: o.gather_reduce(x, v, [5, 0, 1], 2),
        [9, 0, 1],
        [9, 0, 7],
        r"gather_reduce: .*sources\[2\] is 7",
        [1, NAN],
        [1, 0, 0, 0],
    ),
    "count": (
        lambda o, x, v: o.repeat_interleave(x, v, output_size=3),
        [2, 0, 1, 0],
        [2, -1, 2, 0],
        r"repeat_interleave: repeats must not be negative, but repeats\[1\] is -1",
        [NAN] * 3,
        [0] * 4,
    ),
}
FALSE_PROMISES = {
    "segment": lambda ids: jaxops.segment_mean(X, ids, 3, indices_are_sorted=True),
    "softmax": lambda ids: jaxops.segment_softmax(X, ids, 3, indices_are_sorted=True),
    "gather_reduce": lambda ids: jaxops.gather_reduce(
        X, [0, 0, 0], ids, 3, indices_are_sorted=True
    ),
    "index_add": lambda ids: jaxops.index_add(X, ids, 1, indices_are_sorted=True),
    "coordinates": lambda ids: jaxops.index_add(W, ([0, 1, 1], ids), 1, indices_are_sorted=True),
}
each_invalid = pytest.mark.parametrize("name", INVALID)


@each_invalid
@pytest.mark.parametrize("convert", [list, np.array])
def test_invalid_values_on_the_host_raise(name, convert):
    call, _, bad, message, _, _ = INVALID[name]
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda x: call(jaxops, x, convert(bad)))(W)


@each_invalid
@pytest.mark.sanitize
def test_invalid_values_on_the_device_give_nan_and_no_derivative(ops, name):
    call, good, bad, _, value, gradient = INVALID[name]
    assert_value_and_gradient(lambda x: call(ops, x, jnp.array(bad)), W, value, gradient)
    assert np.isfinite(jax.jvp(lambda x: call(ops, x, jnp.array(bad)), [W], [W])[1]).all()

    both = jax.vmap(lambda values: call(ops, W, values))(jnp.array([bad, good]))
    assert_equal(both[0].ravel(), value)
    assert_equal(both[1], call(ops, W, good))


@pytest.mark.parametrize(
    "name", ["embedding", "bag_index", "offsets_start", "index_select", "source", "count"]
)
def test_invalid_integer_results_are_the_fill_of_take(ops, name):
    call, _, bad, _, value, _ = INVALID[name]
    out = call(ops, W.astype(np.int32), jnp.array(bad))
    assert_equal(out.ravel(), np.where(np.isnan(value), -(2**31), value))


@each_invalid
def test_debug_checks(name):
    call, good, bad, message, _, _ = INVALID[name]

    def loss(x, values):
        return call(jaxops, x, values).sum()

    step = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))
    expected = step(W, jnp.array([good, good]))
    with jaxops.debug_checks():
        assert_close(step(W, jnp.array([good, good]))[1], expected[1])
        with pytest.raises(ValueError, match=message):
            loss(W, jnp.array(bad))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(step(W, jnp.array([good, bad])))
    assert np.isnan(step(W, jnp.array([good, bad]))[0][1])


def test_debug_checks_inside_shard_map():
    mesh = jax.make_mesh((1,), ("data",))
    lookup = jax.shard_map(
        lambda ids: jaxops.embedding(W, ids),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    with jaxops.debug_checks(), jax.set_mesh(mesh):
        assert_equal(jax.jit(lookup)(jax.device_put(np.int32([2]), jax.P("data"))), [[100]])


@pytest.mark.parametrize("name", FALSE_PROMISES)
def test_a_false_promise_is_caught(name):
    message = r"must not decrease when indices_are_sorted is true, but .*\[2\] is 1"
    with pytest.raises(ValueError, match=message):
        FALSE_PROMISES[name]([0, 2, 1])
    with (
        jaxops.debug_checks(),
        pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message),
    ):
        jax.block_until_ready(jax.jit(FALSE_PROMISES[name])(jnp.array([0, 2, 1])))


def test_the_lowest_int64_is_invalid_like_any_other_index(ops, x64):
    assert_equal(ops.embedding(W, jnp.array([-(2**63), 1])), [[NAN], [10]])


def test_pack_bags_does_not_wrap_ids(x64):
    with pytest.raises(ValueError, match=r"bags\[0\] must fit in int64"):
        jaxops.pack_bags([np.array([2**64 - 1], np.uint64)])


def test_a_negative_max_norm_on_the_device(ops):
    assert_equal(ops.renorm_rows(W, [1], jnp.array(-1.0)), [[1], [NAN], [100], [1000]])
    with jaxops.debug_checks(), pytest.raises(ValueError, match="max_norm must not be negative"):
        ops.renorm_rows(W, [1], jnp.array(-1.0))


def traced(call):
    return lambda: jax.jit(call)(jnp.array([0, 1, 1]))


MISTAKES = [
    (
        lambda: jaxops.embedding(W, np.array([2**32 + 1])),
        r"must fit in int32 without jax_enable_x64.* 4294967297",
    ),
    (lambda: jaxops.index_add(X, [2**70], 1), r"index_add: indices must fit in int32"),
    (lambda: jaxops.segment_sum(np.array([2**40]), [0]), r"data must fit in int32"),
    (lambda: jaxops.index_update(np.zeros(1, np.int8), [0], [300]), r"values must fit in int8"),
    (traced(lambda ids: jaxops.embedding(W, [ids[0], np.int64(2**32 + 1)])), r"must fit in int32"),
    (
        traced(lambda ids: jaxops.index_add(X, ids, 1, indices_are_sorted=ids[0])),
        r"indices_are_sorted must be static",
    ),
    (lambda: jaxops.embedding(X, [0]), r"table must be \[rows, width\], got shape \(3,\)"),
    (lambda: jaxops.embedding(W, [0.0]), r"indices must be integers, got dtype float"),
    (lambda: jaxops.embedding(W, [True]), r"indices must be integers, got dtype bool"),
    (lambda: jaxops.embedding(W, "abc"), r"indices must be an array of numbers"),
    (lambda: jaxops.embedding(W, [0], padding_idx=4), r"padding_idx must be in \[-4, 4\)"),
    (lambda: jaxops.embedding(W, [0], implementation="cuda"), r"implementation must be one of"),
    (lambda: jaxops.embedding_bag(W, [[0], [1, 2]]), r"indices must be rectangular.*pack_bags"),
    (lambda: jaxops.embedding_bag(W, [[0]], mode="avg"), r"mode must be one of .* got 'avg'"),
    (lambda: jaxops.embedding_bag(W, [[0]], [0]), r"when there are offsets, must be \[ids\]"),
    (lambda: jaxops.embedding_bag(W, 0), r"without offsets, indices must be"),
    (lambda: jaxops.embedding_bag(W, [0], [], include_last_offset=True), r"must not be empty"),
    (lambda: jaxops.embedding_bag(W, [[0]], per_sample_weights=[1.0]), r"must have shape \(1, 1\)"),
    (
        lambda: jaxops.embedding_bag(W, [[0]], mode="max", per_sample_weights=[[1.0]]),
        r"per_sample_weights needs",
    ),
    (
        lambda: jaxops.embedding_bag(W, [[0]], mode="min", scale_grad_by_freq=True),
        r"scale_grad_by_freq needs",
    ),
    (lambda: jaxops.embedding_bag(W, jaxops.pack_bags([[0]]), [0]), r"offsets must be None"),
    (lambda: jaxops.pack_bags([[0, 1]], capacity=1), r"2 ids, more than the capacity of 1"),
    (lambda: jaxops.pack_bags([0, 1]), r"bags\[0\] must be \[ids\]"),
    (lambda: jaxops.pack_bags([[0]], [[1.0, 2.0]]), r"weights\[0\] must have shape \(1,\)"),
    (lambda: jaxops.pack_bags([[0]], []), r"a list for each of 1 bags, got 0"),
    (traced(lambda ids: jaxops.pack_bags([ids])), r"Pack bags outside jit"),
    (lambda: jaxops.renorm_rows(W, [0], -1.0), r"max_norm must not be negative"),
    (lambda: jaxops.renorm_rows(W, [0], 1.0, norm_type=0), r"norm_type must be a positive"),
    (lambda: jaxops.renorm_rows(W, [4], 1.0), r"renorm_rows: .*indices\[0\] is 4"),
    (lambda: jaxops.index_select(W, [[0], [0]]), r"tuple\(indices\).*embedding"),
    (
        lambda: jaxops.index_select(X, [0], axis=1),
        r"axis must be in \[-1, 1\) for x of shape \(3,\)",
    ),
    (lambda: jaxops.index_select(X, ([0], [0])), r"2 coordinates, but x of shape \(3,\)"),
    (lambda: jaxops.index_select(W, ([0], [0, 0])), r"of one shape \[N\]"),
    (
        lambda: jaxops.index_select([1], [0], fill_value=0.5),
        r"fill_value must be a value of .*int32",
    ),
    (
        lambda: jaxops.index_add(X, [0, 1], X),
        r"broadcast to the selection's shape \(2,\), got \(3,\)",
    ),
    (lambda: jaxops.index_add([1], [0], 0.5), r"do not fit x of dtype int32"),
    (lambda: jaxops.segment_sum(X, [0]), r"segment_ids must have shape \(3,\)"),
    (lambda: jaxops.segment_sum(X, [0, 0, 0], -1), r"num_segments must not be negative"),
    (lambda: jaxops.segment_max([1j], [0]), r"complex numbers have no max"),
    (traced(lambda ids: jaxops.segment_sum(X, ids)), r"num_segments is needed"),
    (traced(lambda ids: jaxops.segment_sum(X, ids, ids[0])), r"static_argnames"),
    (
        lambda: jaxops.gather_reduce(W, [0], [0], 1, weights=[[1.0, 2.0]]),
        r"weights must have shape \(1, 1\)",
    ),
    (lambda: jaxops.repeat_interleave(X, [1, 2]), r"one for each of 3 slices, got shape \(2,\)"),
    (traced(lambda counts: jaxops.repeat_interleave(X, counts)), r"output_size is needed"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_sizes_that_cannot_be_served_are_refused_while_tracing():
    ids, data = (jax.ShapeDtypeStruct((2**31,), dtype) for dtype in (np.int32, np.float32))
    with pytest.raises(ValueError, match="2147483647 or more indices need jax_enable_x64"):
        jax.eval_shape(lambda ids: jaxops.embedding_bag(W, ids, [0]), ids)
    with pytest.raises(ValueError, match=r"segment_max: .* at most 2147483647 entries"):
        jax.eval_shape(jax.grad(lambda x, ids: jaxops.segment_max(x, ids, 1)[0]), data, ids)


_PAIR = np.float32([1, 2]), jnp.float32([3, 4])


@pytest.mark.quick
@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxops.segment_sum(_PAIR, [0, 0]),
        lambda: jax.jit(lambda *pair: jaxops.segment_max(list(pair), [0, 0]))(*_PAIR),
        lambda: jaxops.segment_mean({"a": _PAIR[0]}, [0, 0]),
        lambda: jaxops.gather_reduce([[_PAIR[0]], [_PAIR[1]]], [0], [0], 1),
        lambda: jaxops.index_add(jnp.zeros((2, 2)), [0, 1], _PAIR),
        lambda: jaxops.repeat_interleave(jaxops.LSTMState(*_PAIR), 2),
        lambda: jaxops.multiply(_PAIR, 2.0),
        lambda: jaxops.embedding_bag(jnp.ones((2, 2)), (np.int32([0, 1]), np.int32([0, 1]))),
    ],
)
def test_a_pytree_is_not_taken_for_an_array(call):
    with pytest.raises(TypeError, match=r"must be one array, .*jax\.tree\.map"):
        call()


def test_numbers_in_lists_and_tuples_are_an_array():
    total = jax.jit(lambda x: jaxops.segment_sum([(x, 2.0), (np.float32(3), 4.0)], (0, 0)))(1.0)
    assert total.tolist() == [[4, 6]]
