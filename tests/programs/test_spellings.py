"""Generated chains, bags and dot products, in the spellings that people use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.ops import segment_sum

import jaxops
from jaxops._src.programs.sums import outer_products
from tests.programs.helpers import in_float64, lowered_for_cuda, sites, with_gradients
from tests.programs.sum_checks import MODES, check, draw_ids, everything, halves, nested, pick
from tests.tolerance import assert_equal, assert_rounded_once

pytestmark = pytest.mark.every_jax
BF16 = jnp.bfloat16
S = jax.ShapeDtypeStruct


def powers_of_two(rng, shape, dtype=np.float32):
    """Which divide exactly."""
    return np.asarray(rng.choice([-2, -1, 0.5, 1, 2], shape), dtype)


def drawn_reader(rng, seed):
    fill = pick(rng, [None, 0, 1.5])
    return lambda x, ids: x.at[ids].get(mode=MODES[seed % 4], fill_value=fill)


def check_taken(op, function, arguments, rng):
    """Perhaps for a batch, and in some control flow."""
    if rng.random() < 0.25:
        arguments = [np.stack([array, np.flip(array)]) for array in arguments]
        function = jax.vmap(function)
    found = check(nested(function, rng), *arguments)
    assert any(site.startswith(f"taken: as {op}") for site in found), found


# Of rows [6, 8] and weights [6, 2].
MESSAGES = {
    "a division": lambda rows, w: rows / w[:, :1],
    "a product and a division": lambda rows, w: w[:, 1:] * rows / w[:, :1] / 2,
    "heads": lambda rows, w: rows.reshape(6, 2, 4) * w[..., None],
    "heads and back": lambda rows, w: (rows.reshape(6, 2, 4) / w[..., None]).reshape(6, 8),
    "repeated weights": lambda rows, w: (rows * jnp.repeat(w, 4, 1)).reshape(6, 4, 2),
    "heads first": lambda rows, w: (rows.reshape(6, 2, 4).swapaxes(0, 1) * w.T[..., None]).swapaxes(
        0, 1
    ),
    "an einsum": lambda rows, w: jnp.einsum("ed,e->ed", rows, w[:, 0]),
    "an einsum with heads": lambda rows, w: jnp.einsum("eh,ehd->ehd", w, rows.reshape(6, 2, 4)),
    "a mask": lambda rows, w: jnp.where(w[:, :1] > 0, rows / w[:, 1:], 0),
    "a helper": jax.jit(lambda rows, w: rows * w[:, :1]),
}


@pytest.mark.parametrize("seed", range(len(MESSAGES)))
def test_generated_messages(seed):
    rng = np.random.default_rng(seed)
    read, dtype = drawn_reader(rng, seed), pick(rng, [np.float32, BF16])
    message = list(MESSAGES.values())[seed]

    def function(x, w, sources, targets):
        return segment_sum(message(read(x, sources).reshape(6, 8), w), targets, 7)

    ids = draw_ids(rng, pick(rng, [6, (2, 3)]), 4), draw_ids(rng, 6, 7, "int32")
    arguments = halves(rng, (4, 8), dtype), powers_of_two(rng, (6, 2), dtype), *ids
    check_taken("gather_reduce", function, arguments, rng)


# Of rows [3, 4, 16] and weights [3, 4].
BAGS = {
    "an einsum": lambda rows, w: jnp.einsum("bl,bld->bd", w, rows),
    "a transposed einsum": lambda rows, w: jnp.einsum("bld,lb->db", rows, w.T),
    "a matmul": lambda rows, w: w[:, None] @ rows,
    "a mean": lambda rows, w: rows.mean(1),
    "a weighted mean": lambda rows, w: (rows * w[..., None]).mean(1, keepdims=True),
    "a division": lambda rows, w: (rows / w[..., None]).sum(0),
    "a mask as a number": lambda rows, w: (rows * (w > 0)[..., None].astype(w.dtype)).sum(-2),
    "other bags": lambda rows, w: (rows * w[..., None]).reshape(3, 2, 2, 16).sum(1),
    "a helper": jax.jit(lambda rows, w: (rows * w[..., None]).sum(1)),
}


@pytest.mark.parametrize("seed", range(len(BAGS)))
def test_generated_bags(seed):
    rng = np.random.default_rng(seed)
    read, dtype = drawn_reader(rng, seed), pick(rng, [np.float32, BF16])

    def function(x, w, ids):
        return list(BAGS.values())[seed](read(x, ids).reshape(3, 4, 16), w)

    ids = draw_ids(rng, pick(rng, [12, (3, 4)]), 5)
    arguments = halves(rng, (5, 16), dtype), powers_of_two(rng, (3, 4), dtype), ids
    check_taken("embedding_bag", function, arguments, rng)


def test_the_mean_of_a_large_half_precision_table_is_rounded_once(rng):
    def function(x, ids):
        return x[ids].mean(1)

    x, ids = halves(rng, (64, 16), BF16), rng.permutation(64)[:6].reshape(2, 3)
    assert "taken: as embedding_bag" in sites(everything(function), x, ids)[0]
    assert_rounded_once(everything(function)(x, ids), in_float64(function, x, ids))


def heads(rows):
    return rows.reshape(2, 3, 2, 8)


# Of two arrays of rows [2, 3, 16], and the second one's table.
DOTS = {
    "a sum": lambda a, b, y: (a * b).sum(-1),
    "an einsum": lambda a, b, y: jnp.einsum("bkd,bkd->kb", a, b),
    "heads": lambda a, b, y: (heads(a) * heads(b)).sum(-1, keepdims=True),
    "heads after the product": lambda a, b, y: heads(a * b).mean(-1),
    "an einsum with heads": lambda a, b, y: jnp.einsum("bkhd,bkhd->hbk", heads(a), heads(b)),
    "a scale": lambda a, b, y: (a / 4 * b).sum(-1),
    "wide": lambda a, b, y: jnp.vecdot(a.astype(float), b.astype(float)),
    "one row against several": lambda a, b, y: (y[:2, None] * a).sum(-1),
    "an einsum of one against several": lambda a, b, y: jnp.einsum("bd,bkd->bk", y[:2], a),
    "a square": lambda a, b, y: (a * a).sum(-1),
}


@pytest.mark.parametrize("seed", range(len(DOTS)))
def test_generated_dot_products(seed):
    rng = np.random.default_rng(seed)
    first, second = drawn_reader(rng, seed), drawn_reader(rng, seed // 2)
    dtype = pick(rng, [np.float32, np.float32, BF16, np.float16])

    def function(x, y, s, t):
        return list(DOTS.values())[seed](first(x, s), second(y, t), y)

    tables = halves(rng, (4, 16), dtype), halves(rng, (3, 16), dtype)
    ids = draw_ids(rng, (2, 3), 4), draw_ids(rng, (2, 3), 3)
    check_taken("gather_dot", function, (*tables, *ids), rng)


@pytest.mark.parametrize("seed", range(6))
def test_nan_and_infinity_reach_what_they_do_in_jax(seed):
    rng = np.random.default_rng(seed)
    # An entry that a mask drops adds no gradient, where JAX's may be NaN.
    unmasked = {name: message for name, message in MESSAGES.items() if name != "a mask"}
    message, bag, dot = (pick(rng, list(table.values())) for table in (unmasked, BAGS, DOTS))

    def function(x, w, ids):
        return (
            segment_sum(message(x[:, :8][ids[:6]], w[:6].repeat(2).reshape(6, 2)), ids[6:], 9),
            bag(x[ids.reshape(3, 4)], w.reshape(3, 4)),
            dot(x[ids[:6].reshape(2, 3)], x[ids[6:].reshape(2, 3)], x),
        )

    # No id names the last row.
    x, w, ids = (
        powers_of_two(rng, (8, 16)),
        powers_of_two(rng, 12),
        rng.integers(0, 7, 12, np.int32),
    )
    x[-1], x[ids[0], 1], x[ids[7], 2] = np.nan, np.nan, pick(rng, [np.inf, -np.inf])
    w[3] = pick(rng, [0, np.inf, np.nan])
    actual = jax.jit(with_gradients(everything(function)))(x, w, ids)
    expected = in_float64(with_gradients(function), x, w, ids)
    jax.tree.map(assert_equal, actual[0], expected[0])
    # An infinity may become NaN, or NaN an infinity, where a sum comes before a product.
    finite = jax.tree.map(lambda one: np.where(np.isfinite(one), one, np.nan), (actual, expected))
    jax.tree.map(assert_equal, *finite)


# Of rows [5, 64] and weights [5, 3].
OUTER_PRODUCTS = [
    lambda rows, w: (rows[:, :, None] * w[:, None, :]).reshape(5, -1),
    lambda rows, w: rows[:, None, :] / w[:, :, None] * w[:, :1, None],
    lambda rows, w: jnp.einsum("ek,ec->eck", w, rows),
]


@pytest.mark.parametrize("seed", range(4))
def test_generated_sums_of_outer_products(seed, monkeypatch):
    monkeypatch.setattr(outer_products, "LEAST_BYTES", 0)
    rng = np.random.default_rng(seed)
    dtype = BF16 if seed == 2 else np.float32

    def function(rows, w, ids):
        values = OUTER_PRODUCTS[seed % 3](rows, w)
        base = values[:4] if seed == 3 else jnp.zeros_like(values[:4])
        return base.at[ids].add(values, mode=MODES[seed])

    arguments = halves(rng, (5, 64), dtype), powers_of_two(rng, (5, 3), dtype), draw_ids(rng, 5, 4)
    assert "no array of the outer products" in check(nested(function, rng), *arguments)[0]


# Of gathered rows [5, 192], long vectors [5, 64] and short ones [5, 3].
MATRIX_PRODUCTS = [
    lambda rows, long, short: (rows.reshape(5, 64, 3) * long[..., None]).sum(1),
    lambda rows, long, short: (rows.reshape(5, 64, 3) / short[:, None]).sum(2),
    lambda rows, long, short: jnp.einsum("ekc,ec->ke", rows.reshape(5, 3, 64), long),
    lambda rows, long, short: jnp.einsum("ek,ekc->ec", short, rows.reshape(5, 3, 64)),
]


@pytest.mark.parametrize("seed", range(4))
def test_generated_products_of_gathered_matrices(seed, monkeypatch):
    monkeypatch.setattr(outer_products, "LEAST_BYTES", 0)
    rng = np.random.default_rng(seed)
    dtype = BF16 if seed == 2 else np.float32

    def function(table, long, short, ids):
        return MATRIX_PRODUCTS[seed](table.at[ids].get(mode=MODES[seed], fill_value=0), long, short)

    floats = [powers_of_two(rng, shape, dtype) for shape in ((4, 192), (5, 64), (5, 3))]
    found = check(nested(function, rng), *floats, draw_ids(rng, 5, 4))
    assert any("no array of the gathered matrices" in site for site in found), found


def test_training_on_forces_holds_no_outer_product(rng, monkeypatch):
    monkeypatch.setattr(outer_products, "LEAST_BYTES", 0)

    def forces(rows, w, ids):
        def energy(rows, w):
            return (segment_sum(OUTER_PRODUCTS[0](rows, w), ids, 4) ** 2).sum()

        return jax.grad(energy, (0, 1))(rows, w)

    arguments = halves(rng, (5, 64)), halves(rng, (5, 3)), draw_ids(rng, 5, 4, "int32")
    check(forces, *arguments)
    text = lowered_for_cuda(with_gradients(everything(forces, platform="cuda")), *arguments)
    assert "5x192xf32" not in text and "5x64x3xf32" not in text


# Of rows [6, 16] and weights [6, 16].
NEAR_MISSES = {
    "rows that divide": lambda rows, w, ids: segment_sum(w / rows, ids, 4),
    "rows cut anew": lambda rows, w, ids: segment_sum(rows.reshape(16, 6).T * w, ids, 4),
    "entries cut anew": lambda rows, w, ids: segment_sum(rows.reshape(3, 32), ids[:3], 4),
    "a sum of everything": lambda rows, w, ids: (rows * rows[::-1]).sum(),
    "a quotient of rows": lambda rows, w, ids: (rows / rows[::-1]).sum(-1),
    "a sum over the heads": lambda rows, w, ids: (rows * rows).reshape(6, 2, 8).sum(1),
    "a matrix of weights": lambda rows, w, ids: w.T @ rows,
    "a narrowing cast": lambda rows, w, ids: segment_sum(
        (rows * 257).astype(BF16).astype(rows.dtype), ids, 4
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, rng):
    def function(x, w, ids):
        return NEAR_MISSES[name](x[ids], w, ids)

    arguments = powers_of_two(rng, (4, 16)), halves(rng, (6, 16)), np.int32([0, 2, 2, 3, 1, 0])
    step = with_gradients(everything(function))
    fused = ("as gather_reduce", "as gather_dot", "as embedding_bag")
    assert not any(op in site for site in sites(step, *arguments) for op in fused)
    # By default, XLA may drop a narrowing cast on a GPU.
    options = {"xla_allow_excess_precision": False}
    actual, expected = (jax.jit(f, compiler_options=options)(*arguments) for f in (step, function))
    assert_equal(actual[0], expected)


@pytest.mark.parametrize("other_use", [lambda m: m, lambda m: m @ m.T])
def test_messages_that_are_needed_as_an_array_are_not_computed_twice(other_use, rng):
    def function(x, w, ids):
        messages = x[ids] * w
        return segment_sum(messages, ids, 4), other_use(messages)

    arguments = halves(rng, (4, 16)), halves(rng, (6, 1)), np.int32([0, 2, 2, 3, 1, 0])
    (site,) = sites(everything(function), *arguments, op="scatter-add")
    assert site.startswith("taken: as segment_sum")


def transposed(array):
    return lax.broadcast_in_dim(array, array.shape[::-1], (1, 0))


TRANSPOSED_BY_A_BROADCAST = {
    "ids": lambda x, ids: x.at[transposed(jnp.where(ids < 0, ids + 4, ids))].get(
        wrap_negative_indices=False
    ),
    "rows": lambda x, ids: jax.ops.segment_max(transposed(x[ids.ravel()]), ids[0] % 2, 2),
    "bags": lambda x, ids: transposed(x[ids].astype(np.float32).sum(1)).astype(x.dtype),
}


@pytest.mark.parametrize("name", TRANSPOSED_BY_A_BROADCAST)
def test_a_broadcast_that_transposes_is_no_reshape(name):
    x = np.arange(12).reshape(4, 3).astype(BF16)
    ids = jnp.int32(np.array([[0, -1, 2], [1, 1, 0]]))

    def pushed(wrap):  # JAX has no gradient for such a broadcast.
        function = wrap(TRANSPOSED_BY_A_BROADCAST[name])
        return lambda x: jax.jvp(lambda x: function(x, ids), [x], [x])

    jax.tree.map(assert_equal, jax.jit(pushed(everything))(x), in_float64(pushed(jax.jit), x))


def bcoo(w, ends, shape):
    return sparse.BCOO((w, ends), shape=shape)


SPARSE_PRODUCTS = {
    "BCOO @ x": lambda w, x, ends: bcoo(w, ends, (len(x), len(x))) @ x,
    "x @ BCOO": lambda w, x, ends: x.T @ bcoo(w, ends, (len(x), len(x))),
    "BCSR @ x": lambda w, x, ends: (
        sparse.BCSR(
            (w, ends[:, 1], jnp.arange(len(x) + 1, dtype=np.int32) * (len(w) // len(x))),
            shape=(len(x), len(x)),
        )
        @ x
    ),
}


@pytest.mark.parametrize("name", SPARSE_PRODUCTS)
def test_sparse_products_by_default(name, rng):
    function = SPARSE_PRODUCTS[name]
    step = with_gradients(jaxops.accelerate(function, platform="cuda"))

    def forms(nodes, entries):
        shapes = S((entries,), np.float32), S((nodes, 128), np.float32), S((entries, 2), np.int32)
        loss = jaxops.accelerate(lambda *given: function(*given).sum(), platform="cuda")
        rows = jaxops.explain(jax.grad(loss, (0, 1)), *shapes).rows
        return [row.form for row in rows if row.op.startswith("bc")]

    assert (forms(2**17, 2**21), forms(4, 8)) == (["taken"], ["left"])
    # Half precision is taken at any size. An index of 4 is padding.
    ends = rng.integers(0, 5, (12, 2)).astype(np.int32)
    arguments = halves(rng, 12, BF16), halves(rng, (4, 3), BF16), ends
    assert "taken" in [row.form for row in jaxops.explain(step, *arguments).rows]
    expected = in_float64(with_gradients(function), *arguments)
    jax.tree.map(assert_rounded_once, jax.jit(step)(*arguments), expected)


def test_a_weighted_bincount(rng):
    arguments = halves(rng, 20), rng.integers(-2, 7, 20).astype(np.int32)
    check(lambda w, ids: jnp.bincount(ids, w, length=5), *arguments)
