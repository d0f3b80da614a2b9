"""Resets, against an oracle that cuts each sequence at them and runs the pieces apart."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops._src.primitives.recurrence import Path, forced_path
from tests.recurrent.problems import PRECISIONS, Problem, run, with_gradients
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_equal
from tests.transforms.helpers import round_trip


def draw(problem, rng, rate=0.25):
    inputs, lengths, cotangents = problem.draw(rng)
    resets = rng.random((problem.time, problem.batch)) < rate
    resets[0] = np.arange(problem.batch) % 2
    return inputs, (lengths, resets), cotangents


def op(problem, implementation):
    def call(x, params, state, bounds):
        axis, (lengths, resets) = 0 if problem.time_major else 1, bounds
        options = {"time_major": problem.time_major, "reverse": problem.reverse}
        options |= {"precision": PRECISIONS[problem.precision][1], "implementation": implementation}
        x, resets = jnp.swapaxes(x, 0, axis), jnp.swapaxes(resets, 0, axis)
        y, state = run(problem.cell, x, params, state, lengths, resets=resets, **options)
        return y.swapaxes(0, axis), state

    return call


def expected(problem, inputs, bounds, cotangents):
    """Each piece is a sequence of a new batch. Only those at a sequence's ends meet its states."""
    (x, params, state), (lengths, resets), (dy, d_state) = inputs, bounds, cotangents
    is_reversed = np.tile([problem.reverse, True][: problem.directions], problem.layers)
    pieces, takes, gives = [], [], []
    for b, length in enumerate([len(x)] * problem.batch if lengths is None else lengths):
        for start, end in itertools.pairwise([0, *np.flatnonzero(resets[1:length, b]) + 1, length]):
            pieces.append((b, start, end))
            continues = start == 0 and not (length and resets[0, b])
            takes.append(np.where(is_reversed, end == length, continues))
            gives.append(np.where(is_reversed, start == 0, end == length))
    owners, starts, ends = np.transpose(pieces)
    takes, gives = (np.transpose(flags)[..., None] for flags in (takes, gives))
    times, which = np.nonzero(np.arange(len(x))[:, None] < ends - starts)
    places = starts[which] + times, owners[which]

    def moved(array, batch, source, target):
        out = np.zeros((len(x), batch, array.shape[2]))
        out[target] = array[source]
        return out

    def apart(steps, states, flags):
        states = tuple(np.where(flags, array[:, owners], 0) for array in states)
        return moved(steps, len(pieces), places, (times, which)), states

    def joined(steps, states, flags):
        is_own = owners == np.arange(problem.batch)[:, None]
        states = tuple(
            np.stack([np.where(flags, array, 0)[:, own].sum(1) for own in is_own], 1)
            for array in states
        )
        return moved(steps, problem.batch, (times, which), places), states

    x_apart, state_apart = apart(x, state, takes)
    results, (dx, d_params, d_initial) = problem.expected(
        (x_apart, params, state_apart), ends - starts, apart(dy, d_state, gives)
    )
    dx, d_initial = joined(dx, d_initial, takes)
    return joined(*results, gives), (dx, d_params, d_initial)


def check(problem, implementation, rng, rate=0.25):
    arguments = draw(problem, rng, rate)
    with jax.enable_x64(problem.precision == "float64"):
        actual = jax.jit(with_gradients(op(problem, implementation)))(*arguments)
    problem.assert_close(actual, expected(problem, *arguments))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("lstm", 7, 5, layers=2, directions=2),
        Problem("lstm", 6, 4, hidden=9, projection=4, directions=2, time_major=True),
        Problem("gru", 97, 5, directions=2, time_major=True),  # flags in several words
        Problem("gru", 64, 4, reverse=True, ragged=False, precision="bfloat16"),
        Problem("tanh", 33, 4, layers=2, ragged=False),
        Problem("relu", 1, 4, directions=2),
    ],
    ids=str,
)
def test_pieces_run_apart(problem, on_each_path, rng):
    check(problem, on_each_path, rng)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("path", "problem"),
    [
        (Path.CLUSTER, Problem("lstm", 35, 70, 8, 512, precision="bfloat16")),  # two tiles
        (Path.CLUSTER, Problem("gru", 35, 300, 8, 111, precision="tf32")),
        (Path.GRID, Problem("lstm", 35, 41, 8, 1032, precision="bfloat16")),
        (Path.STEP, Problem("gru", 35, 9, 8, 70, precision="float64")),
    ],
    ids=lambda value: f"native-{value}",
)
def test_large_layers(path, problem, paths, rng):
    if path not in paths:
        pytest.skip("this GPU has no clusters")
    with forced_path(path):
        check(problem, "native", rng, 0.1)


@pytest.mark.quick
@pytest.mark.parametrize(
    "problem",
    [Problem("gru", 6, layers=2, directions=2), Problem("lstm", 6, projection=2, directions=2)],
    ids=str,
)
def test_nan_crosses_no_reset(problem, on_each_path, rng):
    (x, params, state), _, (dy, d_state) = problem.draw(rng)
    resets = np.zeros((6, 3), bool)
    resets[[2, 4]] = True
    call = jax.jit(with_gradients(op(problem, on_each_path)))
    (y, _), (dx, _, _) = call((x, params, state), (None, resets), (dy, d_state))
    x[:2] = x[4:] = dy[:2] = dy[4:] = np.nan
    state, d_state = jax.tree.map(lambda array: array * np.nan, (state, d_state))
    (same_y, _), (same_dx, _, _) = call((x, params, state), (None, resets), (dy, d_state))
    assert_equal(same_y[2:4], y[2:4])
    assert_equal(same_dx[2:4], dx[2:4])


def test_a_discarded_state_may_be_nan(implementation, rng):
    problem = Problem(projection=2, ragged=False)
    (x, params, state), (_, resets), cotangents = draw(problem, rng)
    resets[0] = True
    arguments = (x, params, jax.tree.map(lambda a: a * np.nan, state)), (None, resets), cotangents
    actual = jax.jit(with_gradients(op(problem, implementation)))(*arguments)
    problem.assert_close(actual, expected(problem, *arguments))


GRU = Problem("gru", 5, 4, directions=2)


@pytest.mark.every_jax
@pytest.mark.parametrize("maps_params", [False, True])
def test_vmap(maps_params, implementation, rng):
    (x, params, state), (lengths, _), cotangents = draw(GRU, rng)
    others = [draw(GRU, rng) for _ in range(3)]
    pairs = [(inputs[1] if maps_params else params, bounds[1]) for inputs, bounds, _ in others]

    def one(function, params, resets):
        return function((x, params, state), (lengths, resets), cotangents)

    def stack(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    ours = functools.partial(one, with_gradients(op(GRU, implementation)))
    models, resets = stack(pairs)
    mapped = jax.vmap(ours, (0 if maps_params else None, 0))
    actual = jax.jit(mapped)(models if maps_params else params, resets)
    GRU.assert_close(actual, stack(one(functools.partial(expected, GRU), *pair) for pair in pairs))


def test_forward_mode_agrees_with_the_oracles_gradient(implementation, rng):
    (inputs, bounds, cotangents), tangents = draw(GRU, rng), GRU.draw(rng)[0]
    function = lambda *inputs: op(GRU, implementation)(*inputs, bounds)  # noqa: E731
    pushed = jax.jit(lambda: jax.jvp(function, inputs, tangents)[1])()

    def vdot(a, b):
        return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))

    slope = vdot(expected(GRU, inputs, bounds, cotangents)[1], tangents)
    np.testing.assert_allclose(vdot(pushed, cotangents), slope, rtol=1e-5)


@pytest.mark.every_jax
def test_export_with_symbolic_time_and_batch(implementation, rng):
    arguments, (steps, state) = draw(GRU, rng), ("t, b, _", "_, b, _")
    shapes = (steps, None, state), ("b", "t, b"), (steps, state)
    specs = jax.export.symbolic_args_specs(arguments, shapes)
    call = round_trip(with_gradients(op(GRU, implementation)), *specs)
    GRU.assert_close(call(*arguments), expected(GRU, *arguments))


@pytest.mark.every_jax
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_a_sharded_batch(kind, cpu_module, rng):
    arguments, batch = draw(GRU, rng), jax.P(None, "data")
    with jax.set_mesh(make_mesh(kind)):
        specs = (batch, jax.P(), batch), (jax.P("data"), batch), batch
        actual = jax.jit(with_gradients(op(GRU, None)))(*jax.device_put(arguments, specs))
    GRU.assert_close(actual, expected(GRU, *arguments))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_modules_act_step_by_step_as_they_train(name, rng):
    x, resets = rng.standard_normal((6, 2)).astype(np.float32), np.arange(6) == 3
    module, linen = (
        getattr(jaxops.nnx, name)(2, 3, rngs=nnx.Rngs(0)),
        getattr(jaxops.linen, name)(3),
    )
    variables = {"params": nnx.to_pure_dict(nnx.state(module))}
    apart, state, steps = np.concatenate([module(x[:3])[0], module(x[3:])[0]]), None, []
    for t in range(6):
        y, state = module(x[t : t + 1], state, resets=resets[t : t + 1])
        steps.append(y[0])
    for y in (module(x, resets=resets)[0], linen.apply(variables, x, resets=resets)[0], steps):
        np.testing.assert_allclose(y, apart, atol=1e-6)


@pytest.mark.quick
def test_bad_resets(rng):
    (x, params, _), _, _ = GRU.draw(rng)
    with pytest.raises(TypeError, match=r"gru: resets must be booleans, .* got dtype float32"):
        jaxops.gru(x, params, resets=x[..., 0])
    with pytest.raises(ValueError, match=r"gru: resets must have shape \(5, 4\)"):
        jaxops.gru(x, params, resets=np.zeros((4, 5), bool))
