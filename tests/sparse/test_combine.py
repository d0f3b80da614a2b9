"""Whatever in `tx` would act on a table, the fused optimizers honour or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops.nnx
from jaxops import sparse
from tests.tolerance import assert_close, assert_equal, wide

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]  # for Optax
IDS = np.array([1, 1], np.int32)
SGD = optax.sgd(1.0, momentum=0.5)


def _loss(rows, weights, of_rows, of_weights):
    """The row's gradient comes in two parts."""
    return (rows * of_rows[:, None].astype(rows.dtype)).sum() + (weights * of_weights).sum()


def _with_combine(tx, dtypes, rate, **options):
    params = {"a": jnp.ones(2, dtypes[1]), "table": jnp.ones((3, 1), dtypes[0])}
    params["z"] = jnp.ones(3, dtypes[1])
    tables = {name: name == "table" for name in params}
    optimizer = sparse.combine(tx, sparse.sgd(rate), tables, **options)
    state = optimizer.init(params)

    @jax.jit
    def update(params, state, gradients, keywords):
        loss = sparse.grad(lambda p: _loss(p["table"][IDS], p["z"][0], *gradients), tables)
        return optimizer.step(params, state, loss(params), **keywords)

    def step(of_rows, of_weights, **keywords):
        nonlocal params, state
        params, state = update(params, state, (np.float32(of_rows), of_weights), keywords)
        return params["table"][1, 0], params["z"][0]

    return step


class _Model(nnx.Module):
    def __init__(self, dtypes):
        options = {"embedding_init": nnx.initializers.ones, "param_dtype": dtypes[0]}
        self.a = nnx.Param(jnp.ones(2, dtypes[1]))
        self.table = jaxops.nnx.Embed(3, 1, sparse=True, rngs=nnx.Rngs(0), **options)
        self.z = nnx.Param(jnp.ones(3, dtypes[1]))


def _with_nnx(tx, dtypes, rate, **options):
    model = _Model(dtypes)
    optimizer = jaxops.nnx.Optimizer(model, tx, sparse=sparse.sgd(rate), **options)

    @nnx.jit
    def update(model, optimizer, gradients, keywords):
        loss = jaxops.nnx.grad(lambda m: _loss(m.table(IDS), m.z[0], *gradients))
        optimizer.update(model, loss(model), **keywords)

    def step(of_rows, of_weights, **keywords):
        update(model, optimizer, (np.float32(of_rows), of_weights), keywords)
        return model.table.embedding[1, 0], model.z[0]

    return step


@pytest.fixture(params=[_with_combine, _with_nnx], ids=["combine", "nnx"])
def stepper(request):
    """Makes a function from the gradients of a row and of a weight to their next values."""

    def make(tx, table=np.float32, others=np.float32, rate=1.0, **options):
        return request.param(tx, (table, others), rate, **options)

    return make


def _is_table(params):
    return jax.tree.map_with_path(lambda path, _: "table" in jax.tree_util.keystr(path), params)


def _is_other(params):
    return jax.tree.map(lambda is_table: not is_table, _is_table(params))


def _by_hand(gradients, count, params):
    return jax.tree.map(lambda gradient: (count % 2) * gradient * (count > 9), gradients), count + 1


EVEN_STEPS = optax.conditionally_mask(SGD, lambda step: step % 2 == 0)
REFUSED = {
    "freeze": (optax.chain(SGD, optax.freeze(_is_table)), "freezes the table"),
    "freeze first": (optax.chain(optax.freeze(_is_table), optax.adamw(1.0)), "freezes the table"),
    "partition": (
        optax.apply_if_finite(
            optax.partition({True: optax.set_to_zero(), False: SGD}, _is_table), 2
        ),
        "freezes the table",
    ),
    "rate of zero": (optax.partition({True: optax.sgd(0.0), False: SGD}, _is_table), "freezes"),
    "mask": (EVEN_STEPS, "would skip some steps"),
    "mask first": (optax.chain(EVEN_STEPS, optax.adam(1.0)), "would skip some steps"),
    "mask last": (optax.chain(optax.adam(1.0), EVEN_STEPS), "would skip some steps"),
    "by hand": (optax.GradientTransformation(lambda _: jnp.int32(0), _by_hand), "would skip"),
    "plateau": (optax.chain(SGD, optax.contrib.reduce_on_plateau()), "would scale or skip"),
}


@pytest.mark.parametrize(("tx", "message"), REFUSED.values(), ids=REFUSED)
def test_what_would_stop_or_scale_a_table_is_refused(tx, message, stepper):
    with pytest.raises(ValueError, match=rf"tx {message}.* jaxops\.sparse\.lazy"):
        stepper(optax.with_extra_args_support(tx))([1, 1], 1.0, value=1.0)


@pytest.mark.parametrize(
    "tx",
    [optax.sgd(0.0), optax.masked(optax.chain(EVEN_STEPS, optax.set_to_zero()), _is_other)],
    ids=["rate of zero", "masked"],
)
def test_the_others_alone_may_be_stopped(tx, stepper):
    assert_equal(stepper(tx)([1, 2], 1.0), [-2, 1])


def test_a_clip_is_seen_beside_a_float64_parameter(stepper, x64):
    tx = optax.inject_hyperparams(
        lambda limit: optax.chain(optax.clip_by_global_norm(limit), optax.sgd(1.0))
    )(5.0)
    with pytest.raises(ValueError, match="tx mixes the gradients"):
        stepper(tx, others=np.float64)([10, 20], 40.0)
    row, weight = stepper(tx, others=np.float64, max_grad_norm=5)([10, 20], 40.0)
    assert_close(np.float32([row, weight]), [-2, -3])


def test_an_error_of_tx_on_a_table_is_not_swallowed(stepper):
    def picky(update, param):
        if update.ndim == 2:
            raise TypeError("no matrices")
        return update

    with pytest.raises(TypeError, match="no matrices"):
        stepper(optax.stateless_with_tree_map(picky))([1, 1], 1.0)


def test_zero_nans_keeps_a_half_precision_sum_in_float32(stepper):
    step = stepper(optax.chain(optax.zero_nans(), SGD), table=jnp.float16, rate=1e-5)
    row, _ = step([40_000, 40_000], 1.0)
    assert_close(row, 0.2, at_random=True)
    for parts in ([1000, np.nan], [np.inf, -np.inf]):
        assert_equal(step(parts, 1.0)[0], row)


@pytest.mark.parametrize(
    ("inner", "dtype"),
    [
        (optax.adam(0.25, b2=0.875), jnp.float16),
        (optax.inject_hyperparams(optax.adam)(0.25, b2=0.875), jnp.bfloat16),
        (optax.flatten(optax.adam(0.25, b2=0.875)), np.float32),
    ],
    ids=["float16", "injected", "flattened"],
)
def test_apply_if_finite_steps_and_skips(inner, dtype, stepper):
    step = stepper(optax.apply_if_finite(inner, 5), table=dtype)
    first = step([1, 2], 1.0)
    assert_close(np.float32(wide(first)), [-2, 0.75])
    assert_equal(step([1, np.inf], 1.0), first)
    mean, square = 0.09 - 0.3, 0.109375 + 1.125
    second = 0.75 - 0.25 * (mean / 0.19) / np.sqrt(square / 0.234375)
    assert_close(np.float32(wide(step([1, 1], -3.0))), [-4, second])


def test_a_table_of_another_rank():
    table = jnp.ones((3, 2, 2))
    optimizer = sparse.combine(optax.sgd(1.0), sparse.adagrad(1.0, 0.0, 0.0), True)
    gradient = sparse.grad(lambda table: table[IDS].sum(), True)(table)
    new, _ = optimizer.step(table, optimizer.init(table), gradient)
    assert_close(new, table.at[1].set(0))
