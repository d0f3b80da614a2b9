"""Affine `lax.associative_scan`s under `accelerate` keep their values, derivatives and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.programs.associative_checks import (
    STEPS,
    affine,
    assert_as_in_order,
    assert_taken,
    derivative,
    draw,
    exactly,
    floats,
    in_order,
    masked,
    multiplied,
    plain,
    selected,
    states,
)
from tests.programs.helpers import lowered_for_cuda
from tests.programs.loop_checks import assert_no_more_memory, for_cuda
from tests.sharding.meshes import DATA, WHOLE, make_mesh
from tests.tolerance import assert_close, assert_rounded_once

FORWARD_KERNEL = "@jaxops_scan_forward"
BACKWARD_KERNEL = "@jaxops_scan_backward"


@pytest.mark.parametrize("steps", [5, 6, 8, 13, 33])
def test_any_length(rng, steps):
    assert_as_in_order(plain, draw(rng, steps, 3), draw(rng, steps, 3))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"), [(np.complex64, np.complex64), (np.float32, np.complex64)]
)
def test_complex_numbers(rng, a_dtype, b_dtype):
    arguments = draw(rng, STEPS, 3, dtype=a_dtype), draw(rng, STEPS, 3, dtype=b_dtype)
    assert_as_in_order(plain, *arguments)


def with_initial(scan, a, b):
    products, sums = scan(affine, (a, b), reverse=True)
    return products * b[0] + sums


def two_states(scan, a, b):
    def operator(early, late):
        return *affine(early, late), late[0] * early[2] + late[2]

    return scan(operator, (a, b, b * b))[1:]


def in_a_dictionary(scan, a, b):
    def operator(x, y):
        return {"input": y["input"] + x["input"] * y["pole"], "pole": x["pole"] * y["pole"]}

    return scan(operator, {"pole": a, "input": b}, axis=-1)["input"]


def as_s5(scan, a, b):
    poles = lax.complex(a[0, 0], a[1, 1]) * jnp.ones(b.shape[1:])
    operator = jax.jit(jax.vmap(affine))
    return jax.vmap(lambda u: scan(operator, (poles, u + 0j), reverse=True)[1])(b)


PROGRAMS = {
    "last axis, reversed": lambda scan, a, b: scan(affine, (a, b), reverse=True, axis=2)[1],
    "one array twice": lambda scan, a, b: scan(affine, (a, a))[1],
    "a broadcasts": lambda scan, a, b: scan(affine, (a[:, :1], b))[1],
    "a of lower rank": lambda scan, a, b: scan(jax.vmap(affine), (a[:, 0, 0], b))[1],
    "only a is flipped": lambda scan, a, b: scan(affine, (a[::-1], b))[1],
    "a is flipped across channels": lambda scan, a, b: scan(affine, (a[:, ::-1], b))[1],
    "transposed": lambda scan, a, b: scan(affine, (a.transpose(1, 2, 0), b.T))[1],
    "vmap on other axes": lambda scan, a, b: jax.vmap(lambda *x: plain(scan, *x), (1, 2))(a, b),
    "vmap of a": lambda scan, a, b: jax.vmap(lambda a: plain(scan, a, b[0]), 2)(a),
    "vmap of b": lambda scan, a, b: jax.vmap(lambda b: plain(scan, a[0], b), 1)(b),
    "a sum": lambda scan, a, b: scan(jnp.add, b, axis=1),
    "a checkpoint": lambda scan, a, b: scan(jax.checkpoint(affine), (a, b))[1],
    "an initial state": with_initial,
    "two states": two_states,
    "a dictionary": in_a_dictionary,
    "S5": as_s5,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.every_jax] * (n == "S5")) for n in PROGRAMS]
)
def test_spellings(rng, name):
    """All axes have one size, so that no shape tells them apart."""
    assert_as_in_order(PROGRAMS[name], draw(rng, 5, 5, 5), draw(rng, 5, 5, 5))


@pytest.mark.parametrize(
    ("operator", "flag_dtype", "results"),
    [
        pytest.param(selected, bool, slice(3), marks=pytest.mark.every_jax),
        (multiplied, np.float32, slice(3)),
        (multiplied, np.int32, 1),
        (masked, bool, 1),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_resets(rng, operator, flag_dtype, results, reverse):
    def program(scan, a, b, resets):
        def one(b, resets):
            flags = jnp.concatenate([jnp.zeros(1, flag_dtype), resets.astype(flag_dtype)])
            found = scan(jax.vmap(operator), (a, b, flags), reverse=reverse)[results]
            return jax.tree.map(lambda array: array.astype(b.dtype), found)

        return jax.vmap(one)(b, resets)

    assert_as_in_order(program, draw(rng, 9, 2), draw(rng, 4, 9, 2), draw(rng, 4, 8, dtype=bool))


@pytest.mark.parametrize(
    "under",
    [functools.partial(derivative, is_forward=True), lambda f: derivative(derivative(f))],
    ids=["forward mode", "second derivative"],
)
def test_other_derivatives(rng, under):
    def program(scan, a, b, resets):
        products, sums, _ = scan(selected, (a, b, resets))
        return products * b[0] + sums

    arguments = draw(rng, 6, 3), draw(rng, 6, 3), draw(rng, 6, 1, dtype=bool)
    assert_as_in_order(program, *arguments, under=under)


@pytest.mark.parametrize("reverse", [False, True])
def test_what_the_program_discards_reaches_nothing(rng, reverse):
    a, b, resets = draw(rng, 8, 2), draw(rng, 8, 2), (np.arange(8) == 4)[:, None]
    a[0] = a[4] = b[3] = np.nan
    arguments = [array[::-1] if reverse else array for array in (a, b, resets)]
    function = functools.partial(states, selected, reverse=reverse)
    expected = jax.jit(function)(*arguments)
    assert np.isnan(expected).sum() == 2
    assert_close(jax.jit(for_cuda(function))(*arguments), expected)


@pytest.mark.parametrize("b_dtype", [jnp.bfloat16, np.float32])
def test_half_precision_is_rounded_once(rng, b_dtype):
    a = rng.choice([-1, 1], (70, 3)).astype(jnp.bfloat16)
    b = rng.integers(-200, 200, (70, 3)).astype(b_dtype)
    function = functools.partial(states, affine)
    assert_taken(function, a, b)
    actual = jax.jit(for_cuda(function))(a, b)
    assert actual.dtype == b_dtype
    assert_rounded_once(actual, exactly(functools.partial(plain, in_order), a, b))


def test_a_shared_half_precision_gradient_is_summed_wide():
    def last(a, b):
        return states(affine, jnp.broadcast_to(a, b.shape), b)[-1].sum()

    a, b = jnp.ones(1, jnp.bfloat16), jnp.ones((101, 3), jnp.bfloat16)
    assert_rounded_once(jax.jit(jax.grad(for_cuda(last)))(a, b), [3 * sum(range(101))])


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "repeat",
    [
        lambda pole: jnp.broadcast_to(pole, (64, 8)),
        lambda pole: pole * jnp.ones((64, 8)),
        lambda pole: jnp.repeat(pole[None], 64, axis=0),
    ],
)
def test_the_kernels_get_a_repeated_pole_once(repeat):
    @for_cuda
    def loss(pole, inputs):
        return jax.vmap(lambda b: states(affine, repeat(pole), b, reverse=True))(inputs).real.sum()

    arguments = floats(8, dtype=np.complex64), floats(2, 64, 8, dtype=np.complex64)
    lines = lowered_for_cuda(jax.grad(loss), *arguments).splitlines()
    for kernel in (FORWARD_KERNEL, BACKWARD_KERNEL):
        (call,) = [line for line in lines if kernel in line]
        assert "(tensor<1x1x8xcomplex<f32>>, " in call and "reverse = true" in call


@pytest.mark.every_jax
def test_shard_map_is_taken(rng):
    def program(scan, a, b):
        function = jax.vmap(functools.partial(plain, scan), (None, 0))
        mesh = make_mesh("auto")
        return jax.shard_map(function, mesh=mesh, in_specs=(WHOLE, DATA), out_specs=DATA)(a, b)

    assert_as_in_order(program, draw(rng, STEPS, 3), draw(rng, 4, STEPS, 3))


def mamba(rates, inputs, deltas, into, out):
    def one(inputs, deltas, into, out):
        deltas = jax.nn.softplus(deltas)[..., None]
        h = states(affine, jnp.exp(-deltas * rates), deltas * inputs[..., None] * into[:, None])
        return jnp.einsum("tdn,tn->td", h, out)

    return (jax.vmap(one)(inputs, deltas, into, out) ** 2).sum()


def lru(pole, inputs, into, out):
    driven = inputs @ into
    h = states(affine, jnp.broadcast_to(pole, driven.shape), driven, axis=1)
    return ((h @ out).real ** 2).sum()


LARGE_SHAPES = {
    mamba: [floats(4096, 16), *[floats(64, 32, 4096)] * 2, *[floats(64, 32, 16)] * 2],
    lru: [
        floats(256, dtype=np.complex64),
        floats(8192, 32, 256),
        *[floats(256, 256, dtype=np.complex64)] * 2,
    ],
}


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("loss", [mamba, lru])
@pytest.mark.usefixtures("without_loop_kernels")
def test_memory(loss, has_gradient):
    shapes = LARGE_SHAPES[loss]
    under = functools.partial(jax.grad, argnums=range(len(shapes))) if has_gradient else jax.jit
    assert_taken(loss, *shapes)
    assert_no_more_memory(under(for_cuda(loss)), under(loss), shapes)
