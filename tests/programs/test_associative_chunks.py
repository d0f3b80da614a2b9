"""An associative scan with terms too large to build goes in chunks, with the work around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops._src.programs.associative import chunked
from tests.cases import normal
from tests.programs import loop_checks
from tests.programs.associative_checks import affine, selected
from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.helpers import sites, with_gradients
from tests.programs.loop_checks import assert_same_function, for_cuda, lowered

# Every size is the same but time's, so that a mistake about an axis would fit.
SIZE = 4
STEPS = 97
READOUTS = {
    "einsum": lambda h, out: jnp.einsum("tdn,tn->td", h, out),
    "time last": lambda h, out: jnp.einsum("tdn,tn->dt", h, out),
    "product and sum": lambda h, out: (jnp.tanh(h) * out[:, None]).sum(-1),
    "fixed matrix": lambda h, out: h @ out[:SIZE, :1],
    "over time": lambda h, out: jnp.einsum("tdn,tn->d", h, out),
    "used twice": lambda h, out: (h * h).sum(1) + h[:, 0] * out,
    "none": lambda h, out: h,
}


@pytest.fixture
def no_spare_memory(monkeypatch):
    monkeypatch.setattr(chunked, "SPARE_BYTES", 0)


def selective(readout, *, reverse=False, has_resets=False):
    def function(floats, flags):
        log_rate, u, dt, into, out = floats
        dt = jax.nn.softplus(dt)[..., None]
        terms = jnp.exp(-dt * jnp.exp(log_rate)), dt * u[..., None] * into[:, None]
        if has_resets:
            h = lax.associative_scan(selected, (*terms, flags), reverse=reverse)[1]
        else:
            h = lax.associative_scan(affine, terms, reverse=reverse)[1]
        return READOUTS[readout](h, out)

    return function


def draw(rng, *batch):
    floats = [normal(rng, (SIZE, SIZE)), *normal(rng, (4, *batch, STEPS, SIZE))]
    return floats, rng.random((STEPS, 1, 1)) < 0.2


def check(function, arguments, under=with_gradients):
    assert_same_function(function, *arguments, under=under)
    assert sites(for_cuda(function), *arguments, op="associative_scan") == ["taken: as linear_scan"]


@pytest.mark.parametrize("readout", READOUTS)
def test_readouts(readout, no_spare_memory, rng):
    function = selective(readout)
    check(function, draw(rng))
    assert "stablehlo.while" in lowered(with_gradients(for_cuda(function)), *draw(rng))


@pytest.mark.every_jax
@pytest.mark.parametrize("reverse", [False, True])
def test_resets_under_vmap(reverse, no_spare_memory, rng):
    function = selective("einsum", reverse=reverse, has_resets=True)
    check(jax.vmap(function, ([None, 0, 0, 0, 0], None)), draw(rng, SIZE))


def test_without_a_derivative_the_first_factor_is_not_read(no_spare_memory, rng):
    def function(a, b):
        return lax.associative_scan(affine, (a[:, None] * b, b + a[-1]))[1]

    a, b = normal(rng, (STEPS,)), normal(rng, (STEPS, SIZE)) / 2
    a[0] = np.nan
    loop_checks.assert_finite(assert_same_function(function, a, b, under=lambda plain: plain))
    assert "stablehlo.while" in lowered(for_cuda(function), a, b)


@pytest.mark.parametrize("outer", [forward_mode, reverse_mode])
def test_second_derivatives(outer, no_spare_memory, rng):
    check(selective("einsum"), draw(rng), under=lambda inner: outer(reverse_mode(inner)))


def test_a_small_one_stays_whole(rng):
    check(selective("einsum"), draw(rng))
    assert "stablehlo.while" not in lowered(for_cuda(selective("einsum")), *draw(rng))


@pytest.mark.parametrize("passes", [lambda loss: loss, jax.grad], ids=["loss", "gradient"])
@pytest.mark.usefixtures("without_loop_kernels")
def test_no_array_of_all_states_under_a_vmap_that_accelerate_does_not_see(passes):
    """One sequence's states have 100 MB, and all sequences' 3.2 GB."""

    def loss(floats, flags):
        mapped = jax.vmap(for_cuda(selective("einsum")), ([None, 0, 0, 0, 0], None))
        return mapped(floats, flags).sum()

    sizes = (1536, 16), (32, 1024, 1536), (32, 1024, 1536), (32, 1024, 16), (32, 1024, 16)
    shapes = [jax.ShapeDtypeStruct(size, np.float32) for size in sizes], None
    text = lowered(passes(loss), *shapes)
    assert "@jaxops_scan_forward" in text and "32x1024x1536x16x" not in text
