"""`scan_cell` with a cell that makes products of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jaxops
from tests.cells import cells
from tests.cells.problems import Problem
from tests.cells.test_compiler import cells_in, plan
from tests.recurrent.problems import with_gradients


def _scaled(weights):
    return weights / len(weights) ** 0.5


def reset_first(closure, state, inputs, products):
    (h,), (weights,) = state, closure
    update, reset = (nn.sigmoid(x + product) for x, product in zip(inputs, products, strict=True))
    return (h + update * (jnp.tanh((reset * h) @ _scaled(weights) + inputs[0]) - h),)


def three_stages(closure, state, inputs, products):
    """Both later stages read a value whose VJP is not linear."""
    (h, c), (wide, square) = state, closure
    shared = cells.clip_gradient(jnp.tanh(inputs[0] + products[0]))
    first, second, third = jnp.split(shared @ _scaled(wide), 3, 1)
    c = nn.sigmoid(first) * c + shared * jnp.tanh(jnp.tanh(second + h) @ _scaled(square).T)
    return jnp.tanh(c + third), c


@pytest.fixture(autouse=True)
def known_to_problems(monkeypatch):
    monkeypatch.setitem(cells.CELLS, "reset first", (reset_first, 2, 1, [("h", "h")]))
    monkeypatch.setitem(cells.CELLS, "three", (three_stages, 1, 2, [("h", "3h"), ("h", "h")]))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("reset first", time=7, ragged=False, time_major=True),
        Problem("reset first", resets=True, reverse=True, hidden=40),
        Problem("three", resets=True),
        Problem("three", reverse=True, time_major=True, hidden=16, batch=9),
    ],
    ids=str,
)
def test_values_and_gradients(problem, on_each_path, rng):
    problem.check(on_each_path, rng, plain=True)


def test_the_default_choice(rng):
    Problem("reset first", time=12, resets=True).check(None, rng)


@pytest.mark.parametrize("name", ["reset first", "three"])
def test_both_passes_compile(name, compiler, rng):
    problem = Problem(name, resets=True)
    traced = jax.jit(with_gradients(problem.op("native"))).trace(*problem.draw(rng))
    calls = list(cells_in(traced.lower(lowering_platforms=("cuda",)).as_text()))
    assert len(calls) == 2
    for backward, *cell in calls:
        _, program = plan(*cell, "tf32", 256, "H100", backward=backward, has_cuts=True)
        assert compiler(program, 90)[:4] == b"\x7fELF"


@pytest.mark.parametrize(
    ("dtype", "precision", "cause"),
    [(jnp.bfloat16, "default", "not cast to bfloat16"), (np.float32, "highest", "precision")],
)
def test_no_product_is_made_less_exact(dtype, precision, cause):
    def cell(state, inputs, products):
        return (lax.dot(jnp.tanh(inputs[0] + products[0]), jnp.eye(8), precision=precision),)

    call = functools.partial(jaxops.scan_cell, precision="default", implementation="native")
    with pytest.raises(ValueError, match=cause):
        call(cell, jnp.ones((2, 9, 8), dtype), jnp.eye(8, dtype=dtype), (jnp.ones((2, 8)),))
