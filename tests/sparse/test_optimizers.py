"""The optimizers' results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxops import pack_bags, sparse
from tests import oracles
from tests.cases import normal
from tests.sparse import oracle
from tests.sparse.oracle import RULES, assert_step, quarters, warm_state
from tests.tolerance import assert_close, wide

pytestmark = pytest.mark.quick

ROWS, WIDTH = 13, 4


def stepper(optimizer, implementation):
    @jax.jit
    def step(table, state, cotangent, ids):
        options = {"mode": "sum", "implementation": implementation}
        return optimizer.step(
            table, state, sparse.embedding_bag_grad(cotangent, table, ids, **options)
        )

    return step


def batches(rng, count=4, dtype=np.float32):
    """With duplicates in and across bags, and row 0 only as padding."""
    for _ in range(count):
        bags = [rng.integers(1, ROWS - 1, size) for size in (3, 0, 4)]
        bags[2][:2] = bags[0][0]
        yield quarters(rng, (3, WIDTH), dtype), pack_bags(bags, capacity=10)


def dense_optax(optimizer, table, gradients):
    """In float64."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):

        def step(carry, gradient):
            updates, state = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        run = jax.jit(lambda t, g: jax.lax.scan(step, (t, optimizer.init(t)), g)[0][0])
        return np.asarray(run(wide(table), np.stack(gradients)))


def assert_matches_optax(rule, options, data, implementation, table):
    optimizer = getattr(sparse, rule)(**options, implementation=implementation)
    step, new = stepper(optimizer, implementation), (table, optimizer.init(table))
    for batch in data:
        new = step(*new, *batch)
    gradients = [oracle.bag_gradient(c, table, ids, mode="sum")[0] for c, ids in data]
    assert_close(new[0], dense_optax(getattr(optax, rule)(**options), table, gradients))


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("sgd", {"learning_rate": lambda count: jnp.array([0.5, 0.25, 0, 0.125])[count]}),
        ("adagrad", {"learning_rate": 0.3}),
        ("adagrad", {"learning_rate": 0.3, "initial_accumulator_value": 0.0, "eps": 0.01}),
    ],
    ids=["sgd_schedule", "adagrad", "adagrad_from_zero"],
)
def test_against_dense_optax(rule, options, implementation, rng):
    assert_matches_optax(rule, options, [*batches(rng)], implementation, normal(rng, (ROWS, WIDTH)))


@pytest.mark.parametrize(
    "options",
    [{"eps_root": 0.5}, {"nesterov": True, "b1": 0.7, "b2": 0.9}],
    ids=["eps_root", "nesterov"],
)
def test_adam_is_dense_adam_when_every_row_is_looked_up(options, implementation, rng):
    data = [(normal(rng, (ROWS, WIDTH)), rng.permutation(ROWS)[:, None]) for _ in range(4)]
    options = {"learning_rate": 0.1, "eps": 0.0, **options}
    assert_matches_optax("adam", options, data, implementation, normal(rng, (ROWS, WIDTH)))


def assert_steps(rule, dtype, implementation, rng, rate=0.1, **options):
    optimizer = getattr(sparse, rule)(rate, **options, implementation=implementation)
    table, step = normal(rng, (ROWS, WIDTH)).astype(dtype), stepper(optimizer, implementation)
    table[[0, -1], :2] = -0.0, np.nan  # bits that adding a zero might change
    old = table, warm_state(rng, optimizer, table)
    for array in jax.tree.leaves(old[1][1:]):
        assert array.dtype == (np.float64 if dtype == np.float64 else np.float32)
    for cotangent, bags in batches(rng, dtype=dtype):
        gradient, is_used = oracle.bag_gradient(cotangent, table, bags, mode="sum")
        assert not is_used[0]
        new = jax.device_get(step(*old, cotangent, bags))
        own_rate = rate(int(old[1].steps)) if callable(rate) else rate
        assert_step(rule, new, old, gradient, is_used, own_rate, **options)
        old = new


@pytest.mark.parametrize("rule", RULES)
def test_steps_touch_only_the_rows_looked_up(rule, implementation, rng):
    assert_steps(rule, np.float32, implementation, rng)


def test_adam_with_options_and_a_schedule(implementation, rng):
    assert_steps(
        "adam",
        np.float32,
        implementation,
        rng,
        lambda count: 1 / (count + 1),
        b1=0.0,
        b2=0.5,
        eps=0.25,
    )


@pytest.mark.parametrize(
    ("rule", "dtype"), [("adam", jnp.bfloat16), ("rowwise_adagrad", np.float16)]
)
def test_half_precision_has_wide_state(rule, dtype, implementation, rng):
    assert_steps(rule, dtype, implementation, rng)


def test_float64(implementation, rng, x64):
    assert_steps("adam", np.float64, implementation, rng)


def test_initial_state():
    table = np.ones((3, 2), jnp.bfloat16)
    states = [getattr(sparse, rule)(0.1).init(table) for rule in RULES]
    tenth = float(np.float32(0.1))
    assert jax.tree.map(lambda array: array.tolist(), states) == [
        (0, None, None),
        (0, None, [[tenth] * 2] * 3),
        (0, None, [tenth] * 3),
        (0, [[0] * 2] * 3, [[0] * 2] * 3),
    ]


def test_adam_against_torch(implementation, rng):
    torch = pytest.importorskip("torch")
    table, optimizer = (
        normal(rng, (ROWS, WIDTH)),
        sparse.adam(0.1, eps=0.01, implementation=implementation),
    )
    layer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(wide(table)), freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    theirs = torch.optim.SparseAdam(layer.parameters(), 0.1, eps=0.01)
    step, new = stepper(optimizer, implementation), (table, optimizer.init(table))
    for cotangent, bags in batches(rng):
        new = step(*new, cotangent, bags)
        theirs.zero_grad()
        out = layer(torch.tensor(bags.indices[: bags.offsets[-1]]), torch.tensor(bags.offsets))
        out.backward(torch.tensor(wide(cotangent)))
        with torch.sparse.check_sparse_tensor_invariants():
            theirs.step()
    assert_close(new[0], layer.weight.detach().numpy())


def test_a_step_without_ids_only_counts(implementation, rng):
    optimizer, table = sparse.adam(0.1, implementation=implementation), normal(rng, (ROWS, WIDTH))
    old = table, warm_state(rng, optimizer, table)
    new = stepper(optimizer, implementation)(*old, table[:0], np.zeros((0, 2), np.int32))
    assert_step("adam", new, old, np.zeros(table.shape), np.zeros(ROWS, bool), 0.1)


def test_the_count_does_not_wrap(implementation, rng):
    optimizer, table = sparse.adam(0.1, implementation=implementation), normal(rng, (ROWS, WIDTH))
    state, (batch,) = (
        warm_state(rng, optimizer, table)._replace(steps=np.int32(2**31 - 1)),
        batches(rng, 1),
    )
    new = stepper(optimizer, implementation)(table, state, *batch)
    gradient = oracle.bag_gradient(batch[0], table, batch[1], mode="sum")
    assert_step("adam", new, (table, state._replace(steps=2**31 - 2)), *gradient, 0.1)


@pytest.mark.parametrize(
    ("rule", "mapped"), [("adam", "tables"), ("rowwise_adagrad", "batches"), ("sgd", "rates")]
)
def test_vmap(rule, mapped, implementation, rng):
    tables, rates = normal(rng, (2, ROWS, WIDTH)), np.float32([0.5, 0.25])
    olds = [(table, warm_state(rng, getattr(sparse, rule)(1), table)) for table in tables]
    pairs = {"rates": rates, "tables": olds, "batches": [*batches(rng, 2)]}

    def step(rate, old, batch):
        optimizer = getattr(sparse, rule)(rate, implementation=implementation)
        return stepper(optimizer, implementation)(*old, *batch)

    stacked = [
        jax.tree.map(lambda *a: np.stack(a), *pair) if name == mapped else pair[0]
        for name, pair in pairs.items()
    ]
    new = jax.device_get(
        jax.jit(jax.vmap(step, [0 if name == mapped else None for name in pairs]))(*stacked)
    )
    for i in range(2):
        rate, old, (cotangent, bags) = (pair[i * (name == mapped)] for name, pair in pairs.items())
        gradient = oracle.bag_gradient(cotangent, old[0], bags, mode="sum")
        assert_step(rule, jax.tree.map(lambda a, i=i: a[i], new), old, *gradient, rate)


@pytest.mark.parametrize("rule", ["adagrad", "adam"])
def test_gradient_through_a_step(rule, implementation, rng):
    """In the table, the cotangent, the rate and a factor, as for learning a learning rate."""
    table, direction = normal(rng, (2, ROWS, WIDTH))
    state, ((cotangent, bags),) = warm_state(rng, getattr(sparse, rule)(1), table), batches(rng, 1)

    def loss(table, cotangent, rate, factor):
        optimizer = getattr(sparse, rule)(rate, implementation=implementation)
        gradient = sparse.embedding_bag_grad(cotangent, table, bags, implementation=implementation)
        return jnp.sum(optimizer.step(table, state, factor * gradient)[0] * direction)

    def expected(table, cotangent, rate, factor):
        gradient, is_used = oracle.bag_gradient(cotangent, table, bags)
        return np.sum(
            oracle.step(rule, table, state, factor * gradient, is_used, rate)[0] * direction
        )

    point = table, cotangent, np.float32(0.5), np.float32(1.5)
    gradients = jax.jit(jax.grad(loss, range(4)))(*point)
    for actual, wanted in zip(gradients, oracles.gradient(expected, point), strict=True):
        assert_close(actual, wanted, table.size)


def test_a_donated_step_is_in_place(implementation, rng):
    optimizer, table = sparse.adam(0.1, implementation=implementation), normal(rng, (ROWS, WIDTH))
    old, ((cotangent, bags),) = (table, warm_state(rng, optimizer, table)), batches(rng, 1)
    donated = jax.tree.map(lambda array: jnp.array(array).block_until_ready(), old)
    new = jax.jit(stepper(optimizer, implementation), donate_argnums=(0, 1))(
        *donated, cotangent, bags
    )
    assert all(array.is_deleted() for array in jax.tree.leaves(donated))
    assert_step("adam", new, old, *oracle.bag_gradient(cotangent, table, bags, mode="sum"), 0.1)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_weight_decay_reaches_the_rows_that_were_looked_up(rule, dtype, implementation, rng):
    optimizer = getattr(sparse, rule)(
        lambda _: 0.25, weight_decay=0.5, implementation=implementation
    )
    table, (batch,) = normal(rng, (ROWS, WIDTH)).astype(dtype), batches(rng, 1, dtype)
    old = table, warm_state(rng, optimizer, table)
    gradient = oracle.bag_gradient(batch[0], table, batch[1], mode="sum")
    new = stepper(optimizer, implementation)(*old, *batch)
    assert_step(rule, new, old, *gradient, 0.25, weight_decay=0.5)
