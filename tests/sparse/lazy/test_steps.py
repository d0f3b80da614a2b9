"""`sparse.lazy`: blocks, reductions, half precision, other ranks and transforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from jaxops import sparse
from jaxops._src.sparse.lazy import blocks
from tests.sparse import oracle
from tests.sparse.lazy import training
from tests.sparse.lazy.training import ROWS, TABLES, WIDTH, check_training
from tests.tolerance import assert_close, assert_equal, wide
from tests.transforms.helpers import lowered

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]  # for Optax


def adam(**options):
    return optax.adamw(optax.linear_schedule(0.25, 0.125, 2), b2=0.875, **options)


def clipped():
    return optax.chain(optax.clip_by_global_norm(2.0), adam())


@pytest.fixture
def small_blocks(monkeypatch):
    """Of two rows. A step is traced once for each `tx`, so a test must make its own."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 2 * WIDTH)


@pytest.mark.quick
@pytest.mark.parametrize(
    "make", [clipped, functools.partial(optax.adagrad, 0.5)], ids=["clip", "add"]
)
def test_in_several_blocks(make, small_blocks):
    ids, *rest = training.draw_batches()[0]
    check_training(make(), batches=[*training.draw_batches(), (np.full_like(ids, -1), *rest)])


@pytest.mark.parametrize(
    "tx", [optax.sgd(1.0), optax.chain(optax.clip_by_global_norm(1e6), optax.sgd(1.0, 0.5))]
)
def test_every_count_of_rows_is_split_into_blocks(tx, monkeypatch):
    rows = 41
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 8 * 2)
    table = jnp.zeros((rows, 2))
    cotangent = np.arange(1, 2 * rows + 1, dtype=np.float32).reshape(rows, 2)

    @jax.jit
    def step(ids):
        gradient = sparse.embedding_grad(cotangent, table, ids)
        return sparse.lazy(tx, True).step(table, tx.init(table), gradient)[0]

    for count in range(1, rows + 1):
        ids = rows - 1 - np.arange(rows) % count
        expected = np.zeros((rows, 2))
        np.subtract.at(expected, ids, cotangent)
        np.testing.assert_array_equal(step(ids), expected)


@pytest.mark.parametrize("rows", [3, 7], ids=["all rows", "some rows"])
@pytest.mark.parametrize("elements", [4, 64], ids=["blocks", "one block"])
def test_a_reduction_counts_the_rows_that_were_not_looked_up(rows, elements, monkeypatch):
    def statistics(gradient):
        return {
            "sum": jnp.exp(gradient).sum(axis=0),
            "min": gradient.min(),
            "max": (-gradient).max(),
            "all": (gradient > 0).all(),
            "any": (gradient == 0).any(),
            "vdot": jnp.vdot(gradient + 1, gradient - 2),
            "gram": (gradient.T + 1) @ (gradient + 1),
        }

    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", elements)
    tx = optax.GradientTransformation(statistics, lambda g, *_: (g, statistics(g)))
    table = jnp.zeros((rows, 2))
    ids = np.array([2, 0, 1, 2])
    cotangent = np.arange(1, 9, dtype=np.float32).reshape(4, 2) / 8
    gradient = sparse.embedding_grad(cotangent, table, ids)
    arguments = table, tx.init(table), gradient
    step = sparse.lazy(tx, True).step
    with jax.enable_x64(True):
        expected = statistics(oracle.embedding_gradient(cotangent, table, ids)[0])
    jax.tree.map(assert_close, step(*arguments)[1], expected)
    assert not [row for row in jaxops.explain(step, *arguments).rows if row.form == "dense"]


def test_weighted_bags_and_several_lookups(small_blocks, rng):
    table = oracle.quarters(rng, (ROWS, WIDTH))
    ids, offsets = np.array([4, 4, 9, 10, 1, 0, 4]), np.array([0, 2, 2, 5])
    weights, cotangent = oracle.quarters(rng, 7), oracle.quarters(rng, (4, WIDTH))
    summed = {"mode": "sum", "per_sample_weights": weights}
    gradient = sparse.embedding_bag_grad(cotangent, table, ids, offsets, **summed)
    gradient += 3 * sparse.embedding_bag_grad(cotangent, table, ids // 2, offsets, mode="mean")
    expected = oracle.bag_gradient(cotangent, table, ids, offsets, **summed)[0]
    expected += 3 * oracle.bag_gradient(cotangent, table, ids // 2, offsets, mode="mean")[0]
    optimizer = sparse.lazy(optax.sgd(1.0), True)
    assert_close(optimizer.step(table, optimizer.init(table), gradient)[0], table - expected)


def _rowwise_adam():
    def update(gradients, state, params):
        state = jax.tree.map(lambda s, g: s / 2 + (g**2).mean(axis=1), state, gradients)
        return jax.tree.map(lambda s, g: -g / jnp.sqrt(s)[:, None], state, gradients), state

    return optax.GradientTransformation(lambda p: jax.tree.map(lambda a: a[:, 0] ** 2, p), update)


def test_state_of_one_number_a_row_stays_sparse():
    check_training(_rowwise_adam())
    assert not training.dense_tables(_rowwise_adam())


def test_one_table_may_be_dense_beside_a_sparse_one():
    rules = {"dense": adam(), "items": optax.lars(0.5), "users": adam()}
    tx = optax.chain(optax.clip_by_global_norm(2.0), optax.partition(rules, {n: n for n in rules}))
    check_training(tx)
    assert training.dense_tables(tx) == {
        "step of items": "tx reads all its rows, or its state's, in reduce_sum"
    }


def test_an_effect_runs_only_where_its_branch_is_taken():
    calls = []

    def counted(updates, _):
        jax.debug.callback(lambda: calls.append(1))
        return updates

    tx = optax.conditionally_mask(optax.stateless(counted), lambda step: step == 1)
    check_training(tx)
    jax.effects_barrier()
    assert len(calls) == 2  # one of them the oracle's


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_guards_see_the_tables(bad, small_blocks):
    batches = training.draw_batches()
    batches[1][1][0, 2, 1] = bad
    _, state = check_training(optax.apply_if_finite(clipped(), 5), batches=batches)
    assert state.total_notfinite == 1
    check_training(optax.chain(optax.zero_nans(), optax.clip(1.0), adam()), batches=batches)


HALF = {
    "sgd": lambda: optax.sgd(0.3),
    "guarded": lambda: optax.apply_if_finite(
        optax.inject_hyperparams(optax.adam)(0.3, b2=0.875), 5
    ),
    "dense": lambda: optax.lamb(0.3, b2=0.875),
    "flattened": lambda: optax.flatten(adam()),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", HALF)
def test_half_precision(name, dtype):
    params = training.draw_params(dtype)
    tx = HALF[name]()
    types = [jax.tree.map(jnp.result_type, tree) for tree in (params, tx.init(params))]
    assert [*jax.tree.map(jnp.result_type, check_training(tx, params))] == types


def test_a_half_precision_sum_may_be_beyond_its_dtype():
    table = jnp.ones((3, 1), jnp.float16)
    gradient = sparse.embedding_grad(jnp.full((2, 1), 40_000, jnp.float16), table, [1, 1])
    optimizer = sparse.lazy(optax.chain(optax.zero_nans(), optax.sgd(1e-5)), True)
    new, _ = optimizer.step(table, optimizer.init(table), gradient)
    assert_close(new, [[1], [0.2], [1]], at_random=True)


def test_updates_below_the_last_place_add_up_though_no_state_counts_steps():
    table = jnp.ones((16, 64), jnp.bfloat16)
    optimizer = sparse.lazy(optax.sgd(2**-12), True)
    gradient = sparse.embedding_grad(jnp.ones_like(table), table, jnp.arange(16))

    def step(_, table):
        return optimizer.step(table, optimizer.init(table), gradient)[0]

    moved = 1 - wide(lax.fori_loop(0, 1024, step, table))
    # An element drops by 2^-8 with a chance of 1/16, so its total has a deviation of 0.03.
    assert abs(moved.mean() - 0.25) < 0.005
    assert abs(moved - 0.25).max() < 0.15


def test_a_checkpoint_of_dense_training_goes_on():
    tx = clipped()
    params = training.draw_params()
    state = tx.init(params)
    jax.tree.map(assert_equal, sparse.lazy(tx, TABLES).init(params), state)
    updates, state = jax.jit(tx.update)(params, state, params)
    check_training(tx, optax.apply_updates(params, updates), state)


@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 2, 3), (1, 3), (7, 7)], ids=str)
def test_a_table_of_any_shape(shape, rng):
    table = oracle.quarters(rng, shape) + 1 / 8
    ids = np.array([5, 0, 5]) % shape[0]
    optimizer = sparse.lazy(clipped(), True)

    @jax.jit
    def step(table):
        gradient = sparse.grad(lambda table: (table[ids] ** 2).sum(), True)(table)
        return optimizer.step(table, optimizer.init(table), gradient)[0]

    gradient = np.zeros(shape)
    np.add.at(gradient, ids, 2 * table[ids])
    expected = wide(table)
    dense, _ = training.dense_stepper(clipped())(table, clipped().init(table), gradient)
    expected[ids] = dense[ids]
    assert_close(step(table), expected)


@pytest.mark.parametrize(("rows", "ids"), [(0, 2), (3, 0)])
def test_no_rows_or_no_ids(rows, ids):
    table = jnp.ones((rows, 2))
    gradient = sparse.embedding_grad(jnp.ones((ids, 2)), table, jnp.zeros(ids, int))
    optimizer = sparse.lazy(clipped(), True)
    assert_equal(optimizer.step(table, optimizer.init(table), gradient)[0], table)


def test_a_dense_gradient_counts_its_zero_rows_as_unused():
    optimizer = sparse.lazy(optax.add_decayed_weights(1.0), True)
    table = jnp.ones((2, 2))
    new, _ = optimizer.step(table, optimizer.init(table), jnp.array([[0.0, 0], [0, 1]]))
    assert_equal(new, [[1, 1], [2, 3]])


@pytest.mark.parametrize("elements", [2, 64], ids=["blocks", "one block"])
def test_under_vmap_and_derivatives(elements, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", elements)
    table = jnp.ones((4, 2))

    def step(rate, ids):
        optimizer = sparse.lazy(
            optax.chain(optax.clip_by_global_norm(9), optax.sgd(rate, 0.5)), True
        )
        gradient = sparse.embedding_grad(jnp.ones((3, 2)), table, ids)
        return optimizer.step(table, optimizer.init(table), gradient)[0][:, 0]

    ids = jnp.array([[0, 3, 3], [1, 1, 1]])
    assert_equal(jax.vmap(step)(jnp.array([1.0, 2.0]), ids), [[0, 1, 1, -1], [1, -5, 1, 1]])
    assert_equal(jax.jacfwd(step)(1.0, ids[0]), [-1, 0, 0, -2])
    assert_equal(jax.jacrev(step)(1.0, ids[0]), [-1, 0, 0, -2])


def _accumulating(next_count):
    """A hand-written `MultiSteps`."""

    def update(gradients, state, params):
        count, sums = state
        sums = jax.tree.map(jnp.add, sums, gradients)
        zeros = optax.tree.zeros_like(sums)
        updates, sums = lax.cond(count == 3, lambda: (sums, zeros), lambda: (zeros, sums))
        return updates, (next_count(count), sums)

    return optax.GradientTransformation(lambda p: (jnp.int32(0), optax.tree.zeros_like(p)), update)


@pytest.mark.parametrize(
    "tx",
    [
        _accumulating(lambda count: (count + 1) % 4),
        _accumulating(lambda count: jnp.where(count < 3, count + 1, 0)),
        optax.apply_if_finite(optax.flatten(optax.MultiSteps(adam(), 2)), 3),
        optax.chain(adam(), optax.apply_every(2)),
    ],
    ids=["remainder", "reset", "nested", "chained"],
)
def test_whatever_holds_updates_back_is_refused(tx):
    with pytest.raises(ValueError, match=r"lazy: tx holds updates of items back.* Add up the"):
        training.dense_tables(tx)


def test_the_other_parameters_may_be_held_back_and_whole_steps_skipped():
    held = optax.MultiSteps(optax.sgd(0.5), 2).gradient_transformation()
    skipping = optax.conditionally_mask(
        optax.optimistic_gradient_descent(0.5), lambda n: n % 2 == 0
    )
    check_training(optax.partition({False: held, True: skipping}, TABLES), dtype=np.float32)


def test_global_norm():
    batch = training.draw_batches()[2]
    gradients = training.sparse_gradients(training.draw_params(jnp.bfloat16), batch)
    squares = [(dense**2).sum() for dense in training.dense_gradients(batch)[0].values()]
    assert_close(sparse.global_norm(gradients), np.sqrt(sum(squares)))


def test_bad_input():
    params = training.draw_params()
    gradients = training.sparse_gradients(params, training.draw_batches()[2])
    with pytest.raises(TypeError, match="lazy: tx must be an Optax optimizer, got Optimizer"):
        sparse.lazy(sparse.sgd(1), TABLES)
    with pytest.raises(ValueError, match="lazy: give it the same tables as value_and_grad"):
        sparse.lazy(optax.identity(), False).step(params, (), gradients)
    step = sparse.lazy(optax.identity(), TABLES).step
    with pytest.raises(ValueError, match="lazy: gradients must be a tree like the parameters"):
        step(params, (), [gradients])
    with pytest.raises(ValueError, match=r"lazy: the gradient of users must be of .* \(3, 4\)"):
        step({**params, "users": jnp.ones((3, 4))}, (), gradients)


def _large_step(tx, dtype, ids):
    optimizer = sparse.lazy(tx, True)

    def step(table, state, cotangent, ids):
        return optimizer.step(table, state, sparse.embedding_bag_grad(cotangent, table, ids))

    table = jax.ShapeDtypeStruct((4_000_037, 128), dtype)
    batch = (
        jax.ShapeDtypeStruct((ids // 32, 128), dtype),
        jax.ShapeDtypeStruct((ids // 32, 32), np.int32),
    )
    return step, table, jax.eval_shape(optimizer.init, table), *batch


@pytest.mark.parametrize(
    ("tx", "dtype", "ids", "most_bytes"),
    [
        (optax.adagrad(0.1), np.float32, 2**21, 5 * 2**27),
        (optax.adagrad(0.1), np.float32, 2**8, 2**22),
        (clipped(), np.float32, 2**21, 2**30),
        (optax.apply_if_finite(clipped(), 5), jnp.bfloat16, 2**8, 2**22),
    ],
    ids=["adagrad", "few ids", "clipped", "half"],
)
def test_a_donated_step_is_in_place(tx, dtype, ids, most_bytes, kernels):
    step, *arguments = _large_step(tx, dtype, ids)
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < most_bytes
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**12


def test_for_cuda_only_the_writes_make_an_array_of_the_tables_size(cuda_module):
    text = lowered(*_large_step(clipped(), np.float32, 2**21))
    makers = re.findall(
        r"= stablehlo\.(\w+(?: @\w+)?).* -> \(?tensor<[\dx]*4000037x(?:1x)?128x", text
    )
    writes = 3 * 2  # the table and two averages, in blocks of two sizes
    makers = [maker for maker in makers if maker != "reshape"]
    assert makers == ["custom_call @jaxops_rows_map"] * writes
