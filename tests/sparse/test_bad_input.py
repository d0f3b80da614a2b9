"""Each message names the op, the argument, and what came."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import sparse

pytestmark = pytest.mark.quick

TABLE, COTANGENT = np.ones((3, 1), np.float32), np.ones((2, 1), np.float32)


def gradient(table=TABLE):
    return sparse.embedding_grad(COTANGENT, table, [2, 0])


def stack():
    return jax.vmap(gradient)(np.stack([TABLE, TABLE]))


def step(state=None, given=None, rate=0.1):
    optimizer = sparse.adagrad(rate)
    state = optimizer.init(TABLE) if state is None else state
    return optimizer.step(TABLE, state, gradient() if given is None else given)


_CALLS = [
    (lambda: gradient(TABLE[0]), ValueError, r"embedding_grad: table .*\[rows, width\]"),
    (
        lambda: gradient(TABLE.astype(np.int32)),
        TypeError,
        "table must be of real floats, got dtype int32",
    ),
    (lambda: gradient(TABLE[:2]), ValueError, r"embedding_grad: indices.* 2"),
    (
        lambda: sparse.embedding_grad(TABLE, TABLE, [0]),
        ValueError,
        r"cotangent .*\(1, 1\).*\(3, 1\)",
    ),
    (
        lambda: sparse.embedding_grad(COTANGENT * 1j, TABLE, [0, 1]),
        TypeError,
        "cotangent must be real",
    ),
    (
        lambda: sparse.embedding_bag_grad(COTANGENT, TABLE, [0, 1], [1, 2]),
        ValueError,
        "embedding_bag_grad: offsets",
    ),
    (
        lambda: sparse.embedding_bag_grad(COTANGENT, TABLE, [[0], [1]], mode="median"),
        ValueError,
        "embedding_bag_grad: mode .*'median'",
    ),
    (
        lambda: sparse.embedding_bag_grad(COTANGENT, TABLE, [[0], [1]], weights=1),
        TypeError,
        r"embedding_bag_grad\(\) .*'weights'",
    ),
    (lambda: gradient() + TABLE, TypeError, "cannot be added to .* to_dense"),
    (lambda: TABLE + gradient(), TypeError, "cannot be added to .* to_dense"),
    (lambda: jnp.asarray(TABLE) + gradient(), TypeError, "cannot be added to .* to_dense"),
    (lambda: gradient() + gradient(np.ones((4, 1))), ValueError, r"one table .*\(3, 1\).*\(4, 1\)"),
    (lambda: gradient() * TABLE, ValueError, "a factor .*a scalar"),
    (lambda: gradient() * 1j, TypeError, "a factor must be real"),
    (lambda: stack().norm(), ValueError, r"norm: .*stack of shape \(2, 3, 1\). Call sum"),
    (lambda: step(given=stack()), ValueError, r"adagrad: .*stack of shape \(2, 3, 1\). Call sum"),
    (lambda: step(given=TABLE), TypeError, "adagrad: gradient must be a RowGradient.*Optax"),
    (
        lambda: step(given=gradient(np.ones((4, 1)))),
        ValueError,
        r"table of shape \(3, 1\).*\(4, 1\)",
    ),
    (lambda: step(given=gradient(TABLE.astype(np.float16))), ValueError, "float32, got .*float16"),
    (lambda: step(state=()), TypeError, "adagrad: state must be from init, got tuple"),
    (lambda: step(state=sparse.adam(1).init(TABLE)), ValueError, "from this optimizer's init"),
    (lambda: step(rate=lambda _: jnp.ones(2)), (TypeError, ValueError), "adagrad: learning_rate"),
    (lambda: sparse.sgd("fast"), TypeError, "sgd: learning_rate"),
    (lambda: sparse.sgd(np.nan), ValueError, "sgd: learning_rate .*nan"),
    (lambda: sparse.sgd(-np.inf), ValueError, "sgd: learning_rate .*-inf"),
    (lambda: sparse.sgd(1, implementation="cuda"), ValueError, "sgd: implementation .*'cuda'"),
    (
        lambda: sparse.rowwise_adagrad(1, -1),
        ValueError,
        "rowwise_adagrad: initial_accumulator_value .*-1",
    ),
    (lambda: sparse.adam(1, b2=1), ValueError, r"adam: b2 must be in \[0, 1\), got 1"),
    (lambda: sparse.adam(1, eps=-1), ValueError, "adam: eps .*-1"),
    (
        lambda: sparse.adam(1, mu_dtype=jnp.bfloat16).init(TABLE),
        ValueError,
        "mu_dtype .*float32.*bfloat16",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), _CALLS, ids=[call[2] for call in _CALLS])
def test_message(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_debug_checks_reach_a_gradient():
    run = jax.jit(lambda ids: sparse.embedding_grad(COTANGENT, TABLE, ids))
    with jaxops.debug_checks(), pytest.raises(Exception, match=r"embedding_grad: indices.* 7"):
        jax.block_until_ready(run(np.int32([0, 7])))
