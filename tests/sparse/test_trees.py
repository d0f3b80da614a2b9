"""`sparse.value_and_grad` and `combine`, on a dict, on Linen and on Equinox."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization, struct
from jax import lax

import jaxops
import jaxops.linen
from jaxops import sparse
from tests.programs.helpers import in_float64
from tests.sharding.meshes import make_mesh
from tests.sparse.oracle import quarters
from tests.tolerance import assert_close, assert_equal
from tests.transforms.helpers import round_trip

pytestmark = pytest.mark.every_jax

ROWS, WIDTH = 101, 4
TABLES = {"table": True, "w": False}
IDS = np.int32([[3, 7, 7], [0, -1, 3], [100, 5, 200], [9, 9, -300]])


@pytest.fixture(autouse=True)
def as_users_write():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def params(rng):
    return {"table": quarters(rng, (ROWS, WIDTH)), "w": quarters(rng, WIDTH)}


def is_rows(value):
    return isinstance(value, sparse.RowGradient)


def densely(gradients):
    return jax.tree.map(lambda g: g.to_dense() if is_rows(g) else g, gradients, is_leaf=is_rows)


def scanned(use, **options):
    def run(table, ids):
        def step(h, own):
            return (h := h / 2 + use(table, own)), h

        return lax.scan(step, jnp.zeros((3, WIDTH), table.dtype), ids, **options)[1]

    return run


def take(table, ids):
    return table[ids]


def branching(table, ids):
    branches = [
        lambda: table[ids],
        lambda: 2 * table[ids[:1]] + table[ids],
        lambda: 0 * ids[:, None] + jnp.ones(WIDTH, table.dtype),
    ]
    return lax.switch(ids[0] % 3, branches)


SPARSE = {
    "indexing": take,
    "take": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "embed": lambda table, ids: linen.Embed(ROWS, WIDTH).apply(
        {"params": {"embedding": table}}, ids % ROWS
    ),
    "cast": lambda table, ids: table.astype(jnp.bfloat16)[ids].astype(table.dtype),
    "scaled": lambda table, ids: (2 * table)[ids],
    "divided": lambda table, ids: (table / 4)[ids],
    "fixed rows": scanned(lambda table, ids: table[ids] + table[3] * table[1:4]),
    "one by one": lambda table, ids: jax.vmap(jax.vmap(lambda i: table[i]))(ids),
    "one at a time": lambda table, ids: lax.map(lambda i: table[i], ids.ravel()),
    "scan": scanned(take),
    "scan of bags": scanned(
        lambda t, ids: jaxops.embedding_bag(t, ids[:, None] % ROWS), reverse=True, unroll=2
    ),
    "scan of checkpoints": scanned(jax.checkpoint(take)),
    "scans in a scan": lambda table, ids: lax.map(
        lambda own: scanned(take)(table, own), jnp.stack([ids, -ids])
    ),
    "beside a scan": lambda table, ids: scanned(take)(table, ids) * table[ids],
    "cond": lambda table, ids: jnp.stack([branching(table, own) for own in ids]),
    "cond in a scan": scanned(branching),
    "scan in a cond": lambda t, ids: lax.cond(ids[0, 0] > 0, scanned(take), take, t, ids),
    "accelerated": jaxops.accelerate(scanned(take), reproducible=True),
}
DENSE = {
    "tied": (
        lambda table, ids: table[ids] + (table[ids] @ table.T)[..., :WIDTH],
        "transpose|dot_general",
    ),
    "penalty": (lambda table, ids: table[ids] + (table**2).sum(), "mul"),
    "columns": (lambda table, ids: table[ids, :1], "scatter-add"),
    "tied in a scan": (scanned(lambda table, ids: table[ids] + table.sum(0)), "scan"),
    "tied in a cond": (
        lambda t, ids: lax.cond(ids[0, 0] > 0, lambda: t[ids] + t.sum(0), lambda: t[ids]),
        "cond",
    ),
    "carried": (lambda t, ids: lax.scan(lambda t, own: (t / 2, t[own]), t, ids)[1], "scan"),
}


def loss_of(use):
    return lambda params, ids: (use(params["table"], ids) ** 2 * params["w"]).sum()


def check(use, params):
    """Returns the reasons why the gradient is dense."""
    function = sparse.value_and_grad(loss := loss_of(use), TABLES)
    value, gradients = jax.jit(function)(params, IDS)
    assert is_rows(gradients["table"])
    expected = in_float64(jax.value_and_grad(loss), params, IDS)
    jax.tree.map(assert_close, (value, densely(gradients)), expected)
    return [row.reason for row in jaxops.explain(function, params, IDS).rows if row.form == "dense"]


def carried_through_checkpoints(table, ids):
    return lax.scan(jax.checkpoint(lambda table, ids: (table, jnp.sin(table[ids]))), table, ids)[1]


def returned_by_a_checkpoint(table, ids):
    doubled, rows = jax.checkpoint(lambda table: (2 * table, jnp.sin(table[ids])))(table)
    return rows + doubled[ids]


def behind_a_barrier(table, ids):
    return lax.optimization_barrier(table)[ids]


@pytest.mark.parametrize(
    "use", [carried_through_checkpoints, returned_by_a_checkpoint, behind_a_barrier]
)
def test_a_gradient_stays_sparse_through_a_barrier(use, params):
    """Under `jax_remat3`, a checkpoint's cotangents pass through one."""
    assert check(use, params) == []


@pytest.mark.parametrize("name", SPARSE)
def test_lookups_stay_sparse(name, params):
    assert check(SPARSE[name], params) == []
    table = jax.ShapeDtypeStruct((1 << 20, WIDTH), np.float32)
    if name != "embed":
        compiled = (
            jax.jit(sparse.grad(loss_of(SPARSE[name]), TABLES))
            .lower(params | {"table": table}, IDS)
            .compile()
        )
        memory = compiled.memory_analysis()
        # A cast or a factor is the program's own pass over the table, if XLA does not fuse it.
        assert (
            memory.output_size_in_bytes
            + memory.temp_size_in_bytes * (name not in ("cast", "scaled", "divided"))
            < 1 << 18
        )


@pytest.mark.parametrize("name", DENSE)
def test_other_uses_are_right_and_explained(name, params):
    (reason,) = check(DENSE[name][0], params)
    assert reason.split()[-1] in DENSE[name][1].split("|")


def test_eagerly_with_aux_and_leaves_that_are_no_floats(params):
    def loss(params, ids, *, power):
        return (params["table"][ids] ** power).sum() * params["scale"], params["name"]

    params |= {"scale": 2.0, "count": np.int32(3), "name": jnp.int32(7)}
    gradients, aux = sparse.grad(loss, lambda p: {k: k == "table" for k in p}, has_aux=True)(
        params, IDS[:1], power=1
    )
    assert (aux, gradients["count"], gradients["scale"]) == (7, None, params["table"][IDS[0]].sum())
    assert_equal(np.asarray(gradients["table"].to_dense())[[3, 7, 8], 0], [2, 4, 0])


def test_small_batches_add_up_in_a_scan(params):
    loss = loss_of(take)

    def stacked(params):
        each = lax.map(lambda ids: sparse.grad(loss, TABLES)(params, ids), IDS)
        return jax.tree.map(lambda g: g.sum(axis=0), each, is_leaf=is_rows)

    def inside(params):
        return lax.map(jax.checkpoint(lambda ids: loss(params, ids)), IDS).sum()

    expected = in_float64(jax.grad(loss), params, IDS)
    for function in (stacked, sparse.grad(inside, TABLES)):
        jax.tree.map(assert_equal, densely(jax.jit(function)(params)), expected)


def train(loss, params, tables, tx, batches, **options):
    """With Adagrad, whose sparse and dense forms agree."""
    optimizer = sparse.combine(tx, sparse.adagrad(0.1), tables, **options)

    @eqx.filter_jit
    def step(params, state, batch):
        return optimizer.step(params, state, sparse.grad(loss, tables)(params, batch))

    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def train_densely(loss, params, tx, batches):
    def run(params):
        state = tx.init(params)
        for batch in batches:
            updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
            params = optax.apply_updates(params, updates)
        return params

    return in_float64(run, params)


@pytest.mark.quick
@pytest.mark.parametrize("limit", [None, 0.5])
def test_a_dict(limit, params):
    loss, adam = loss_of(scanned(take)), optax.adam(0.01)
    actual, state = train(loss, params, TABLES, adam, [IDS, IDS // 2], max_grad_norm=limit)
    both = optax.partition({True: optax.adagrad(0.1), False: adam}, TABLES)
    tx = optax.chain(optax.clip_by_global_norm(limit), both) if limit else both
    jax.tree.map(assert_close, actual, train_densely(loss, params, tx, [IDS, IDS // 2]))
    assert state.tables["table"].steps == 2


class Linen(linen.Module):
    @linen.compact
    def __call__(self, ids):
        words = linen.Embed(ROWS, WIDTH)(ids).sum(1)
        bags = jaxops.linen.EmbeddingBagCollection([ROWS] * 3, WIDTH)(ids[..., None]).sum(1)
        return jnp.tanh(linen.Dense(2)(words * bags)).sum()


class TrainState(struct.PyTreeNode):
    params: dict
    opt_state: sparse.CombinedState
    optimizer: sparse.Optimizer = struct.field(pytree_node=False)

    def apply_gradients(self, gradients):
        params, opt_state = self.optimizer.step(self.params, self.opt_state, gradients)
        return self.replace(params=params, opt_state=opt_state)


def test_linen_with_a_train_state():
    def tables(params):
        return jax.tree.map_with_path(
            lambda path, _: "embedding" in jax.tree_util.keystr(path), params
        )

    ids, optimizer = IDS % ROWS, sparse.combine(optax.adagrad(0.1), sparse.adagrad(0.1), tables)
    variables = jax.device_get(jax.jit(Linen().init)(jax.random.key(0), ids))
    first = TrainState(jax.device_put(variables), optimizer.init(variables), optimizer)
    step = jax.jit(
        lambda s: s.apply_gradients(sparse.grad(Linen().apply, tables)(s.params, ids)),
        donate_argnums=0,
    )
    state = step(first)
    state = step(serialization.from_bytes(state, serialization.to_bytes(state)))
    assert len(state.opt_state.tables) == 2
    assert not [row for row in jaxops.explain(step, state).rows if row.form == "dense"]
    jax.tree.map(
        assert_close,
        state.params,
        train_densely(Linen().apply, variables, optax.adagrad(0.1), [ids] * 2),
    )


class Equinox(eqx.Module):
    words: eqx.nn.Embedding
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __call__(self, ids):
        x = jax.vmap(self.words)(ids).sum(0)
        return self.mlp(self.dropout(x, inference=True))[0] ** 2


def test_equinox():
    key = jax.random.key(0)
    model = Equinox(
        eqx.nn.Embedding(ROWS, WIDTH, key=key),
        eqx.nn.MLP(WIDTH, 1, 3, 1, key=key),
        eqx.nn.Dropout(0.25),
    )
    tables = eqx.tree_at(lambda m: m.words.weight, jax.tree.map(lambda _: False, model), True)
    (arrays, static), batches = eqx.partition(model, eqx.is_array), [IDS % ROWS] * 2

    def loss(model, ids):
        return jax.vmap(model)(ids).sum()

    actual, _ = train(loss, model, tables, optax.adagrad(0.1), batches)
    assert (actual.dropout.p, actual.mlp.activation) == (0.25, model.mlp.activation)
    assert not [
        r for r in jaxops.explain(sparse.grad(loss, tables), model, IDS).rows if r.form == "dense"
    ]
    expected = train_densely(
        lambda a, ids: loss(eqx.combine(a, static), ids), arrays, optax.adagrad(0.1), batches
    )
    jax.tree.map(assert_close, eqx.filter(actual, eqx.is_array), expected)


def test_a_guard_holds_back_the_table(params):
    def loss(params, factor):
        return (params["table"][IDS] * factor).sum() + params["w"].sum()

    actual, state = train(
        loss, params, TABLES, optax.apply_if_finite(optax.sgd(1), 5), [np.float32(math.inf)]
    )
    jax.tree.map(assert_equal, actual, params)
    assert state.tables["table"].steps == 0


@pytest.mark.parametrize("kind", ["export", "explicit", "auto", "shard_map"])
def test_a_step_elsewhere(kind, params):
    def use(table, ids):
        if kind == "explicit":
            return table.at[ids].get(out_sharding=jax.P("data"))
        # JAX would put the gradient's sum inside branches that differ among the devices.
        table = lax.pcast(table, tuple(jax.typeof(ids).mat.varying), to="varying")
        return lax.map(lambda own: branching(table, own), ids)

    def step(params, state, ids):
        return optimizer.step(params, state, sparse.grad(loss_of(use), TABLES)(params, ids))[0]

    optimizer = sparse.combine(optax.sgd(0.25), sparse.sgd(0.25), TABLES)
    plain = loss_of(take if kind == "explicit" else use)
    arguments, specs = (params, optimizer.init(params), IDS), (jax.P(), jax.P(), jax.P("data"))
    if kind == "export":
        state = optimizer.init(params)
        actual = round_trip(lambda params, ids: step(params, state, ids), params, IDS)(params, IDS)
    else:
        step = (
            jax.shard_map(step, in_specs=specs, out_specs=jax.P()) if kind == "shard_map" else step
        )
        with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
            actual = jax.jit(step)(*jax.device_put(arguments, specs))
    jax.tree.map(assert_close, actual, train_densely(plain, params, optax.sgd(0.25), [IDS]))


def test_gradients_of_several_devices_are_gathered(params):
    def total(params, ids):
        own = sparse.grad(loss_of(take), TABLES)(lax.pcast(params, "data", to="varying"), ids)
        return lax.all_gather(own["table"] / 4, "data", to="invarying").sum().to_dense()

    specs = jax.P(), jax.P("data")
    with jax.set_mesh(make_mesh("explicit")):
        function = jax.jit(jax.shard_map(total, in_specs=specs, out_specs=jax.P()))
        actual = function(*jax.device_put((params, IDS), specs))
    assert_equal(actual, in_float64(jax.grad(loss_of(take)), params, IDS)["table"] / 4)


@pytest.mark.quick
def test_bad_input(params):
    loss, sgd = loss_of(take), sparse.sgd(1)
    with pytest.raises(ValueError, match="value_and_grad: tables must be a prefix"):
        sparse.grad(loss, {"table": True})(params, IDS)
    with pytest.raises(TypeError, match="tables must have True or False for leaves, got 'table'"):
        sparse.grad(loss, "table")(params, IDS)
    with pytest.raises(ValueError, match=r"value_and_grad, at w: table must .*rows, width"):
        sparse.grad(loss, True)({**params, "w": jnp.ones(())}, IDS)
    with pytest.raises(TypeError, match=r"combine: tx must be an Optax optimizer"):
        sparse.combine(sgd, optax.sgd(1), TABLES)
    with pytest.raises(ValueError, match=r"combine: optax\.MultiSteps"):
        sparse.combine(optax.MultiSteps(optax.sgd(1), 2), sgd, TABLES).init(params)
    with pytest.raises(ValueError, match="combine: tx mixes the gradients"):
        train(loss, params, TABLES, optax.clip_by_global_norm(1), [IDS])
    without = sparse.combine(optax.sgd(1), sgd, False)
    with pytest.raises(ValueError, match="combine: give it the same tables as value_and_grad"):
        without.step(params, without.init(params), sparse.grad(loss, TABLES)(params, IDS))
