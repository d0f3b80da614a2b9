"""A sum takes no more memory under `accelerate`. These programs are compiled, and never run."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.programs.helpers import lowered_for_cuda, sites

S = jax.ShapeDtypeStruct
ALLOWANCE = 2**28
BAGS = S((100_000, 128), np.float32), S((16_384, 100), np.int32), S((16_384, 100), np.float32)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def padded_bags(table, ids, weights):
    bags = (jnp.take(table, ids, 0) * weights[..., None]).sum(1)
    return jnp.mean((bags / weights.sum(1, keepdims=True)) ** 2)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_bag_never_holds_its_rows(dtype):
    table, ids, weights = BAGS
    arguments = table.update(dtype=dtype), ids, weights.update(dtype=dtype)
    step = jax.value_and_grad(jaxops.accelerate(padded_bags, platform="cuda"), (0, 2))
    (site,) = sites(step, *arguments)
    assert site.startswith("taken: as embedding_bag")
    assert "16384x100x128x" not in lowered_for_cuda(step, *arguments)
    assert temporary_bytes(step, *arguments) < ALLOWANCE


def test_nor_does_a_bags_gradient_that_was_taken_first():
    step = jaxops.accelerate(jax.value_and_grad(padded_bags), platform="cuda")
    assert all(site.startswith("taken") for site in sites(step, *BAGS))
    assert temporary_bytes(step, *BAGS) < ALLOWANCE


def bag(table, ids):
    return jnp.tanh(table[ids].sum(1))


def rows(table, ids):
    return jnp.tanh(jnp.take(table, ids, 0))


def dots(table, ids):
    return jnp.tanh((table[ids] * table[ids[::-1]]).sum(-1))


def messages(table, ids):
    return jnp.tanh(jax.ops.segment_sum(table[ids.ravel()], ids.ravel() % 4096, 4096))


# Of a function that looks rows up, its table, and ids for 8 calls.
SHARED = {
    "twice": lambda f, table, ids: f(table, ids[0]).sum() + f(table, ids[1]).sum(),
    "tied": lambda f, table, ids: f(table, ids[0]).sum() + jnp.tanh(table @ table[0]).sum(),
    "scan": lambda f, table, ids: jax.lax.map(lambda ids: f(table, ids).sum(), ids).sum(),
    "checkpoints": lambda f, table, ids: jax.lax.map(
        jax.checkpoint(lambda ids: jax.jit(f)(table, ids).sum()), ids
    ).sum(),
}
LARGE_TABLE, CALLS = S((2**21, 64), np.float32), S((8, 4096, 32), np.int32)


@pytest.mark.every_jax
@pytest.mark.parametrize("lookup", [bag, messages])
@pytest.mark.parametrize("name", SHARED)
def test_the_gradients_of_a_large_table_are_added_in_place(name, lookup):
    loss = functools.partial(SHARED[name], lookup)
    plain = temporary_bytes(jax.grad(loss), LARGE_TABLE, CALLS)
    for step in (jax.grad(jaxops.accelerate(loss)), jaxops.accelerate(jax.grad(loss))):
        assert temporary_bytes(step, LARGE_TABLE, CALLS) <= plain + ALLOWANCE


@pytest.mark.parametrize("lookup", [bag, rows, dots, messages])
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_kernel_writes_the_gradient_of_a_shared_table_only_if_it_is_small(is_large, name, lookup):
    table = S((2**21 + 1 if is_large else 2**19, 64), jnp.bfloat16)
    step = jax.grad(jaxops.accelerate(functools.partial(SHARED[name], lookup), platform="cuda"))
    calls = re.findall(r"custom_call @jaxops_.*", lowered_for_cuda(step, table, CALLS))
    assert any(f"{len(table)}x" in call.rpartition("->")[2] for call in calls) != is_large


@pytest.mark.parametrize(("count", "form"), [(3, "taken"), (4, "left")])
def test_the_gradients_of_several_lookups_count_together(count, form):
    def loss(table, ids):
        return sum(bag(table * 2, ids[i]).sum() for i in range(count))

    step = jax.grad(jaxops.accelerate(loss, platform="cuda"))
    found = sites(step, S((2**20, 64), jnp.bfloat16), CALLS)
    assert {site.split(":")[0] for site in found} == {form}


def test_a_sum_is_added_to_a_large_array_in_place():
    def update(table, values, ids):
        return table + jax.jit(jax.ops.segment_sum, static_argnums=2)(values, ids, len(table))

    arguments = LARGE_TABLE, S((2**20, 64), np.float32), S((2**20,), np.int32)
    (site,) = sites(jaxops.accelerate(update, platform="cuda"), *arguments)
    assert site.startswith("left") and "adds to in place" in site
    (site,) = sites(jaxops.accelerate(update, platform="cuda", reproducible=True), *arguments)
    assert site.startswith("taken")


def each_read_once(tables, ids):
    return sum(bag(table, ids[i]).sum() for i, table in enumerate(tables))


def beside_larger_arrays(tables, ids):
    logits = (bag(tables[0], ids[0]) + bag(tables[0], ids[1]))[:256] @ tables[0].T
    return jnp.tanh(logits).sum()


@pytest.mark.parametrize("loss", [each_read_once, beside_larger_arrays])
def test_large_tables_that_keep_the_promise_are_taken(loss):
    step = jax.grad(jaxops.accelerate(loss, platform="cuda"))
    found = sites(step, [S((2**22, 64), jnp.bfloat16)] * 2, CALLS)
    assert {site.split(":")[0] for site in found} == {"taken"}


def outer_products(x, ids, y):
    return jax.ops.segment_sum(x[:, :, None] * y[:, None, :], ids, 1000).sum()


def reduced_rows(x, ids, y):
    return jnp.tanh(jnp.tile(x[:1000], 32)[ids]).sum()


@pytest.mark.parametrize("function", [outer_products, reduced_rows])
def test_a_site_that_would_build_what_xla_fuses_is_left(function):
    rows = S((2**18, 32), jnp.bfloat16)
    arguments = rows, S((2**18,), np.int32), rows

    def report(**options):
        accelerated = jaxops.accelerate(function, platform="cuda", **options)
        return jaxops.explain(jax.value_and_grad(accelerated), *arguments)

    (left,) = report().rows
    assert left.form == "left" and "537 MB" in left.reason
    (taken,) = [row for row in report(reproducible=True).rows if row.form == "taken"]
    assert taken.memory == 2**29 and "+536.9 MB" in str(report(reproducible=True))


def test_rows_that_xla_holds_too_are_taken():
    def loss(x, ids, w):
        return jax.ops.segment_sum(jnp.tanh(jax.nn.relu(x[ids]) @ w), ids, 1000).sum()

    arguments = S((1000, 1024), jnp.bfloat16), S((2**18,), np.int32), S((1024, 1024), jnp.bfloat16)
    step = jax.value_and_grad(jaxops.accelerate(loss, platform="cuda"))
    assert [site.split(":")[0] for site in sites(step, *arguments)] == ["taken", "taken"]


# Of rows [edges, 4, 64], weights of that shape, and a matrix. Does the kernel get them as they lie?
WEIGHTS_FOR_EACH_FEATURE = {
    "an argument": (lambda rows, w, m: rows * w, True),
    "a product's result": (lambda rows, w, m: rows * jnp.tanh(w @ m), True),
    "the same for all heads": (lambda rows, w, m: rows * w[:, :1], False),
    "two weights": (lambda rows, w, m: rows * w * w[:, :1, :1], False),
    "a divisor": (lambda rows, w, m: rows / w, False),
    "a function of an argument": (lambda rows, w, m: rows * jnp.tanh(w), False),
}


@pytest.mark.parametrize("name", WEIGHTS_FOR_EACH_FEATURE)
def test_large_weights_that_xla_never_builds_are_left(name):
    weigh, is_taken = WEIGHTS_FOR_EACH_FEATURE[name]

    def function(x, w, m, ids):
        return jax.ops.segment_sum(weigh(x[ids], w, m), ids, len(x))

    floats = [S(shape, jnp.bfloat16) for shape in [(1000, 4, 64), (2**20, 4, 64), (64, 64)]]
    accelerated = jaxops.accelerate(function, platform="cuda")
    (site,) = sites(accelerated, *floats, S((2**20,), np.int32), op="scatter-add")
    assert ("taken: as gather_reduce" if is_taken else "537 MB that XLA never builds") in site


@pytest.mark.parametrize(("short", "form"), [(4, "taken"), (64, "left")])
def test_outer_products_count_the_entries_that_they_add(short, form):
    long, ids = S((2**19, 64), jnp.bfloat16), S((2**19,), np.int32)
    accelerated = jaxops.accelerate(outer_products, platform="cuda")
    (site,) = sites(accelerated, long, ids, S((2**19, short), jnp.bfloat16))
    assert site.startswith(form)


@pytest.mark.parametrize(("rows", "form"), [(2**10, "taken"), (2**21, "left")])
def test_a_subtraction_counts_its_negated_table(rows, form):
    def function(base, x, ids):
        return base.at[ids].subtract(x[ids])

    floats = S((1000, 128), jnp.bfloat16), S((rows, 128), jnp.bfloat16)
    accelerated = jaxops.accelerate(function, platform="cuda")
    (site,) = sites(accelerated, *floats, S((2**22,), np.int32), op="scatter-sub")
    assert site.startswith(form)
