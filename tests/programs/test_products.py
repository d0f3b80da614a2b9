"""Matrix products of gathered rows and of one-hot arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import checkify

import jaxops
from jaxops._src.programs.sums import rates
from tests.programs.helpers import in_float64, sites, with_gradients
from tests.programs.sum_checks import MODES, check, draw_ids, everything, halves, nested, pick
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax
BF16 = jnp.bfloat16


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(rates, "_MARGIN", 0)


def products(function, *arguments):
    return sites(with_gradients(function), *arguments, op="dot_general")


def stacked(arguments, in_axes):
    return [
        given if axis is None else jax.tree.map(lambda one: np.stack([one, np.flip(one)]), given)
        for given, axis in zip(arguments, in_axes, strict=True)
    ]


@pytest.mark.parametrize("seed", range(16))
def test_generated_products_of_gathered_rows(seed, at_any_size):
    rng = np.random.default_rng(seed)
    dtype = pick(rng, [np.float32, BF16, np.float16])
    table_dtype = pick(rng, [dtype, dtype, np.float32])
    entries, heads = pick(rng, [(6,), (2, 3)]), pick(rng, [(), (), (2,)])
    kinds = ["gathered", *(pick(rng, ["gathered", "plain"]) for _ in range(seed % 3))]
    kinds, fill = rng.permutation(kinds), pick(rng, [None, 0, 1.5])
    own = "h" * len(heads) * int(rng.integers(2))  # Heads may have weights of their own.
    subscripts = f"...{'h' * len(heads)}k,{own}kn->...{'h' * len(heads)}n"
    is_swapped = rng.integers(2)

    def function(x, w, plain, ids):
        parts = [
            x.at[some].get(mode=MODES[seed % 4], fill_value=fill) if kind == "gathered" else plain
            for kind, some in zip(kinds, ids, strict=True)
        ]
        rows = jnp.concatenate(parts, -1).astype(w.dtype)
        if is_swapped and not own:
            return lax.dot_general(w, rows, (((0,), (rows.ndim - 1,)), ((), ())))
        return jnp.einsum(subscripts, rows, w)

    arguments = [
        halves(rng, (4, *heads, 3), table_dtype),
        halves(rng, (*heads[: len(own)], 3 * len(kinds), 2), dtype),
        halves(rng, (*entries, *heads, 3), table_dtype),
        [draw_ids(rng, entries, 4) for _ in kinds],
    ]
    if in_axes := pick(rng, [None, None, (0, None, 0, 0), (0, 0, 0, None), (0, 0, 0, 0)]):
        arguments, function = stacked(arguments, in_axes), jax.vmap(function, in_axes)
    found = check(nested(function, rng), *arguments)
    assert any("taken: as a product for each row" in site for site in found), found


# Of rows [2, 3, 8] and weights [2, 4].
SPELLINGS = [
    lambda rows, w: (rows * w.ravel()).sum(-1),
    lambda rows, w: (w * rows.reshape(2, 3, 2, 4)).sum(-1),
    lambda rows, w: (rows.reshape(6, 2, 4) * w[None]).mean((1, 2)),
    lambda rows, w: jnp.einsum("ehd,hd->he", rows.reshape(6, 2, 4), w),
    lambda rows, w: rows.reshape(6, 8) @ w.reshape(8, 1),
]


@pytest.mark.parametrize("seed", range(len(SPELLINGS)))
def test_reshapes_and_a_product_that_is_summed(seed, at_any_size):
    rng = np.random.default_rng(seed)
    dtype = pick(rng, [np.float32, BF16])

    def function(x, w, ids):
        return SPELLINGS[seed](x.at[ids].get(mode=MODES[seed % 4]), w)

    arguments = halves(rng, (4, 8), dtype), halves(rng, (2, 4), dtype), draw_ids(rng, (2, 3), 4)
    if seed % 2:
        arguments, function = stacked(arguments, (0, 0, 0)), jax.vmap(function)
    assert "as a product for each row" in check(function, *arguments)[0]


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("poisoned", ["table", "weights"])
def test_a_row_that_no_id_names_reaches_nothing(dtype, poisoned, rng, at_any_size):
    x, w, ids = halves(rng, (4, 3), dtype), halves(rng, (3, 2), dtype), np.int32([1, 2, 2, 1, 1])
    if poisoned == "table":
        x[0], x[3] = np.nan, np.inf
    else:
        w[0, 0] = np.nan
    assert "for each row" in check(lambda x, w, ids: x[ids] @ w, x, w, ids)[0]


@pytest.mark.parametrize(("dtype", "large"), [(BF16, 256), (np.float16, 60_000)])
def test_the_parts_of_a_half_precision_product_are_added_before_it_is_rounded(
    dtype, large, at_any_size
):
    def function(x, w, s, r):
        return jnp.concatenate([x[s], x[r]], -1) @ w

    x, w = np.array([[large, 1], [large, 0]], dtype), np.array([[2], [1], [-2], [1]], dtype)
    arguments = x, w, np.int32([0, 0, 1]), np.int32([1, 0, 1])
    assert "for each row" in products(everything(function), *arguments)[0]
    value, _ = with_gradients(everything(function))(*arguments)
    assert value.ravel().tolist() == everything(function)(*arguments).ravel().tolist() == [1, 2, 0]


@pytest.mark.parametrize(("dtype", "huge"), [(np.uint32, 2**32 - 1), (np.int64, 2**32)])
def test_an_id_that_int32_does_not_hold_is_clipped_to_the_last_row(dtype, huge, at_any_size):
    def function(x, ids):
        return jnp.take(x, ids, 0, mode="clip") @ jnp.ones((1, 1), x.dtype)

    with jax.enable_x64(dtype == np.int64):
        found = everything(function)(np.float32([[1], [2]]), np.array([0, huge, 0], dtype))
    assert found.tolist() == [[1], [2], [1]]


def test_a_narrowing_cast_stays_and_the_table_keeps_its_wide_gradient(at_any_size):
    dense, ids = linen.Dense(1, use_bias=False, dtype=BF16), np.zeros(257, np.int32)

    def loss(x, kernel):
        rows = dense.apply({"params": {"kernel": kernel}}, x[ids])
        return rows.astype(np.float32).sum()

    x, kernel = np.float32([[1 + 2**-10, -1], [0, 0]]), np.ones((2, 1), np.float32)
    assert "for each row" in products(everything(loss), x, kernel)[0]
    value, gradient = jax.value_and_grad(everything(loss))(x, kernel)
    assert value == 0 and gradient.tolist() == [[257, 257], [0, 0]]


ONE_HOTS = [
    lambda ids, count, dtype: jax.nn.one_hot(ids, count, dtype=dtype),
    lambda ids, count, dtype: jnp.moveaxis(jax.nn.one_hot(ids, count, dtype=dtype, axis=0), 0, -1),
    lambda ids, count, dtype: jax.nn.one_hot(ids, count).astype(dtype),
    lambda ids, count, dtype: (ids[..., None] == jnp.arange(count)).astype(dtype),
    lambda ids, count, dtype: jnp.array(lax.iota(np.int32, count) == ids[..., None], dtype),
    lambda ids, count, dtype: jnp.where(ids[..., None] == jnp.arange(count), 1, 0),
]
ONE_HOT_PRODUCTS = {
    "blv,vd->bld": "as a lookup",
    "blv,dv->dbl": "as a lookup",
    "blv,v->bl": "as a lookup",
    "blv,bvd->bld": "as a lookup",
    "blv,bld->vd": "as a sum by ids",
    "blv,dlb->dv": "as a sum by ids",
    "blv,bld->bvd": "as a sum by ids",
}


@pytest.mark.parametrize("seed", range(14))
def test_generated_products_of_one_hot_arrays(seed, at_any_size):
    rng = np.random.default_rng(seed)
    subscripts, outcome = list(ONE_HOT_PRODUCTS.items())[seed % len(ONE_HOT_PRODUCTS)]
    sizes = {"b": 2, "l": 5, "v": 4, "d": 3}
    shape = [sizes[name] for name in subscripts[4:].split("->")[0]]

    def function(dense, ids):
        return jnp.einsum(subscripts, ONE_HOTS[seed % len(ONE_HOTS)](ids, 4, dense.dtype), dense)

    dtype, id_dtype = pick(rng, [np.float32, BF16]), pick(rng, ["int32", "int8", "uint8"])
    arguments = halves(rng, shape, dtype), draw_ids(rng, (2, 5), 4, id_dtype)
    if in_axes := pick(rng, [None, None, (0, 0), (0, None)]):
        arguments, function = stacked(arguments, in_axes), jax.vmap(function, in_axes)
    found = check(nested(function, rng), *arguments)
    assert any(f"taken: {outcome}" in site for site in found), found


def test_a_lookup_reads_only_the_rows_that_it_names(at_any_size):
    table = np.float32([[np.nan, 1], [2, 3], [np.inf, 5]])
    found = everything(lambda ids: jax.nn.one_hot(ids, 3) @ table)(np.int32([1, -1, 3, 2]))
    assert found.tolist() == [[2, 3], [0, 0], [0, 0], [np.inf, 5]]


def test_the_transpose_of_a_half_precision_lookup_is_rounded_once(at_any_size):
    table, ids = jnp.ones((2, 1), BF16), np.zeros(512, np.int32)
    transpose = jax.linear_transpose(everything(lambda x: lookup(x, None, ids)), table)
    assert transpose(jnp.ones((512, 1), BF16))[0].tolist() == [[512], [0]]


# Of a table [4, 2], weights [6, 2] and ids [6].
OF_TWO_DTYPES = {
    "a float32 one-hot array": lambda x, w, ids: jax.nn.one_hot(ids, 4, dtype=np.float32) @ x,
    "booleans": lambda x, w, ids: (ids == jnp.arange(4)[:, None]) @ w,
    "joins of joins": lambda x, w, ids: jnp.hstack([jnp.hstack([x[ids], x[-ids]]), x[ids]]) @ w,
    "a bag": lambda x, w, ids: jnp.einsum(
        "bk,bkd->bd", w, jnp.tile(x, 8)[ids[:, None] + jnp.arange(2)]
    ),
}


@pytest.mark.parametrize("dtypes", [(BF16, np.float32), (np.float32, BF16), (BF16, np.float16)])
@pytest.mark.parametrize("name", OF_TWO_DTYPES)
def test_operands_of_two_dtypes(name, dtypes, rng, at_any_size):
    x, w = halves(rng, (4, 2), dtypes[0]), halves(rng, (6, 2), dtypes[1])
    arguments = x, w, draw_ids(rng, 6, 4, "int32")
    function = OF_TWO_DTYPES[name]
    (site,) = products(everything(function), *arguments)
    assert site.startswith("taken")
    actual = jax.jit(with_gradients(everything(function)))(*arguments)
    types = jax.make_jaxpr(with_gradients(function))(*arguments).out_avals
    assert [jax.typeof(leaf) for leaf in jax.tree.leaves(actual)] == list(types)
    jax.tree.map(assert_equal, actual, in_float64(with_gradients(function), *arguments))


def test_ids_that_are_floats(at_any_size):
    """As Keras gives them to `one_hot`."""

    def function(table, ids):
        return (ids[:, None] == jnp.arange(3, dtype=ids.dtype)).astype(table.dtype) @ table

    arguments = np.float32([[1], [2], [4]]), np.float32([2, 0.5, -0.0, np.nan, 3, -np.inf, 1, 1])
    assert "as a lookup" in check(function, *arguments)[0]


NEAR_MISSES = {
    "a plain product": lambda x, w, ids: x @ w,
    "fewer ids than rows": lambda x, w, ids: x[ids[:3]] @ w,
    "a contraction of the entries": lambda x, w, ids: x[ids].T @ w[ids, :1].repeat(2, 1),
    "a join along the entries": lambda x, w, ids: jnp.concatenate([x[ids], x]) @ w,
    "rows that are joined": lambda x, w, ids: x[ids].reshape(3, 8) @ jnp.tile(w, (2, 1)),
    "a function between": lambda x, w, ids: jnp.abs(x[ids]) @ w,
    "windows": lambda x, w, ids: x[ids, :2] @ w[:2],
    "a count from 1": lambda x, w, ids: (ids[:, None] == jnp.arange(4) + 1) @ x,
    "an inequality": lambda x, w, ids: (ids[:, None] >= jnp.arange(4)) @ x,
    "ids for each class": lambda x, w, ids: (ids[:4] == jnp.arange(4))[None].repeat(2, 0) @ x,
    "all but one": lambda x, w, ids: jnp.where(ids[:, None] == jnp.arange(4), 0, 1) @ x,
    "smoothed labels": lambda x, w, ids: (jax.nn.one_hot(ids, 4, dtype=x.dtype) + 0.5) @ x,
    "a count that is rounded": lambda x, w, ids: (
        ((ids[:, None] + 254).astype(BF16) == jnp.arange(260).astype(BF16)) @ jnp.tile(x, (65, 1))
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_have_no_row(name, rng, at_any_size):
    arguments = halves(rng, (4, 4)), halves(rng, (4, 2)), np.int32([0, 2, 2, 3, 1, 0])
    accelerated = everything(NEAR_MISSES[name], platform="cpu")
    assert products(accelerated, *arguments) == []
    expected = in_float64(NEAR_MISSES[name], *arguments)
    assert_equal(jax.jit(accelerated)(*arguments), expected)


def edge_layer(x, w, ids):
    return jnp.concatenate([x[ids], x[ids[::-1]]], -1) @ w


def lookup(x, w, ids):
    return jax.nn.one_hot(ids, len(x), dtype=x.dtype) @ x


@pytest.mark.parametrize("ids", [[0, 1, 1, 2, 2], [0, 1, 7, 2, 2], [0, -9, 1, 2, 2]])
@pytest.mark.parametrize("function", [edge_layer, lookup])
def test_checkify_finds_the_same_ids(function, ids, rng, at_any_size):
    arguments = halves(rng, (3, 2)), halves(rng, (4, 2)), jnp.int32(np.array(ids))
    errors = [
        checkify.checkify(jax.jit(one), checkify.index_checks)(*arguments)[0].get() is None
        for one in (everything(function), function)
    ]
    assert errors[0] == errors[1]


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_second_derivatives(dtype, rng, at_any_size):
    arguments = halves(rng, (3, 2), dtype), halves(rng, (4, 2), dtype), np.int32([0, 5, 1, 1, -7])

    def twice(function):
        return with_gradients(lambda *given: with_gradients(function)(*given)[1])

    actual = jax.jit(twice(everything(edge_layer)))(*arguments)
    jax.tree.map(assert_equal, actual, in_float64(twice(edge_layer), *arguments))


@pytest.mark.parametrize("function", [edge_layer, lookup])
def test_vmap_and_linear_transpose_outside(function, rng, at_any_size):
    x, w = halves(rng, (3, 2), BF16), halves(rng, (4, 2), BF16)
    ids = draw_ids(rng, (2, 5), 3, "int32")

    def transformed(function):
        def transposed(x, w, ids):
            return jax.linear_transpose(lambda x: function(x, w, ids), x)(function(x, w, ids))

        return jax.vmap(
            lambda *given: (transposed(*given), with_gradients(function)(*given)), (None, None, 0)
        )

    actual = jax.jit(transformed(everything(function)))(x, w, ids)
    jax.tree.map(assert_equal, actual, in_float64(transformed(function), x, w, ids))


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map"])
def test_on_a_mesh(kind, rng, at_any_size):
    data, whole = jax.P("data"), jax.P()

    def function(x, w, ids):
        return jax.vmap(lambda x, ids: edge_layer(x, w, ids) + lookup(x, w, ids))(x, ids)

    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(data, whole, data), out_specs=data)
    with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
        floats = halves(rng, (8, 3, 2), BF16), halves(rng, (4, 2), BF16)
        arguments = *floats, draw_ids(rng, (8, 5), 3, "int32")
        arguments = jax.device_put(arguments, (data, whole, data))
        found = products(everything(function, platform="cuda"), *arguments)
        assert len(found) == 2 and all(site.startswith("taken") for site in found), found
        actual, expected = (
            jax.jit(with_gradients(one))(*arguments) for one in (everything(function), function)
        )
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(assert_equal, actual, expected)


@pytest.mark.parametrize(
    ("function", "rows", "ids", "is_taken"),
    [
        (edge_layer, 40_000, 400_000, True),
        (edge_layer, 380_000, 400_000, False),
        (edge_layer, 10, 100, False),
        (lookup, 50_000, 30_000, True),
        (lookup, 16, 30_000, False),
    ],
)
def test_the_default_choice(function, rows, ids, is_taken):
    shapes = ((rows, 256), BF16), ((512, 256), BF16), ((ids,), np.int32)
    arguments = [jax.ShapeDtypeStruct(*one) for one in shapes]
    loss = jaxops.accelerate(lambda *given: function(*given).sum(), platform="cuda")
    (found,) = sites(jax.grad(loss), *arguments, op="dot_general")
    assert found.startswith("taken") == is_taken, found
