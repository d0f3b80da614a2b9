"""Tables that are sharded by rows or columns, and are never whole on any device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import sparse
from tests import oracles
from tests.cases import Case, distinct, ids, normal
from tests.sharding.meshes import WHOLE, Program, make_mesh
from tests.sparse import oracle
from tests.tolerance import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.every_jax

ROWS, WIDTH = 52, 4


@dataclasses.dataclass
class Layout:
    mesh: dict
    table: jax.P
    batch: jax.P


LAYOUTS = {
    "rows": Layout({"data": 2, "model": 2}, jax.P("model"), jax.P("data")),
    "rows_on_the_batch_axis": Layout({"data": 4}, jax.P("data"), jax.P("data")),
    "columns": Layout({"data": 2, "model": 2}, jax.P(None, "model"), jax.P("data")),
    "both": Layout({"data": 2, "model": 2}, jax.P("data", "model"), WHOLE),
}


@pytest.fixture(params=["explicit", "auto"])
def kind(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request, kind):
    layout = LAYOUTS[request.param]
    with jax.set_mesh(make_mesh(kind, **layout.mesh)):
        yield layout


def _case(name, call, *floats, low=0, high=ROWS, shape=(8, 3)):
    return Case(name, call, [(ROWS, WIDTH), *floats], [ids(low, high, *shape)])


_WILD = {"low": -60, "high": 60, "shape": (24,)}
CASES = [
    _case("embedding", lambda o, t, i: o.embedding(t, i)),
    _case(
        "mean",
        lambda o, t, w, i: o.embedding_bag(t, i, per_sample_weights=w, padding_idx=26),
        (8, 3),
        low=24,
        high=29,
    ),
    _case("min", lambda o, t, i: o.embedding_bag(t, i, mode="min")),
    _case("renorm", lambda o, t, i: o.renorm_rows(t, i, 1.25)),
    _case("select", lambda o, t, i: o.index_select(t, i, fill_value=3), **_WILD),
    _case("add", lambda o, t, v, i: o.index_add(t, i, v), (24, WIDTH), **_WILD),
    _case("update", lambda o, t, v, i: o.index_update(t, i, v), (24, WIDTH), **_WILD),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_dense_gradients(case, layout, kind, best, rng):
    floats, integers = case.draw(rng)
    expected = case.oracle(*floats, *integers)
    cotangent = normal(rng, expected.shape)

    def both(floats, integers, cotangent):
        def loss(*floats):
            out = case.op(best)(*floats, *integers)
            return jnp.sum(out * cotangent), out

        return jax.grad(loss, range(len(floats)), has_aux=True)(*floats)

    specs = (layout.table, *[layout.batch] * (len(floats) - 1))
    result = layout.table if expected.shape == floats[0].shape else layout.batch
    arguments = jax.device_put((tuple(floats), integers, cotangent), (specs, layout.batch, result))
    # On automatic axes, nothing else tells XLA how a gradient should be sharded.
    options = {"out_shardings": (specs, result)} if kind == "auto" else {}
    program = Program.of(both, *arguments, **options)
    gradients, out = program.result
    assert_close(out, expected)
    assert_all_close(gradients, case.oracle_gradient(floats, integers, cotangent))
    assert gradients[0].sharding.is_equivalent_to(arguments[0][0].sharding, 2)
    assert not program.holds(ROWS, WIDTH)
    assert program.is_native()


@pytest.mark.parametrize(
    ("rule", "mode"),
    [("sgd", "max"), ("adagrad", "sum"), ("rowwise_adagrad", "mean"), ("adam", "mean")],
)
def test_a_sparse_step(rule, mode, layout, best, rng):
    optimizer = getattr(sparse, rule)(0.5, implementation=best)
    lists = [rng.integers(0, ROWS, size) for size in (3, 0, 1, 5, 0, 0, 2, 4)]
    table, cotangent = distinct(rng, (ROWS, WIDTH)), oracle.quarters(rng, (8, WIDTH))
    state = oracle.warm_state(rng, optimizer, table)

    def step(table, state, cotangent, bags):
        gradient = sparse.embedding_bag_grad(cotangent, table, bags, mode=mode, implementation=best)
        return optimizer.step(table, state, gradient), gradient.norm(implementation=best)

    sharded = jax.device_put(table, layout.table)
    placed = jax.tree.map(
        lambda own, like: jax.device_put(own, like.sharding), state[1:], optimizer.init(sharded)[1:]
    )
    batch = jax.device_put((cotangent, jaxops.pack_bags(lists, shards=4, capacity=7)), layout.batch)
    program = Program.of(step, sharded, type(state)(state.steps, *placed), *batch)
    new, norm = program.result
    gradient, is_used = oracle.bag_gradient(cotangent, table, jaxops.pack_bags(lists), mode=mode)
    oracle.assert_step(rule, new, (table, state), gradient, is_used, 0.5)
    assert_close(norm, np.linalg.norm(gradient))
    for array, before in zip(
        jax.tree.leaves((new[0], new[1][1:])), jax.tree.leaves((sharded, placed)), strict=True
    ):
        assert array.sharding.is_equivalent_to(before.sharding, array.ndim)
        assert array.addressable_shards[0].data.size < array.size or array.ndim == 1
    assert not program.holds(ROWS, WIDTH)


@pytest.mark.parametrize("kind", ["explicit"])
def test_a_gradient_stays_sparse_and_is_dense_in_the_tables_sharding(layout, best, rng):
    table, indices, cotangent = (
        normal(rng, (ROWS, WIDTH)),
        ids(0, ROWS, 8)(rng),
        normal(rng, (8, WIDTH)),
    )
    sharded, *batch = jax.device_put(
        [table, indices, cotangent], [layout.table, layout.batch, layout.batch]
    )
    gradient = sparse.embedding_grad(batch[1], sharded, batch[0], implementation=best)
    assert "ids=8)" in repr(gradient)
    dense = (gradient + 2 * gradient).to_dense(implementation=best)
    assert_close(dense, 3 * oracle.embedding_gradient(cotangent, table, indices)[0])
    assert dense.sharding.is_equivalent_to(sharded.sharding, 2)
    assert_equal(gradient.coalesce()[0][: len(set(indices))], np.unique(indices))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_invalid_ids_and_empty_bags(mode, dtype, layout, best):
    table = -np.arange(1, ROWS * WIDTH + 1).reshape(ROWS, WIDTH).astype(dtype)
    indices = np.array([[0, 51], [ROWS, 40], [30, 30], [3, -1]], np.int32)
    arrays = jax.device_put([table, indices], [layout.table, layout.batch])
    out = jaxops.embedding_bag(*arrays, mode=mode, padding_idx=30, implementation=best)
    invalid = np.full(WIDTH, np.nan if dtype == np.float32 else np.iinfo(dtype).min)
    first = oracles.embedding_bag(table, indices[:1], mode=mode)[0]
    assert_equal(out, [first, invalid, np.zeros(WIDTH), invalid])


def test_of_tied_rows_on_different_devices_the_first_entry_wins(layout, best):
    table, indices = np.ones((ROWS, WIDTH), np.float32), np.array([[50, 1], [2, 49]] * 2, np.int32)
    table, indices = jax.device_put([table, indices], [layout.table, layout.batch])
    gradient = jax.grad(
        lambda t: jaxops.embedding_bag(t, indices, mode="max", implementation=best).sum()
    )(table)
    assert_equal(np.asarray(gradient)[[1, 2, 49, 50], 0], [0, 2, 0, 2])


def test_a_replicated_table_has_a_sparse_gradient_in_shard_map(implementation, rng):
    table, indices, cotangent = (
        normal(rng, (ROWS, WIDTH)),
        ids(0, ROWS, 8, 2)(rng),
        oracle.quarters(rng, (8, WIDTH)),
    )
    optimizer = sparse.adagrad(0.5, implementation=implementation)
    state = optimizer.init(table)

    @jax.shard_map(in_specs=(WHOLE, WHOLE, jax.P("data"), jax.P("data")), out_specs=WHOLE)
    def step(table, state, cotangent, indices):
        return optimizer.step(table, state, sparse.embedding_bag_grad(cotangent, table, indices))

    with jax.set_mesh(make_mesh("shard_map")):
        program = Program.of(
            step, table, state, *jax.device_put((cotangent, indices), jax.P("data"))
        )
    oracle.assert_step(
        "adagrad",
        program.result,
        (table, state),
        *oracle.bag_gradient(cotangent, table, indices),
        0.5,
    )
    assert {name for name, *_ in program.moved()} == {"all-gather"}


def test_a_cotangent_need_not_vary_in_shard_map():
    @jax.shard_map(in_specs=jax.P("data"), out_specs=WHOLE)
    def gradient(indices):
        return sparse.embedding_grad(jnp.ones((1, 1)), jnp.zeros((3, 1)), indices).to_dense()

    with jax.set_mesh(make_mesh("shard_map")):
        assert_equal(
            jax.jit(gradient)(jax.device_put(np.array([2, 0, 2, 2]), jax.P("data"))),
            [[1], [0], [3]],
        )


def test_a_mapped_step_leaves_each_table_on_its_device(rng):
    tables, indices, sgd = normal(rng, (4, ROWS, WIDTH)), ids(0, ROWS, 4, 3)(rng), sparse.sgd(1.0)

    def step(table, indices):
        gradient = sparse.embedding_grad(jnp.ones((3, WIDTH)), table, indices)
        return sgd.step(table, sgd.init(table), gradient)[0]

    with jax.set_mesh(make_mesh("explicit")):
        program = Program.of(jax.vmap(step), *jax.device_put((tables, indices), jax.P("data")))
    assert_close(
        program.result,
        [oracles.index_add(*pair, -np.ones(WIDTH)) for pair in zip(tables, indices, strict=True)],
    )
    assert program.moved() == []


@pytest.mark.parametrize("name", ["index_add", "index_update"])
def test_a_few_updates_are_gathered_rather_than_the_table_summed(name, kind, best, rng):
    table, indices, values = (
        normal(rng, (ROWS, WIDTH)),
        np.array([7, 50, 7, 0]),
        normal(rng, (4, WIDTH)),
    )
    with jax.set_mesh(make_mesh(kind)):
        program = Program.of(
            functools.partial(getattr(jaxops, name), implementation=best),
            table,
            *jax.device_put((indices, values), jax.P("data")),
        )
    assert_close(program.result, getattr(oracles, name)(table, indices, values))
    assert max(size for *_, size in program.moved()) == values.size and program.is_native()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_lookup_by_rows_keeps_every_bit(dtype):
    table = np.array([[-0.0], [jnp.finfo(dtype).smallest_subnormal], [-np.inf], [-1]], dtype)
    with jax.set_mesh(make_mesh("explicit")):
        out = jaxops.embedding(jax.device_put(table, jax.P("data")), jnp.array([3, 2, 1, 0, 4]))
    assert np.asarray(out)[:4].tobytes() == table[::-1].tobytes()
    assert np.isnan(np.asarray(out)[4])
