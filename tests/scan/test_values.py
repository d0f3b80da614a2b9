"""Values and gradients of `linear_scan`, in every layout that the kernels tell apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops._src.core import native
from jaxops._src.primitives.scan import Time, xla_form
from tests import oracles
from tests.scan.problems import Problem, expected
from tests.tolerance import assert_all_close, assert_close, assert_equal, fractions, wide

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def test_the_oracle_has_the_gradients_of_its_values(rng):
    a, b, initial, dh = Problem((2, 5, 3), (5, 1)).draw(rng)
    scan = functools.partial(oracles.linear_scan, axis=1, reverse=True)
    slopes = oracles.gradient(lambda *point: np.vdot(scan(*point), dh), [a, b, initial])
    for actual, slope in zip(expected(a, b, initial, dh, 1, True)[1:], slopes, strict=True):
        np.testing.assert_allclose(actual, slope, atol=1e-8)


@pytest.mark.sweep
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(3, 301, 20), (3, 2112, 1), (2, 77, 3)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype, shape, reverse, implementation, rng):
    Problem(shape, dtype=dtype, reverse=reverse).check(implementation, rng)


@pytest.mark.sweep
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "problem",
    [
        # One `a` for all, for each channel, for each step, for each head, and alternating.
        Problem((2, 70, 8), (), "bfloat16"),
        Problem((3, 300, 24), (24,), "complex64", reverse=True),
        Problem((3, 300, 24), (3, 1, 1), has_initial=False),
        Problem((3, 64, 1), (3, 1, 1), "float16"),
        Problem((3, 64), (64,), reverse=True),
        Problem((2, 50, 3, 20), (2, 50, 3, 1), "bfloat16"),
        Problem((2, 3, 9, 2, 3, 4), (3, 9, 1, 3, 1), axis=2),
        # Few steps, so a block has many columns; and rows wider than a block or a CPU's piece.
        Problem((300, 1, 4)),
        Problem((700, 8), axis=-1, reverse=True),
        Problem((5, 2100), axis=0),
        Problem((2, 9, 1030), (1030,)),
        # Few channels, so chunks run side by side.
        Problem((1, 20_001, 16), reverse=True),
        Problem((2, 20_000, 4), (4,), "complex64"),
        Problem((40_000,), (), axis=0, has_initial=False),
        Problem((2, 35_001, 1), dtype="bfloat16"),
        # Rows that start anywhere in a vector, beside an `a` that does not.
        Problem((9, 4089, 1)),
        Problem((17, 45), dtype="bfloat16", reverse=True),
        Problem((9, 300), (300,), reverse=True),
        Problem((5, 263), (5, 1), "complex64"),
        Problem((3, 7), dtype="complex128", reverse=True),
        Problem((3, 40_003), dtype="float64", reverse=True),
    ],
    ids=str,
)
def test_layouts(problem, implementation, rng):
    problem.check(implementation, rng)


@st.composite
def problems(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 17]), min_size=1, max_size=4))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.integers(1, 70))
    a_shape = tuple(draw(st.sampled_from([size, 1])) for size in shape)
    options = draw(st.tuples(st.sampled_from(DTYPES), st.just(axis), st.booleans(), st.booleans()))
    return Problem(tuple(shape), a_shape[draw(st.integers(0, len(shape))) :], *options)


@given(problem=problems())
def test_any_shapes(problem, kernels):
    problem.check("native", np.random.default_rng(0))


@pytest.mark.parametrize("level", range(len(native.SIMD_LEVELS)))
def test_each_instruction_set_and_any_threads(level, cpu_module, rng):
    for problem in (
        Problem((9, 1000, 35), dtype="bfloat16"),
        Problem((2, 30, 35), (2, 1, 1), "complex64"),
    ):
        arguments, run = problem.draw(rng), jax.jit(problem.with_gradients("native"))
        results = []
        for threads in (1, 3):
            with jax.default_device(jax.devices("cpu")[0]), native.forced_on_cpu(level, threads):
                results.append(jax.device_get(run(*arguments)))
        problem.assert_close(results[0], *arguments)
        jax.tree.map(assert_equal, *results)


def in_chunks(a, b, initial, reverse):
    """The XLA form of all platforms but the CPU."""
    return xla_form.in_chunks(a, b, jnp.broadcast_to(initial, b[:1].shape), Time(-2, reverse))


@pytest.fixture(params=["native", "xla", "xla-chunks"])
def scan(request):
    """(a, b, initial, reverse), on [time, channels]."""
    if request.param == "xla-chunks":
        return jax.jit(in_chunks, static_argnums=3)
    if request.param == "native":
        request.getfixturevalue("kernels")
    return lambda a, b, initial, reverse: jaxops.linear_scan(
        a, b, initial, reverse=reverse, implementation=request.param
    )


def hard_cases(time):
    """Columns of a, b and the first state, on which a chunk's product goes wrong. All are exact."""
    zeros, ones, steps = np.zeros(time), np.ones(time), np.arange(time)

    def swinging(start, width, factor):
        down, up = (steps - start) // width == 0, (steps - start) // width == 1
        return np.select([down, up], [1 / factor, factor], 1)

    late = steps >= time - 20
    columns = [
        (2.0**100 * ones, zeros, 0),  # infinity times 0
        (np.where(late, 0.5, 2.0**100), late, 0),
        (2 * ones, -ones, 1),  # the terms cancel
        (-3 * ones, 4 * ones, 1),
        (swinging(time // 2 - 3, 2, 2.0**100), zeros, 2.0**100),  # the product vanishes
        (swinging(7, time // 3, 2.0 ** (time // 3 <= 200)), zeros, 2.0**100),
        (swinging(15, 4, 2.0**-60), zeros, 2.0**-120),  # and overflows
        (steps != time // 2, np.where(steps == 3, np.nan, 0.25), 1),  # a reset stops NaN
        (steps != 40, ones, np.inf),
        (ones / 4, np.where(steps == 1, np.inf, 0), 0),  # but decay does not
        (ones / 4, zeros, np.nan),
        (ones, ones, 0),
    ]
    return [np.stack(part, -1).astype(np.float32) for part in zip(*columns, strict=True)]


@pytest.mark.sanitize
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("time", [301, 304, 40_000])
def test_products_that_overflow_or_vanish(time, reverse, scan):
    a, b, initial = hard_cases(time)
    a, b = (array[:: -1 if reverse else 1] for array in (a, b))
    exact = oracles.linear_scan(a, b, initial, reverse=reverse)
    assert_equal(scan(a, b, initial, reverse), exact)
    for i in range(a.shape[1]):  # Alone, so that no other column gives it away.
        column = slice(i, i + 1)
        assert_equal(scan(a[:, column], b[:, column], initial[column], reverse), exact[:, column])


@pytest.mark.parametrize("time", [304, 40_000])
def test_gradients_through_such_products(time, implementation):
    """The transpose, from the end, is the same scan one step later."""
    a, dh, _ = (array[..., [0, 1, 7, 9, 11]] for array in hard_cases(time))
    exact = oracles.linear_scan(a, dh)
    later = np.concatenate([a[1:], a[:1]])

    def scan(b):
        return jaxops.linear_scan(later, b, reverse=True, implementation=implementation)

    assert_equal(jax.vjp(scan, np.zeros_like(dh))[1](dh)[0], exact)


@pytest.mark.parametrize("reverse", [False, True])
def test_long_sums_are_exact(reverse, scan, rng):
    a, b = rng.choice(np.float32([-1, 1]), (30_001, 3)), fractions(rng, (30_001, 3))
    assert_equal(scan(a, b, b[0], reverse), oracles.linear_scan(a, b, b[0], reverse=reverse))


def test_the_chunks_predictions_serve_ordinary_input(rng, monkeypatch):
    monkeypatch.setattr(xla_form, "_in_order", lambda a, b, *_: jnp.full_like(b, np.nan))
    problem = Problem((1000, 5), dtype="complex64", axis=0)
    a, b, initial, _ = problem.draw(rng)
    sizes = oracles.linear_scan(abs(a), abs(b), abs(initial))
    actual = jax.jit(lambda: in_chunks(a, b, initial, False))()
    assert_close(actual, oracles.linear_scan(a, b, initial), 64, sizes)


@pytest.mark.quick
def test_the_state_and_a_python_factor_stay_wide(implementation):
    ones = jnp.ones(2000, jnp.bfloat16)
    assert jaxops.linear_scan(ones, ones, implementation=implementation)[-1] == 2000
    h = jaxops.linear_scan(0.999, ones, implementation=implementation)
    assert h.dtype == jnp.bfloat16
    assert_close(h, oracles.linear_scan(np.float32(0.999), ones), 2000)


def test_results_repeat_bit_for_bit(kernels, rng):
    problem = Problem((2, 50_000, 8), (8,))
    arguments, run = jax.device_put(problem.draw(rng)), jax.jit(problem.with_gradients("native"))
    for _ in range(4):
        jax.tree.map(assert_equal, run(*arguments), run(*arguments))


@pytest.mark.parametrize("a_shape", [(8, 4096, 64), (64,), (8, 4096, 1)], ids=str)
def test_temporary_memory_is_a_small_part_of_b(a_shape, kernels):
    b = jax.ShapeDtypeStruct((8, 4096, 64), np.float32)
    run = jax.jit(Problem(b.shape).with_gradients(None))
    compiled = run.lower(b.update(shape=a_shape), b, None, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < b.size * 4 / 8


@pytest.mark.large
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("shape", [(2**31 + 48, 1), (33, 2**26)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    def last(value):
        h, pull_back = jax.vjp(functools.partial(jaxops.linear_scan, 0.5), jnp.full(shape, value))
        return h[-1, -1], pull_back(h)[0][-1, -1]

    assert_equal(wide(jax.jit(last)(jnp.bfloat16(1))), [2, 2])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("a", "b", "initial", "dtype"),
    [
        (2, np.int32([1, 2]), None, np.float32),
        (np.array([True, False]), np.ones(2, jnp.bfloat16), np.float32(1), np.float32),
        (np.array([True, False]), np.ones(2, jnp.bfloat16), 1.0, jnp.bfloat16),
        (np.float32([1, 2]), np.ones(2, np.float16), 3, np.float32),
        (0.5j, [1.0, 2.0], None, np.complex64),
        (0.5, np.ones(2, jnp.bfloat16), 1j, np.complex64),
    ],
)
def test_promotion(a, b, initial, dtype):
    h = jaxops.linear_scan(a, b, initial)
    assert h.dtype == dtype
    assert_equal(h, oracles.linear_scan(a, b, initial))


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_empty(shape, implementation):
    arguments = np.ones(shape[1], np.float32), np.ones(shape, np.float32)
    actual = Problem(shape, axis=0).with_gradients(implementation)(*arguments, *arguments)
    assert_all_close(actual, [np.zeros(size) for size in (shape, shape[1], shape, shape[1])])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((np.ones(5), np.ones((5, 3))), {}, ValueError, r"a must broadcast to shape \(5, 3\)"),
        ((np.ones((5, 3)), np.ones((5, 1))), {}, ValueError, "a must broadcast"),
        ((1, np.ones((5, 3)), np.ones((1, 3))), {}, ValueError, "initial must .* without axis 0"),
        ((1, np.ones((5, 3))), {"axis": 2}, ValueError, r"axis must be in \[-2, 2\)"),
        ((1, 1.0), {}, ValueError, r"axis must be .* shape \(\)"),
        ((1, {"h": np.ones(3)}), {}, TypeError, "b must be one array"),
        ((1, np.ones((5, 3))), {"resets": np.ones(5, bool)}, ValueError, "resets must broadcast"),
        ((1, np.ones(3)), {"resets": np.ones(3)}, TypeError, "resets must be booleans"),
        (("a", np.ones(3)), {}, TypeError, "a must be an array of numbers"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=f"linear_scan: {message}"):
        jaxops.linear_scan(*arguments, **options)
