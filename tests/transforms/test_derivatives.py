"""Values and derivatives of every order, against finite differences of the oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracles
from tests.cases import normal, normal_like, pull_back
from tests.tolerance import assert_all_close, assert_close, wide


@pytest.mark.takes_turns
def test_eager_call_on_host_arrays(case, implementation, rng):
    floats, integers = case.draw(rng)
    out = case.op(implementation)(*floats, *integers)
    assert isinstance(out, jax.Array)
    assert out.dtype == np.float32
    assert_close(out, case.oracle(*floats, *integers))


@pytest.mark.quick
@pytest.mark.every_jax
@pytest.mark.all_cases
def test_jvp_vjp_and_the_adjoint_identity(case, implementation, rng):
    op, (floats, integers) = case.op(implementation), case.draw(rng)
    expected = case.oracle(*floats, *integers)
    tangents, cotangent = normal_like(rng, floats), normal(rng, expected.shape)

    @jax.jit
    def derivatives(floats, integers):
        _, pushed = jax.jvp(lambda *point: op(*point, *integers), floats, tangents)
        return pushed, *pull_back(op, floats, integers, cotangent)

    pushed, out, gradients = derivatives(floats, integers)
    assert_close(out, expected)
    assert_close(pushed, oracles.derivative(case.oracle_near(floats, integers), floats, tangents))
    assert_all_close(gradients, case.oracle_gradient(floats, integers, cotangent))
    adjoint = sum(np.vdot(wide(g), t) for g, t in zip(gradients, tangents, strict=True))
    assert_close(np.float32(np.vdot(wide(pushed), cotangent)), adjoint, terms=cotangent.size * 16)


@pytest.mark.takes_turns
def test_gradient_of_each_argument_alone(case, implementation, rng):
    op, (floats, integers) = case.op(implementation), case.draw(rng)
    cotangent = normal(rng, case.oracle(*floats, *integers).shape)

    def loss(*arguments):
        return jnp.vdot(op(*arguments), cotangent)

    each = jax.jit(lambda *args: [jax.grad(loss, which)(*args) for which in range(len(floats))])
    assert_all_close(each(*floats, *integers), case.oracle_gradient(floats, integers, cotangent))


@pytest.mark.takes_turns
def test_linear_transpose_once_and_twice(case, implementation, rng):
    if not case.linear:
        pytest.skip("not linear")
    op, ((x, *others), integers) = case.op(implementation), case.draw(rng)
    expected = case.oracle(x, *others, *integers)
    cotangent = normal(rng, expected.shape)

    @jax.jit
    def transposes(x, cotangent, *rest):
        once = jax.linear_transpose(lambda x: op(x, *rest), x)
        return once(cotangent)[0], jax.linear_transpose(once, cotangent)((x,))[0]

    once, twice = transposes(x, cotangent, *others, *integers)
    # The plain oracle: a transpose ignores the conventions for gradients.
    plain = oracles.gradient(lambda x: np.vdot(case.oracle(x, *others, *integers), cotangent), [x])
    assert_close(once, plain[0])
    assert_close(twice, expected)


@pytest.mark.takes_turns
def test_higher_orders(case, implementation, rng):
    op, (floats, integers) = case.op(implementation), case.draw(rng)
    near = case.oracle_near(floats, integers)
    weights = normal(rng, near(*floats).shape)
    u, v = normal_like(rng, floats), normal_like(rng, floats)

    def loss(*point):
        return jnp.vdot(jnp.sin(op(*point, *integers)), weights)

    def forward(function, direction):
        return lambda *point: jax.jvp(function, list(point), direction)[1]

    def reverse(function, direction):
        gradient = jax.grad(function, range(len(floats)))
        return lambda *point: sum(map(jnp.vdot, gradient(*point), direction))

    @jax.jit
    def derivatives(*point):
        second = [
            outer(inner(loss, u), v)
            for inner, outer in [(reverse, forward), (reverse, reverse), (forward, reverse)]
        ]
        return [function(*point) for function in second], reverse(second[1], u)(*point)

    def along(function, direction):
        return lambda *point: oracles.derivative(function, point, direction, step=2.0**-10)

    seconds, third = derivatives(*floats)
    second = along(along(lambda *point: np.vdot(np.sin(near(*point)), weights), u), v)
    # Each order multiplies the number of terms.
    assert_all_close(seconds, [second(*floats)] * 3, terms=weights.size * 16**2)
    assert_close(third, along(second, u)(*floats), terms=weights.size * 16**3)


@pytest.mark.takes_turns
def test_jacobians_agree_with_the_oracle(case, implementation, rng):
    op, ((x, *others), integers) = case.op(implementation), case.draw(rng)
    near = case.oracle_near([x, *others], integers)
    basis = np.eye(x.size).reshape(x.size, *x.shape)
    columns = [oracles.derivative(lambda x: near(x, *others), [x], [unit]) for unit in basis]
    expected = np.stack(columns, axis=-1).reshape(*columns[0].shape, *x.shape)
    both = jax.jit(lambda *args: (jax.jacfwd(op)(*args), jax.jacrev(op)(*args)))
    assert_all_close(both(x, *others, *integers), [expected] * 2)
