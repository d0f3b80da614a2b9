"""Elementwise functions whose derivatives are their authors', and mostly not the true ones."""

import jax
import jax.numpy as jnp


def _tanh_with_vjp(change):
    """A tanh whose cotangent passes through `change`."""

    @jax.custom_vjp
    def tanh(x):
        return jnp.tanh(x)

    def forward(x):
        y = jnp.tanh(x)
        return y, y

    def backward(y, cotangent):
        return (change(cotangent) * (1 - y**2),)

    tanh.defvjp(forward, backward)
    return tanh


tanh_with_true_vjp = _tanh_with_vjp(lambda cotangent: cotangent)
tanh_with_halved_vjp = _tanh_with_vjp(lambda cotangent: cotangent / 2)
# A soft clip, which is not linear: it must see each cotangent whole, and unscaled.
tanh_with_clipped_vjp = _tanh_with_vjp(jnp.tanh)


@jax.custom_jvp
def tanh_with_wide_jvp(x):
    return jnp.tanh(x)


tanh_with_wide_jvp.defjvps(lambda tangent, _, x: tangent / (1 + x**2))


@jax.custom_jvp
def tanh_with_clipped_jvp(x):
    """Its rule is not linear, so it has no reverse mode."""
    return jnp.tanh(x)


tanh_with_clipped_jvp.defjvps(lambda tangent, y, _: jnp.tanh(tangent) * (1 - y**2))


@jax.custom_jvp
def spike_with_jvp(x):
    return (x > 0).astype(x.dtype)


spike_with_jvp.defjvps(lambda tangent, _, x: tangent / (1 + 4 * x**2))


@jax.custom_gradient
def spike_with_vjp(x):
    return (x > 0).astype(x.dtype), lambda cotangent: cotangent / (1 + 4 * x**2)
