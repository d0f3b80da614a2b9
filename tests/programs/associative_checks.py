"""Operators for `lax.associative_scan`, and the sequential oracle that checks them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_close, wide

STEPS = 7


def floats(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def draw(rng, *shape, dtype=np.float32):
    """Of magnitude under 1, so that errors do not grow along time."""
    if dtype is bool:
        return rng.random(shape) < 0.3
    real, imag = rng.uniform(-0.7, 0.7, (2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def affine(early, late):
    return late[0] * early[0], late[0] * early[1] + late[1]


def selected(early, late):
    a, b = affine(early, late)
    return jnp.where(late[2], late[0], a), jnp.where(late[2], late[1], b), early[2] | late[2]


def multiplied(early, late):
    (a_i, b_i, c_i), (a_j, b_j, c_j) = early, late
    return (
        (a_j * a_i) * (1 - c_j) + a_j * c_j,
        (a_j * b_i + b_j) * (1 - c_j) + b_j * c_j,
        c_i * (1 - c_j) + c_j,
    )


def masked(early, late):
    a = late[0] * ~late[2]
    return a * early[0], a * early[1] + late[1], jnp.maximum(early[2], late[2])


def in_order(operator, elements, reverse=False, axis=0):
    """What `lax.associative_scan` means, one step after another."""

    def step(total, element):
        total = operator(total, element)
        return total, total

    def to_front(array):
        """Each step keeps its axis of time, which an operator under `vmap` needs."""
        array = jnp.stack(jnp.split(array, array.shape[axis], axis))
        return array[::-1] if reverse else array

    def joined(first, rest):
        steps = [first, *rest]
        return jnp.concatenate(steps[::-1] if reverse else steps, axis)

    elements = jax.tree.map(to_front, elements)
    first = jax.tree.map(lambda array: array[0], elements)
    _, rest = lax.scan(step, first, jax.tree.map(lambda array: array[1:], elements))
    return jax.tree.map(joined, first, rest)


def states(operator, *elements, **options):
    return lax.associative_scan(operator, elements, **options)[1]


def is_inexact(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def like(array):
    """A tangent or cotangent that is exact in any dtype."""
    numbers = (np.arange(array.size).reshape(array.shape) % 5 - 2) / 2
    return (numbers * (1 + 0.5j if array.dtype.kind == "c" else 1)).astype(array.dtype)


def derivative(function, is_forward=False):
    """Its results, and their derivative in the arguments that have one, which come first."""

    def both(*arguments):
        moving = [argument for argument in arguments if is_inexact(argument)]

        def restricted(*moving):
            results = function(*moving, *arguments[len(moving) :])
            return [result for result in jax.tree.leaves(results) if is_inexact(result)]

        if is_forward:
            return jax.jvp(restricted, moving, [like(argument) for argument in moving])
        results, pull_back = jax.vjp(restricted, *moving)
        return results, pull_back([like(result) for result in results])

    return both


def exactly(function, *arguments):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        widened = [wide(argument) if is_inexact(argument) else argument for argument in arguments]
        return jax.device_get(jax.jit(function)(*widened))


def rows_of(function, *arguments):
    return [row for row in jaxops.explain(function, *arguments).rows if "linear_" not in row.op]


def assert_taken(function, *arguments):
    (row,) = rows_of(for_cuda(function), *arguments)
    assert (row.op, row.form, row.sites) == ("associative_scan", "taken", 1), row


def assert_as_in_order(program, *arguments, under=derivative):
    """`program(scan, *arguments)` is taken, and agrees with the sequential loop in float64."""
    function = functools.partial(program, lax.associative_scan)
    assert_taken(function, *arguments)
    actual = jax.jit(under(for_cuda(function)))(*arguments)
    expected = exactly(under(functools.partial(program, in_order)), *arguments)
    jax.tree.map(lambda ours, exact: assert_close(ours, exact, terms=256), actual, expected)


def plain(scan, a, b):
    return scan(affine, (a, b))[1]
