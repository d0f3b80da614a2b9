"""The promises of `accelerate`, on loops whose steps are chains of parts drawn from seeds."""

import dataclasses

import numpy as np
import pytest

import jaxops
from jaxops._src.programs.loops import memory
from tests.programs import loop_checks
from tests.programs.generated_chains import DERIVATIVES, Chain, build, draw_arguments, draw_chain
from tests.programs.loop_checks import STEPS, for_cuda
from tests.programs.step_parts import PARTS

SEEDS = range(len(PARTS))


def check_chain(chain, rng, steps=STEPS):
    """Returns whether it was taken."""
    print(chain)  # pytest shows it on a failure.
    function = build(chain)
    arguments = draw_arguments(chain, rng, steps)
    loop_checks.assert_same_function(function, *arguments, under=DERIVATIVES[chain.derivative])
    report = jaxops.explain(for_cuda(function), *arguments)
    is_taken = any(row.op == "scan" and row.form == "taken" for row in report.rows)
    assert is_taken == (
        "custom_call @jaxops" in loop_checks.lowered(for_cuda(function), *arguments)
    )
    return is_taken


def test_the_seeds_draw_every_option():
    chains = [draw_chain(seed) for seed in SEEDS]
    assert {name for chain in chains for name in chain.parts} == set(PARTS)
    counts = {"loop": 4, "mapped": 3, "derivative": 4}
    for field in dataclasses.fields(Chain)[1:]:
        assert len({getattr(chain, field.name) for chain in chains}) == counts.get(field.name, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_derivatives_and_kernels(seed):
    chain = draw_chain(seed)
    is_taken = check_chain(chain, np.random.default_rng(seed))
    assert is_taken


@pytest.mark.usefixtures("without_loop_kernels")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_split_is_made_where_it_gains(seed):
    chain = dataclasses.replace(draw_chain(seed), has_feedback=False)
    arguments = draw_arguments(chain, np.random.default_rng(seed), STEPS)
    is_taken = "taken" in loop_checks.loop_forms(for_cuda(build(chain)), *arguments)
    engines = {PARTS[name].engine for name in chain.parts}
    assert is_taken == ("cell" in engines or "loop" not in engines)


CHUNKED = {
    "layers": Chain(("counter", "rnn", "delay", "reset_first_gru", "running_loss")),
    "reversed": Chain(("returns", "delay", "buffer", "rotation", "counter"), loop="reversed"),
    "loops remain": Chain(
        ("noise_from_a_chain", "rnn", "branch", "elements_move"), loop="fori_loop"
    ),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_chunks_of_time(name, rng, monkeypatch):
    """37 steps go in chunks of 9 or more, with a rest, and those are computed again."""
    monkeypatch.setattr(memory, "steps_without_gradient", lambda *_, **__: 10)
    assert check_chain(dataclasses.replace(CHUNKED[name], has_checkpoint=True), rng, steps=37)
