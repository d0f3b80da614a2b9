"""Optax's guards hold for the sparse tables too, or are refused."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops.nnx
from jaxops import sparse
from tests.tolerance import assert_close, assert_equal

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]  # for Optax
INF, NAN = math.inf, math.nan
SGD = optax.sgd(1.0, momentum=0.5)


class Model(nnx.Module):
    def __init__(self, scalars):
        options = {"sparse": True, "embedding_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}
        self.table = jaxops.nnx.Embed(3, 2, **options)
        self.scalars = nnx.List([nnx.Param(jnp.zeros(())) for _ in range(scalars)])


@nnx.jit(donate_argnums=(0, 1))
def _step(model, optimizer, row, scalar):
    def loss(model):
        # The row's gradient comes in two halves, which a guard must see as their sum.
        halves = model.table(jnp.array([1, 1])) * row[None] / 2
        return halves.sum() + sum(own[...] * scalar for own in model.scalars)

    optimizer.update(model, jaxops.nnx.grad(loss)(model))


class Training:
    def __init__(self, tx, scalars=1, tables=None, **options):
        self.model, tables = Model(scalars), tables or sparse.sgd(1.0)
        self.optimizer = jaxops.nnx.Optimizer(self.model, tx, sparse=tables, **options)

    def step(self, row, scalar):
        """Takes their gradients, and returns how far the row and the scalars have moved in all."""
        _step(self.model, self.optimizer, np.float32(row), np.float32(scalar))
        assert not self.model.table.embedding[...][::2].any()
        return -np.array(
            [*self.model.table.embedding[1], *(own[...] for own in self.model.scalars)]
        )

    def state(self):
        """All but the guard's own counts."""
        flat = nnx.to_flat_state(nnx.state((self.model, self.optimizer)))
        return {path: np.array(own[...]) for path, own in flat if "finite" not in str(path[-1])}


GUARDED = {
    "outermost": optax.apply_if_finite(optax.adam(1.0), 5),
    "in a chain": optax.chain(optax.clip(9.0), optax.apply_if_finite(SGD, 5)),
    "injected": optax.inject_hyperparams(lambda rate: optax.apply_if_finite(optax.sgd(rate), 5))(
        1.0
    ),
    "masked": optax.apply_if_finite(
        optax.adamw(1.0, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)), 5
    ),
    "before zero_nans": optax.apply_if_finite(optax.chain(optax.zero_nans(), SGD), 5),
}


@pytest.mark.parametrize("limit", [None, 100.0])
@pytest.mark.parametrize("name", GUARDED)
def test_a_gradient_that_is_not_finite_moves_nothing(name, limit):
    training, clean = (
        Training(GUARDED[name], 1, sparse.adam(0.5), max_grad_norm=limit) for _ in "12"
    )
    assert training.step([1, 2], 3).all()
    before = {
        path: own for path, own in training.state().items() if path[1:] != ("opt_state", "count")
    }
    bad = [([INF, 1], 1), ([1, NAN], 1), ([1, 1], NAN)] + [([1, 1], -INF)] * (name != "in a chain")
    for row, scalar in bad:
        training.step(row, scalar)
        jax.tree.map(assert_equal, {path: training.state()[path] for path in before}, before)
    clean.step([1, 2], 3)
    assert_equal(training.step([4, 5], 6), clean.step([4, 5], 6))


@pytest.mark.quick
@pytest.mark.parametrize("scalars", [0, 1])
def test_the_guard_counts_a_tables_errors_and_gives_up_as_it_would_for_others(scalars):
    training = Training(optax.apply_if_finite(SGD, 2), scalars)
    for count in (1, 2):
        assert not training.step([INF, 1], 1).any()
        assert training.optimizer.opt_state.notfinite_count[...] == count
    assert_equal(training.step([INF, 1], 1), [INF, 1, 1][: 2 + scalars])


def test_a_huge_gradient_is_finite():
    assert_close(Training(optax.apply_if_finite(SGD, 2)).step([1e30, 1], 1), [1e30, 1, 1])


@pytest.mark.parametrize("scalars", [0, 1])
def test_zero_nans(scalars):
    training = Training(optax.chain(optax.zero_nans(), optax.sgd(1.0)), scalars)
    assert_equal(training.step([NAN, 2], 3), [0, 2, 3][: 2 + scalars])
    assert_equal(training.step([4, 0], NAN), [4, 2, 3][: 2 + scalars])


def test_nans_that_are_zeroed_do_not_count_in_the_norm_or_for_a_later_guard():
    tx = optax.chain(optax.zero_nans(), optax.apply_if_finite(optax.sgd(1.0), 5))
    training = Training(tx, max_grad_norm=1.0)
    assert_close(training.step([NAN, 3], 4), [0, 0.6, 0.8])
    assert_close(training.step([4, 3], NAN), [0.8, 1.2, 0.8])
    assert_close(training.step([NAN, INF], 1), [0.8, 1.2, 0.8])


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
_MASK = nnx.State({"scalars": {0: True, 1: False}})
MIXING = {
    "clip": (CLIPPED, 1),
    "clip of a lone table": (CLIPPED, 0),
    "clip inside a guard": (optax.apply_if_finite(CLIPPED, 5), 1),
    "injected clip": (optax.inject_hyperparams(optax.clip_by_global_norm)(1.0), 1),
    "clip beside a tree of masks": (optax.chain(CLIPPED, optax.masked(SGD, _MASK)), 2),
    "normalised": (optax.normalize_by_update_norm(), 1),
}


@pytest.mark.quick
@pytest.mark.parametrize(("tx", "scalars"), MIXING.values(), ids=MIXING)
def test_mixing_gradients_without_the_tables_is_refused(tx, scalars):
    with pytest.raises(ValueError, match=r"Optimizer: tx mixes .* pass max_grad_norm"):
        Training(tx, scalars).step([100, 0], 100)


def test_max_grad_norm_makes_the_choice():
    assert_close(Training(CLIPPED, max_grad_norm=1).step([100, 0], 100), [0.5**0.5, 0, 0.5**0.5])
    assert_close(Training(CLIPPED, max_grad_norm=INF).step([100, 0], 100), [100, 0, 1])


def _only_scalars(params):
    return jax.tree.map(lambda array: array.ndim == 0, params)


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(1.0),
        optax.adafactor(1.0),
        optax.masked(SGD, _MASK),
        optax.masked(CLIPPED, _only_scalars),
        optax.masked(optax.apply_if_finite(SGD, 5), _only_scalars),
    ],
    ids=["lamb", "adafactor", "tree of masks", "masked clip", "masked guard"],
)
def test_what_is_not_about_the_tables_leaves_them_alone(tx):
    assert_equal(Training(tx, 2).step([100, 2], NAN)[:2], [100, 2])


def test_keywords_reach_the_optimizer():
    model = Model(1)
    plateau = optax.masked(optax.contrib.reduce_on_plateau(), _only_scalars)
    tx = optax.apply_if_finite(optax.chain(optax.sgd(1.0), plateau), 5)
    optimizer = jaxops.nnx.Optimizer(model, tx, sparse=sparse.sgd(1.0))
    gradients = jaxops.nnx.grad(lambda m: m.table([1]).sum() + m.scalars[0][...])(model)
    optimizer.update(model, gradients, value=jnp.float32(7))
    assert optimizer.opt_state.inner_state[1].inner_state.best_value[...] == 7
    assert_equal([*model.table.embedding[1], model.scalars[0][...]], [-1] * 3)


def _own_guard(gradients, params):
    is_finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(gradients)]).all()
    return jax.tree.map(lambda gradient: jnp.where(is_finite, gradient, 0), gradients)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.stateless(_own_guard), "Use optax.apply_if_finite"),
        (optax.apply_if_finite(optax.masked(SGD, _MASK), 5), "masks and labels as functions"),
        (optax.apply_every(2), "apply_every would not hold back"),
    ],
    ids=["own guard", "tree of masks", "apply_every"],
)
def test_guards_that_cannot_reach_the_tables_are_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        Training(tx, 2).step([1, 1], 1)
