"""Scans that become `scan_cell`, and near misses that must not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax, nn

import jaxops
from tests.cases import normal
from tests.programs.helpers import in_float64, sites, with_gradients
from tests.programs.loop_checks import for_cuda
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close_after_steps

# The batch is as large as the state is wide, so that a mistake about an axis would fit.
TIME, BATCH, HIDDEN = 9, 4, 4


def check(function, *arguments, expected=None, dtype=np.float32):
    actual = jax.jit(with_gradients(for_cuda(function)))(*arguments)
    assert jax.tree.map(lambda a: a.dtype, actual) == jax.tree.map(
        lambda a: a.dtype, jax.eval_shape(with_gradients(function), *arguments)
    )
    expected = in_float64(with_gradients(expected or function), *arguments)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close_after_steps(one, other, dtype, 64 * TIME)
    return sites(for_cuda(function), *arguments, op="scan")


def assert_taken(found):
    assert found and all(site.startswith("taken") for site in found), found


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        pytest.param("OptimizedLSTMCell", {"return_carry": True}, marks=pytest.mark.every_jax),
        ("LSTMCell", {"reverse": True, "keep_order": True}),
        ("GRUCell", {"time_major": True}),
        ("MGUCell", {}),
        ("SimpleCell", {"return_carry": True}),
        ("OptimizedLSTMCell", None),
    ],
    ids=str,
)
def test_linen(cell, options, rng):
    def model(dtype):
        def layer(**options):
            return linen.RNN(getattr(linen, cell)(HIDDEN, param_dtype=dtype), **options)

        return (
            linen.Bidirectional(layer(), layer(), return_carry=True)
            if options is None
            else layer(**options)
        )

    x, lengths = normal(rng, (TIME, TIME, 3)), rng.integers(1, TIME + 1, TIME, np.int32)
    variables = jax.tree.map(
        lambda a: normal(rng, a.shape) / 2,
        jax.eval_shape(model(np.float32).init, jax.random.key(0), x),
    )

    def apply(variables, x, lengths):
        return model(x.dtype).apply(variables, x, seq_lengths=lengths)

    assert_taken(check(apply, variables, x, lengths))


@pytest.mark.parametrize(
    "cell",
    [
        "LSTMCell",
        "OptimizedLSTMCell",
        pytest.param("GRUCell", marks=pytest.mark.every_jax),
        "SimpleCell",
    ],
)
def test_nnx(cell, rng):
    def model(dtype):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.RNN(getattr(nnx, cell)(3, HIDDEN, dtype=dtype, param_dtype=dtype, rngs=rngs))
            for _ in range(2)
        )
        return nnx.Bidirectional(*layers, return_carry=True)

    def apply(params, x, lengths):
        nnx.update(own := model(x.dtype), params)
        return own(x, seq_lengths=lengths)

    params = nnx.to_pure_dict(nnx.state(model(np.float32), nnx.Param))
    assert_taken(check(apply, params, normal(rng, (BATCH, TIME, 3)), np.int32([9, 1, 4, 8])))


def test_linen_in_bfloat16(rng):
    def apply(dtype, variables, x):
        cell = linen.GRUCell(8, dtype=dtype, param_dtype=x.dtype, activation_fn=nn.softplus)
        return linen.RNN(cell).apply(variables, x)

    x = normal(rng, (BATCH, TIME, 3))
    variables = linen.RNN(linen.GRUCell(8)).init(jax.random.key(0), x)
    narrow, exact = (functools.partial(apply, dtype) for dtype in (jnp.bfloat16, None))
    assert_taken(check(narrow, variables, x, expected=exact, dtype=jnp.bfloat16))


def lstm(p, carry, x):
    h, c = carry
    i, f, g, o = jnp.split(x @ p["w_ih"] + h @ p["w_hh"] + p["bias"], 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * nn.relu(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def with_y(carry):
    return carry, carry[0]


def reset(flag, carry, to=0):
    return tuple(jnp.where(flag[:, None], to, array) for array in carry)


def joined(p, carry, x, _):
    gates = jnp.concatenate([x, carry[0]], -1) @ jnp.concatenate([p["w_ih"], p["w_hh"]])
    c = nn.sigmoid(gates[:, 4:8]) * carry[1] + jnp.tanh(gates[:, 12:])
    return with_y((jnp.tanh(c), c))


def by_columns(p, carry, x, _):
    def one(h, c, x):
        i, f, g, o = jnp.split(p["w_ih"].T @ x + p["w_hh"].T @ h, 4)
        return nn.sigmoid(o) * c, nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)

    return with_y(jax.vmap(one)(*carry, x))


def masked(p, carry, x, flag):
    new = lstm(p, carry, x)
    return tuple(jnp.where(flag[:, None], *pair) for pair in zip(new, carry, strict=True)), new[0]


def scaled(p, carry, x, flag):
    return with_y(lstm(p, [array * (1.0 - flag)[:, None] for array in carry], x))


def with_readout(p, carry, x, flag):
    h, c = lstm(p, carry, x)
    return (h, c), (nn.softmax(h @ p["w_hh"]), c * x[:, :1], x + 1)


def reset_afterwards(p, carry, x, flag):
    new = lstm(p, carry, x)
    return reset(flag, new), new[0]


def changed(function):
    """The LSTM, with its first state passed through `function` afterwards."""

    def step(p, carry, x, _):
        h, c = lstm(p, carry, x)
        return with_y((function(h, p), c))

    return step


@jax.custom_vjp
def clipping(*arrays):
    """The identity, whose gradient is no linear function of the cotangent."""
    return arrays


clipping.defvjp(lambda *arrays: (arrays, None), lambda _, g: tuple(a.clip(-0.1, 0.1) for a in g))


TAKEN = {
    "plain": lambda p, carry, x, _: with_y(lstm(p, carry, x)),
    "no outputs": lambda p, carry, x, _: (lstm(p, carry, x), None),
    "checkpoint": jax.checkpoint(lambda p, carry, x, _: with_y(lstm(p, carry, x))),
    "resets": lambda p, carry, x, flag: with_y(lstm(p, reset(flag, carry), x)),
    "resets h alone": lambda p, carry, x, flag: with_y(
        lstm(p, (*reset(flag, carry[:1]), carry[1]), x)
    ),
    "two flags": lambda p, c, x, flag: with_y(lstm(p, reset(flag, c[:1]) + reset(~flag, c[1:]), x)),
    "learned start": lambda p, carry, x, flag: with_y(
        lstm(p, reset(flag, carry, p["bias"][:4]), x)
    ),
    "constant c": lambda p, carry, x, _: with_y((lstm(p, carry, x)[0], carry[1])),
    "VJP on an input": lambda p, c, x, _: with_y(lstm(p, c, *clipping(x))),
    "VJP on two states": lambda p, c, x, _: with_y(clipping(*lstm(p, c, x))),
    "VJP before the product": lambda p, c, x, _: with_y(lstm(p, clipping(*c), x)),
    # Four units can have almost no variance. With a small epsilon, float32 itself loses digits.
    "layer norm": changed(lambda h, _: nn.standardize(h, epsilon=0.25)),
    "norm before the product": lambda p, c, x, _: with_y(
        lstm(p, (nn.standardize(c[0], epsilon=0.25), c[1]), x)
    ),
    "dropout mask": lambda p, c, x, _: with_y(lstm(p, (c[0] * x, c[1]), x)),
    "no input": lambda p, c, *_: with_y(lstm(p, c, p["bias"][:4])),
    "last state as output": lambda p, c, x, _: (lstm(p, c, x), c),
    "projection": changed(lambda h, p: h @ p["w_hh"][:, :4]),
    "fixed noise": changed(lambda h, _: h + jax.random.normal(jax.random.key(0), h.shape, "f")),
    "both states": lambda p, c, x, _: with_y(lstm(p, c, x + c[1])),
    "an input as state": lambda p, c, x, _: with_y((lstm(p, c, x)[0], x)),
    **{f.__name__: f for f in (joined, by_columns, masked, scaled, with_readout, reset_afterwards)},
}


def scan_of(step, reverse=False):
    def run(p, carry, x, flags):
        return lax.scan(lambda carry, now: step(p, carry, *now), carry, (x, flags), reverse=reverse)

    return run


def draw(rng, batch=(BATCH,)):
    shapes = {"w_ih": (HIDDEN, 4 * HIDDEN), "w_hh": (HIDDEN, 4 * HIDDEN), "bias": 4 * HIDDEN}
    p = {name: normal(rng, shape) / 2 for name, shape in shapes.items()}
    carry = tuple(normal(rng, (2, *batch, HIDDEN)))
    return p, carry, normal(rng, (TIME, *batch, HIDDEN)), rng.random((TIME, *batch)) < 0.3


@pytest.mark.parametrize("name", TAKEN)
def test_steps_written_by_hand(name, rng):
    assert_taken(check(scan_of(TAKEN[name], reverse=len(name) % 2 == 1), *draw(rng)))


@pytest.mark.every_jax
@pytest.mark.parametrize("name", ["resets", "reset_afterwards", "masked", "scaled"])
def test_a_flag_costs_no_gate(name, rng):
    (found,) = check(scan_of(TAKEN[name], reverse=True), *draw(rng))
    assert found == "taken: as scan_cell (gates: 4, states: 2)"


def test_without_a_batch_under_vmap(rng):
    p, *arguments = draw(rng)

    def mapped(wrap):
        return jax.vmap(wrap(scan_of(TAKEN["plain"])), (None, 0, 1, 1))

    assert_taken(check(mapped(for_cuda), p, *arguments, expected=mapped(lambda f: f)))


def test_with_two_batch_axes(rng):
    def step(p, carry, x, _):
        z = nn.sigmoid((x @ p["w_ih"] + carry[0] @ p["w_hh"])[..., 4:8])
        return with_y((z * carry[0] + (1 - z) * carry[1], jnp.tanh(x + carry[1])))

    assert_taken(check(scan_of(step), *draw(rng, (BATCH, BATCH))))


@pytest.mark.every_jax
def test_in_shard_map(rng):
    arguments, steps, state = draw(rng), jax.P(None, "data"), jax.P("data")
    specs, plain = (jax.P(), state, steps, steps), scan_of(TAKEN["resets"])
    expected = in_float64(with_gradients(plain), *arguments)
    with jax.set_mesh(make_mesh("explicit")):
        function = for_cuda(jax.shard_map(plain, in_specs=specs, out_specs=(state, steps)))
        arguments = jax.device_put(arguments, specs)
        assert_taken(sites(function, *arguments))
        actual = jax.jit(with_gradients(function))(*arguments)
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 576), actual, expected)


def feeding_back(p, carry, x, _):
    return with_y(lstm(p, carry, x + jnp.tanh(carry[0] @ p["w_ih"][:, :4])))


@jax.custom_jvp
def on_the_host(x):
    return jax.pure_callback(np.tanh, jax.typeof(x), x)


on_the_host.defjvps(lambda tangent, y, _: tangent * (1 - y**2))


@jax.custom_jvp
def without_derivative(x):
    return jnp.tanh(x)


without_derivative.defjvp(lambda *_: 1 / 0)


LEFT = {
    "VJP on a weight": (
        lambda p, c, x, _: with_y(lstm(p | {"w_hh": clipping(p["w_hh"])[0]}, c, x)),
        "custom VJP",
    ),
    "callback": (changed(lambda h, _: on_the_host(h)), "pure_callback"),
    "no derivative": (changed(lambda h, _: without_derivative(h)), "cannot be traced"),
    "empty slice": (changed(lambda h, _: jnp.concatenate([h[:, :0], h], 1)), "mixes units"),
    "softmax": (changed(lambda h, _: nn.softmax(h)), "reduce_max"),
    "batch norm": (changed(lambda h, _: h - h.mean(0)), "mixes units"),
    "roll": (changed(lambda h, _: jnp.roll(h, 1, 1)), "mixes units"),
    "rolled sequences": (changed(lambda h, _: jnp.roll(h, 1, 0)), "mixes units"),
    "transposed": (changed(lambda h, _: h.T), "mixed up"),
    "symmetric": (changed(lambda h, _: h + h.T), "mixes units"),
    "mixed sequences": (changed(lambda h, p: p["w_hh"][:, :4] @ h), "mixes units"),
    "print": (changed(lambda h, _: jax.debug.callback(lambda _: None, h) or h), "effects"),
    "feedback": (feeding_back, "more than 8 gates"),
    "fast weights": (lambda p, c, x, _: with_y((jnp.tanh(c[0] @ x), c[1])), "weights that change"),
    "no product": (lambda p, c, x, _: with_y((jnp.sin(c[0]) + x, c[1])), "not affine"),
}


@pytest.mark.parametrize("name", LEFT)
@pytest.mark.usefixtures("without_loop_kernels")
def test_near_misses_are_left_alone(name, rng):
    (step, reason), arguments = LEFT[name], draw(rng)
    (found,) = sites(for_cuda(scan_of(step)), *arguments, op="scan")
    assert found.startswith("left") and reason in found
    programs = [jax.jit(f).lower(*arguments) for f in (scan_of(step), for_cuda(scan_of(step)))]
    assert name in ("print", "callback") or programs[0].as_text() == programs[1].as_text()


def test_a_callback_on_the_inputs_stays_in_a_loop_of_its_own(rng):
    function = scan_of(lambda p, carry, x, _: with_y(lstm(p, carry, on_the_host(x))))
    exact = scan_of(lambda p, carry, x, _: with_y(lstm(p, carry, jnp.tanh(x))))
    left, taken = sorted(check(function, *draw(rng), expected=exact))
    assert taken.startswith("taken") and "cannot run for all steps at once" in left


def test_two_calls_of_a_custom_vjp_keep_their_cotangents_apart(rng):
    clipped = jax.jit(lambda h: clipping(h)[0])
    step = changed(lambda h, _: (clipped(h) + clipped(h)) / 2)
    assert_taken(check(scan_of(step), *draw(rng)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_discarded_first_state_reaches_no_gradient(reverse, rng):
    p, carry, x, flags = draw(rng)
    flags[-reverse, :2], carry[0][:2] = True, np.nan
    assert_taken(check(scan_of(TAKEN["learned start"], reverse), p, carry, x, flags))


@pytest.mark.usefixtures("without_loop_kernels")
def test_around_a_gradient_it_says_to_go_inside(rng):
    function, arguments = with_gradients(scan_of(TAKEN["plain"])), draw(rng)
    found = sites(for_cuda(function), *arguments, op="scan")
    assert any("put accelerate inside" in site for site in found)
    actual, expected = jax.jit(for_cuda(function))(*arguments), in_float64(function, *arguments)
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 576), actual, expected)


def test_a_lookup_in_the_step_is_hoisted_and_taken(rng):
    p, carry, _, flags = draw(rng)
    ids = rng.integers(0, HIDDEN, (TIME, BATCH), np.int32)
    run = scan_of(lambda p, carry, ids, _: with_y(lstm(p, carry, p["w_ih"][:, :4][ids])))
    assert_taken(check(run, p, carry, ids, flags))
    everything = jaxops.accelerate(run, reproducible=True, platform="cuda")
    rows = jaxops.explain(with_gradients(everything), p, carry, ids, flags).rows
    assert [row.form for row in rows if row.op == "gather"] == ["taken"]
