"""A handler's error is a Python exception that names the public op."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.core import custom_call, native
from jaxops._src.primitives.recurrence import Path, forced_path
from jaxops._src.primitives.rows import ffi
from tests.cases import Ops
from tests.limits.graphs import compile_for
from tests.recurrent.problems import Problem
from tests.tolerance import assert_equal

NATIVE = Ops("native")
# Which of them depends on JAX's path of dispatch.
RUN_TIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def add_gradient(arithmetic):
    """A call of a handler without a primitive, which would name it."""
    cotangent, absent = jnp.arange(6.0).reshape(2, 3), jnp.zeros(0, np.int32)
    results = [jnp.zeros((1, 3)), absent, jnp.zeros(1 << 15, np.uint8)]
    call = custom_call.ffi_call("jaxops_broadcast_gradients", results)
    return np.asarray(call(cotangent, absent, absent, arithmetic=np.int32(arithmetic))[0])


@pytest.mark.usefixtures("kernels")
def test_the_name_is_optional_as_stored_exports_need():
    message = "jaxops_broadcast_gradients: the operation is unknown"
    with custom_call.lowering("add", None):
        assert_equal(add_gradient(0), [[3, 5, 7]])
        with pytest.raises(RUN_TIME_ERRORS, match=f"add: {message}"):
            add_gradient(99)
    assert_equal(add_gradient(0), [[3, 5, 7]])
    with pytest.raises(RUN_TIME_ERRORS, match=f"(?<!add: ){message}"):
        add_gradient(99)


@pytest.mark.usefixtures("kernels")
def test_an_error_names_the_op_also_in_a_gradient(monkeypatch):
    monkeypatch.setattr(ffi, "_map_workspace", lambda *_: 0)
    # A shape of its own keeps these calls out of other tests' caches.
    table, ids = jnp.ones((1013, 37)), jnp.arange(9001) % 1013

    for op in ("embedding", "index_select"):
        gradient = jax.grad(lambda table, op=op: getattr(NATIVE, op)(table, ids).sum())
        with pytest.raises(RUN_TIME_ERRORS, match=f"{op}: jaxops_rows_map: the workspace is too"):
            jax.block_until_ready(jax.jit(gradient)(table))


@pytest.mark.usefixtures("kernels")
def test_ops_that_share_a_kernel_and_its_shapes_keep_their_names():
    x, key = jnp.ones((2, 3, 4, 5)), jax.random.key(0)

    def loss(x):
        total = NATIVE.multiply(x, x[0]).sum() + NATIVE.divide(x, x[0]).sum()
        for name in ("lstm", "gru", "rnn"):
            layer, params = getattr(NATIVE, name), jaxops.init_rnn(key, name, 5, 8)
            total += jax.vmap(layer, (0, None))(x, params)[0].sum()
        return total

    text = jax.jit(jax.grad(loss)).lower(x).as_text()
    assert set(re.findall(r'@jaxops_(\w+)\(.*\bop = "(\w+)"', text)) == {
        *(("broadcast_gradients", op) for op in ("multiply", "divide")),
        *(("recurrence_forward", op) for op in ("lstm", "gru", "rnn")),
        *(("recurrence_backward", op) for op in ("lstm", "gru", "rnn")),
    }


@contextlib.contextmanager
def shared_memory_withheld():
    native.cuda.module.withhold_shared_memory(True)
    try:
        yield
    finally:
        native.cuda.module.withhold_shared_memory(False)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("graphs", [False, True], ids=["launches", "graphs"])
def test_a_launch_that_cuda_refuses_names_the_op_and_later_calls_work(graphs, rng):
    problem = Problem("lstm", hidden=16, precision="bfloat16")
    inputs, lengths, _ = problem.draw(rng)
    arguments = (*inputs, lengths)
    with forced_path(Path.STEP):
        lstm = compile_for(problem.op("native"), arguments, graphs=graphs)

    message = "lstm: jaxops_recurrence_forward: CUDA failed: (invalid|too many resources)"
    with shared_memory_withheld(), pytest.raises(RUN_TIME_ERRORS, match=message):
        jax.block_until_ready(lstm(*arguments))

    # A sort comes first, since CUB would report an error that the runtime still held.
    ids = np.arange(9000, dtype=np.int32) % 3
    assert_equal(NATIVE.segment_sum(np.ones(9000, np.float32), ids, 3), [3000] * 3)
    problem.assert_close(lstm(*arguments), problem.oracle(*arguments)[0])
