import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.cases import normal, pull_back
from tests.tolerance import assert_all_close, assert_close

pytestmark = pytest.mark.takes_turns


def test_checkpoint_inside_cond_inside_scan(case, implementation, rng):
    op, (floats, integers) = case.op(implementation), case.draw(rng)
    expected = case.oracle(*floats, *integers)
    cotangent = normal(rng, expected.shape)

    def twice(*arguments):
        def step(total, is_taken):
            zeros = jnp.zeros_like(total)
            return total + lax.cond(
                is_taken, jax.checkpoint(op), lambda *_: zeros, *arguments
            ), None

        return lax.scan(step, jnp.zeros(expected.shape), jnp.array([True, False, True]))[0]

    out, gradients = jax.jit(pull_back, static_argnums=0)(twice, floats, integers, cotangent)
    assert_close(out, 2 * expected)
    assert_all_close(gradients, case.oracle_gradient(floats, integers, 2 * cotangent))
