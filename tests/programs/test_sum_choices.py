"""Which route `accelerate` gives a sum, and that each route keeps JAX's meaning."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_sum

import jaxops
from jaxops._src.core.graph import from_jaxpr
from jaxops._src.programs.rules import gather, scatter_add
from tests.programs.helpers import (
    has_atomics,
    in_float64,
    lowered_for_cuda,
    sites,
    with_gradients,
)
from tests.programs.test_sums import MODES, halves
from tests.tolerance import assert_rounded_once

pytestmark = pytest.mark.every_jax


def types(*shapes):
    """Floats, and last the ids."""
    floats = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes[:-1]]
    return *floats, jax.ShapeDtypeStruct(shapes[-1], np.int32)


def targets_of(function, *arguments, **options):
    text = lowered_for_cuda(jaxops.accelerate(function, platform="cuda", **options), *arguments)
    found = set(re.findall(r"@jaxops_rows_(sort|atomic_sum)\(", text))
    return found | {"XLA"} if has_atomics(text) else found


@pytest.mark.parametrize(
    ("count", "rows", "width", "expected"),
    [
        (2**24, 256, 1, "atomic_sum"),  # The shapes prove collisions.
        (2**23, 2**20, 3, "atomic_sum"),  # A sort would lose on even ids, and XLA on padded ones.
        (2**22, 2**18, 128, "sort"),
        (64, 2**20, 128, "XLA"),
    ],
)
def test_the_route_follows_the_sizes(count, rows, width, expected):
    arguments = types((count, width), (count,))
    assert targets_of(lambda x, ids: segment_sum(x, ids, rows), *arguments) == {expected}


def test_values_that_xla_never_builds_are_left_to_it():
    def function(x, ids):
        return segment_sum(jnp.sin(x[:, None] * jnp.arange(4.0)), ids, 2**20)

    assert targets_of(function, *types((2**23,), (2**23,))) == {"XLA"}


@pytest.mark.parametrize(
    ("flags", "reproducible", "expected"),
    [
        ("", True, "sort"),
        ("--xla_gpu_deterministic_ops=true", False, "sort"),
        ("--xla_gpu_exclude_nondeterministic_ops --xla_gpu_autotune_level=0", False, "sort"),
        ("--xla_gpu_deterministic_ops=false", False, "atomic_sum"),
    ],
)
def test_sums_that_must_repeat_are_sorted(flags, reproducible, expected, monkeypatch):
    def function(x, ids):
        return segment_sum(x, ids, 256)

    monkeypatch.setenv("XLA_FLAGS", flags)
    arguments = types((2**22,), (2**22,))
    assert targets_of(function, *arguments, reproducible=reproducible) == {expected}


def test_a_promise_of_sorted_ids_saves_their_sort():
    def function(x, sources, targets):
        return segment_sum(x[sources], targets, len(x), indices_are_sorted=True)

    x, ids = types((2**17, 128), (2**21,))
    assert "for sorted ids" in sites(jaxops.accelerate(function, platform="cuda"), x, ids, ids)[0]
    assert targets_of(function, x, ids, ids) == {"atomic_sum"}  # in case the promise is false


def test_sites_with_the_same_ids_share_the_cost_of_their_sort():
    def function(x, small, ids):
        sums = segment_sum(x, ids, 50) + jnp.zeros((50, 8)).at[ids].add(2 * x)
        return sums[ids], segment_sum(small, ids, 50), segment_sum(x, ids + 1, 50)

    graph = from_jaxpr(jax.make_jaxpr(function)(*types((99, 8), (99,), (99,))))
    scatters = [site for site in graph.equations if site.name == "scatter-add"]
    users = [scatter_add.RULE.match(site, graph).plan.work.sort_users for site in scatters]
    assert users == [2, 2, 3, 1]
    (lookup,) = (site for site in graph.equations if site.name == "gather")
    assert gather.RULE.match(lookup, graph).plan.gradient.sort_users == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_sums_without_a_sort_keep_the_mode_and_the_wrap(mode, dtype, rng):
    def function(table, values, ids):
        return table.at[ids].add(values, mode=mode), table.at[ids].get(mode=mode, fill_value=0)

    count = 2**17
    arguments = halves(rng, 8, dtype), halves(rng, count, dtype), rng.integers(-11, 11, count, "i4")
    accelerated = jaxops.accelerate(function, platform="cuda")
    text = lowered_for_cuda(with_gradients(accelerated), *arguments)
    assert "jaxops_rows_atomic_sum" in text and not has_atomics(text)
    actual = jax.jit(with_gradients(accelerated))(*arguments)
    jax.tree.map(assert_rounded_once, actual, in_float64(with_gradients(function), *arguments))


@pytest.mark.parametrize("promise", ["true", "false", "true before the wrap"])
def test_a_promise_of_sorted_ids_is_checked(promise, rng):
    def function(x, sources, targets, is_sorted=True):
        return jnp.zeros_like(x).at[targets].add(x[sources], indices_are_sorted=is_sorted)

    count = 2**19
    sources, targets = rng.integers(-2 * ("wrap" in promise), 514, (2, count), np.int32)
    arguments = halves(rng, (512, 8)), sources, targets if promise == "false" else np.sort(targets)
    accelerated = jaxops.accelerate(function, platform="cuda")
    assert sites(accelerated, *arguments)[0].startswith("taken")
    expected = in_float64(lambda *arguments: function(*arguments, False), *arguments)
    assert_rounded_once(jax.jit(accelerated)(*arguments), expected)
