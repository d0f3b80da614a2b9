"""`lax.associative_scan` under `accelerate`: affine operators are taken, and lookalikes left."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxops
from tests.programs.helpers import lowered_for_cuda
from tests.programs.loop_checks import assert_no_more_memory, for_cuda
from tests.sharding.meshes import DATA, WHOLE, make_mesh
from tests.tolerance import assert_close, assert_equal, assert_rounded_once, wide

FORWARD_KERNEL = "@jaxops_scan_forward"
BACKWARD_KERNEL = "@jaxops_scan_backward"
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


def assert_left(function, *arguments, words=""):
    (row,) = jaxops.explain(function, *arguments).rows
    assert (row.op, row.form, row.sites) == ("associative_scan", "left", 1), row
    assert words in row.reason and row.source.startswith("test_associative_scans.py:")


def assert_as_in_order(program, *arguments, under=derivative):
    """`program(scan, *arguments)` is taken, and agrees with the sequential loop in float64."""
    function = functools.partial(program, lax.associative_scan)
    assert_taken(function, *arguments)
    actual = jax.jit(under(for_cuda(function)))(*arguments)
    expected = exactly(under(functools.partial(program, in_order)), *arguments)
    jax.tree.map(lambda ours, exact: assert_close(ours, exact, terms=256), actual, expected)


def plain(scan, a, b):
    return scan(affine, (a, b))[1]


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


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mesh_is_left(kind):
    with jax.set_mesh(make_mesh(kind)):
        assert_left(for_cuda(squares), floats(8, 4), floats(8, 4), words="shard_map")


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
def test_memory(loss, has_gradient):
    shapes = LARGE_SHAPES[loss]
    under = functools.partial(jax.grad, argnums=range(len(shapes))) if has_gradient else jax.jit
    assert_taken(loss, *shapes)
    assert_no_more_memory(under(for_cuda(loss)), under(loss), shapes)
