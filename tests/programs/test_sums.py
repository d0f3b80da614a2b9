"""Generated programs of gathers and scatter-adds. Their numbers sum exactly, in any order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jaxops
from jaxops._src.programs.sums import fusion
from tests.programs.helpers import sites, with_gradients
from tests.programs.sum_checks import MODES, check, draw_ids, everything, halves, nested, pick
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_equal

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("seed", range(24))
def test_generated_reads_and_writes(seed):
    rng = np.random.default_rng(seed)
    shape, entries = rng.integers(2, 5, rng.integers(1, 5)), pick(rng, [(6,), (2, 3), (3, 1, 2)])
    axes = sorted(rng.choice(len(shape), rng.integers(1, min(len(shape), 2) + 1), replace=False))
    dtype, mode = pick(rng, [np.float32, np.float32, jnp.bfloat16, np.float16]), MODES[seed % 4]
    options = {"mode": mode, "wrap_negative_indices": bool(rng.integers(2))}
    options["indices_are_sorted"] = bool(rng.integers(2))  # a false promise
    fill, kind = pick(rng, [None, 0, 1.5]), pick(rng, ["int32", "int8", "uint8", "uint32"])

    def at(x, ids):
        return x.at[tuple(ids[axes.index(a)] if a in axes else slice(None) for a in range(x.ndim))]

    def function(x, ids):
        rows = at(x, ids).get(**options, fill_value=fill)
        update = at(x, ids).subtract if seed % 5 == 0 else at(x, ids).add
        return rows if seed % 3 == 0 else update(jnp.nan_to_num(rows) + 1, **options)

    x, ids = halves(rng, shape, dtype), [draw_ids(rng, entries, shape[a], kind) for a in axes]
    if in_axes := pick(rng, [None, (0, 0), (None, 0), (0, None), (-1, 0)]):
        x = x if in_axes[0] is None else np.stack([x, x[::-1]], in_axes[0])
        ids = ids if in_axes[1] is None else [np.stack([own, own[::-1]]) for own in ids]
        function = jax.vmap(function, in_axes)
    check(nested(function, rng), x, ids)


@pytest.mark.parametrize("seed", range(24))
def test_generated_chains(seed):
    rng = np.random.default_rng(seed)
    width, dtype = pick(rng, [(), (3,), (2, 3)]), pick(rng, [np.float32, np.float32, jnp.bfloat16])
    shapes = [(7, *width[:n], *[1] * (len(width) - n)) for n in range(len(width) + 1)]
    weights = [halves(rng, pick(rng, [*shapes, ()]), dtype) for _ in range(rng.integers(3))]
    read, write, fill = MODES[seed % 4], pick(rng, MODES), pick(rng, [None, 0, 1.5])
    masks, has_base = rng.integers(2, size=2)

    def function(x, weights, sources, targets, mask):
        messages = x.at[sources].get(mode=read, fill_value=fill)
        for i, weight in enumerate(weights):
            messages = weight * messages if i else messages * weight
        if masks:
            messages = jnp.where(mask.reshape(shapes[0]), messages, 0)
        if has_base:
            update = x.at[targets].subtract if seed % 3 == 0 else x.at[targets].add
            return update(messages, mode=write)
        return jax.ops.segment_sum(messages, targets, 5, mode=write)

    arguments = [halves(rng, (4, *width), dtype), weights, draw_ids(rng, 7, 4), draw_ids(rng, 7, 4)]
    arguments.append(rng.random(7) < 0.7)
    if in_axes := pick(rng, [None, None, (0, 0, 0, 0, 0), (0, None, None, None, None)]):
        arguments = [
            own if axis is None else jax.tree.map(lambda a: np.stack([a, np.flip(a)]), own)
            for own, axis in zip(arguments, in_axes, strict=True)
        ]
        function = jax.vmap(function, in_axes)
    found = check(nested(function, rng), *arguments)
    assert in_axes or any("as gather_reduce" in site for site in found), found


@pytest.mark.parametrize("seed", range(12))
def test_generated_bags(seed):
    rng = np.random.default_rng(seed)
    entries, width = pick(rng, [(5,), (3, 4), (2, 3, 2)]), pick(rng, [(16,), (2, 8)])
    axes = tuple(rng.choice(len(entries), rng.integers(len(entries)) + 1, replace=False).tolist())
    dtype, fill = pick(rng, [np.float32, jnp.bfloat16, np.float16]), pick(rng, [None, 0, 1.5])
    by_entry = (*entries, *[1] * len(width))
    shapes = [by_entry, (*entries, *width[:-1], 1)]
    weights = [halves(rng, pick(rng, shapes), dtype) for _ in range(rng.integers(2))]

    def function(x, weights, ids, mask):
        rows = x.at[ids].get(mode=MODES[seed % 4], fill_value=fill)
        rows = functools.reduce(jnp.multiply, weights, rows)
        return (jnp.where(mask, rows, 0) if seed % 3 == 0 else rows).sum(axes)

    arguments = [halves(rng, (4, *width), dtype), weights, draw_ids(rng, entries, 4)]
    arguments.append(rng.random(by_entry) < 0.7)
    if seed % 5 == 0:
        arguments = jax.tree.map(lambda array: np.stack([array, np.flip(array)]), arguments)
        function = jax.vmap(function)
    found = check(nested(function, rng), *arguments)
    assert any("as embedding_bag" in site for site in found), found


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_batched", [False, True])
def test_the_gradient_of_a_large_bag_reads_each_cotangent_in_place(
    axis, is_batched, rng, monkeypatch
):
    monkeypatch.setattr(fusion, "MOST_ADDED_BYTES", 0)

    def function(cotangents, weights, ids):
        rows = jnp.expand_dims(cotangents, axis) * weights[..., None]
        return jnp.zeros((4, 2), rows.dtype).at[ids].add(rows)

    arguments = halves(rng, (3, 2)), halves(rng, (3, 3)), draw_ids(rng, (3, 3), 4, "int32")
    if is_batched:
        arguments = [np.stack([array, np.flip(array)]) for array in arguments]
        function = jax.vmap(function)
    assert "as gather_reduce" in check(function, *arguments)[0]


@pytest.mark.parametrize(("count", "is_squared"), [(40, True), (1200, False)])
def test_long_products_before_a_sum(count, is_squared):
    """A search that forks at each square would never end, and one that recurses would overflow."""

    def function(x, ids):
        rows = x[ids]
        for _ in range(count):
            rows = lax.mul(rows, rows if is_squared else np.float32(-1))
        return jax.ops.segment_sum(rows, ids, 3)

    x, ids = np.ones((3, 2), np.float32), np.int32([2, 0, 2])
    assert everything(function)(x, ids)[:, 0].tolist() == [1, 0, 2]


@pytest.mark.parametrize("mode", ["promise_in_bounds", "clip", "fill"])
def test_coordinates_that_also_name_a_whole_axis(mode, rng):
    """As `vmap` makes of one row's `dynamic_slice`."""

    def function(x, ids):
        rows = lax.gather(x, ids, lax.GatherDimensionNumbers((1, 2), (), (1, 0)), (1, 3), mode=mode)
        return lax.scatter_add(
            x, ids[::-1], rows, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)), mode=mode
        )

    ids = np.stack([[0, 0, 0, 1, -1, 0, 0, 0], draw_ids(rng, 8, 4, "int32")], 1, dtype=np.int32)
    check(function, halves(rng, (4, 3)), ids)


def test_a_narrow_table_summed_wide(rng):
    def function(x, sources, targets):
        rows = jnp.take(x, sources, axis=0).astype(jnp.promote_types(x.dtype, np.float32))
        return jax.ops.segment_sum(rows, targets, 5)

    found = check(function, halves(rng, (4, 3), jnp.bfloat16), *draw_ids(rng, (2, 9), 4, "int32"))
    assert "as gather_reduce" in found[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, ids: x[ids, :2], "window"),
        (lambda x, ids: x.at[ids, 1:].add(1), "window"),
        (lambda x, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 2))(ids), "window"),
        (lambda x, ids: x.at[ids[:1]].add(1), "no two"),
        (lambda x, ids: x.at[ids[:2]].get(unique_indices=True), "no two"),
        (lambda x, ids: x * jnp.zeros((4, 3), int).at[ids].add(1), "dtype is int"),
        (lambda x, ids: x.at[ids[:0]].add(1) + x[ids[:0]].sum(), None),
    ],
)
def test_what_is_left_alone(function, reason, rng):
    found = check(function, halves(rng, (4, 3)), np.int32([3, 1, 1, 7]), is_taken=False)
    assert reason is None or reason in found[0]


def test_weak_types_stay_weak():
    def function(ids):
        return jnp.broadcast_to(1.5, (4, 2)).at[ids].add(1.0), jnp.broadcast_to(1.5, (4, 2))[ids]

    ids = np.int32([1, 1, 3])
    actual, expected = everything(function)(ids), function(ids)
    assert any(site.startswith("taken") for site in sites(everything(function), ids))
    assert [*map(jax.typeof, actual)] == [*map(jax.typeof, expected)]
    jax.tree.map(assert_equal, actual, expected)


def message_passing(x, weights, sources, targets):
    return jax.ops.segment_sum(x[sources] * weights[:, None], targets, len(x))


def draw_graph(rng):
    return halves(rng, (4, 8)), halves(rng, 12), *draw_ids(rng, (2, 12), 4, "int32")


def test_in_a_while_loop_and_under_a_custom_vjp(rng):
    x, *graph = draw_graph(rng)

    @jax.custom_vjp
    def layer(x):
        return message_passing(x, *graph)

    layer.defvjp(lambda x: (layer(x), None), lambda _, cotangent: (3 * cotangent,))

    def looped(x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1])), (0, x))[1]

    assert sites(everything(looped), x) == ["taken: as gather_reduce: reproducible is set"]
    assert_equal(everything(looped)(x), looped(x))
    assert_equal(jax.grad(lambda x: everything(layer)(x).sum())(x), np.full(x.shape, 3))


def test_second_derivatives_and_vmap_outside(rng):
    x, *graph = draw_graph(rng)

    def transformed(function):
        hessian = jax.hessian(lambda x, w: (function(x, w, *graph[1:]) ** 2).sum(), (0, 1))
        return jax.jit(jax.vmap(hessian, (0, None)))(np.stack([x, -x]), graph[0])

    jax.tree.map(
        assert_equal, transformed(everything(message_passing)), transformed(message_passing)
    )


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "unchecked"])
def test_on_a_mesh(kind, rng):
    arguments, data, whole = draw_graph(rng), jax.P("data"), jax.P()
    specs = whole, data, data, data

    def on_explicit_axes(x, weights, sources, targets):
        rows = x.at[sources].get(out_sharding=data)
        return x.at[targets].add(rows * weights[:, None], out_sharding=whole), rows

    def on_a_shard(x, *graph):
        return lax.psum(message_passing(x, *graph), "data"), x[graph[1]]

    function = {"explicit": on_explicit_axes, "auto": message_passing}.get(kind)
    options = {"in_specs": specs, "out_specs": (whole, data), "check_vma": kind == "shard_map"}
    function = function or jax.shard_map(on_a_shard, **options)
    with jax.set_mesh(make_mesh("auto" if kind == "auto" else "explicit")):
        arguments = jax.device_put(arguments, specs)
        found = sites(with_gradients(everything(function, platform="cuda")), *arguments)
        assert found and all(site.startswith("taken") for site in found)
        actual, expected = (
            jax.jit(with_gradients(f))(*arguments) for f in (everything(function), function)
        )
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(assert_equal, actual, expected)


@pytest.mark.quick
def test_the_gradient_of_a_half_precision_embed_is_exact():
    embed, ids = linen.Embed(3, 2, param_dtype=jnp.bfloat16), np.ones(1024, np.int32)
    variables = embed.init(jax.random.key(0), ids)

    def loss(variables):
        return embed.apply(variables, ids).astype(np.float32).sum()

    for gradient in (jax.grad(jaxops.accelerate(loss)), jaxops.accelerate(jax.grad(loss))):
        assert gradient(variables)["params"]["embedding"][:, 0].tolist() == [0, 1024, 0]
