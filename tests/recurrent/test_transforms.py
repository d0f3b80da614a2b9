"""The recurrent ops under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import oracles
from tests.recurrent.problems import Problem, with_gradients
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.helpers import round_trip

pytestmark = pytest.mark.takes_turns

LSTM = Problem(time=3, batch=2, directions=2, projection=2)
GRU = Problem("gru", time=3, batch=4, time_major=True)
both = pytest.mark.parametrize("problem", [LSTM, GRU], ids=["lstm", "gru"])


def vdot(a, b):
    return sum(map(jnp.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))


def stack(trees, axis=0):
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *trees)


def along(function, direction, step=2.0**-12):
    """The oracle's derivative of a function of a pytree."""

    def derivative(point):
        leaves, tree = jax.tree.flatten(point)
        flat = lambda *leaves: function(tree.unflatten(leaves))  # noqa: E731
        return oracles.derivative(flat, leaves, jax.tree.leaves(direction), step)

    return derivative


@both
@pytest.mark.every_jax
def test_jvp_and_transposing_twice(problem, implementation, rng):
    (inputs, lengths, cotangents), tangents = problem.draw(rng), problem.draw(rng)[0]

    @jax.jit
    def derivatives(inputs):
        function = lambda *inputs: problem.op(implementation)(*inputs, lengths)  # noqa: E731
        pull_back = jax.vjp(function, *inputs)[1]
        (twice,) = jax.linear_transpose(pull_back, cotangents)(tangents)
        return jax.jvp(function, inputs, tangents)[1], twice

    def expected(which):
        result = lambda inputs: jax.tree.leaves(problem.oracle(*inputs, lengths)[0])[which]  # noqa: E731
        return along(result, tangents)(inputs)

    for pushed in map(jax.tree.leaves, derivatives(inputs)):
        assert_all_close(pushed, map(expected, range(len(pushed))), terms=256)


@both
def test_second_derivatives_in_every_order(problem, implementation, rng):
    (inputs, lengths, weights), u, v = problem.draw(rng), *(problem.draw(rng)[0] for _ in "uv")

    def loss(inputs):
        return vdot(jax.tree.map(jnp.sin, problem.op(implementation)(*inputs, lengths)), weights)

    def oracle_loss(inputs):
        results = jax.tree.leaves(problem.oracle(*inputs, lengths)[0])
        return sum(
            np.vdot(np.sin(a), b) for a, b in zip(results, jax.tree.leaves(weights), strict=True)
        )

    def forward(function, direction):
        return lambda inputs: jax.jvp(function, [inputs], [direction])[1]

    def reverse(function, direction):
        return lambda inputs: vdot(jax.grad(function)(inputs), direction)

    orders = [(reverse, forward), (reverse, reverse), (forward, reverse)]
    expected = along(along(oracle_loss, u, 2.0**-10), v, 2.0**-10)(inputs)
    for inner, outer in orders if problem is GRU else orders[:1]:
        assert_close(jax.jit(outer(inner(loss, u), v))(inputs), expected, terms=16**4)


def test_hessian_and_jacobians(implementation, rng):
    problem = Problem("tanh", time=2, batch=1, hidden=2, ragged=False)
    (x, params, state), _, _ = problem.draw(rng)
    function = lambda x: problem.op(implementation)(x, params, state, None)[0][-1].ravel()  # noqa: E731
    oracle = lambda x: problem.oracle(x, params, state, None)[0][0][-1].ravel()  # noqa: E731
    basis = np.eye(x.size).reshape(x.size, *x.shape)
    jacobian = np.stack([along(oracle, u)(x) for u in basis], -1).reshape(2, *x.shape)
    hessian = [[along(along(oracle, u, 2.0**-10), v, 2.0**-10)(x) for u in basis] for v in basis]
    actual = jax.jit(lambda x: [d(function)(x) for d in (jax.jacfwd, jax.jacrev, jax.hessian)])(x)
    hessian = np.moveaxis(hessian, -1, 0).reshape(2, *x.shape, *x.shape)
    assert_all_close(actual, [jacobian, jacobian, hessian], terms=256)


@pytest.mark.every_jax
def test_checkpoint_inside_cond_inside_scan(implementation, rng):
    arguments, op = LSTM.draw(rng), jax.checkpoint(LSTM.op(implementation))
    zeros = jax.tree.map(np.zeros_like, arguments[2])

    def once_in_two(*operands):
        def step(total, is_taken):
            results = lax.cond(is_taken, op, lambda *_: zeros, *operands)
            return jax.tree.map(jnp.add, total, results), None

        return lax.scan(step, zeros, jnp.array([False, True]))[0]

    LSTM.assert_close(jax.jit(with_gradients(once_in_two))(*arguments), LSTM.expected(*arguments))


def test_eager_gradient_of_the_final_state_alone(implementation, rng):
    (x, params, state), lengths, (dy, d_state) = GRU.draw(rng)
    loss = lambda params: vdot(GRU.op(implementation)(x, params, state, lengths)[1], d_state)  # noqa: E731
    expected = GRU.expected((x, params, state), lengths, (0 * dy, d_state))[1][1]
    GRU.assert_close(jax.grad(loss)(params), expected)


@pytest.mark.parametrize(
    ("problem", "mapped"),
    [
        (LSTM, "x state lengths"),
        (LSTM, "params"),
        (GRU, "x"),
        (GRU, "lengths"),
        (GRU, "w_ih state"),
        (GRU, "x params state lengths"),
    ],
    ids=lambda value: getattr(value, "cell", value),
)
def test_gradient_of_vmap_and_vmap_of_gradient(problem, mapped, implementation, rng):
    draws = [problem.draw(rng) for _ in range(3)]
    examples, cotangents = [(*inputs, n) for inputs, n, _ in draws], [draw[2] for draw in draws]

    def is_mapped(path, _):
        name = ["x", "params", "state", "lengths"][path[0].idx]
        return name in mapped.split() or getattr(path[-1], "name", "") in mapped.split()

    flags = jax.tree.map_with_path(is_mapped, examples[0])
    examples = [
        jax.tree.map(lambda f, a, b: a if f else b, flags, e, examples[0]) for e in examples
    ]
    *inputs, lengths = jax.tree.map(
        lambda f, a, b: a if f else b, flags, stack(examples, -1), examples[0]
    )
    axes, op = jax.tree.map(lambda flag: -1 if flag else None, flags), problem.op(implementation)

    @jax.jit
    def run(*arguments):
        outside = with_gradients(jax.vmap(op, axes, -1))(*arguments)
        return outside, jax.vmap(with_gradients(op), (axes[:3], axes[3], -1), -1)(*arguments)

    outside, inside = run(tuple(inputs), lengths, stack(cotangents, -1))
    pairs = zip(examples, cotangents, strict=True)
    results, gradients = stack([problem.expected(e[:3], e[3], c) for e, c in pairs], -1)
    problem.assert_close(inside, (results, gradients))
    summed = jax.tree.map(lambda flag, g: g if flag else g.sum(-1), flags[:3], gradients)
    problem.assert_close(outside, (results, summed))


def test_an_ensemble_over_several_batches_in_both_orders(on_each_path, rng):
    op, draws = GRU.op(on_each_path), [GRU.draw(rng) for _ in range(3)]
    models, data = [inputs[1] for inputs, _, _ in draws[:2]], [(i[0], n) for i, n, _ in draws]
    (_, _, state), _, cotangents = draws[0]

    def one(params, x, lengths):
        return with_gradients(op)((x, params, state), lengths, cotangents)

    over_models, over_data = (0, None, None), (None, 0, 0)
    nestings = [
        jax.vmap(jax.vmap(one, over_data), over_models),
        jax.vmap(jax.vmap(one, over_models), over_data, out_axes=1),
    ]
    expected = [[GRU.expected((x, p, state), n, cotangents) for x, n in data] for p in models]
    for nesting in nestings:
        GRU.assert_close(jax.jit(nesting)(stack(models), *stack(data)), stack(map(stack, expected)))


@pytest.mark.parametrize("size", [0, 1])
def test_vmap_over_none_and_one(size, implementation, rng):
    arguments = GRU.draw(rng)
    batch = functools.partial(jax.tree.map, lambda array: array[None][:size])
    actual = jax.jit(jax.vmap(with_gradients(GRU.op(implementation))))(*batch(arguments))
    GRU.assert_close(actual, batch(GRU.expected(*arguments)))


@both
@pytest.mark.every_jax
def test_export_with_symbolic_time_and_batch(problem, implementation, rng):
    arguments = problem.draw(rng)
    steps, state = "t, b, _", "_, b, _"
    specs = jax.export.symbolic_args_specs(arguments, ((steps, None, state), "b", (steps, state)))
    call = round_trip(with_gradients(problem.op(implementation)), *specs)
    problem.assert_close(call(*arguments), problem.expected(*arguments))


def test_an_exported_lstm_state_keeps_its_type(implementation, rng):
    (x, params, state), _, _ = LSTM.draw(rng)
    arguments = x, params, jaxops.LSTMState(*state)
    op = functools.partial(jaxops.lstm, time_major=True, implementation=implementation)
    y, final = round_trip(op, *arguments)(*arguments)
    LSTM.assert_close((y, (final.h, final.c)), LSTM.oracle(x, params, state, None)[0])
