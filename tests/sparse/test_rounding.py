"""A half-precision table is rounded at random, so that small updates add up."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import sparse
from tests.sharding.meshes import make_mesh
from tests.sparse.oracle import RULES
from tests.tolerance import assert_equal, wide

halves = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def step(optimizer, table, state, cotangent=None):
    """Every row, in reverse, with a gradient of 1 by default."""
    cotangent = jnp.ones_like(table) if cotangent is None else cotangent[::-1]
    gradient = sparse.embedding_grad(cotangent, table, np.arange(table.shape[0])[::-1])
    return optimizer.step(table, state, gradient)


@functools.partial(jax.jit, static_argnames="implementation")
def lowered_by(change, table, steps=0, cotangent=None, *, implementation):
    optimizer = sparse.sgd(change, implementation=implementation)
    return step(optimizer, table, sparse.OptimizerState(jnp.int32(steps)), cotangent)[0]


@halves
@pytest.mark.quick
@pytest.mark.parametrize("rule", RULES)
def test_small_updates_add_up(rule, dtype, implementation):
    options = {"initial_accumulator_value": 1e8} if "adagrad" in rule else {}
    optimizer = getattr(sparse, rule)(
        1.0 if options else 1e-4, **options, implementation=implementation
    )
    table = jnp.ones((32, 32), dtype)
    loop = functools.partial(jax.lax.fori_loop, 0, 2000, lambda _, old: step(optimizer, *old))
    out = wide(jax.jit(loop)((table, optimizer.init(table)))[0])
    # Each step takes 1e-4, as a jump of one place with a chance that follows.
    place = float(jnp.finfo(dtype).eps) / 2
    spread = np.sqrt(2000 * 1e-4 * (place - 1e-4))
    assert abs(out.mean() - 0.8) < 4 * spread / 32
    assert 0.85 < out.std() / spread < 1.15  # so the steps' noises are independent


@pytest.mark.parametrize(
    ("dtype", "value", "place"),
    [
        (jnp.bfloat16, 1.5, 2**-7),
        (jnp.bfloat16, -(2**-60), 2**-67),
        (jnp.float16, -1000, 0.5),
        (jnp.float16, 2**-14, 2**-24),
        (jnp.float16, 2**-20, 2**-24),
        (jnp.float16, 0, 2**-24),
    ],
)
@pytest.mark.parametrize("share", [2**-8, 0.3, 0.5, 0.9])
def test_the_farther_neighbour_comes_by_its_share(dtype, value, place, share, implementation):
    table = np.full((256, 256), value, dtype)
    out = wide(lowered_by(share * place, table, implementation=implementation))
    moved = (value - out) / place
    assert set(np.unique(moved)) == {0, 1}
    assert abs(moved.mean() - share) < 4 * np.sqrt(share * (1 - share) / moved.size)


def test_rows_columns_and_steps_have_their_own_noise(implementation):
    table = np.full((64, 256), 1.5, jnp.bfloat16)
    draws = [lowered_by(2**-8, table, steps, implementation=implementation) for steps in range(64)]
    signs = np.where(wide(draws) == 1.5, 1.0, -1.0)
    for axis in range(3):
        lines = np.moveaxis(signs, axis, 0).reshape(signs.shape[axis], -1)
        correlations = lines @ lines.T / lines.shape[1] - np.eye(len(lines))
        assert abs(correlations).max() < 5.5 / np.sqrt(lines.shape[1])


def every_value(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    with np.errstate(invalid="ignore"):  # XLA flushes subnormal floats.
        return np.where(abs(values.astype(np.float32)) < 1e-30, np.zeros((), dtype), values)


@halves
def test_exact_values_stay(dtype, implementation):
    table = every_value(dtype)
    with np.errstate(invalid="ignore"):
        assert_equal(lowered_by(0.0, table, implementation=implementation), table)
    table = np.arange(-100, 100).reshape(-1, 8).astype(dtype)
    assert_equal(lowered_by(3.0, table, implementation=implementation), wide(table) - 3)


def test_the_largest_value_does_not_round_to_infinity(implementation):
    table = np.full((8, 32), 65504, np.float16)
    assert_equal(lowered_by(-15.0, table, implementation=implementation), table)


@halves
@pytest.mark.sanitize
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("width", [256, 3])
def test_native_and_xla_give_the_same_bits_on_every_device(dtype, width, rng):
    table = every_value(dtype).ravel()[: 2**16 // width * width].reshape(-1, width)
    cotangent = rng.permutation(table.ravel()).reshape(table.shape)
    results = []
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        with jax.default_device(device):
            results += [
                lowered_by(2**-9, table, 2**31 - 5, cotangent, implementation=implementation)
                for implementation in ("xla", "native")
            ]
    with np.errstate(invalid="ignore"):
        for other in results[1:]:
            assert_equal(other, results[0])


@pytest.mark.every_jax
@pytest.mark.parametrize("rule", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("spec", [jax.P("a", "b"), jax.P(("a", "b")), jax.P(None, "a")], ids=str)
def test_a_mesh_gives_the_bits_of_one_device(rule, kind, spec):
    options = {} if rule == "sgd" else {"initial_accumulator_value": 3.0, "eps": 0.0}
    optimizer, table = getattr(sparse, rule)(2**-8, **options), np.full((16, 8), 1.5, jnp.bfloat16)

    def run(table):
        return step(optimizer, table, optimizer.init(table), np.ones(table.shape, table.dtype))[0]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(run)(table)
        with jax.set_mesh(make_mesh(kind, a=2, b=2)):
            actual = jax.jit(run)(jax.device_put(table, spec))
    assert len(np.unique(expected)) == 2
    assert_equal(actual, expected)


def test_vmap_keeps_the_bits_and_a_derivative_sees_a_cast(implementation):
    table = np.full((16, 8), 1.5, jnp.bfloat16)
    run = functools.partial(lowered_by, implementation=implementation)
    mapped = jax.vmap(run, (None, None, 0))(2**-8, table, np.arange(2))
    assert_equal(mapped, [run(2**-8, table, steps) for steps in range(2)])
    _, tangent = jax.jvp(lambda rate: run(rate, table), [np.float32(2**-8)], [np.float32(2)])
    assert_equal(tangent, np.full(table.shape, -2))


def test_eight_bit_tables_too():
    out = wide(lowered_by(2**-5, np.full((64, 64), 1.5, jnp.float8_e4m3fn), implementation=None))
    assert set(np.unique(out)) == {1.375, 1.5}
    assert abs(out.mean() - (1.5 - 2**-5)) < 0.004  # five standard deviations
