"""`jaxops.nnx.Optimizer` without `sparse`, and `jaxops.linen.TrainState`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization
from flax.training import train_state

import jaxops.linen
import jaxops.nnx
from jaxops import sparse
from tests.flax.models import IDS, Model, arrays_of, expected_gradients, loss
from tests.sparse.lazy.training import dense_stepper
from tests.tolerance import assert_all_close, assert_close, assert_equal, wide

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]  # for Optax
TX = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.25, momentum=0.5))


@pytest.mark.parametrize("grad", [jaxops.nnx.grad, nnx.grad], ids=["sparse", "dense"])
def test_nnx_against_dense_optax(grad):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        return optimizer.update(model, grad(loss)(model, ids))

    model = Model()
    optimizer = jaxops.nnx.Optimizer(model, TX)
    arrays = [wide(array) for array in arrays_of(model)]
    traces = [np.zeros_like(array) for array in arrays]
    for ids in (IDS, IDS // 2):
        updates = step(model, optimizer, ids)
        gradients = expected_gradients(loss, arrays, ids)
        scale = min(1, 0.5 / np.sqrt(sum((gradient**2).sum() for gradient in gradients)))
        for index, gradient in enumerate(gradients):
            rows = gradient.any(axis=1) | (index == 2)  # The kernel is dense.
            traces[index][rows] = traces[index][rows] / 2 + scale * gradient[rows]
            arrays[index][rows] -= 0.25 * traces[index][rows]
    assert_all_close(arrays_of(model), arrays, 64)
    assert list(updates) == ["kernel"]
    assert optimizer.step[...] == 2


def test_nnx_has_the_state_of_flaxs_optimizer():
    model = Model()
    ours = nnx.state(jaxops.nnx.Optimizer(model, optax.adam(1)))
    theirs = nnx.state(nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param))
    jax.tree.map(assert_equal, ours, theirs)


def test_nnx_passes_keywords_and_leaves_what_wrt_leaves_out():
    model = Model()
    tx = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    optimizer = jaxops.nnx.Optimizer(model, tx, wrt=nnx.Not(nnx.PathContains("bags")))
    words, bags, _ = (wide(array) for array in arrays_of(model))
    gradients = jaxops.nnx.grad(lambda m: m.words([1]).sum() + m.bags([[1]]).sum())(model)
    optimizer.update(model, gradients, value=7.0)
    words[1] -= 1
    assert_all_close(arrays_of(model)[:2], [words, bags])
    assert optimizer.opt_state[1].best_value[...] == 7


def test_nnx_clips_in_tx():
    with pytest.raises(ValueError, match="Optimizer: max_grad_norm goes with `sparse`"):
        jaxops.nnx.Optimizer(Model(), TX, max_grad_norm=1.0)


def test_a_train_state_goes_on_from_flaxs():
    model = linen.Embed(5, 2)
    params = model.init(jax.random.key(0), jnp.zeros(1, int))
    theirs = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=TX)
    theirs = theirs.apply_gradients(grads=params)
    tx = sparse.lazy(TX, True)
    ours = jaxops.linen.TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    ours = serialization.from_bytes(ours, serialization.to_bytes(theirs))

    @jax.jit
    def step(state):
        gradients = sparse.grad(lambda p: state.apply_fn(p, jnp.array([3, 3])).sum(), True)
        return state.apply_gradients(grads=gradients(state.params))

    is_used = (np.arange(5) == 3)[:, None]
    gradients = {"params": {"embedding": np.full((5, 2), 2.0) * is_used}}
    old = theirs.params, theirs.opt_state
    dense = dense_stepper(TX)(*old, gradients)
    expected = jax.tree.map(lambda new, old: np.where(is_used, new, old), dense, old)
    ours = step(ours)
    jax.tree.map(assert_close, (ours.params, ours.opt_state), expected)
    assert ours.step == 2


def test_a_train_state_needs_an_optimizer_of_ours():
    state = jaxops.linen.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=TX)
    with pytest.raises(TypeError, match=r"TrainState: tx must be from jaxops\.sparse\.lazy"):
        state.apply_gradients(grads=state.params)
