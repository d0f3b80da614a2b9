"""Whole programs, and the loops that reach a kernel by other rules than their own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from jaxops._src.programs.loops import kernel_choice
from tests.loops.checks import KERNEL, STEPS, assert_on_kernels, normal, unchanged
from tests.programs.helpers import with_gradients
from tests.programs.loop_checks import for_cuda, lowered


@pytest.mark.quick
@pytest.mark.every_jax
def test_optax_s_ctc_with_padding(plans, rng):
    labels = rng.integers(1, 6, (3, 5)).astype(np.int32)

    def loss(logits):
        logit_padding = np.arange(14) >= np.array([[14], [11], [9]])
        label_padding = np.arange(5) >= np.array([[5], [3], [1]])
        return optax.ctc_loss(
            logits, logit_padding.astype(logits.dtype), labels, label_padding * 1.0
        )

    assert_on_kernels(plans, loss, normal(rng, 3, 14, 6))
    assert [plan.kernel.example_count for plan in plans] == [3, 3]


def test_a_kalman_filter(plans, rng):
    def likelihood(move, look, seen):
        def step(belief, y):
            mean, spread = move @ belief[0], move @ belief[1] @ move.T + jnp.eye(3) / 8
            variance = look @ spread @ look.T + jnp.eye(2)
            gain = jnp.linalg.solve(variance, look @ spread).T
            term = jax.scipy.stats.multivariate_normal.logpdf(y, look @ mean, variance)
            return (mean + gain @ (y - look @ mean), spread - gain @ variance @ gain.T), term

        return lax.scan(step, (jnp.zeros_like(move[0]), jnp.eye(3, dtype=move.dtype)), seen)[
            1
        ].sum()

    arguments = normal(rng, 3, 3) / 3, normal(rng, 2, 3), normal(rng, 4, STEPS, 2)
    assert_on_kernels(plans, jax.vmap(likelihood, (None, None, 0)), *arguments)


@pytest.mark.every_jax
def test_large_products_run_between_the_kernels_of_a_split_loop(plans, rng):
    def two_layers(weights, xs):
        def step(states, x):
            low = jnp.sin(states[0]) + x @ weights[0]
            high = jnp.sin(states[1]) / 2 + jnp.tanh(low) @ weights[1]
            return (low, high), high

        return lax.scan(step, (jnp.zeros_like(xs[0]),) * 2, xs)[1]

    arguments = [normal(rng, 20, 20) / 8 for _ in range(2)], normal(rng, STEPS, 3, 20)
    assert_on_kernels(plans, two_layers, *arguments, kernels=4)
    assert {plan.kernel.example_count for plan in plans} == {60}
    rows = jaxops.explain(for_cuda(two_layers), *arguments).rows
    assert {row.form for row in rows} == {"taken", "kernel"}


def _by_scan(a, b, out):
    def step(h, now):
        h = now[0] * h + now[1]
        return h, h @ now[2]

    return lax.scan(step, jnp.zeros_like(a[0]), (a, b, out))[1]


def _by_tree(a, b, out):
    compose = lambda early, late: (late[0] * early[0], late[0] * early[1] + late[1])  # noqa: E731
    return jnp.einsum("tdn,tn->td", lax.associative_scan(compose, (a, b))[1], out)


def selective(outputs_of):
    def of_example(rates, u, dt, into, out):
        dt = jax.nn.softplus(dt)[..., None]
        return outputs_of(jnp.exp(-dt * jnp.exp(rates)), dt * u[..., None] * into[:, None], out)

    return jax.vmap(of_example, (None, 0, 0, 0, 0))


def selective_shapes(batch, steps, channels, states):
    return [(channels, states), *[(batch, steps, channels)] * 2, *[(batch, steps, states)] * 2]


@pytest.fixture
def all_are_wide(monkeypatch):
    monkeypatch.setattr(kernel_choice, "_WIDE_STATE_BYTES", 0)
    monkeypatch.setattr(kernel_choice, "_CACHE_BYTES", 0)


@pytest.mark.every_jax
@pytest.mark.parametrize("outputs_of", [_by_scan, _by_tree])
def test_a_selective_scan_on_chip(outputs_of, all_are_wide, plans, rng):
    arguments = [normal(rng, *shape) for shape in selective_shapes(2, 11, 6, 8)]
    assert_on_kernels(plans, selective(outputs_of), *arguments)


@pytest.mark.parametrize("outputs_of", [_by_scan, _by_tree])
def test_a_large_selective_scan_never_builds_its_terms(outputs_of):
    types = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in selective_shapes(4, 512, 1024, 16)
    ]
    text = lowered(for_cuda(selective(outputs_of)), *types)
    assert KERNEL in text and "512x1024x16x" not in text and "512x4x1024x16x" not in text


def test_nan_crosses_no_restart_on_chip(all_are_wide, plans, rng):
    def outputs(a, b, restarts, out):
        def compose(early, late):
            kept = late[0] * early[0], late[0] * early[1] + late[1]
            return *(jnp.where(late[2], *pair) for pair in zip(late, kept, strict=False)), early[
                2
            ] | late[2]

        terms = a[:, :, None] * out[:, None], b[:, :, None] * out[:, None], restarts[:, None, None]
        return (lax.associative_scan(compose, terms)[1] * out[:, None]).sum(-1)

    a, b, out = normal(rng, 12, 5), normal(rng, 12, 5), normal(rng, 12, 8) / 2
    a[0], b[3] = np.nan, np.nan
    results = assert_on_kernels(plans, outputs, a, b, np.arange(12) == 5, out, under=unchanged)
    assert np.isfinite(results[:3]).all() and np.isfinite(results[5:]).all()


def test_halves_with_a_wide_state_are_read_as_they_are(all_are_wide, plans, rng):
    def gated(gates, xs):
        def step(h, now):
            h = now[0].astype(h.dtype) * h + now[1].astype(h.dtype)
            return h, h.astype(xs.dtype)

        first = jnp.zeros(xs.shape[2], jnp.promote_types(xs.dtype, np.float32))
        return jax.vmap(lambda *rows: lax.scan(step, first, rows)[1])(jax.nn.sigmoid(gates), xs)

    arguments = [normal(rng, 2, STEPS, 24, dtype=jnp.bfloat16) for _ in range(2)]
    assert_on_kernels(plans, gated, *arguments)
    assert all(plan.program.orders for plan in plans)


def test_equal_layers_share_their_kernels(plans):
    def layers(xs):
        for _ in range(3):
            xs = lax.scan(lambda h, x: (jnp.sin(h) + x,) * 2, xs[0], xs)[1]
        return xs

    jax.jit(with_gradients(for_cuda(layers))).lower(jnp.ones((STEPS, 4)))
    assert len(plans) == 2
