"""Translated cells, compiled for the CPU, against JAX in float64."""

import ctypes
import functools
import re
import subprocess

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

from jaxops._src.ops.recurrent.cell_tracing import trace_cell
from jaxops._src.ops.recurrent.parsed_cell import parse_cell
from jaxops._src.primitives.cells import derivative
from tests.cells import cells
from tests.cells.problems import Problem
from tests.cells.sources import parsed, sources_of
from tools import write_cells

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64")]

BATCH, HIDDEN = 24, 8
LIKE = jax.ShapeDtypeStruct((BATCH, HIDDEN), np.float64)
PRELUDE = """#include <math.h>
#include <stdint.h>
#define JAXOPS_HOST_DEVICE
struct F {
  template <typename To, typename From>
  static To BitsAs(From x) { return __builtin_bit_cast(To, x); }
  static double Constant(double x) { return x; }
  static double Max(double a, double b) { return b > a || b != b ? b : a; }
  static double Min(double a, double b) { return b < a || b != b ? b : a; }
  static double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
  static double Exp(double x) { return exp(x); }
  static double Log1p(double x) { return log1p(x); }
  static double RoundToFloat32(double x) { return float(x); }
  static double Tanh(double x) { return tanh(x); }
};
template <typename...> struct Streams;
template <typename, int> struct ByUnit;
// A row has an element's parameters, state, inputs, products and cotangents. It gets the gradients
// of the first four, and the next state.
template <typename A, typename B> void Run(const double* in, double* out, int rows) {
  constexpr int s = A::kParameters, i = s + A::kStates, p = i + A::kGates, n = p + A::kGates;
  for (; rows--; in += n + A::kStates, out += n + A::kStates) {
    double kept[A::kKept + B::kKept + 1], saved[A::kSlopes + A::kLinks + 1], message;
    A::Prepare(F{}, in, in + i, kept);
    A::Step(F{}, in, kept, in + s, in + p, out + n, &message, saved);
    double later[B::kCarried] = {}, earlier[B::kCarried], received = 0;
    for (int k = 0; k < A::kStates; ++k) later[k] = in[n + k];
    B::Prepare(F{}, in, saved, kept);
    B::Step(F{}, in, kept, later, &received, earlier, out + p, out + i);
    for (int k = 0; k < A::kStates; ++k) out[s + k] = earlier[k];
    for (int k = 0; k < s; ++k) out[k] = earlier[A::kStates + k];
  }
}
"""


def compiled(translations, folder):
    """For each, a function (parameters, state, inputs, products, cotangents) -> flat results."""
    passes = [sources_of(translation.cell, has_dy=False) for translation in translations]
    sources = [
        f"namespace a{i} {{ {forward} }}\n"
        f"namespace b{i} {{ {backward} }}\n"
        f'extern "C" void run{i}(const double* in, double* out, int rows) '
        f"{{ Run<a{i}::UserCell, b{i}::UserCell>(in, out, rows); }}"
        for i, (forward, backward) in enumerate(passes)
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
        return [*np.moveaxis(out, -1, 0)]

    return [functools.partial(run, i) for i in range(len(translations))]


def check(functions, states, gates, draw, folder):
    traced = [trace_cell("test", function, LIKE, states, gates) for function in functions]
    translations = [parse_cell(cell, LIKE.dtype) for cell, _ in traced]
    cotangents = tuple(np.cos(np.arange(LIKE.size) + i).reshape(LIKE.shape) for i in range(states))
    for (cell, closure), translation, run in zip(
        traced, translations, compiled(translations, folder), strict=True
    ):

        def spread(closure, translation=translation):
            return [
                jnp.broadcast_to(array, LIKE.shape) for array in translation.arrays_from(closure)[0]
            ]

        def expected(*arguments, cell=cell):
            new, pull_back = jax.vjp(cell, *arguments)
            return pull_back(cotangents), new

        arguments = [tuple(draw() for _ in range(n)) for n in (states, gates, gates)]
        parameters, to_closure = jax.vjp(spread, closure)
        results = run(parameters, *arguments, cotangents)
        actual = *to_closure(results[: len(parameters)])[0], *results[len(parameters) :]
        wanted = jax.tree.leaves(jax.jit(expected)(closure, *arguments))
        for one, other in zip(actual, wanted, strict=True):
            np.testing.assert_allclose(one, other, 1e-11, 1e-13)


def test_each_function_with_ties_and_saturation(tmp_path, rng):
    firsts = range(0, len(cells.UNARY) + len(cells.BINARY), 4)
    functions = [functools.partial(cells.of_functions(first), None) for first in firsts]
    check(functions, 4, 8, lambda: cells.special_values(rng, LIKE.shape), tmp_path)


@pytest.mark.parametrize("names", [[f"random {seed}" for seed in range(6)], ["peepholes"]], ids=str)
def test_cells_with_closures(names, tmp_path, rng):
    closure = Problem(names[0], 1, BATCH, HIDDEN, "float64").draw(rng)[0][0]
    functions = [
        functools.partial(cells.CELLS[name][0], [*map(jnp.array, closure)]) for name in names
    ]
    _, gates, states, _ = cells.CELLS[names[0]]
    check(functions, states, gates, lambda: rng.standard_normal(LIKE.shape), tmp_path)


@pytest.mark.parametrize(
    ("name", "most"), [("lstm", 5), ("slstm", 8), ("linear", 0), ("1 gates", 4)]
)
def test_few_values_are_saved(name, most):
    function, gates, states, _ = cells.CELLS[name]
    cell = parsed(functools.partial(function, None), LIKE, states, gates).cell
    forward = derivative.forward(cell, derivative.all_moving(cell))
    assert len(forward.slopes + forward.links) <= most


def test_the_built_in_cells_are_translated_as_they_stand():
    assert write_cells.HEADER.read_text() == write_cells.header()


@jax.custom_jvp
def mixes_tangents(x):
    return x


mixes_tangents.defjvps(lambda tangent, *_: tangent - tangent.sum())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(0, keepdims=True), "operation reduce_sum"),
        (lambda x: x - x.sum(), "operation reduce_sum"),
        (lambda x: x - x.sum(1)[None], "operation sub, which mixes units"),
        (lambda x: x * x[:, :1], "operation slice"),
        (lambda x: x * x[:1], "operation slice"),
        (lambda x: jnp.roll(x, 1, 1), "operation slice"),
        (lambda x: x.reshape(2, 8).reshape(4, 4), "operation reshape"),
        (nn.softmax, "operation reduce_max"),
        (jnp.transpose, "sequences and units swapped"),
        (lambda x: x @ x, "weights that change from step to step"),
        (lambda x: x[::-1], "operation rev"),
        (lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype), "array of float8_e5m2"),
        (lambda x: (x.astype(np.int32) // 6).astype(x.dtype), "operation div on integers"),
        (lambda x: jax.debug.print("{}", x) or x, "operation debug_"),
        (lambda x: jax.lax.exp(x, accuracy=jax.lax.Tolerance(ulps=1)), "parameter accuracy"),
        (mixes_tangents, "operation reduce_sum"),
        (
            lambda x: x * cells.clip_gradient(x.sum(1, keepdims=True)),
            r"custom_vjp on shape \(4, 1\)",
        ),
    ],
)
def test_what_is_in_the_way_is_named(function, reason):
    square = jax.ShapeDtypeStruct((4, 4), np.float64)
    assert re.search(reason, parsed(lambda state, *_: (function(state[0]),), square, 1, 1))


def test_no_name_of_the_users_reaches_the_source():
    def step(x):
        return jax.ad_checkpoint.checkpoint_name(jnp.tanh(x), "marker")

    step.__name__ = step.__qualname__ = "marker(); }"
    cell = parsed(lambda state, *_: (jax.jit(step)(state[0]),), LIKE, 1, 1).cell
    assert "f.Tanh" in (source := "".join(sources_of(cell)))
    assert "marker" not in source
