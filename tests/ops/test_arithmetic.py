"""Broadcast arithmetic under every transform."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jaxops
from tests import oracles
from tests.cases import normal
from tests.ops.broadcasts import FLOATS, NAMES, draw, oracle, value_and_gradients
from tests.tolerance import assert_all_close, assert_close, assert_equal, wide
from tests.transforms.helpers import round_trip

pytestmark = pytest.mark.usefixtures("standard_promotion")


def check(actual, expected):
    assert_all_close(jax.tree.leaves(actual), jax.tree.leaves(expected), terms=256)


@pytest.mark.parametrize("name", NAMES)
@given(
    shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=3),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
)
def test_any_shapes_and_dtypes(ops, name, shapes, dtypes):
    rng = np.random.default_rng(0)
    x, y = map(functools.partial(draw, rng), shapes.input_shapes, dtypes)
    with jax.enable_x64(True):
        cotangent = draw(rng, shapes.result_shape, jnp.promote_types(*dtypes))
        out, gradients = value_and_gradients(getattr(ops, name), x, y, cotangent)
    assert [a.dtype for a in (out, *gradients)] == [a.dtype for a in (cotangent, x, y)]
    check((out, gradients), oracle(name, x, y, cotangent))


@pytest.mark.parametrize(
    ("small", "axis", "aligned"),
    [
        ((3,), 1, (3, 1)),
        ((2, 1), 0, (2, 1, 1)),
        ((4,), -1, (4,)),
        ((), 3, ()),
        ((2, 1, 4), 0, (2, 1, 4)),
    ],
)
def test_axis_aligns_whichever_operand_has_the_lower_rank(ops, small, axis, aligned, rng):
    big, small, cotangent = draw(rng, (2, 3, 4)), draw(rng, small), draw(rng, (2, 3, 4))
    op = functools.partial(ops.divide, axis=axis)
    for order in (1, -1):
        out, gradients = value_and_gradients(op, *(big, small)[::order], cotangent)
        expected, (dx, dy) = oracle("divide", *(big, small.reshape(aligned))[::order], cotangent)
        assert gradients[::order][1].shape == small.shape
        check((out, [g.ravel() for g in gradients]), (expected, [dx.ravel(), dy.ravel()]))


@pytest.mark.parametrize(
    ("name", "x", "y", "cotangent", "dtype", "dy"),
    [
        ("divide", [1e-30], [1e-30], 1, np.float32, -1e30),
        ("divide", [1e30], [1e30], 1, np.float32, -1e-30),
        ("divide", [300], [300], 1, np.float16, -1 / 300),
        ("divide", [1], [1e-30], 0, np.float32, 0),
        ("multiply", [300, -300], [1], 300, np.float16, 0),
        ("add", [0] * 10_000, [1], 1, jnp.bfloat16, 9984),
    ],
)
def test_gradients_that_go_wrong_elsewhere(ops, name, x, y, cotangent, dtype, dy):
    x, y = np.array(x, dtype), np.array(y, dtype)
    actual = value_and_gradients(getattr(ops, name), x, y, np.full_like(x, cotangent))[1][1]
    np.testing.assert_allclose(wide(actual), [dy], rtol=min(float(jnp.finfo(dtype).eps), 5e-4))


def test_an_empty_result_gives_zero_gradients(ops):
    x, y = np.zeros((0, 3), np.float32), np.ones((1, 3), jnp.bfloat16)
    out, (_, dy) = value_and_gradients(ops.add, x, y, x)
    assert (out.shape, out.dtype, dy.dtype) == ((0, 3), np.float32, jnp.bfloat16)
    assert_equal(dy, np.zeros((1, 3)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_beside_integers_and_of_python_scalars(ops, dtype, x64):
    x, counts = jnp.full(5000, 3, dtype), np.full(5000, 2, np.int32)
    assert_equal(jax.grad(lambda x: ops.divide(x, counts).sum())(x), [0.5] * 5000)
    for scalar in (2.0, jnp.full(5000, 2.0)):
        gradient = jax.grad(lambda s: ops.multiply(x, s).sum())(scalar)
        assert (gradient.dtype, gradient.sum()) == (np.float64, 15000)


def test_division_of_special_values(ops):
    values = np.array([0, -3, 1e-30, 1e30, np.inf, np.nan], np.float32)
    g, x, y = (a.ravel() for a in np.meshgrid(values, values, values))
    with np.errstate(all="ignore"):
        expected = g / y, -(g / y) * (x / y)
    gradients = value_and_gradients(ops.divide, x, y, g)[1]
    np.testing.assert_allclose(gradients, expected, rtol=4 * np.finfo(np.float32).eps)


def test_integers_scalars_and_complex_numbers():
    assert jaxops.subtract([[5], [7]], [1, 2]).tolist() == [[4, 3], [6, 5]]
    assert jaxops.divide([1, 3], 2).tolist() == [0.5, 1.5]
    assert jaxops.multiply(jnp.ones(2, jnp.bfloat16), 2.5).dtype == jnp.bfloat16
    assert jaxops.add(jnp.ones(2, np.int8), 2).dtype == np.int8
    assert jax.typeof(jaxops.add(1.0, 2)).weak_type
    assert jax.grad(lambda x: jaxops.multiply(x, np.arange(4)).sum())(1.0) == 6
    assert jax.grad(lambda x: jaxops.multiply(x, [1j, 2 + 3j]).imag.sum())(1.0) == 4


@pytest.mark.parametrize(
    ("name", "wrt", "saved"),
    [
        ("add", 0, []),
        ("subtract", 1, []),
        ("multiply", 0, [5]),
        ("multiply", 1, [35]),
        ("divide", 0, [5]),
        ("divide", 1, [5, 35]),
    ],
)
def test_a_gradient_keeps_only_the_operands_it_needs(name, wrt, saved):
    operands, op = (jnp.ones((7, 5)), jnp.ones(5)), getattr(jaxops, name)
    _, vjp = jax.vjp(lambda one: op(*operands[:wrt], one, *operands[wrt + 1 :]), operands[wrt])
    assert sorted(leaf.size for leaf in jax.tree.leaves(vjp)) == saved


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_of_every_order(ops, name, rng):
    op, point = getattr(ops, name), [draw(rng, (2, 1)), draw(rng, 3)]
    weights, (u, v) = normal(rng, (2, 3)), ([normal(rng, a.shape) / 4 for a in point] for _ in "uv")

    def loss(*point):
        return jnp.vdot(jnp.sin(jax.checkpoint(op)(*point)), weights)

    def forward(function, direction):
        return lambda *point: jax.jvp(function, list(point), direction)[1]

    def reverse(function, direction):
        return lambda *point: sum(map(jnp.vdot, jax.grad(function, (0, 1))(*point), direction))

    def along(function, direction):
        return lambda *point: oracles.derivative(function, point, direction, step=2.0**-10)

    @jax.jit
    def derivatives(*point):
        orders = itertools.product([forward, reverse], repeat=2)
        (twice,) = jax.linear_transpose(jax.vjp(op, *point)[1], weights)(tuple(u))
        return twice, forward(op, u)(*point), [b(a(loss, u), v)(*point) for a, b in orders]

    value = getattr(np, name)
    second = along(along(lambda *point: np.vdot(np.sin(value(*point)), weights), u), v)(*point)
    check(derivatives(*point), [[along(value, u)(*point)] * 2, [second] * 4])


def test_linear_transpose(ops, rng):
    x, y, cotangent = draw(rng, (2, 1)), draw(rng, 3), draw(rng, (2, 3))
    assert_close(
        jax.linear_transpose(lambda x: ops.divide(x, y), x)(cotangent)[0],
        oracle("divide", x, y, cotangent)[1][0],
    )
    check(
        jax.linear_transpose(ops.subtract, x, y)(cotangent),
        oracle("subtract", x, y, cotangent)[1],
    )


@pytest.mark.parametrize("name", ["subtract", "divide"])
@pytest.mark.parametrize("axes", [(-1, None), (None, -1), (-1, -1)], ids=str)
def test_gradient_of_vmap_and_vmap_of_gradient(ops, name, axes, rng):
    op, cotangents = getattr(ops, name), draw(rng, (4, 2, 3))
    x, y = (
        draw(rng, shape + (4,) * bool(axis))
        for shape, axis in zip([(2, 1), (3,)], axes, strict=True)
    )
    examples = [
        [a[..., i] if axis else a for a, axis in zip((x, y), axes, strict=True)] for i in range(4)
    ]

    def stacked(cotangents):
        results = [oracle(name, *pair, g) for pair, g in zip(examples, cotangents, strict=True)]
        return jax.tree.map(lambda *parts: np.stack(parts), *results)

    out, gradients = stacked(cotangents)
    summed = [
        np.moveaxis(g, 0, -1) if axis else g.sum(0) for g, axis in zip(gradients, axes, strict=True)
    ]
    check(value_and_gradients(jax.vmap(op, axes), x, y, cotangents), (out, summed))
    each = jax.vmap(functools.partial(value_and_gradients, op), (*axes, None))
    check(each(x, y, cotangents[0]), stacked([cotangents[0]] * 4))


def test_export_with_symbolic_sizes(ops, rng):
    arguments = draw(rng, (2, 3)), draw(rng, 3), draw(rng, (2, 3))
    specs = jax.export.symbolic_args_specs(arguments, ("b, n", "n", "b, n"))
    call = round_trip(functools.partial(value_and_gradients, ops.divide), *specs)
    check(call(*arguments), oracle("divide", *arguments))


@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [
        ((2,), None, r"add: x of shape \(2, 3\) and y of shape \(2,\) must broadcast"),
        ((3,), 0, r"\(2, 3\) .* \(3,\) must broadcast from axis 0"),
        (
            (3,),
            2,
            r"axis must be None or in \[-1, 1\] for x of shape \(2, 3\) and y of shape \(3,\)",
        ),
        ((3,), -2, "got -2"),
        ((3,), 0.0, "axis must be an integer"),
    ],
)
def test_errors_name_both_shapes(shape, axis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.add(np.ones((2, 3)), np.ones(shape), axis=axis)
