"""The base of the tangent and backward rules, on an engine that cubes each array of a tuple."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._src.core.derivatives import Backward, Linearized, Tangent, only_wanted
from jaxops._src.core.primitive import Caller, Primitive
from jaxops._src.primitives.batching import leading_shape

pytestmark = pytest.mark.every_jax

X = np.array([1.0, 2.0], np.float32)
Y = np.array([3.0, -1.0], np.float32)


def leading(operands):
    return leading_shape(operands, jax.tree.leaves(operands)[0].ndim - 1)


def full_shapes(operands, arrays):
    shape = leading(operands)
    return [jax.ShapeDtypeStruct((*shape, array.shape[-1]), array.dtype) for array in arrays]


def times_slopes(operands):
    arrays, factors = operands
    return [
        jnp.broadcast_to(0.0 if factor is None else 3 * array**2 * factor, like.shape).astype(
            like.dtype
        )
        for array, factor, like in zip(arrays, factors, full_shapes(operands, arrays), strict=True)
    ]


class Cube(Primitive):
    name = "test_cube"

    def results(self, arrays):
        return full_shapes(arrays, arrays)

    def compute(self, arrays, *, native):
        pairs = zip(arrays, self.results(arrays), strict=True)
        return [jnp.broadcast_to(array**3, like.shape) for array, like in pairs]

    def batch(self, arrays, size, **params):
        return self(arrays, **params)

    def jvp(self, arrays, tangents, **params):
        return self(arrays, **params), TANGENT(Linearized(arrays, tangents), **params)


class CubeTangent(Tangent):
    name = "test_cube_tangent"
    takes_symbolic_zeros = True
    plain = staticmethod(times_slopes)
    leading_shape = staticmethod(leading)

    def results(self, operands):
        return full_shapes(operands, operands.residuals)


class CubeBackward(Backward):
    name = "test_cube_backward"
    takes_symbolic_zeros = True

    def plain(self, operands, *, wanted):
        return only_wanted(times_slopes(operands), wanted)


CUBE = Cube()
TANGENT = CubeTangent()
BACKWARD = CubeBackward(TANGENT)


def cube(x, y):
    return CUBE((x, y), caller=Caller("cube", "xla"))


def bound(primitive, function, *arguments):
    """The linear operand of the one call of `primitive`, and the call's keywords."""
    equations = jax.make_jaxpr(function)(*arguments).eqns
    (equation,) = (one for one in equations if one.primitive is primitive.primitive)
    return equation.params["tree"].unflatten(equation.invars).linear, equation.params


def test_backward_gives_only_what_is_wanted():
    gradient = jax.grad(lambda x, y: sum(cube(x, y)).sum(), 1)
    _, params = bound(BACKWARD, gradient, X, Y)
    assert params["wanted"] == (None, jax.ShapeDtypeStruct(Y.shape, Y.dtype))
    np.testing.assert_array_equal(gradient(X, Y), 3 * Y**2)


def test_a_zero_cotangent_is_no_operand_of_backward():
    gradients = jax.grad(lambda x, y: cube(x, y)[0].sum(), (0, 1))
    cotangents, _ = bound(BACKWARD, gradients, X, Y)
    assert [one is None for one in cotangents] == [False, True]
    np.testing.assert_array_equal(gradients(X, Y), [3 * X**2, 0 * Y])


def test_a_zero_cotangent_is_no_operand_of_tangent():
    _, pull_back = jax.vjp(cube, X, Y)
    transposed = jax.linear_transpose(lambda cotangents: pull_back(cotangents)[1], [X, Y])
    tangents, _ = bound(TANGENT, transposed, X)
    assert [one is None for one in tangents] == [True, False]
    np.testing.assert_array_equal(transposed(X)[0], [0 * X, 3 * Y**2 * X])


def test_a_shared_operand_gets_the_sum_over_examples():
    def loss(x):
        return sum(jax.vmap(cube, (None, 0))(x, jnp.stack([Y, Y, Y]))).sum()

    np.testing.assert_array_equal(jax.grad(loss)(X), 9 * X**2)


@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(outer, inner):
    hessian = outer(inner(lambda x: cube(x, Y)[0].sum()))(X)
    np.testing.assert_array_equal(hessian, np.diag(6 * X))
