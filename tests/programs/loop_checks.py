"""Assertions of what `accelerate` promises for a loop: exactness, kernels and memory."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.programs.helpers import in_float64, is_float, with_gradients
from tests.tolerance import assert_close_after_steps, assert_equal, wide

# Enough for a kernel to pay.
STEPS = 9
FORWARD_KERNEL = "@jaxops_cell_forward"
BACKWARD_KERNEL = "@jaxops_cell_backward"
# Our roundings are not the plain program's, so an element may be this many of its errors off.
_TYPICAL_ERRORS = 8


def for_cuda(function):
    return jaxops.accelerate(function, platform="cuda")


def _typical(errors):
    """For each element, the largest root mean square among its row, its column and its array."""
    squares = np.atleast_2d(errors) ** 2
    rows = squares.mean(-1, keepdims=True)
    columns = squares.mean(tuple(range(squares.ndim - 1)))
    return np.sqrt(np.maximum(squares.mean(), np.maximum(rows, columns))).reshape(errors.shape)


def _assert_array_no_less_exact(actual, plain, exact, name):
    assert actual.dtype == plain.dtype, name
    if not is_float(plain):
        assert_equal(actual, plain)
        return
    last_place = float(jnp.finfo(plain.dtype).eps)
    # Nothing is promised of an element that the plain program loses.
    is_promised = np.isfinite(wide(plain))
    actual, plain, exact = (np.where(is_promised, wide(a), 0) for a in (actual, plain, exact))
    assert np.isfinite(actual).all(), f"{name} is finite only without accelerate"
    allowed = _TYPICAL_ERRORS * _typical(plain - exact) + last_place * abs(exact)
    # What is left after that allowance must be the rounding of float32.
    corrected = actual - np.clip(actual - exact, -allowed, allowed)
    assert_close_after_steps(corrected, exact, np.float32, 64 * STEPS, name)


def assert_no_less_exact(ours, plain, exact, arguments):
    """`ours` has the dtypes of `plain`, is finite where it is, and is as near to `exact`.

    `exact` is the program without its narrowing casts, and runs in float64. Returns our results.
    """
    # XLA would otherwise skip some of the roundings that the program asks for.
    as_written = jax.jit(plain, compiler_options={"xla_allow_excess_precision": False})
    results = jax.jit(ours)(*arguments)
    jax.tree.map_with_path(
        lambda path, *arrays: _assert_array_no_less_exact(*arrays, jax.tree_util.keystr(path)),
        results,
        as_written(*arguments),
        in_float64(exact, *arguments),
    )
    return results


def assert_same_function(function, *arguments, under=with_gradients, exact=None):
    """`assert_no_less_exact` for a transform of `function`, with `accelerate` inside it."""
    return assert_no_less_exact(
        under(for_cuda(function)), under(function), under(exact or function), arguments
    )


def assert_finite(results):
    for path, array in jax.tree.leaves_with_path(results):
        assert np.isfinite(wide(array)).all(), jax.tree_util.keystr(path)


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def loop_forms(accelerated, *arguments):
    return [row.form for row in jaxops.explain(accelerated, *arguments).rows if row.op == "scan"]


def assert_taken(accelerated, *arguments):
    """`explain` says so of the program's one loop, and it is true."""
    assert loop_forms(accelerated, *arguments) == ["taken"], jaxops.explain(accelerated, *arguments)
    assert FORWARD_KERNEL in lowered(accelerated, *arguments)


def assert_gradient_is_a_kernel(gradient, *arguments):
    assert BACKWARD_KERNEL in lowered(gradient, *arguments)


def assert_left(accelerated, *arguments):
    assert loop_forms(accelerated, *arguments) == ["left"], jaxops.explain(accelerated, *arguments)
    assert FORWARD_KERNEL not in lowered(accelerated, *arguments)


def _temporary_megabytes(function, shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes / 1e6


def assert_no_more_memory(ours, plain, shapes):
    """It only compiles, so the shapes may be larger than the machine."""
    needed = _temporary_megabytes(plain, shapes)
    used = _temporary_megabytes(ours, shapes)
    assert used <= max(1.5 * needed, needed + 256), f"{used:,.0f} MB, and {needed:,.0f} unwrapped"
