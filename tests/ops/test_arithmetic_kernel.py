"""The broadcast kernel: shapes that reach each of its layouts, and what the program holds."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests.cases import Ops
from tests.ops.broadcasts import FLOATS, NAMES, check_kernel, draw, oracle, value_and_gradients
from tests.tolerance import assert_all_close, assert_equal
from tests.transforms.helpers import lowered

pytestmark = pytest.mark.usefixtures("standard_promotion")
NATIVE = Ops("native")
TARGET = "@jaxops_broadcast_gradients"


PATTERNS = {
    "none": ((3, 1400), (3, 1400)),
    "row": ((700, 1032), (1032,)),
    "odd row": ((301, 1031), (1031,)),
    "column": ((70, 4104), (70, 1)),
    "short columns": ((5000, 24), (5000, 1)),
    "middle axis": ((9, 70, 136), (9, 1, 136)),
    "channels of 7 x 7": ((37, 24, 7, 7), (24, 1, 1)),
    "scalar": ((), (300_000,)),
    "outer product": ((3, 300, 1), (3, 1, 1048)),
    "small outer products": ((900, 4, 1), (900, 1, 8)),
    "pairs of wide rows": ((40, 1, 136), (1, 50, 136)),
    "pairs of points": ((200, 1, 3), (1, 304, 3)),
    "alternating": ((5, 1, 6, 1, 7, 1), (1, 4, 1, 9, 1, 8)),
    "rows of 3": ((40_000, 3), (3,)),
    "across rows of 3": ((40_000, 3), (40_000, 1)),
}


@pytest.mark.sanitize
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("subtract", (jnp.float32, jnp.float16)),
        ("multiply", (jnp.bfloat16, jnp.bfloat16)),
        ("divide", (jnp.bfloat16, jnp.float32)),
    ],
)
def test_native_patterns(pattern, name, dtypes):
    check_kernel(name, PATTERNS[pattern], dtypes)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=15)
@given(
    axes=st.lists(
        st.tuples(st.sampled_from([2, 3, 8, 19, 64, 111, 1032]), st.sampled_from(["x", "y", "xy"])),
        max_size=6,
    ).filter(lambda axes: math.prod(size for size, _ in axes) < 500_000),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
)
def test_native_drawn_patterns(name, axes, dtypes):
    shapes = [tuple(size if own in kept else 1 for size, kept in axes) for own in "xy"]
    check_kernel(name, shapes, dtypes)


@pytest.mark.sanitize
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "shapes",
    [
        ((2**23 // 3 - 1, 3), (3,)),  # just too few terms for vectors and a tail
        ((2**23 // 3 + 1, 3), (3,)),
        ((2**23 // 3 + 1, 3), (2**23 // 3 + 1, 1)),
        ((), (2**23 + 5,)),
        ((2, 1) * 12, (1, 2) * 12),  # no tile serves both gradients
    ],
    ids=str,
)
def test_native_calls_that_take_two_launches(shapes):
    check_kernel("multiply", shapes, (jnp.float32, jnp.float32))


@pytest.mark.sanitize
@pytest.mark.usefixtures("kernels")
def test_native_slices_and_sizes_that_turn_out_empty(rng):
    x, y, cotangent = draw(rng, 4097), draw(rng, 4097), draw(rng, 4097)

    def unaligned(*arrays):
        return value_and_gradients(NATIVE.divide, *(array[1:] for array in arrays))[1]

    expected = oracle("divide", x[1:], y[1:], cotangent[1:])[1]
    assert_all_close(jax.jit(unaligned)(x, y, cotangent), expected)

    def without_first_row(x, y):
        return jax.grad(lambda y: NATIVE.multiply(x[1:], y).sum())(y)

    specs = jax.export.symbolic_args_specs([x[None], y], ["b, _", "_"])
    export = jax.export.export(jax.jit(without_first_row), disabled_checks=jaxops.export_checks())
    assert_equal(export(*specs).call(x[None], y), np.zeros(4097))


@pytest.mark.large
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "shape", [(2**31 - 3,), (2**31 + 5,), (2**19 + 1, 4096), (2**19 + 1, 4097)]
)
def test_every_element_of_a_huge_array(shape):
    """The terms are small integers, so every sum is exact."""

    def pattern(period):
        return (jax.lax.broadcasted_iota(np.uint32, shape, 0) % period).astype(jnp.bfloat16)

    cotangent = jax.jit(lambda: pattern(3) - 1)()
    x, y = jnp.ones(shape, jnp.bfloat16), jnp.full(shape[1:], 2, jnp.bfloat16)
    x = jax.jit(lambda x: jax.lax.pad(x[:-1], jnp.bfloat16(5), [(0, 1, 0), (0, 0, 0)][: x.ndim]))(x)
    dx, dy = jax.jit(lambda x, y, g: jax.vjp(NATIVE.multiply, x, y)[1](g))(x, y, cotangent)
    assert jax.jit(lambda dx, g: (dx == 2 * g).all())(dx, cotangent)
    terms = [row % 3 - 1 for row in range(shape[0] - shape[0] % 3 - 3, shape[0])]
    assert_equal(dy, np.full(shape[1:], sum(terms[:-1]) + 5 * terms[-1]))


def calls(function, *shapes):
    """For each custom call: the types of its operands and of its gradients, if it has them."""
    text = lowered(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    types = [line.rpartition(" : ")[2] for line in text.splitlines() if TARGET in line]
    return [[re.findall(r"tensor<(\w+)xf32>", part) for part in own.split("->")] for own in types]


@pytest.mark.usefixtures("cuda_module")
def test_only_the_gradients_in_use_are_computed():
    def one(op, which):
        return lambda x, y, g: jax.vjp(op, x, y)[1](g)[which]

    shapes, full, row = [(7, 5), (5,), (7, 5)], "7x5", "1x5"
    assert calls(one(NATIVE.multiply, 0), *shapes) == [[[full, row], [full]]]
    assert calls(one(NATIVE.multiply, 1), *shapes) == [[[full, full], [row]]]
    assert calls(one(NATIVE.subtract, slice(2)), *shapes) == [[[full], [row]]]
    assert calls(one(NATIVE.add, 0), *shapes) == []


@pytest.mark.usefixtures("cuda_module")
def test_too_many_alternating_axes_are_refused():
    gradient = jax.grad(lambda x, y: NATIVE.multiply(x, y).sum())
    with pytest.raises(ValueError, match=r"multiply: .* alternates over 34 axes"):
        calls(gradient, (2, 1) * 17, (1, 2) * 17)


@pytest.mark.usefixtures("cuda_module")
@pytest.mark.parametrize(
    ("x", "y", "is_native"),
    [
        ((2**22, 3), (3,), True),
        ((2**21, 3), (3,), False),
        ((2**22, 4), (4,), False),
        ((2**18, 63), (63,), True),
        ((2**18, 65), (65,), False),
        ((2**12, 1024, 3), (2**12, 1, 3), True),
        ((2**12, 1023, 3), (2**12, 1, 3), False),
        ((2**22, 3), (2**22, 1), False),
        ((2**12, 1, 3), (2**12, 3), False),
    ],
)
def test_the_default_takes_the_kernel_for_sums_down_many_short_rows(x, y, is_native):
    gradient = jax.grad(lambda x, y: jnp.sin(jaxops.multiply(x, y)).sum(), (0, 1))
    assert len(calls(gradient, x, y)) == is_native
