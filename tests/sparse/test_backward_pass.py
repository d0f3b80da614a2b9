"""`sparse.grad` gives the dense gradient's values, and runs the backward pass once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import sparse
from jaxops._src.core import jaxprs
from jaxops._src.sparse import extraction
from tests.sharding.meshes import make_mesh
from tests.sparse.oracle import quarters
from tests.tolerance import assert_close, assert_equal, assert_rounded_once
from tests.transforms.helpers import round_trip

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("standard_promotion")]

ROWS, WIDTH = 7, 2
IDS = np.int32([[3, 0, 3], [6, 3, 1]])
COUNTS = np.bincount(IDS.ravel(), minlength=ROWS)[:, None] * np.ones(WIDTH)
ONES = np.ones((ROWS, WIDTH), np.float32)


def dense_form(loss, tables):
    gradients = sparse.grad(loss, True)(tables)
    return jax.tree.map(sparse.RowGradient.to_dense, gradients, is_leaf=is_rows)


def is_rows(value):
    return isinstance(value, sparse.RowGradient)


def is_sparse(loss, table):
    return not any(r.form == "dense" for r in jaxops.explain(sparse.grad(loss, True), table).rows)


def count(name, function, *arguments):
    equations = jax.make_jaxpr(function)(*arguments).eqns
    return sum(jaxprs.kind_of(inner) == name for outer in equations for inner in jaxprs.walk(outer))


@pytest.mark.parametrize(
    ("loss", "of_real", "of_imaginary"),
    [
        (lambda re, im: (re + 1j * im)[IDS].imag.sum(), 0, 1),
        (lambda re, im: ((2 + 3j) * lax.complex(re, im))[IDS].real.sum(), 2, -3),
        (lambda re, im: ((re + 1j * im) / 2j)[IDS].imag.sum(), -0.5, 0),
        (lambda re, im: (1j * jaxops.embedding(re - 1j * im, IDS).conj()).real.sum(), 0, -1),
    ],
    ids=["imag", "factor", "divisor", "embedding"],
)
def test_complex_numbers(loss, of_real, of_imaginary):
    actual = dense_form(lambda tables: loss(*tables), (ONES, ONES))
    assert_equal(actual, [of_real * COUNTS, of_imaginary * COUNTS])


def wide(table):
    return table.astype(np.float32)


def weighted(rows, *weights):
    return (rows[:, 0] * np.float32(weights)).sum()


FIRST = np.zeros(2, np.int32)
# Each has the table's dtype, a loss, and the exact gradient of the first element.
RANGES = {
    "tiny terms": (np.float16, lambda t: 2.0**-27 * wide(t)[np.zeros(4096, int)].sum(), 2.0**-15),
    "huge term": (np.float16, lambda t: 1e5 * (wide(t) / 100)[FIRST[:1]].sum(), 1000),
    "huge terms": (np.float16, lambda t: weighted(wide(t)[FIRST], 1e5, -99_000), 1000),
    "close terms": (jnp.bfloat16, lambda t: weighted(wide(t)[FIRST], 256.25, -256), 0.25),
    "two lookups": (
        jnp.bfloat16,
        lambda t: (lambda t: 256.25 * t[0].sum() - 256 * t[FIRST[:1]].sum())(wide(t)),
        0.25,
    ),
    "bag": (
        np.float16,
        lambda t: 2.0**17 * jaxops.embedding_bag(wide(t), np.int32([[0, 1, 1, 1]])).sum(),
        2.0**15,
    ),
    "scan": (
        np.float16,
        lambda t: (lambda t: weighted(lax.map(lambda i: t[i], FIRST), 1e5, -99_000))(wide(t)),
        1000,
    ),
    "between halves": (
        np.float16,
        lambda t: weighted(t.astype(jnp.bfloat16)[FIRST], 2.0**17, -3 * 2.0**15),
        2.0**15,
    ),
    "two scales": (np.float32, lambda t: 2.0**90 * (t / 2.0**80 / 2.0**80)[0].sum(), 2.0**-70),
    "float8 codes": (
        jnp.float8_e4m3fn,
        lambda t: jaxops.embedding_bag(
            t, FIRST[None], mode="sum", per_sample_weights=np.float32([[1000, -998]])
        ).sum(),
        2,
    ),
}


@pytest.mark.parametrize("name", RANGES)
def test_terms_are_summed_before_they_are_rounded(name):
    dtype, loss, expected = RANGES[name]
    table = jnp.ones((ROWS, 1), dtype)
    actual = dense_form(loss, table)
    assert actual.dtype == dtype
    assert_rounded_once(actual[0, 0], expected)
    assert is_sparse(loss, table)


def with_callback(calls):
    """The identity, whose backward pass appends to `calls`."""
    identity = jax.custom_vjp(lambda x: x)

    def backward(_, cotangent):
        jax.debug.callback(lambda: calls.append(None))
        return (cotangent,)

    identity.defvjp(lambda x: (x, None), backward)
    return identity


def in_a_scan(look_up):
    return lax.map(look_up, IDS).sum()


def in_conds(look_up):
    return sum(lax.cond(ids[0] > 0, look_up, look_up, ids).sum() for ids in IDS)


def in_a_cond_in_a_scan(look_up):
    return in_a_scan(lambda ids: lax.cond(ids[0] > 0, look_up, look_up, ids))


@pytest.mark.parametrize("nest", [in_a_scan, in_conds, in_a_cond_in_a_scan])
def test_effects_happen_once(nest):
    calls = []
    noted = with_callback(calls)

    def loss(tables):
        squared = tables[0] ** 2
        return nest(lambda ids: noted(squared[ids] + tables[1][ids]))

    actual = dense_form(loss, (ONES, ONES))
    jax.effects_barrier()
    assert len(calls) == len(IDS)
    assert_equal(actual, [2 * COUNTS, COUNTS])
    for name in ("scan", "cond"):
        expected = count(name, jax.grad(loss), (ONES, ONES))
        assert count(name, sparse.grad(loss, True), (ONES, ONES)) == expected


def test_many_lookups_of_a_changed_table():
    def loss(table):
        squared = table**2
        return sum(squared[IDS].sum() for _ in range(250))

    assert_equal(dense_form(loss, ONES), 500 * COUNTS)


def test_terms_do_not_double_without_end():
    def loss(table):
        for _ in range(40):
            table = table + table
        return table[IDS].sum()

    assert_equal(dense_form(loss, ONES), 2.0**40 * COUNTS)


def test_nested_conds_are_each_run_once(monkeypatch):
    depth = 10
    bodies = []
    run = extraction._Interpreter.run

    def counting(self, graph, arguments):
        bodies.append(graph)
        return run(self, graph, arguments)

    def loss(table, level=0):
        if level == depth:
            return table[IDS].sum()
        return lax.cond(True, lambda: loss(table, level + 1), lambda: table[0].sum())

    monkeypatch.setattr(extraction._Interpreter, "run", counting)
    assert_equal(dense_form(loss, ONES), COUNTS)
    assert len(bodies) == 1 + 2 * depth


def choose(rng, options):
    return options[rng.integers(len(options))]


CHANGES = [
    lambda table, other: 3 * table,
    lambda table, other: table / 4,
    lambda table, other: table * other[0, 0],
    lambda table, other: table + other,
    lambda table, other: table - other / 2,
    lambda table, other: table.ravel().reshape(table.shape),
    lambda table, other: table.T.reshape(table.shape),
    lambda table, other: table / jnp.sqrt(1 + (table**2).sum()),
    lambda table, other: ((table + 1j * other) * (2 - 1j)).imag,
    lambda table, other: lax.optimization_barrier(table),
    lambda table, other: jax.jit(lambda table: 2 * table)(table),
]
LOOKUPS = [
    lambda table, ids: table[ids],
    lambda table, ids: table[ids[0]],
    lambda table, ids: table[1:6:2],
    lambda table, ids: table[ids, :1],
    lambda table, ids: jaxops.embedding(table, ids),
    lambda table, ids: jaxops.embedding_bag(table, ids, np.int32([0, 1])),
    lambda table, ids: jax.vmap(lambda i: table[i])(ids),
]


def random_loss(rng, depth):
    """A function of two tables and three ids. All that is random is drawn before it is traced."""
    if depth == 0:
        look_up = choose(rng, LOOKUPS)
        return lambda a, b, ids: jnp.sin(look_up(a, ids)).sum()
    first = random_loss(rng, depth - 1)
    second = random_loss(rng, rng.integers(depth))
    change = choose(rng, CHANGES)

    def both(a, b, ids):
        return first(a, b, ids) + second(b, a, ids[::-1]) / 2

    def changed(a, b, ids):
        return both(change(a, b), b, ids)

    def branching(a, b, ids):
        return lax.cond(ids[0] % 2 == 0, first, lambda a, b, ids: second(b, a, ids), a, b, ids)

    def looping(a, b, ids):
        def step(total, shift):
            return total / 2 + both(a, b, (ids + shift) % ROWS), None

        return lax.scan(step, 0.0, np.int32([0, 1]))[0]

    def carrying(a, b, ids):
        def step(tables, shift):
            return (tables[1], change(*tables)), first(*tables, (ids + shift) % ROWS)

        return lax.scan(step, (a, b), np.int32([0, 1]))[1].sum()

    forms = [changed, changed, branching, looping, carrying, jax.jit(both), jax.checkpoint(changed)]
    return choose(rng, forms)


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_agree_with_the_dense_gradient(seed, x64):
    rng = np.random.default_rng(seed)
    function = random_loss(rng, depth=3)
    tables = tuple(quarters(rng, (ROWS, WIDTH), np.float64) for _ in range(2))

    def loss(tables):
        return function(*tables, jnp.asarray(IDS[seed % 2]))

    actual = jax.jit(lambda tables: dense_form(loss, tables))(tables)
    expected = jax.jit(jax.grad(loss))(tables)
    assert_close(actual, expected, terms=4096)


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "vmap", "export"])
def test_a_narrowing_cast_elsewhere(kind):
    ids = np.int32([3, 0, 3, 7, 3, 3, 1, 0])
    table = np.ones((8, WIDTH), np.float16)

    def gradient(table, ids):
        return dense_form(lambda t: 2.0**17 * jaxops.embedding(wide(t) / 512, ids).sum(), table)

    if kind == "export":
        specs = jax.export.symbolic_args_specs([table, ids], ["...", "n"])
        actual = round_trip(gradient, *specs)(table, ids)
    elif kind == "vmap":
        actual = jax.vmap(gradient, (None, 0))(table, ids.reshape(2, 4)).sum(0)
    else:
        specs = (jax.P() if kind == "shard_map" else jax.P("data"), jax.P("data"))
        if kind == "shard_map":
            gradient = jax.shard_map(gradient, in_specs=specs, out_specs=jax.P())
        with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
            actual = jax.jit(gradient)(*jax.device_put((table, ids), specs))
    assert_equal(actual, 256 * np.bincount(ids)[:, None] * np.ones(WIDTH))
