"""Every elementwise function, on ordinary values and on those at which C++ and XLA differ."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from jaxops._src.primitives.loop import forced_team
from tests.programs.helpers import in_float64
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_close, assert_equal, wide


def functions(names):
    return {name: getattr(lax, name) for name in names.split()}


ALSO_COMPLEX = functions(
    "neg abs sign square exp exp2 expm1 log log1p sqrt rsqrt logistic sin cos tan asin acos atan "
    "sinh cosh tanh asinh acosh atanh"
) | {f"power {n}": lambda x, n=n: lax.integer_pow(x, n) for n in (0, 3, -2, 11)}
UNARY = functions("cbrt erf erfc floor ceil round is_finite") | {"rint": jnp.rint}
BINARY = functions("add sub mul div max min eq ne")
ORDERED = functions("lt le gt ge rem")
SPECIAL = functions("lgamma digamma bessel_i0e bessel_i1e") | {
    "erf_inv": lambda x: lax.erf_inv(jnp.clip(x / 32, -1, 1)),
    "polygamma": lambda x: lax.polygamma(jnp.full_like(x, 2), x),
    "zeta": lambda x: lax.zeta(1 + x, x),
    "igamma": lambda x: lax.igamma(x, jnp.full_like(x, 3)),
    "igammac": lambda x: lax.igammac(jnp.full_like(x, 2.5), x),
    "igamma_grad_a": lambda x: lax.igamma_grad_a(x, jnp.full_like(x, 3)),
    "at 0": lambda x: lax.igamma_grad_a(x, jnp.zeros_like(x)),
    "betainc": lambda x: lax.betainc(x, jnp.full_like(x, 2.5), jnp.full_like(x, 0.5)),
}
BITWISE = functions(
    "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic"
)
OF_BITS = functions("bitwise_not population_count clz")


def in_loop(unary, binary):
    def results(x, y):
        return {name: f(x) for name, f in unary.items()} | {n: f(x, y) for n, f in binary.items()}

    def loop(xs, ys):
        def step(last, now):
            return jnp.where(now[0] == last, now[1], now[0]), (results(*now), last)

        return lax.scan(step, ys[0], (xs, ys))[1]

    return loop


def on_kernel(plans, loop, *arguments):
    with forced_team(1):
        results = jax.jit(for_cuda(loop))(*arguments)
    assert len(plans) == 1
    return results[0]


def pairs(values, dtype):
    grid = np.array(list(itertools.product(values, repeat=2)), dtype)
    return np.resize(grid[:, 0], (8, len(grid) // 8 + 1)), np.resize(
        grid[:, 1], (8, len(grid) // 8 + 1)
    )


def assert_all_close(actual, expected, terms, floor=0.0):
    for name, array in actual.items():
        try:
            assert_close(array, expected[name], terms, np.maximum(abs(wide(expected[name])), floor))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, jnp.bfloat16])
def test_floats(dtype, plans):
    values = [0, -0.0, 0.25, -0.5, 0.75, 1, -1, 1.5, -2.5, 2, np.inf, -np.inf, np.nan]
    loop = in_loop(ALSO_COMPLEX | UNARY, BINARY | ORDERED | functions("atan2 pow"))
    arguments = pairs(values, dtype)
    with jax.enable_x64(dtype == np.float64):
        actual = on_kernel(plans, loop, *arguments)
    expected = in_float64(loop, *arguments)[0]
    with np.errstate(over="ignore"):
        rounded = {name: wide(array).astype(actual[name].dtype) for name, array in expected.items()}
    finite = {n: np.where(np.isfinite(wide(rounded[n])), expected[n], rounded[n]) for n in rounded}
    assert_all_close(actual, finite, terms=16)


@pytest.mark.every_jax
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX has no such primitives")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_functions_of_jax_0_12(dtype, plans):
    values = [0, -0.0, 1e-9, 0.25, -0.5, 0.875, 1, -1, 1.5, -2.5, 3.125, 101, np.inf, np.nan]
    unary = functions("sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1")
    unary |= {"sign of 0": lambda x: 1 / lax.sinpi(x), "ndtr": special.ndtr}
    loop = in_loop(unary, functions("atan2pi") | {"fma": lambda x, y: lax.fma(x, y, y)})
    arguments = pairs(values, dtype)
    with jax.enable_x64(dtype == np.float64):
        actual = on_kernel(plans, loop, *arguments)
    assert_all_close(actual, in_float64(loop, *arguments)[0], terms=64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions(dtype, plans):
    arguments = pairs([0.125, 0.5, 1, 2.25, 7, 19.5, 20.5, 31], dtype)
    loop = in_loop(SPECIAL | {"reflected": lambda x: lax.digamma(0.0625 - x)}, {})
    with jax.enable_x64(dtype == np.float64):
        actual = on_kernel(plans, loop, *arguments)
    # XLA's own float64 is good to about 13 digits.
    terms = 64 if dtype == np.float32 else 2**20
    assert_all_close(actual, in_float64(loop, *arguments)[0], terms, floor=2**-10)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(dtype, plans):
    arguments = pairs([0.5 + 0.25j, -1.5 + 1j, 0.125 - 2j, -0.25 - 0.5j, 3 + 0.5j], dtype)
    casts = {"real": jnp.real, "imag": jnp.imag, "conj": jnp.conj, "flag": lambda z: z != 0}
    casts["joined"] = lambda z: lax.complex(z.imag, z.real) * z.real
    loop = in_loop(ALSO_COMPLEX | casts, BINARY | functions("pow"))
    with jax.enable_x64(dtype == np.complex128):
        actual = on_kernel(plans, loop, *arguments)
    assert_all_close(actual, in_float64(loop, *map(wide, arguments))[0], terms=256)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_integers(dtype, plans, x64):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.min, ~dtype(0), ~dtype(4)]
    unary = OF_BITS | functions("neg sign square" + " abs" * (info.min < 0))
    unary |= {"cube": lambda x: x**3, "clamp": lambda x: lax.clamp(dtype(2), x, dtype(9))}
    unary |= {str(to): lambda x, to=to: x.astype(to) for to in (bool, np.uint16, np.float64)}
    loop = in_loop(unary, BINARY | ORDERED | BITWISE)
    arguments = pairs(values, dtype)
    actual, expected = on_kernel(plans, loop, *arguments), in_float64(loop, *arguments)[0]
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_flags_casts_and_bits(plans):
    unary = {
        **{str(to): lambda x, to=to: x.astype(to) for to in (bool, np.int8, np.int32, np.uint32)},
        "narrowed": lambda x: x.astype(jnp.bfloat16).astype(np.float32),
        "reduced": lambda x: lax.reduce_precision(x, 8, 7),
        "bits": lambda x: lax.bitcast_convert_type(jnp.nan_to_num(x), np.int32),
        "half's bits": lambda x: lax.bitcast_convert_type(jnp.nan_to_num(x).astype("f2"), "u2"),
    }
    binary = {
        "logic": lambda x, y: ((x > 0) & (y > 0)) ^ ~((x > 1) | (y > 1)),
        "order of flags": lambda x, y: jnp.maximum(x > 0, y > 0) > (x > 1),
        "next": lambda x, y: lax.nextafter(jnp.where(x == 0, 2, x), y),
        "choice": lambda x, y: lax.select_n((x > 0).astype(int) + (y > 0), x, y, -x),
    }
    loop = in_loop(unary, binary)
    arguments = pairs([0, 1.001, -1.7, 300.5, -3e9, 5e9, np.inf, np.nan], np.float32)
    as_written = jax.jit(loop, compiler_options={"xla_allow_excess_precision": False})
    jax.tree.map(assert_equal, on_kernel(plans, loop, *arguments), as_written(*arguments)[0])
