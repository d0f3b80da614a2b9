"""The loops that stay XLA's, and what `explain` says of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._src.core import native
from jaxops._src.primitives.loop import plan
from jaxops._src.programs.loops import kernel_choice
from tests.loops.checks import STEPS, reason_of


def loop_of(function, steps=STEPS):
    return lambda h: lax.scan(lambda h, _: (jnp.tanh(function(h)), None), h, length=steps)[0]


def long_step(h):
    for _ in range(3100):
        h = lax.sin(lax.cos(h))
    return h


LEFT = {
    "lacks the operation fft (fft at test_left.py:": (lambda h: jnp.fft.fft(h).real, (4, 8)),
    "with a 9 x 9 matrix, and a loop kernel takes up to 8 x 8": (jnp.linalg.cholesky, (9, 9)),
    "an array of float8_e4m3fn": (lambda h: h.astype(jnp.float8_e4m3fn).astype(h.dtype), (4,)),
    "an operation mixes its first axis (reduce_max at": (lambda h: h - h.max(), (4096, 4096)),
    "each of its 16 examples has a state of 1,048,576": (lambda h: h[:, ::-1], (16, 2**20)),
    "its step has over 6,000 operations": (long_step, (4,)),
    "by an estimate": (lambda h: h @ h, (4096, 128, 128)),
    "its step has effects": (lambda h: jax.debug.callback(lambda: None) or h, (4,)),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("reason", LEFT)
def test_explain_names_the_cause(reason):
    function, shape = LEFT[reason]
    assert reason in reason_of(loop_of(function), jax.ShapeDtypeStruct(shape, np.float32))


def test_a_large_step_is_left_before_any_code_is_written(monkeypatch):
    monkeypatch.setattr(plan, "write_kernel", None)
    shape = jax.ShapeDtypeStruct((2, 2048, 2048), np.float32)
    assert "too much for a block" in reason_of(loop_of(lambda h: h @ h), shape)


def test_a_few_steps_are_left():
    assert "a kernel pays from 8 steps on" in reason_of(loop_of(jnp.sin, 7), jnp.ones(4))


def test_a_cpu_leaves_every_loop_without_tracing_it_again(cpu_module, monkeypatch):
    monkeypatch.setattr(kernel_choice, "traced", None)
    function = jaxops.accelerate(loop_of(jnp.sin), platform="cpu")
    (row,) = jaxops.explain(function, jnp.ones(4)).rows
    assert row.form == "left" and "loop kernels are for CUDA" in row.reason
    assert "jaxops" not in str(jax.make_jaxpr(function)(jnp.ones(4)))


def test_without_nvrtc_the_loop_is_left(cuda_module, monkeypatch):
    monkeypatch.setattr(native, "default_platform", lambda: "cuda")
    monkeypatch.setattr(native, "_cuda_problem", lambda: None)
    monkeypatch.setattr(native.cuda.compiler, "_found", None)
    assert "pip install nvidia-cuda-nvrtc" in reason_of(loop_of(jnp.sin), jnp.ones(4))


def test_a_gradient_that_does_not_fit_stays_xla_s_and_says_so():
    filtered = jax.custom_vjp(lambda h: h)
    filtered.defvjp(lambda h: (h, None), lambda _, cotangent: (jnp.fft.fft(cotangent).real,))
    loss = lambda h: loop_of(filtered)(h).sum()  # noqa: E731
    gradient = jax.grad(jaxops.accelerate(loss, platform="cuda"))
    rows = jaxops.explain(gradient, jnp.ones(4)).rows
    assert [row.form for row in rows] == ["taken", "kernel", "XLA form"]
    assert "lacks the operation fft" in rows[-1].reason


def test_reproducible_leaves_a_step_with_a_sum_of_its_own():
    def loop(table, ids):
        return lax.scan(lambda h, row: (jnp.tanh(h + table[row]), None), table[:3], ids)[0]

    function = jaxops.accelerate(loop, platform="cuda", reproducible=True)
    rows = jaxops.explain(function, jnp.ones((5, 2)), jnp.zeros((STEPS, 3), int)).rows
    assert any("reproducible is set" in row.reason for row in rows if row.op == "scan")
