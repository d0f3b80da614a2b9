"""A scan that is affine in its carry runs on `linear_scan`, and one that nearly is stays a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import normal
from tests.programs import loop_checks
from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.helpers import sites, with_gradients
from tests.programs.loop_checks import STEPS, assert_same_function, for_cuda, lowered
from tests.tolerance import assert_close, assert_equal, wide

SIZE = 4
TAKEN = ["taken: as linear_scan"]


def loop_of(update, **options):
    """`update(s, a, x, flag)` gives the next state."""

    def step(s, now):
        following = update(s, *now)
        return following, (s, following)

    return lambda floats, flags: lax.scan(step, floats[0], (*floats[1:], flags), **options)


def draw(rng, dtype=np.float32, steps=STEPS):
    shape = (steps, SIZE, SIZE)
    factors = rng.uniform(0.5, 1, shape).astype(dtype)
    floats = [normal(rng, shape[1:]).astype(dtype), factors, normal(rng, shape).astype(dtype)]
    return floats, rng.random((steps, SIZE, 1)) < 0.3


AFFINE = {
    "plain": lambda s, a, x, flag: a * s + x,
    "no factor": lambda s, a, x, flag: x + s,
    "no offset": lambda s, a, x, flag: s * a,
    "negated": lambda s, a, x, flag: x - (-s) * a - s,
    "lambda returns": lambda s, a, x, flag: x + a * (0.1 * x + 0.9 * s),
    "average": lambda s, a, x, flag: s + (x - s) / (1 + a),
    "one factor for a row": lambda s, a, x, flag: a[:, :1] * s + x[0],
    "multiplied reset": lambda s, a, x, flag: x + a * (1 - flag) * s,
    "selected reset": lambda s, a, x, flag: x + a * jnp.where(flag, 0, s),
    "reset to a value": lambda s, a, x, flag: jnp.where(flag, x, a * s + 1) * a,
    "mask": lambda s, a, x, flag: jnp.where(flag, s, a * s + x),
    "two resets": lambda s, a, x, flag: jnp.where(flag, x, s / 2) - jnp.where(a > 0.8, 0, a * s),
    "reshaped and back": lambda s, a, x, flag: (s.ravel() * a.ravel()).reshape(s.shape) + x,
}
NEAR_MISSES = {
    "square": (lambda s, a, x, flag: a * s * s / 4 + x / 4, "the operation mul"),
    "quotient": (lambda s, a, x, flag: x / (s + 9), "the operation div"),
    "clip": (lambda s, a, x, flag: jnp.minimum(a * s + x, 1), "the operation min"),
    "stop_gradient": (lambda s, a, x, flag: a * lax.stop_gradient(s) + x, "stop_gradient"),
    "narrowing cast": (lambda s, a, x, flag: (a * s).astype(jnp.bfloat16) + x, "a cast"),
    "transposed": (lambda s, a, x, flag: a * s.T + x, "mixes the elements"),
    "with its transpose": (lambda s, a, x, flag: (s + s.T) / 2 + x, "mixes the elements"),
    "rolled": (lambda s, a, x, flag: a * jnp.roll(s, 1, 0) + x, "not affine"),
    "one row for all": (lambda s, a, x, flag: a * s[:1] + x, "not affine"),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", AFFINE)
def test_spellings(name, reverse, rng):
    function = loop_of(AFFINE[name], reverse=reverse)
    arguments = draw(rng)
    assert_same_function(function, *arguments)
    assert sites(for_cuda(function), *arguments) == TAKEN


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.usefixtures("without_loop_kernels")
def test_near_misses(name, rng):
    update, cause = NEAR_MISSES[name]
    (verdict,) = sites(for_cuda(loop_of(update)), *draw(rng))
    assert verdict.startswith("left") and cause in verdict


BY_HALVES = {
    "as jax.numpy has it": (lambda s, a, x: x - (0.9 * s * a + x) / (1 + a) - x, True),
    "scaled": (lambda s, a, x: lax.complex(s.real * a, s.imag * a), True),
    "added to": (lambda s, a, x: lax.complex(x + s.real, s.imag), True),
    "subtracted": (lambda s, a, x: lax.complex(x - s.real, -s.imag), True),
    "divided": (lambda s, a, x: lax.complex(s.real / 2, s.imag / 2), True),
    "two factors": (lambda s, a, x: lax.complex(s.real * a, s.imag * x), False),
    "two numbers": (lambda s, a, x: lax.complex(s.real / 2, s.imag / 3), False),
    "one half scaled": (lambda s, a, x: lax.complex(s.real * a, s.imag), False),
    "one half negated": (lambda s, a, x: lax.complex(x - s.real, s.imag), False),
    "conjugate": (lambda s, a, x: lax.complex(s.real + x, -s.imag), False),
    "swapped": (lambda s, a, x: lax.complex(s.imag * a, s.real * a), False),
    "of two values": (lambda s, a, x: lax.complex(s.real + x, (s * 1j).imag), False),
    "reciprocals": (lambda s, a, x: lax.complex(a / s.real, a / s.imag), False),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("name", BY_HALVES)
def test_a_complex_state_with_real_terms(name, rng, standard_promotion):
    update, is_affine = BY_HALVES[name]

    def function(floats, flags):
        first, a, x = floats
        loop = loop_of(lambda s, a, x, flag: update(s, a, x))
        _, (_, states) = loop([lax.complex(first, x[0]), a, x], flags)
        return states.real, states.imag

    arguments = draw(rng)
    assert_same_function(function, *arguments)
    assert (sites(for_cuda(function), *arguments) == TAKEN) == is_affine


@pytest.mark.every_jax
def test_both_passes_are_kernels(rng):
    text = lowered(reverse_mode(for_cuda(loop_of(AFFINE["selected reset"]))), *draw(rng))
    assert "@jaxops_scan_forward" in text and "@jaxops_scan_backward" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("outer", [forward_mode, reverse_mode])
def test_second_derivatives(outer, rng):
    function = loop_of(AFFINE["two resets"])
    assert_same_function(function, *draw(rng), under=lambda inner: outer(reverse_mode(inner)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["plain", "average", "mask", "no factor"])
def test_half_precision(name, dtype, rng):
    function = loop_of(AFFINE[name])
    arguments = draw(rng, dtype)
    assert_same_function(function, *arguments)
    assert sites(for_cuda(function), *arguments) == TAKEN


def test_a_factor_that_is_put_together_is_not_rounded():
    """In bfloat16, 1 - 2^-10 is 1."""

    def last(x):
        return lax.scan(lambda s, x: (s + (x - s) / 1024, None), jnp.ones(2, x.dtype), x)[0]

    result = jax.jit(for_cuda(last))(np.zeros((512, 2), jnp.bfloat16))
    assert_close(result, np.full(2, (1 - 2**-10) ** 512))


def test_a_wide_state_stays_wide_beside_narrow_inputs(rng):
    def function(a, x):
        def step(s, now):
            s = now[0].astype(s.dtype) * s + now[1].astype(s.dtype)
            return s, s - 1000

        return lax.scan(step, jnp.full(SIZE, 1000.0, np.float32), (a, x), unroll=4)[1]

    x = normal(rng, (STEPS, SIZE)).astype(jnp.bfloat16)
    result = jax.jit(for_cuda(function))(np.ones_like(x), x)
    assert_close(result, wide(x).cumsum(0), sizes=1000)


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_behind_a_selection_reaches_nothing(reverse, rng):
    (first, a, x), flags = draw(rng)
    flags[:, 0] = np.arange(STEPS)[:, None] % 4 == 0
    first[0] = np.nan

    def update(s, a, x, flag):
        return jnp.where(flag, x, s * jnp.where(flag, np.nan, lax.stop_gradient(a))) * a

    def function(floats, flags):
        return loop_of(update, reverse=reverse)(floats, flags)[1][1]

    values, (gradients,) = assert_same_function(function, [first, a, x], flags)
    loop_checks.assert_finite([values, gradients[1], gradients[2]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint32])
def test_a_counter_wraps_around(dtype, rng):
    def function(x, steps):
        def step(carry, now):
            s, count = carry
            return (s / 2 + now[0], jnp.where(now[0] > 0, count + now[1], count)), count

        first = jnp.zeros(SIZE), jnp.full(SIZE, np.iinfo(dtype).max - 5, dtype)
        return lax.scan(step, first, (x, steps), reverse=True)

    arguments = normal(rng, (STEPS, SIZE)), rng.integers(0, 100, (STEPS, SIZE)).astype(dtype)
    (_, last), counts = jax.jit(for_cuda(function))(*arguments)
    (_, expected_last), expected = function(*arguments)
    assert_equal(counts, expected)
    assert_equal(last, expected_last)
    assert sites(for_cuda(function), *arguments) == ["taken: split into linear_scan and a sum"]


def test_advantages_with_a_delayed_value(rng):
    """As purejaxrl has GAE. The oracle is a loop in NumPy."""

    def advantages(rewards, values, dones):
        def step(carry, now):
            advantage, next_value = carry
            reward, value, done = now
            delta = reward + 0.99 * next_value * (1 - done) - value
            advantage = delta + 0.99 * 0.95 * (1 - done) * advantage
            return (advantage, value), advantage

        first = jnp.zeros_like(values[-1]), values[-1]
        return lax.scan(step, first, (rewards, values[:-1], dones), reverse=True, unroll=16)[1]

    rewards, values = normal(rng, (40, SIZE)), normal(rng, (41, SIZE))
    dones = rng.random((40, SIZE)) < 0.1
    expected = np.zeros((41, SIZE))
    for t in reversed(range(40)):
        later = 0.99 * (wide(values[t + 1]) + 0.95 * expected[t + 1])
        expected[t] = wide(rewards[t]) - values[t] + np.where(dones[t], 0, later)
    assert_close(jax.jit(for_cuda(advantages))(rewards, values, dones), expected[:-1], sizes=8)
    verdicts = sites(for_cuda(advantages), rewards, values, dones)
    assert verdicts == ["taken: split into a shift and linear_scan"]


def test_in_shard_map(rng):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.P(None, "rows")

    def on_shards(function):
        def shard(decay, x):
            return function([x[0], jnp.broadcast_to(decay, x.shape), x], x[..., :1] > 1)[1]

        mapped = jax.shard_map(shard, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
        return with_gradients(mapped)

    (_, a, x), _ = draw(rng)
    assert_same_function(loop_of(AFFINE["selected reset"]), a[0, 0], x, under=on_shards)


@pytest.mark.usefixtures("without_loop_kernels")
def test_a_large_state_is_left():
    def function(x):
        return lax.scan(lambda s, x: (s / 2 + x, None), x[0], x)[0]

    (verdict,) = sites(for_cuda(function), jax.ShapeDtypeStruct((64, 2**21), np.float32))
    assert verdict.startswith("left: by an estimate")


@pytest.mark.parametrize("passes", [lambda loss: loss, jax.grad], ids=["loss", "gradient"])
@pytest.mark.parametrize("expands", ["in the step", "before the loop"])
@pytest.mark.usefixtures("without_loop_kernels")
def test_memory_of_a_selective_scan(expands, passes):
    """One array of all steps' states has 800 MB."""

    def terms(log_rate, u, dt, into):
        dt = jax.nn.softplus(dt)[..., None]
        return jnp.exp(-dt * jnp.exp(log_rate)), dt * u[..., None] * into[..., None, :]

    def loss(arrays):
        log_rate, *inputs, out = arrays

        def step(s, now):
            a, b = terms(log_rate, *now[0]) if expands == "in the step" else now[0]
            s = a * s + b
            return s, jnp.einsum("bdn,bn->bd", s, now[1])

        inputs = inputs if expands == "in the step" else terms(log_rate, *inputs)
        return jnp.square(lax.scan(step, jnp.zeros((8, 1536, 16)), (inputs, out))[1]).mean()

    sizes = (1536, 16), (1024, 8, 1536), (1024, 8, 1536), (1024, 8, 16), (1024, 8, 16)
    shapes = [[jax.ShapeDtypeStruct(size, np.float32) for size in sizes]]
    loop_checks.assert_no_more_memory(passes(for_cuda(loss)), passes(loss), shapes)
    assert "@jaxops_scan_forward" in lowered(passes(for_cuda(loss)), *shapes)
