"""Maxima, softmaxes and attention over segments under `accelerate`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.programs.derivatives import reverse_mode
from tests.programs.generated_chains import DERIVATIVES
from tests.programs.generated_segments import NEAR_MISSES, Attention, Extremum
from tests.programs.helpers import has_atomics, in_float64, lowered_for_cuda, sites
from tests.tolerance import assert_close

pytestmark = pytest.mark.every_jax
everything = functools.partial(jaxops.accelerate, reproducible=True)


def check(
    function, *arguments, derivative=reverse_mode, terms=64, may_be_finite=False, oracle=None
):
    """With `may_be_finite`, a derivative may be finite where JAX's has a dropped entry's NaN."""
    actual = jax.jit(derivative(everything(function)))(*arguments)
    expected = in_float64(derivative(oracle or function), *arguments)
    plain = jax.eval_shape(derivative(function), *arguments)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, plain)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (found, exact) in enumerate(pairs):
        if may_be_finite and index > 0:
            found = np.where(np.isfinite(exact), found, exact).astype(found.dtype)
        assert_close(found, exact, terms)


def derivative_for(seed):
    return list(DERIVATIVES.values())[seed % len(DERIVATIVES)]


def is_attention(function, *arguments):
    found = sites(everything(function), *arguments, op="scatter-add")
    return any(site.startswith("taken: as gather_attention") for site in found)


@pytest.mark.parametrize("seed", range(60))
def test_generated_extrema(seed):
    rng = np.random.default_rng(seed)
    program = Extremum.draw(rng)
    arguments = program.arguments(rng)
    oracle = dataclasses.replace(program, claims_sorted=False)
    check(program, *arguments, derivative=derivative_for(seed), oracle=oracle)
    text = lowered_for_cuda(reverse_mode(everything(program, platform="cuda")), *arguments)
    assert "jaxops_ties_extremum" in text and not has_atomics(text)
    assert ("jaxops_ties_sum" in text) == (program.read != "alone")


@pytest.mark.parametrize("seed", range(60))
def test_generated_attention(seed):
    rng = np.random.default_rng(seed)
    program = Attention.draw(rng)
    arguments = program.arguments(rng)
    options = {"terms": 1024, "may_be_finite": program.strays}
    check(program, *arguments, derivative=derivative_for(seed), **options)
    text = lowered_for_cuda(reverse_mode(everything(program, platform="cuda")), *arguments)
    assert "jaxops_attention_backward" in text and not has_atomics(text)
    assert "stablehlo.exponential" not in text
    if program.has_keys:
        assert not sites(reverse_mode(everything(program)), *arguments, op="gather")


@pytest.mark.parametrize("near_miss", NEAR_MISSES)
def test_near_misses_of_attention(near_miss):
    rng = np.random.default_rng(NEAR_MISSES.index(near_miss))
    changes = {"near_miss": near_miss, "shift": "plain", "special": "none", "strays": False}
    program = dataclasses.replace(Attention.draw(rng), **changes)
    arguments = program.arguments(rng)
    check(program, *arguments, terms=4096)
    assert is_attention(program, *arguments) == (near_miss == "")
