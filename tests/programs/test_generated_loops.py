"""The promises of `accelerate`, on recurrent programs drawn from seeds."""

import dataclasses

import numpy as np
import pytest

from tests.programs import loop_checks
from tests.programs.generated_loops import (
    argument_shapes,
    build_derivative,
    build_loss,
    build_oracle,
    draw_arguments,
    unwrapped,
)
from tests.programs.loop_checks import STEPS, for_cuda
from tests.programs.loop_recipes import Recipe, draw_recipe, options_missing_from

SEEDS = range(32)


def check_values(recipe, rng, steps):
    print(recipe)  # pytest shows it on a failure.
    loop_checks.assert_no_less_exact(
        build_derivative(recipe, for_cuda),
        build_derivative(recipe, unwrapped),
        build_oracle(recipe),
        draw_arguments(recipe, rng, steps),
    )


def build_gradient(recipe, wrap):
    return build_derivative(dataclasses.replace(recipe, derivative="reverse"), wrap)


def check_kernels(recipe, shapes):
    print(recipe)
    if recipe.is_left:
        loop_checks.assert_left(build_loss(recipe, for_cuda), *shapes)
    else:
        loop_checks.assert_taken(build_loss(recipe, for_cuda), *shapes)
        loop_checks.assert_gradient_is_a_kernel(build_gradient(recipe, for_cuda), *shapes)


def test_the_seeds_draw_every_option():
    assert options_missing_from([draw_recipe(seed) for seed in SEEDS]) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_derivatives(seed):
    check_values(draw_recipe(seed), np.random.default_rng(seed), STEPS)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("without_loop_kernels")
def test_a_loop_without_an_obstacle_is_a_kernel(seed):
    recipe = draw_recipe(seed)
    check_kernels(recipe, argument_shapes(recipe, STEPS, batch=4, hidden=8))


@pytest.mark.parametrize("build", [build_loss, build_gradient])
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_memory(seed, build):
    recipe = draw_recipe(seed)
    print(recipe)
    # One float32 array over all steps is twice the 256 MB that any program may add.
    shapes = argument_shapes(recipe, steps=8000, batch=64, hidden=256)
    loop_checks.assert_no_more_memory(build(recipe, for_cuda), build(recipe, unwrapped), shapes)


# Under a gradient, a checkpointed step goes in chunks from 64 steps on. None divides a prime.
CHUNKED = {
    "even": (64, Recipe(output=None)),
    "prime": (67, Recipe(output="all states", reset="learned", nan_in="first states")),
    "prime, reversed": (67, Recipe(is_reversed=True, is_masked=True, unused="carry")),
    "bfloat16 under vmap": (71, Recipe(cell="gated", dtypes="bf16 product", vmap="outside")),
    "second derivative": (67, Recipe(cell="leaky", derivative="forward over reverse")),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_chunks_of_time(name, rng):
    steps, recipe = CHUNKED[name]
    recipe = dataclasses.replace(recipe, has_checkpoint=True)
    check_values(recipe, rng, steps)
    check_kernels(recipe, argument_shapes(recipe, steps, batch=4, hidden=8))
