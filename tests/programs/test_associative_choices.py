"""Which `lax.associative_scan`s `accelerate` takes and leaves, and what `explain` says of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxops
from tests.programs.associative_checks import (
    STEPS,
    affine,
    assert_as_in_order,
    draw,
    floats,
    masked,
    multiplied,
    rows_of,
    states,
)
from tests.programs.loop_checks import for_cuda
from tests.tolerance import assert_equal

CALLERS = ("test_associative_choices.py:", "associative_checks.py:")


def assert_left(function, *arguments, words=""):
    (row,) = jaxops.explain(function, *arguments).rows
    assert (row.op, row.form, row.sites) == ("associative_scan", "left", 1), row
    assert words in row.reason and row.source.startswith(CALLERS)


@jax.custom_jvp
def steep(x):
    return x


steep.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))


def with_state(state):
    return lambda x, y: (x[0] * y[0], state(*x, *y))


LOOKALIKES = {
    "maximum": (with_state(lambda a, b, c, d: jnp.maximum(c * b, d)), "max"),
    "logsumexp": (with_state(lambda a, b, c, d: jnp.logaddexp(c + b, d)), "does not compose"),
    "matrices": (lambda x, y: (y[0] @ x[0], y[0] @ x[1] + y[1]), "dot_general"),
    "swapped": (lambda x, y: affine(y, x), "does not compose"),
    "early factor": (with_state(lambda a, b, c, d: a * b + d), "does not compose"),
    "added factors": (lambda x, y: (x[0] + y[0], affine(x, y)[1]), "does not compose"),
    "transposed state": (with_state(lambda a, b, c, d: c * b.mT + d), "mixes channels"),
    "transposed factor": (lambda x, y: (x[0].mT * y[0], affine(x, y)[1]), "mixes channels"),
    "flipped state": (with_state(lambda a, b, c, d: c * b[:, ::-1] + d), "rev"),
    "one channel": (with_state(lambda a, b, c, d: c[:, :1] * b + d), "mixes channels"),
    "stop_gradient": (with_state(lambda a, b, c, d: lax.stop_gradient(c) * b + d), "of its own"),
    "custom rule": (with_state(lambda a, b, c, d: steep(c) * b + d), "of its own"),
    "narrowing": (with_state(lambda a, b, c, d: c.astype(jnp.bfloat16) * b + d), "narrows"),
    "closure": (with_state(lambda a, b, c, d: np.arange(3.0) * c * b + d), "not among"),
    "test for NaN": (with_state(lambda a, b, c, d: jnp.where(b - b == 0, c * b, 0) + d), "flags"),
    "by level": (with_state(lambda a, b, c, d: c * b + d * (1 + (len(d) == 1))), "not compose"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left(name):
    operator, words = LOOKALIKES[name]
    function = for_cuda(lambda a, b: lax.associative_scan(operator, (a, b)))
    assert_left(function, floats(9, 3, 3), floats(9, 3, 3), words=words)


@pytest.mark.parametrize(
    ("as_floats", "form"),
    [
        (lambda resets: resets * 1.0, "taken"),
        (lambda resets: jnp.where(resets, 1.0, 0.0), "taken"),
        (lambda resets: resets * 0.5, "left"),
        (lambda resets: jnp.pad(resets[1:] * 1.0, (1, 0), constant_values=2), "left"),
    ],
)
def test_float_flags_must_be_seen_to_be_zero_or_one(as_floats, form):
    function = for_cuda(lambda a, b, resets: states(multiplied, a, b, as_floats(resets)))
    (row,) = rows_of(function, floats(STEPS), floats(STEPS), floats(STEPS, dtype=bool))
    assert row.form == form


def test_flags_of_unknown_values_are_left():
    function = for_cuda(functools.partial(states, multiplied))
    assert_left(function, *[floats(STEPS, 3)] * 3, words="booleans")


def test_a_product_that_no_law_gives_is_left():
    function = for_cuda(lambda *elements: lax.associative_scan(masked, elements))
    assert_left(function, floats(STEPS), floats(STEPS), floats(STEPS, dtype=bool))


@pytest.mark.parametrize(
    ("operator", "element", "words"),
    [
        (jnp.add, floats(2), "fuses"),
        (jnp.add, floats(4), "fuses"),
        (jnp.add, floats(STEPS, 0), "empty"),
        (jnp.add, floats(STEPS, dtype=np.int32), "int32"),
        (jnp.logical_or, floats(STEPS, dtype=bool), "no state"),
        (jnp.multiply, floats(STEPS), "no state"),
    ],
)
def test_scans_that_would_not_gain_are_left(operator, element, words):
    assert_left(for_cuda(lambda x: lax.associative_scan(operator, x)), element, words=words)


@pytest.mark.parametrize(("steps", "form"), [(15, "left"), (16, "taken")])
def test_a_cpu_takes_only_longer_scans(cpu_module, steps, form):
    function = jaxops.accelerate(functools.partial(states, affine), platform="cpu")
    assert [row.form for row in rows_of(function, floats(steps), floats(steps))] == [form]


def handwritten_sum(x, flaw):
    """JAX's recursion for a power of two, with one thing wrong in its top level."""
    if len(x) == 1:
        return x
    late = lax.slice_in_dim(x, int(flaw != "pairs"), None, 2)
    odds = handwritten_sum(lax.slice_in_dim(x, 0, None, 2) + late, None)
    earlier = odds[1:] if flaw == "carries" else odds[:-1]
    first = x[1:2] if flaw == "first" else x[:1]
    evens = lax.concatenate([first, earlier + lax.slice_in_dim(x, 2, None, 2)], 0)
    places = [(0, 1, 1), (1, 0, 1)][:: -1 if flaw == "places" else 1]
    return lax.pad(evens, float(flaw == "fill"), places[:1]) + lax.pad(odds, 0.0, places[1:])


@pytest.mark.parametrize("flaw", [None, "pairs", "carries", "first", "places", "fill"])
def test_the_recursion_is_proved_too(flaw):
    function = functools.partial(handwritten_sum, flaw=flaw)
    x = 2 ** np.arange(8, dtype=np.float32)
    assert [row.form for row in rows_of(for_cuda(function), x)] == ["left" if flaw else "taken"]
    assert_equal(jax.jit(for_cuda(function))(x), jax.jit(function)(x))


def generated_operator(rng):
    """A spelling of the affine operator with resets, and whether one thing in it is wrong."""
    flaw = rng.integers(8) if rng.random() < 0.5 else None
    choices = rng.integers(2, size=16)

    def operator(early, late):
        picks = iter(choices)

        def times(x, y):
            return x * y if next(picks) else -(y * -x)

        def plus(x, y):
            return y + x if next(picks) else x - -y

        def unless(flag, x, y):
            return jnp.where(flag, y, x) if next(picks) else x + flag * (y - x)

        (b_i, c_i, a_i), (b_j, c_j, a_j) = early, late
        a = times(a_j if flaw == 0 else a_i, a_j)
        a = unless(c_j, a, a_j) if next(picks) else a
        a = unless(~c_i, a, a_j) if flaw == 1 else a
        b = times(a_i if flaw == 2 else a_j, b_i.mT if flaw == 3 else b_i)
        b = unless(c_i if flaw == 4 else c_j, plus(b, b_j), b_i if flaw == 5 else b_j)
        c = c_i | c_j if next(picks) else ~(~c_i & ~c_j)
        return b, {6: c_j, 7: c_i ^ c_j}.get(flaw, c), a

    return (jax.jit(operator) if rng.integers(2) else operator), flaw is not None


@pytest.mark.parametrize("seed", range(32))
def test_generated_operators(seed):
    rng = np.random.default_rng(seed)
    operator, is_flawed = generated_operator(rng)
    steps, reverse = int(rng.integers(8, 20)), bool(rng.integers(2))
    arguments = draw(rng, steps, 2, 2), draw(rng, steps, 1, 2, dtype=bool), draw(rng, steps, 2, 2)

    def function(scan, *elements):
        return scan(operator, elements, reverse=reverse)[0]

    unwrapped = functools.partial(function, lax.associative_scan)
    if is_flawed:
        assert_left(for_cuda(unwrapped), *arguments)
        assert_equal(jax.jit(for_cuda(unwrapped))(*arguments), jax.jit(unwrapped)(*arguments))
    else:
        assert_as_in_order(function, *arguments, under=lambda function: function)


def squares(a, b):
    return (states(affine, a, b) ** 2).sum()


@pytest.mark.every_jax
def test_explain_has_one_row_for_each_scan():
    def layers(a, b):
        for _ in range(3):
            a, b = lax.associative_scan(affine, (a, b))
        return (a + b).sum()

    arguments = floats(16, 3), floats(16, 3)
    for program, form in [(jax.grad(for_cuda(layers)), "taken"), (layers, "would take")]:
        (row,) = rows_of(program, *arguments)
        assert (row.op, row.form, row.sites) == ("associative_scan", form, 3)


def test_a_scan_that_is_left_has_one_row_under_a_gradient():
    def loss(a, b):
        return (states(lambda x, y: affine(y, x), a, b) ** 2).sum()

    assert_left(jax.grad(for_cuda(loss), (0, 1)), floats(16, 3), floats(16, 3), words="compose")


def test_a_scan_whose_intermediates_a_gradient_needs_is_left():
    function = for_cuda(jax.grad(squares, (0, 1)))
    assert_left(function, floats(16, 3), floats(16, 3), words="inside grad")


def test_a_scan_in_a_call_that_is_not_entered_has_a_row():
    function = for_cuda(jax.custom_batching.sequential_vmap(squares))
    assert_left(function, floats(16, 3), floats(16, 3), words="custom_vmap")


def test_other_sums_of_pads_have_no_row():
    def interleaved(x, y):
        return lax.pad(x, 0.0, [(0, 1, 1)]) + lax.pad(y, 0.0, [(1, 0, 1)])

    assert not jaxops.explain(for_cuda(interleaved), floats(8), floats(8)).rows


def test_symbolic_sizes_are_left():
    arguments = [floats(*export.symbolic_shape("8, batch"))] * 2
    assert_left(for_cuda(squares), *arguments, words="symbolic")
