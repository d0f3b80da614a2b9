"""Derivatives of every order and mode are those of `lax.scan`, custom rules included."""

import jax
import jax.numpy as jnp
import pytest
from jax import nn

import jaxops
from tests.programs import custom_rules, loop_checks
from tests.programs.derivatives import along_direction, direction, forward_mode, reverse_mode
from tests.programs.loop_checks import assert_same_function, for_cuda
from tests.programs.small_loops import draw, recurrence_of

pytestmark = pytest.mark.every_jax


def rnn(activation):
    return recurrence_of(lambda w, h, x: activation(h @ w + x))


def rnn_as_scan_cell(activation):
    def cell(state, inputs, products):
        return (activation(products[0] + inputs[0]),)

    def loop(w, h, x):
        states, (last,) = jaxops.scan_cell(cell, x, w, (h,), time_major=True)
        return last, states

    return loop


def loss_of(loop):
    """It is not linear, so that the cotangents have derivatives too."""
    return lambda *arguments: along_direction(jax.tree.map(jnp.sin, loop(*arguments)))


SECOND_ORDER = {
    "reverse over reverse": lambda loop: reverse_mode(jax.grad(loss_of(loop))),
    "hessian": lambda loop: jax.hessian(loss_of(loop)),
}
RULES = {
    "true vjp": custom_rules.tanh_with_true_vjp,
    "halved vjp": custom_rules.tanh_with_halved_vjp,
    "clipped vjp": custom_rules.tanh_with_clipped_vjp,
    "jvp": custom_rules.tanh_with_wide_jvp,
}


@pytest.mark.parametrize("order", SECOND_ORDER)
@pytest.mark.parametrize("rule", RULES)
def test_second_derivatives_through_a_custom_rule(rule, order, rng):
    loop = rnn(RULES[rule])
    arguments = draw(rng)
    assert_same_function(loop, *arguments, under=SECOND_ORDER[order])
    loop_checks.assert_taken(for_cuda(loop), *arguments)


@pytest.mark.parametrize("order", SECOND_ORDER)
@pytest.mark.parametrize("rule", ["true vjp", "halved vjp"])
def test_second_derivatives_of_scan_cell_through_a_custom_vjp(rule, order, rng):
    ours = SECOND_ORDER[order](rnn_as_scan_cell(RULES[rule]))
    plain = SECOND_ORDER[order](rnn(RULES[rule]))
    loop_checks.assert_no_less_exact(ours, plain, plain, draw(rng))


def test_a_third_derivative(rng):
    def third(loop):
        return forward_mode(forward_mode(jax.grad(loss_of(loop))))

    assert_same_function(rnn(jnp.tanh), *draw(rng), under=third)


def test_a_custom_jvp_that_is_not_linear(rng):
    assert_same_function(rnn(custom_rules.tanh_with_clipped_jvp), *draw(rng), under=forward_mode)


def test_forward_mode_through_a_custom_vjp_is_refused_as_jax_refuses_it(rng):
    loop = for_cuda(rnn(custom_rules.tanh_with_halved_vjp))
    with pytest.raises(TypeError, match=r"forward-mode autodiff \(jvp\) to a custom_vjp"):
        jax.jit(forward_mode(loop))(*draw(rng))


@pytest.mark.parametrize("spike", [custom_rules.spike_with_jvp, custom_rules.spike_with_vjp])
def test_spikes_have_their_surrogate_gradient(spike, rng):
    def update(w, voltage, x):
        spikes = spike(voltage - 1)
        return 0.9 * voltage + spikes @ w + x - spikes

    arguments = draw(rng)
    assert_same_function(recurrence_of(update), *arguments)
    loop_checks.assert_taken(for_cuda(recurrence_of(update)), *arguments)


@pytest.mark.parametrize(
    "update",
    [lambda w, h, x: h @ w + x, lambda w, h, x: h / 2 + (h - x) @ w / 4],
    ids=["plain", "leaky"],
)
def test_a_linear_loop_can_be_transposed(update, rng):
    def transposed(loop):
        def transpose(w, h, x):
            cotangents = direction(h), direction(x)
            return jax.linear_transpose(lambda h, x: loop(w, h, x), h, x)(cotangents)

        return transpose

    arguments = draw(rng)
    assert_same_function(recurrence_of(update), *arguments, under=transposed)
    loop_checks.assert_taken(for_cuda(recurrence_of(update)), *arguments)


# JAX's versions and upgrade flags trace each of these in more than one way.
LIBRARY_FUNCTIONS = {
    "log2": lambda z: jnp.log2(1 + z**2),
    "exp2": lambda z: jnp.exp2(-(z**2)),
    "relu": nn.relu,
    "softplus": nn.softplus,
    "checkpoint": jax.checkpoint(jnp.tanh),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("name", LIBRARY_FUNCTIONS)
def test_functions_of_jax_reach_both_kernels(name, rng):
    loop = rnn(LIBRARY_FUNCTIONS[name])
    arguments = draw(rng)
    assert_same_function(loop, *arguments)
    loop_checks.assert_taken(for_cuda(loop), *arguments)
    loop_checks.assert_gradient_is_a_kernel(reverse_mode(for_cuda(loop)), *arguments)


@pytest.mark.all_cases
@pytest.mark.parametrize("name", LIBRARY_FUNCTIONS)
def test_functions_of_jax_reach_the_kernels_of_scan_cell(name, cuda_module, rng):
    gradient = reverse_mode(rnn_as_scan_cell(LIBRARY_FUNCTIONS[name]))
    loop_checks.assert_gradient_is_a_kernel(gradient, *draw(rng))
