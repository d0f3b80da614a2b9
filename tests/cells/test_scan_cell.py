"""`scan_cell` under transforms, and with bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import jaxops
from jaxops._src.core import native
from jaxops._src.ops.recurrent.unit_scan import unit_scan
from tests import oracles
from tests.cells import cells
from tests.cells.problems import Problem
from tests.recurrent.problems import with_gradients
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close
from tests.transforms.helpers import round_trip

lstm_cell = functools.partial(cells.lstm, None)
# One has primitives, and the other is a plain scan.
PROBLEMS = [Problem("random 0", resets=True), Problem("mixing", resets=True)]


@pytest.mark.every_jax
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "export", "checkpoint"])
def test_transforms(kind, problem, best, rng):
    is_native = problem.cell != "mixing" and kind in ("export", "checkpoint")
    arguments, op = problem.draw(rng), problem.op(best if is_native else None)
    function = with_gradients(jax.checkpoint(op) if kind == "checkpoint" else op)
    steps, state = jax.P(None, "data"), jax.P("data")
    specs = (jax.P(), steps, jax.P(), state), (state, steps), (steps, state)
    if kind == "export":
        shapes = (None, "t, b, _", None, "b, _"), ("b", "t, b"), ("t, b, _", "b, _")
        actual = round_trip(function, *jax.export.symbolic_args_specs(arguments, shapes))(
            *arguments
        )
    elif kind == "checkpoint":
        actual = jax.jit(function)(*arguments)
    else:
        if kind == "shard_map":
            function = jax.shard_map(function, in_specs=specs, out_specs=(specs[2], specs[0]))
        with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
            traced = jax.jit(function).trace(*(placed := jax.device_put(arguments, specs)))
            assert ("jaxops_cell_backward" in str(traced.jaxpr)) == (problem.cell != "mixing")
            actual = traced.lower().compile()(*placed)
    problem.assert_close(actual, problem.expected(*arguments))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "mapped", [(0, None, None, None), (None, 0, None, 0), (None, 0, 0, 0)], ids=str
)
def test_vmap_inside_a_gradient(mapped, best, rng):
    """Over the closure, over examples, and over heads."""
    problem = Problem("peepholes", ragged=False)
    draws = problem.draw(rng), problem.draw(rng)
    floats, bounds, cotangents = jax.tree.map(lambda *pair: np.stack(pair), *draws)
    floats = tuple(floats[i] if axis == 0 else draws[0][0][i] for i, axis in enumerate(mapped))

    def transform(function):
        return with_gradients(jax.vmap(function, (*mapped, None)))

    actual = jax.jit(transform(problem.op(best)))(floats, bounds, cotangents)
    problem.assert_close(actual, problem.expected(floats, bounds, cotangents, transform))


@pytest.mark.every_jax
@pytest.mark.parametrize("cell", ["spiking", "layer norm gru"])
def test_higher_derivatives_keep_custom_rules(cell, best, rng):
    problem = Problem(cell, time=3)
    floats, bounds, cotangents = problem.draw(rng)

    def transform(function):
        def second(floats, bounds, cotangents):
            def gradients(floats):
                return with_gradients(function)(floats, bounds, cotangents)[1]

            if cell == "spiking":  # Its custom VJP has no forward mode.
                return jax.vjp(gradients, floats)[1](floats)
            tangent = jax.jvp(lambda floats: function(*floats, bounds), [floats], [floats])
            return tangent, jax.jvp(gradients, [floats], [floats])

        return second

    actual = jax.jit(transform(problem.op(best)))(floats, bounds, cotangents)
    problem.assert_close(actual, problem.expected(floats, bounds, cotangents, transform))


def test_a_closure_of_any_dtype(best):
    scale, flag, count = jnp.bfloat16([1, 2]), jnp.array(True), jnp.array(3)

    def cell(state, inputs, products):
        gain = scale.astype(np.float32)[None] * count.astype(np.float32) + jnp.arange(2.0)[None]
        return (jnp.where(flag, gain * inputs[0] + products[0], 0),)

    arrays = np.ones((1, 2, 2), np.float32), np.eye(2, dtype=np.float32), [np.zeros((1, 2))]
    run = jax.jit(lambda: jaxops.scan_cell(cell, *arrays, implementation=best)[0])
    assert "jaxops_cell_forward" in str(run.trace().jaxpr)
    assert run().tolist() == [[[3, 7], [6, 14]]]


@pytest.mark.every_jax
def test_an_eager_call_compiles_once(best):
    arrays = np.ones((1, 9, 8), np.float32), np.ones((2, 8), np.float32), [np.ones((1, 2))] * 2
    jaxops.scan_cell(lstm_cell, *arrays, implementation=best)
    compiled = unit_scan._cache_size()
    jaxops.scan_cell(lstm_cell, *arrays, implementation=best)
    assert unit_scan._cache_size() == compiled


def lowered_for_cuda(problem, rng):
    function = jax.jit(with_gradients(problem.op(None)))
    return function.trace(*problem.draw(rng)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.every_jax
@pytest.mark.parametrize("cell", ["slstm", "layer norm gru"])
def test_the_default_is_one_call_for_each_pass(cell, compiler, rng):
    text = lowered_for_cuda(Problem(cell, time=50), rng)
    assert text.count("@jaxops_cell_forward") == text.count("@jaxops_cell_backward") == 1
    assert "stablehlo.while" not in text


def test_without_nvrtc_the_default_warns_once_and_scans(compiler, monkeypatch, rng):
    monkeypatch.setattr(compiler, "_found", None)
    native.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match="need NVRTC .*pip install nvidia-cuda-nvrtc") as caught:
        texts = [lowered_for_cuda(Problem(cell, time=50), rng) for cell in ("lstm", "linear")]
    assert len(caught) == 1
    assert not any("@jaxops" in text for text in texts)


def test_native_names_what_a_cpu_lacks(rng):
    problem = Problem("layer norm gru")
    floats, bounds, _ = problem.draw(rng)
    with pytest.raises(ValueError, match=r"scan_cell: .* only for CUDA, .* reduce_sum"):
        jax.jit(problem.op("native")).trace(*floats, bounds).lower(lowering_platforms=("cpu",))


def test_closed_over_values_get_gradients_that_padding_does_not_reach(rng):
    """The cell is NaN for inputs of zero, and its units mix."""
    inputs, w_hh, h = (
        rng.uniform(0.5, 1, s).astype(np.float32) for s in [(3, 5, 2), (2, 2), (3, 2)]
    )
    lengths, gain = np.int32([4, 0, 2]), np.float32([0.5, 2])
    inputs[np.arange(5) >= lengths[:, None]] = np.nan

    def step(module, gain, x, product):
        return module.tanh(
            gain[None] * module.log(x) + product - product.mean(1, keepdims=True) / 2
        )

    def loss(gain):
        def cell(_, inputs, products):
            return (step(jnp, gain, inputs[0], products[0]),)

        return jaxops.scan_cell(cell, inputs, w_hh, (h,), lengths=lengths)[0].sum()

    def oracle(gain):
        total = 0
        for own, state, length in zip(inputs.astype(float), h[:, None], lengths, strict=True):
            for x in own[:length]:
                total += (state := step(np, gain, x, state @ w_hh.astype(float))).sum()
        return total

    assert_close(jax.grad(loss)(gain), oracles.gradient(oracle, [gain])[0], 64)


RUN = functools.partial(
    jaxops.scan_cell,
    inputs=np.ones((2, 3, 4)),
    w_hh=np.ones((2, 4)),
    initial_state=(np.ones((2, 2)),),
)


def test_a_cell_that_is_an_object_is_read_at_each_call():
    class Cell:
        def __call__(self, state, inputs, products):
            return (self.gain * inputs[0],)

    cell = Cell()
    for cell.gain in (2, 3):
        assert RUN(cell)[0].tolist() == np.full((2, 3, 2), cell.gain).tolist()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cell", "options", "error", "message"),
    [
        (lambda s, x, p: s[0], {}, TypeError, "the cell must return a tuple of 1 arrays"),
        (lambda s, x, p: x, {}, TypeError, "the cell must return a tuple of 1 arrays"),
        (
            lambda s, x, p: (s[0][0],),
            {},
            ValueError,
            r"the cell's state 0 must have shape \(2, 2\)",
        ),
        (
            lambda s, x, p: (s[0] > 0,),
            {},
            TypeError,
            "the cell's state 0 must be float32, got bool",
        ),
        (lambda s, x, p: s if s[0].sum() > 0 else x, {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: (np.tanh(s[0]),), {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: (x[0][x[0] > 0],), {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: range(x[0].argmax()), {}, TypeError, "the cell needs the value"),
        (lambda s, x, p: (x[2],), {}, ValueError, "the cell failed .* 1 states and 2 gates"),
        (None, {}, TypeError, "cell must be a function"),
        (lstm_cell, {"initial_state": np.ones((2, 2))}, TypeError, "initial_state must be a tuple"),
        (lstm_cell, {"w_hh": np.ones((3, 4))}, ValueError, "w_hh must be"),
        (lstm_cell, {"lengths": [4, 0]}, ValueError, "lengths must be"),
        (
            lambda s, x, p: (nn.softmax(x[0]),),
            {"implementation": "native"},
            ValueError,
            "implementation='native' .* the operation reduce_max",
        ),
    ],
)
def test_bad_input(cell, options, error, message):
    with pytest.raises(error, match=f"scan_cell: {message}"):
        RUN(cell, **options)
