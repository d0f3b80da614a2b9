"""The resets, the last state and the dtypes of `linear_scan`, against `lax.scan` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.helpers import in_float64
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close, assert_close_after_steps, assert_equal

pytestmark = pytest.mark.usefixtures("standard_promotion")

DERIVATIVES = {
    "reverse": reverse_mode,
    "forward": forward_mode,
    "forward over reverse": lambda function: forward_mode(reverse_mode(function)),
    "reverse over reverse": lambda function: reverse_mode(reverse_mode(function)),
    "reverse over forward": lambda function: reverse_mode(forward_mode(function)),
}


@pytest.fixture(autouse=True)
def any_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def oracle(floats, resets, reverse):
    """On [time, batch, channels]. A step discards its state before it multiplies."""
    a, b, initial = floats
    resets = jnp.broadcast_to(resets, b.shape)
    cuts = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])]) if reverse else resets

    def step(h, now):
        a, b, is_cut = now
        h = jnp.where(is_cut, 0, a) * jnp.where(is_cut, 0, h) + b
        return h, h

    steps = jnp.broadcast_to(a, b.shape), b, cuts
    return lax.scan(step, initial.astype(b.dtype), steps, reverse=reverse)[::-1]


def ours(floats, resets, reverse, implementation):
    options = {"reverse": reverse, "implementation": implementation}
    return jaxops.linear_scan(*floats, resets=resets, return_state=True, **options)


def draw(rng, a_shape, shape=(21, 3, 4)):
    arrays = rng.uniform(-1, 1, a_shape), rng.normal(size=shape), rng.normal(size=shape[1:])
    return tuple(np.asarray(array, np.float32) for array in arrays)


def assert_as_oracle(actual, expected):
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 256), actual, expected)


@pytest.mark.takes_turns
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize(
    ("a_shape", "resets_shape"),
    [((21, 3, 4), (21, 3, 1)), ((4,), (21, 1, 1)), ((), (3, 4))],
    ids=str,
)
def test_resets(a_shape, resets_shape, derivative, reverse, implementation, rng):
    floats = draw(rng, a_shape)
    resets = rng.random(resets_shape) < 0.3
    resets.flat[0] = True
    transform = DERIVATIVES[derivative]
    actual = jax.jit(transform(lambda floats: ours(floats, resets, reverse, implementation)))(
        floats
    )
    expected = in_float64(transform(lambda floats: oracle(floats, resets, reverse)), floats)
    assert_as_oracle(actual, expected)


@pytest.mark.takes_turns
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("spoiled", [slice(0, 8), slice(8, 21)], ids=["early", "late"])
def test_nan_crosses_no_reset(spoiled, derivative, reverse, implementation, rng):
    """The square puts NaN into the cotangents too."""
    a, b, initial = draw(rng, (21, 3, 4))
    resets = (np.arange(21) == 8)[:, None, None]

    def of_steps(scan):
        return DERIVATIVES[derivative](
            lambda steps: scan((*steps, initial), resets, reverse)[0] ** 2
        )

    expected = in_float64(of_steps(oracle), (a, b))
    b[spoiled] = np.nan
    actual = jax.jit(of_steps(functools.partial(ours, implementation=implementation)))((a, b))
    clean = jax.tree.map(lambda array: np.delete(array, spoiled, 0), (actual, expected))
    assert_as_oracle(*clean)


@pytest.mark.quick
@pytest.mark.parametrize("channels", [1, 3])
def test_the_discount_has_finite_derivatives_with_nan_behind_a_reset(channels, implementation):
    b = np.float32([[np.nan], [1], [1], [1], [1], [1]]).repeat(channels, 1)
    resets = (np.arange(6) == 2)[:, None]

    def last(discount):
        """1 + d + d^2 + d^3"""
        return jaxops.linear_scan(discount, b, resets=resets, implementation=implementation)[-1, 0]

    for differentiate in (jax.jacfwd, jax.grad):
        assert differentiate(last)(0.5) == 2.75
        assert differentiate(jax.grad(last))(0.5) == 5


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(), (1000,), (1000, 1)], ids=str)
def test_a_weakly_typed_factor_is_not_rounded(shape, implementation):
    ones = jnp.ones(shape or 1000, jnp.bfloat16)
    decay = jnp.where(np.zeros(shape, bool), 0, 0.999)
    for resets in (None, np.zeros(ones.shape, bool)):
        h = jaxops.linear_scan(decay, ones, resets=resets, implementation=implementation)
        assert (h.dtype, h.ravel()[-1]) == (jnp.bfloat16, 632)


@pytest.mark.parametrize("steps", [1, 6, 200])
def test_a_stream_equals_one_pass(steps, implementation):
    scan = functools.partial(jaxops.linear_scan, return_state=True, implementation=implementation)
    ones = jnp.ones(600, jnp.bfloat16)

    def stream(initial):
        last, h = lax.scan(lambda s, b: scan(0.999, b, s)[::-1], initial, ones.reshape(-1, steps))
        return last, h.ravel()

    (last, h), slope = jax.jit(jax.value_and_grad(stream, has_aux=True))(np.float32(0))
    decay = float(np.float32(0.999))
    exact = np.cumsum(decay ** np.arange(600))
    assert (h.dtype, last.dtype) == (jnp.bfloat16, np.float32)
    assert_close(h, exact, 600)
    assert_close(last, exact[-1], 600)
    assert_close(slope, decay**600, 600)


def test_a_wider_initial_widens_the_result(implementation):
    def step(h, b):
        return jaxops.linear_scan(0.999, b, h, implementation=implementation)[-1], None

    last, _ = lax.scan(step, np.float32(0), jnp.ones((600, 1), jnp.bfloat16))
    assert_close(last, np.sum(float(np.float32(0.999)) ** np.arange(600)), 600)


@pytest.mark.parametrize(
    ("terms", "initial", "dtypes"),
    [
        ("bfloat16", None, ("bfloat16", "float32")),
        ("float16", "bfloat16", ("float16", "float32")),
        ("float32", "float64", ("float32", "float64")),
        ("bfloat16", "complex128", ("complex64", "complex128")),
        ("int32", "int32", ("float32", "float32")),
    ],
    ids=str,
)
@pytest.mark.parametrize("steps", [0, 7])
def test_the_dtypes_of_h_and_the_last_state(steps, terms, initial, dtypes, x64):
    ones = np.ones((2, steps), terms)
    first = None if initial is None else np.full(2, 3, initial)
    h, last = jaxops.linear_scan(ones, ones, first, axis=1, return_state=True)
    assert (h.dtype, last.dtype) == dtypes
    assert_equal(last, np.full(2, steps + (0 if first is None else 3)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(20_001, 1, 4), (35_001, 1, 1), (40, 300, 8)], ids=str)
def test_the_last_state_in_each_layout(shape, reverse, kernels, rng):
    floats = draw(rng, shape, shape)
    actual = jax.jit(reverse_mode(lambda floats: ours(floats, None, reverse, "native")))(floats)
    expected = in_float64(reverse_mode(lambda floats: oracle(floats, False, reverse)), floats)
    assert_as_oracle(actual, expected)


@pytest.mark.every_jax
@pytest.mark.parametrize("kind", ["vmap", "explicit", "auto"])
def test_transforms(kind, kernels, rng):
    floats = draw(rng, (4,), (21, 4, 4))
    resets = rng.random((21, 4, 1)) < 0.3
    expected = in_float64(reverse_mode(functools.partial(oracle, reverse=True)), floats, resets)
    scan = functools.partial(ours, reverse=True, implementation=None)
    if kind == "vmap":
        mapped = jax.vmap(scan, ((None, 1, 0), 1), (1, 0))
        actual = jax.jit(reverse_mode(mapped))(floats, resets)
    else:
        steps = jax.P(None, "data")
        with jax.set_mesh(make_mesh(kind)):
            placed = jax.device_put((floats, resets), ((jax.P(), steps, jax.P("data")), steps))
            actual = jax.jit(reverse_mode(scan))(*placed)
    assert_as_oracle(actual, expected)
