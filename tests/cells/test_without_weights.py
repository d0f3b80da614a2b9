"""`scan_cell` with `w_hh=None`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import jaxops
from tests.cells import cells
from tests.cells.problems import Problem
from tests.cells.test_compiler import cells_in, plan
from tests.recurrent.problems import with_gradients
from tests.sharding.meshes import make_mesh
from tests.transforms.helpers import round_trip


def leaky(closure, state, inputs, products):
    (h, c), (gate, x), (by_unit, by_sequence, scale) = state, inputs, closure
    c = nn.sigmoid(gate + by_unit[None]) * c + jnp.tanh(x + scale * h + by_sequence)
    return jnp.tanh(c), c


def normed(closure, state, inputs, products):
    h, c = leaky(closure, state, inputs, products)
    return h - h.mean(1, keepdims=True), c


def rolled(closure, state, inputs, products):
    """No kernel runs it."""
    h, c = leaky(closure, state, inputs, products)
    return jnp.roll(h, 1, 1), c


@jax.custom_jvp
def _with_centered_tangent(x):
    return x


_with_centered_tangent.defjvps(lambda tangent, *_: tangent - tangent.mean(1, keepdims=True))


@jax.custom_jvp
def _sine(x):
    """Its units meet only in a second derivative."""
    return jnp.sin(x)


_sine.defjvps(lambda tangent, _, x: tangent * jnp.cos(_with_centered_tangent(x)))


def mixed_by_rule(closure, state, inputs, products):
    h, c = leaky(closure, state, inputs, products)
    return _with_centered_tangent(h), c


def mixed_by_second_rule(closure, state, inputs, products):
    h, c = leaky(closure, state, inputs, products)
    return _sine(h), c


@pytest.fixture(autouse=True)
def known_cells(monkeypatch):
    for cell in (leaky, normed, rolled, mixed_by_rule, mixed_by_second_rule):
        monkeypatch.setitem(cells.CELLS, cell.__name__, (cell, 2, 2, ["h", ("b", 1), ()]))


@dataclasses.dataclass(frozen=True)
class Unweighted(Problem):
    hidden: int = 70  # two whole parts of a folded sequence, and a padded one

    def draw(self, rng):
        (closure, inputs, _, state), bounds, cotangents = super().draw(rng)
        return (closure, inputs, None, state), bounds, cotangents

    def oracle(self, closure, inputs, w_hh, state, bounds):
        unread = jnp.zeros((self.hidden, inputs.shape[2]))
        return super().oracle(closure, inputs, unread, state, bounds)


@pytest.mark.parametrize(
    "problem",
    [
        Unweighted("leaky", resets=True),
        Unweighted("leaky", resets=True, reverse=True, time_major=True),
        Unweighted("leaky", hidden=64, ragged=False, precision="bfloat16"),
        Unweighted("leaky", hidden=1, batch=1),
        Unweighted("normed", resets=True),
        Unweighted("mixed_by_rule"),
    ],
    ids=str,
)
def test_values_and_gradients(problem, best, rng):
    problem.check(best, rng, plain=True)


@pytest.mark.parametrize(
    "problem",
    [Unweighted("rolled", resets=True, reverse=True), Unweighted("normed", hidden=600)],
    ids=str,
)
def test_as_a_plain_scan(problem, rng):
    floats, bounds, _ = problem.draw(rng)
    assert "jaxops_cell" not in str(jax.make_jaxpr(problem.op(None))(*floats, bounds))
    problem.check(None, rng)


# Only from jax 0.12 on does a scan keep the rules that a rule calls.
@pytest.mark.parametrize(
    "cell", ["leaky", pytest.param("mixed_by_second_rule", marks=pytest.mark.every_jax)]
)
def test_second_derivatives(cell, best, rng):
    problem = Unweighted(cell, time=2, ragged=False)

    def transform(function):
        def product_with_hessian(floats, bounds, cotangents):
            first = functools.partial(with_gradients(function), lengths=bounds)
            return jax.jvp(lambda floats: first(floats, cotangents=cotangents), [floats], [floats])

        return product_with_hessian

    arguments = problem.draw(rng)
    actual = jax.jit(transform(problem.op(best)))(*arguments)
    problem.assert_close(actual, problem.expected(*arguments, transform))


def test_vmap_inside_a_gradient(best, rng):
    problem = Unweighted("leaky", ragged=False)
    floats, bounds, cotangents = jax.tree.map(
        lambda *pair: np.stack(pair), problem.draw(rng), problem.draw(rng)
    )
    floats = (*floats[:3], problem.draw(rng)[0][3])

    def transform(function):
        return with_gradients(jax.vmap(function, (0, 0, None, None, None)))

    actual = jax.jit(transform(problem.op(best)))(floats, bounds, cotangents)
    problem.assert_close(actual, problem.expected(floats, bounds, cotangents, transform))


@pytest.mark.every_jax
@pytest.mark.parametrize("kind", ["explicit", "shard_map", "export"])
def test_transforms(kind, rng):
    problem = Unweighted("leaky", resets=True)
    arguments = problem.draw(rng)
    function = with_gradients(problem.op(None))
    if kind == "export":
        floats = ([None, "b, _", None], "t, b, _", None, "b, _")
        shapes = floats, ("b", "t, b"), ("t, b, _", "b, _")
        types = jax.export.symbolic_args_specs(arguments, shapes)
        actual = round_trip(function, *types)(*arguments)
    else:
        steps, state = jax.P(None, "data"), jax.P("data")
        floats = ([jax.P(), state, jax.P()], steps, None, state)
        specs = floats, (state, steps), (steps, state)
        if kind == "shard_map":
            function = jax.shard_map(function, in_specs=specs, out_specs=(specs[2], floats))
        with jax.set_mesh(make_mesh("explicit")):
            actual = jax.jit(function)(*jax.device_put(arguments, specs))
    problem.assert_close(actual, problem.expected(*arguments))


def _gradient_and_types(hidden):
    def loss(inputs, h):
        y, _ = jaxops.scan_cell(lambda s, x, _: (jnp.tanh(s[0] * x[0] + x[1]),), inputs, None, (h,))
        return y.sum()

    shapes = (2, 8, 2 * hidden), (2, hidden)
    return jax.jit(jax.grad(loss)), [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def test_cost_grows_in_proportion_to_the_units():
    def costs(hidden):
        gradient, types = _gradient_and_types(hidden)
        compiled = gradient.lower(*types).compile()
        flops = max(compiled.cost_analysis()["flops"], 0)  # A custom call counts as -1.
        return np.array([flops, compiled.memory_analysis().temp_size_in_bytes])

    assert (costs(16_384) <= 5 * costs(4096)).all()


def test_both_passes_compile(compiler, rng):
    problem = Unweighted("leaky", time=8, resets=True)
    gradient = jax.jit(with_gradients(problem.op(None)))
    lowered = gradient.trace(*problem.draw(rng)).lower(lowering_platforms=("cuda",))
    calls = list(cells_in(lowered.as_text()))
    assert len(calls) == 2
    for backward, *cell in calls:
        _, program = plan(*cell, "float32", 32, "H100", backward=backward, has_cuts=True)
        assert compiler(program, 90)[:4] == b"\x7fELF"


def test_one_units_nan_reaches_no_other(best):
    """As it would through a product with zeros."""
    inputs = jnp.ones((1, 8, 40)).at[0, 2, 39].set(np.nan)

    def total(inputs):
        cell = lambda state, inputs, _: (state[0] * inputs[0],)  # noqa: E731
        return jaxops.scan_cell(cell, inputs, None, (jnp.ones((1, 40)),), implementation=best)[0]

    y, pull_back = jax.vjp(total, inputs)
    (gradient,) = pull_back(jnp.ones_like(y))
    assert np.isfinite(y[..., :39]).all() and np.isfinite(gradient[..., :39]).all()


@pytest.mark.parametrize(
    ("columns", "state", "message"),
    [
        (5, (2, 2), r"inputs must have gates \* hidden columns"),
        (0, (2, 2), r"inputs must have gates \* hidden columns"),
        (4, (2, 0), r"inputs must have gates \* hidden columns"),
        (4, (2,), r"initial_state\[0\] must be \[batch, hidden\]"),
        (4, (3, 2), r"initial_state\[0\] must have shape \(2, 2\)"),
        (4, (2, 2), "Without w_hh it gets no products"),
    ],
)
def test_bad_input(columns, state, message):
    with pytest.raises(ValueError, match=message):
        jaxops.scan_cell(lambda s, x, p: (p[0],), np.ones((2, 3, columns)), None, (np.ones(state),))
