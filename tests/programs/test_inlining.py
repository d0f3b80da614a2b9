"""Patterns that run through the user's own jitted functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_sum

from tests.programs.helpers import sites
from tests.programs.sum_checks import check, everything, halves

pytestmark = pytest.mark.every_jax


def read(x, ids):
    return x[ids]


def weigh(rows, weights):
    return rows * weights[:, None]


def add_up(rows, ids):
    return segment_sum(rows, ids, 5)


def arguments():
    rng = np.random.default_rng(0)
    return halves(rng, (6, 4)), halves(rng, 12), *rng.integers(0, 5, (2, 12), np.int32)


def calls_of(name, function, *arguments):
    return str(jax.make_jaxpr(everything(function))(*arguments)).count(f"name={name}")


@pytest.mark.parametrize("jitted", [read, weigh, add_up])
def test_a_chain_runs_through_a_helper(jitted):
    steps = {step: jax.jit(step) if step is jitted else step for step in (read, weigh, add_up)}

    def layer(x, weights, sources, targets):
        return steps[add_up](steps[weigh](steps[read](x, sources), weights), targets)

    check(layer, *arguments())
    assert sites(everything(layer), *arguments())[-1].startswith("taken: as gather_reduce")


def test_a_helper_stays_whole_if_no_pattern_leaves_it():
    def layer(x, weights, sources, targets):
        return jax.jit(add_up)(jnp.tanh(x[sources]), targets)

    assert calls_of("add_up", layer, *arguments()) == 1


@pytest.mark.parametrize("option", ["donate_argnums", "out_shardings"])
def test_a_helper_with_options_stays_whole(option):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    value = 0 if option == "donate_argnums" else jax.NamedSharding(mesh, jax.P())

    def layer(x, weights, sources, targets):
        return jax.jit(add_up, **{option: value})(x[sources], targets)

    assert calls_of("add_up", layer, *arguments()) == 1
