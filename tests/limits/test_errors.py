"""A handler's error is a Python exception that names the public op."""

import contextlib
import functools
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

pytestmark = [pytest.mark.quick, pytest.mark.every_jax]

NATIVE = Ops("native")
# Which of them depends on JAX's path of dispatch.
RUN_TIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def add_gradient(more_operands=(), more_results=(), **attributes):
    """A call of a handler without a primitive, which would name it. It leaves out x and y."""
    operands = [jnp.arange(6.0).reshape(2, 3), None, None, *more_operands]
    results = [jnp.zeros((1, 3)), None, jnp.zeros(1 << 15, np.uint8), *more_results]
    return np.asarray(
        custom_call.ffi_call("jaxops_broadcast_gradients", operands, results, **attributes)[0]
    )


@pytest.mark.usefixtures("kernels")
def test_what_a_call_leaves_out_is_off():
    assert_equal(add_gradient(), [[3, 5, 7]])
    with custom_call.lowering("add", None):
        assert_equal(add_gradient(arithmetic=np.int32(0)), [[3, 5, 7]])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("op", [None, "add"])
@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"arithmetic": np.int32(99)}, "arithmetic 99 is unknown. .* later jaxops"),
        ({"arithmetic": np.float32(0.5)}, "arithmetic: Wrong scalar data type"),
        ({"rounding": True}, "the attribute rounding is unknown"),
        ({"more_operands": [np.ones(1, np.float32)]}, "operand 3 is unknown"),
        ({"more_results": [np.ones(1, np.float32)]}, "result 3 is unknown"),
    ],
    ids=["value", "type", "attribute", "operand", "result"],
)
def test_what_a_handler_does_not_know_is_refused(later, message, op):
    message = f"{'add: ' if op else '(?<!add: )'}jaxops_broadcast_gradients: {message}"
    with custom_call.lowering(op, None), pytest.raises(RUN_TIME_ERRORS, match=message):
        add_gradient(**later)


@pytest.mark.usefixtures("kernels")
def test_an_error_names_the_op_also_in_a_gradient(monkeypatch):
    monkeypatch.setattr(ffi, "_map_workspace", lambda *_: 0)
    # A shape of its own keeps these calls out of other tests' caches.
    table, ids = jnp.ones((1013, 37)), jnp.arange(9001) % 1013

    for op in ("embedding", "embedding_bag"):
        lookup = functools.partial(getattr(NATIVE, op), indices=ids[None], padding_idx=0)
        gradient = jax.grad(lambda table, lookup=lookup: lookup(table).sum())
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
    native.cuda.module.probes.withhold_shared_memory(True)
    try:
        yield
    finally:
        native.cuda.module.probes.withhold_shared_memory(False)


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
