"""Seeded random loops and their gradients, against `lax.scan` in float64."""

import pytest

from tests.loops.checks import assert_exact_in_float64
from tests.loops.generated import generate

TEAMS = [1, 2, 4, 8, 16, 32, 64, 96, 256]


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.sanitize] * (seed < len(TEAMS))) for seed in range(36)],
)
def test_native_random_loops(seed, plans):
    loop, arguments = generate(seed)
    assert_exact_in_float64(plans, loop, *arguments, team=TEAMS[seed % len(TEAMS)])
