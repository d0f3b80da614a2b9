"""Translated cells, compiled for the CPU, against JAX in float64."""

import ctypes
import functools
import subprocess

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from jaxops._src.primitives.recurrence.translation import (
    UntranslatableError,
    cell_source,
    trace_cell,
)
from tests.scan.problems import summed_to

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64")]

BATCH, HIDDEN = 24, 8
LIKE = jax.ShapeDtypeStruct((BATCH, HIDDEN), np.float64)
PRELUDE = """#include <math.h>
#include <stdint.h>
#define JAXOPS_HOST_DEVICE
struct F {
  template <typename To, typename From>
  static To BitsAs(From x) { return __builtin_bit_cast(To, x); }
  static double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
  static double Tanh(double x) { return tanh(x); }
};
// A row has an element's arguments and cotangents, and gets its next state and gradients.
template <typename C> void Run(const double* in, double* out, int rows) {
  constexpr int s = C::kParameters, i = s + C::kStates, p = i + C::kInputs, n = p + C::kProducts;
  for (; rows--; in += n + C::kStates, out += n + C::kStates) {
    C::template Forward<F>(in, in + s, in + i, in + p, out + n);
    C::template Backward<F>(in, in + s, in + i, in + p, in + n, out, out + s, out + i, out + p);
  }
}
"""


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda tangent, _, x: tangent / (1 + 10 * abs(x)) ** 2)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-0.5, 0.5),))

ACTIVATIONS = (
    "relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid leaky_relu "
    "hard_sigmoid hard_silu hard_tanh elu celu selu gelu squareplus mish tanh identity log1mexp"
)
FUNCTIONS = (
    "exp exp2 expm1 log log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh "
    "arctanh floor ceil round abs sign square negative reciprocal copy"
)
UNARY = [
    *(getattr(nn, name) for name in ACTIVATIONS.split()),
    *(getattr(jnp, name) for name in FUNCTIONS.split()),
    *(lax.erf, lax.erfc, lax.rsqrt, lax.round, lax.stop_gradient, spike, clip_gradient),
    *(functools.partial(lax.integer_pow, y=power) for power in (0, 3, -2, 11)),
    functools.partial(nn.gelu, approximate=False),
    jax.checkpoint(jnp.sin),
    lambda x: jnp.where(jnp.isfinite(x), x, -jnp.inf),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, jnp.power),
    *(jnp.arctan2, jnp.logaddexp, jnp.fmod),
    lambda x, y: jnp.clip(x, -1, y),
    lambda x, y: lax.clamp(-jnp.ones_like(x), x, y),
    lambda x, y: jnp.where((x < y) & ~(x <= -1) | (x == 2), x, 2 * y),
    lambda x, y: jnp.where((x > y) ^ (x >= 1) ^ (y != 0), 1, 0).astype(x.dtype) * x,
]


def compiled(cells, folder):
    """For each, a function (parameters, state, inputs, products, cotangents) -> flat results."""
    sources = [
        f'namespace n{i} {{ {cell_source(cell)} }}\nextern "C" void run{i}(const double* in, '
        f"double* out, int rows) {{ Run<n{i}::TranslatedCell>(in, out, rows); }}"
        for i, cell in enumerate(cells)
    ]
    (folder / "cells.cc").write_text(PRELUDE + "\n".join(sources))
    subprocess.run(
        ["c++", "-shared", "-fPIC", "cells.cc", "-o", "cells.so"], cwd=folder, check=True
    )
    library = ctypes.CDLL(str(folder / "cells.so"))

    def run(i, *arguments):
        rows = np.stack(np.broadcast_arrays(*jax.tree.leaves(arguments)), -1)
        out = np.empty_like(rows)
        getattr(library, f"run{i}")(rows.ctypes, out.ctypes, BATCH * HIDDEN)
        return np.moveaxis(out, -1, 0)

    return [functools.partial(run, i) for i in range(len(cells))]


def check(functions, states, gates, draw, folder):
    traced = [trace_cell("test", function, LIKE, states, gates) for function in functions]
    for (cell, parameters), run in zip(
        traced, compiled([c for c, _ in traced], folder), strict=True
    ):
        arguments = parameters, *(tuple(draw() for _ in range(n)) for n in (states, gates, gates))
        cotangents = tuple(
            np.cos(np.arange(LIKE.size) + i).reshape(LIKE.shape) for i in range(states)
        )
        new, pull_back = jax.vjp(cell, *arguments)
        expected = jax.tree.leaves([pull_back(cotangents), new])
        for actual, wanted in zip(run(*arguments, cotangents), expected, strict=True):
            summed = summed_to(actual, wanted.shape)
            np.testing.assert_allclose(summed, wanted, 1e-11, 1e-13)


def test_each_function_with_ties_and_saturation(tmp_path, rng):
    def draw():
        special = rng.choice([0, 1, -1, 2, 0.5, -2.5, 3, -3, 6, 40, -40, np.nan], LIKE.shape)
        return np.where(rng.random(LIKE.shape) < 0.7, special, rng.standard_normal(LIKE.shape))

    cells = [lambda state, inputs, _, f=f: (f(inputs[0]),) for f in UNARY]
    cells += [lambda state, inputs, products, f=f: (f(inputs[0], products[0]),) for f in BINARY]
    check(cells, 1, 1, draw, tmp_path)


def random_cell(rng):
    """Each result is squashed, so that errors do not grow. It closes over a vector and a scalar."""
    vector, scalar = jnp.asarray(rng.uniform(0.2, 1, HIDDEN)), jnp.asarray([rng.uniform(0.2, 1)])
    steps = [
        (rng.integers(len(UNARY)), rng.integers(len(BINARY)), rng.integers(1, 9, 2))
        for _ in range(8)
    ]

    def cell(state, inputs, products):
        gain = jnp.broadcast_to(jnp.tanh(vector * scalar), LIKE.shape)
        values = [*state, *inputs, *products, gain, gain + scalar[None]]
        for unary, binary, (i, j) in steps:
            value = UNARY[unary](BINARY[binary](values[-i], values[-j]) * 0.3 + 0.1)
            values.append(0.2 + 0.5 * nn.sigmoid(jnp.where(jnp.isfinite(value), value, 0)))
        return values[-1] * values[-3], values[-2] + values[-4]

    return cell


def test_random_cells(tmp_path, rng):
    cells = [random_cell(rng) for _ in range(6)]
    check(cells, 2, 2, lambda: rng.uniform(0.2, 0.7, LIKE.shape), tmp_path)


def test_the_gradients_of_closed_over_values(tmp_path, rng):
    peephole, gain = jnp.asarray(rng.standard_normal(HIDDEN)), jnp.asarray([0.7])

    def cell(state, inputs, products):
        gate = nn.sigmoid(inputs[0] + products[0] + (peephole * nn.softplus(gain))[None] * state[0])
        return (gate * gain[None] + jnp.exp(peephole)[None],)

    check([cell], 1, 1, lambda: rng.standard_normal(LIKE.shape), tmp_path)


@jax.custom_jvp
def mixes_tangents(x):
    return x


mixes_tangents.defjvps(lambda tangent, *_: tangent - tangent.sum())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.standardize, "operation reduce_sum"),
        (nn.softmax, "operation reduce_max"),
        (jnp.transpose, "operation transpose"),
        (lambda x: x[::-1], "operation rev"),
        (lambda x: x * jnp.arange(4.0)[None], "operation iota"),
        (lambda x: x * jnp.asarray(np.arange(4.0))[:, None], "operation broadcast_in_dim"),
        (lambda x: x * np.eye(4), r"closed-over float64 array of shape \(4, 4\)"),
        (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "array of bfloat16"),
        (lambda x: (x.astype(np.int32) // 6).astype(x.dtype), "operation div on integers"),
        (mixes_tangents, "derivative rule that sums"),
    ],
)
def test_what_is_in_the_way_is_named(function, reason):
    square = jax.ShapeDtypeStruct((4, 4), np.float64)
    cell, _ = trace_cell("test", lambda state, *_: (function(state[0]),), square, 1, 1)
    with pytest.raises(UntranslatableError, match=reason):
        cell_source(cell)


def test_no_name_of_the_users_reaches_the_source():
    def step(x):
        return jax.ad_checkpoint.checkpoint_name(jnp.tanh(x), "marker")

    step.__name__ = step.__qualname__ = "marker(); }"
    cell, _ = trace_cell("test", lambda state, *_: (jax.jit(step)(state[0]),), LIKE, 1, 1)
    assert "F::Tanh" in (source := cell_source(cell))
    assert "marker" not in source
