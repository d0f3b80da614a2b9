"""No way of sharding the arguments, and no kind of mesh, changes a result."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._src.core import value_checks
from tests.cases import Case, ids, normal, offsets
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.helpers import round_trip

pytestmark = pytest.mark.every_jax

CASES = [
    Case("embedding", lambda o, t, i: o.embedding(t, i), [(8, 4)], [ids(0, 8, 2, 4)]),
    Case(
        "even_bags",
        lambda o, t, w, i: o.embedding_bag(t, i, per_sample_weights=w, padding_idx=5),
        [(8, 4), (2, 2, 4)],
        [ids(0, 8, 2, 2, 4)],
    ),
    Case(
        "max_bags", lambda o, t, i: o.embedding_bag(t, i, mode="max"), [(8, 4)], [ids(0, 8, 4, 2)]
    ),
    Case("ragged", lambda o, *a: o.embedding_bag(*a), [(8, 4)], [ids(0, 8, 12), offsets(4, 12)]),
    Case("renorm", lambda o, t, i: o.renorm_rows(t, i, 1.25), [(8, 4)], [ids(0, 8, 2, 2)]),
    Case(
        "select",
        lambda o, x, i, j: o.index_select(x, (i, j), axis=1, fill_value=2),
        [(2, 4, 2, 2)],
        [ids(-5, 5, 8), ids(-2, 3, 8)],
    ),
    Case(
        "add",
        lambda o, x, v, i: o.index_add(x, i, v, axis=1),
        [(2, 4, 2, 2), (2,)],
        [ids(-5, 5, 2, 8)],
    ),
    Case(
        "add_sorted",
        lambda o, x, v, i: o.index_add(x, i, v, indices_are_sorted=True),
        [(4, 2), (8, 2)],
        [ids(-5, 5, 8, sort=True)],
    ),
    Case(
        "update",
        lambda o, x, v, i: o.index_update(x, i, v, axis=1),
        [(2, 8, 2), (2, 8, 2)],
        [ids(-9, 9, 8)],
    ),
    Case("min", lambda o, x, i: o.segment_min(x, i, 4, fill_value=1), [(8, 2, 2)], [ids(-1, 5, 8)]),
    Case("softmax", lambda o, x, i: o.segment_softmax(x, i, 3), [(8, 2)], [ids(-1, 4, 8)]),
    Case(
        "heads",
        lambda o, x, w, s, t: o.gather_reduce(x, s, t, 4, weights=w, mode="mean"),
        [(4, 2, 2), (8, 2)],
        [ids(0, 4, 8), ids(-1, 5, 8)],
    ),
    Case(
        "repeat",
        lambda o, x, r: o.repeat_interleave(x, r, 1, output_size=6),
        [(2, 4, 2)],
        [ids(0, 4, 4)],
    ),
    Case("repeat_evenly", lambda o, x: o.repeat_interleave(x, 3), [(2, 4)], []),
    Case(
        "multiply",
        lambda o, x, y: o.multiply(x, y),
        [(4, 1, 2), (4, 2)],
        [],
        plain=lambda _, x, y: x * y,
    ),
    Case(
        "attention",
        lambda o, x, b, s, t: o.gather_attention(x, x, x, s, t, bias=b),
        [(4, 4, 2), (8, 4)],
        [ids(0, 4, 8), ids(-1, 5, 8)],
    ),
    Case("scan", lambda o, a, b: o.linear_scan(a / 2, b, axis=1), [(6, 1), (2, 6, 4)], []),
    Case("scan_constant", lambda o, a, *b: o.linear_scan(a / 2, *b), [(4,), (6, 2, 4), (2, 4)], []),
]


def random_spec(rng, shape):
    """Each axis of a 2 x 2 mesh divides one of the array's, or none."""
    axes = [[] for _ in shape]
    for name in rng.permutation(["a", "b"]):
        axis = rng.integers(len(shape) + 1)
        if axis < len(shape) and shape[axis] % (2 << len(axes[axis])) == 0:
            axes[axis].append(str(name))
    return jax.P(*(tuple(own) or None for own in axes))


def value_and_gradients(function, count, *arrays):
    def loss(*floats):
        out = function(*floats, *arrays[count:])
        return jnp.sin(out).sum(), out

    gradients, out = jax.grad(loss, range(count), has_aux=True)(*arrays[:count])
    return out, *gradients


def check(case, rng, place, wrap=jax.jit, implementation=None):
    floats, integers = case.draw(rng)
    function = functools.partial(value_and_gradients, case.op(implementation), len(floats))
    actual = wrap(function)(*map(place, floats + integers))
    out = case.oracle(*floats, *integers)
    assert_all_close(actual, [out, *case.oracle_gradient(floats, integers, np.cos(out))], 64)


@pytest.mark.parametrize(("kind", "seed"), [("explicit", 0), ("explicit", 1), ("auto", 2)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_random_layouts(case, kind, seed, cpu_module):
    rng = np.random.default_rng([seed, CASES.index(case)])
    with jax.set_mesh(make_mesh(kind, a=2, b=2)):
        check(case, rng, lambda a: jax.device_put(a, random_spec(rng, a.shape)), jax.jit, "native")


@pytest.mark.parametrize(
    ("table", "indices"), [((8, 4), (0, 2)), ((8, 4), (4, 0)), ((8, 0), (4, 2))]
)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_empty_arrays(table, indices, mode, cpu_module):
    def function(table, indices):
        return jaxops.embedding_bag(table, indices, mode=mode, implementation="native")

    with jax.set_mesh(make_mesh("explicit", data=2, model=2)):
        arrays = jax.device_put(
            (np.ones(table), np.zeros(indices, np.int32)), (jax.P("model"), DATA)
        )
        results = jax.jit(functools.partial(value_and_gradients, function, 1))(*arrays)
    assert_all_close(results, [np.zeros((indices[0], table[1])), np.zeros(table)])


def _place(mesh, table=WHOLE, batch=DATA):
    return lambda array: jax.device_put(
        array, jax.NamedSharding(mesh, table if array.shape == (8, 4) else batch)
    )


def test_eagerly_and_without_a_current_mesh(rng):
    mesh, (floats, integers) = make_mesh("explicit", data=2, model=2), CASES[1].draw(rng)
    arrays = map(_place(mesh, jax.P("model")), floats + integers)
    assert_close(CASES[1].op(None)(*arrays), CASES[1].oracle(*floats, *integers))


def test_a_mesh_with_both_kinds_of_axes(rng):
    mesh = make_mesh("explicit", data=2, model=2).update(
        axis_types=(AxisType.Explicit, AxisType.Auto)
    )
    with jax.set_mesh(mesh):
        check(CASES[1], rng, _place(mesh, jax.P("model")))


def test_an_explicit_axis_inside_shard_map(rng, cpu_module):
    mesh = make_mesh("explicit", data=2, model=2)

    def call(ops, *arrays):
        options = {"in_specs": (WHOLE, DATA, DATA), "out_specs": DATA, "axis_names": {"data"}}
        return jax.shard_map(functools.partial(CASES[1].call, ops), **options)(*arrays)

    case = Case("nested", call, CASES[1].float_shapes, CASES[1].integers, plain=CASES[1].call)
    with jax.set_mesh(mesh):
        check(case, rng, _place(mesh, jax.P("model")), implementation="native")


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
def test_export(kind, best, rng):
    def exported(function):
        return lambda *arrays: round_trip(function, *arrays, platforms=["cpu"])(*arrays)

    check(CASES[2], rng, _place(make_mesh(kind), DATA), exported, best)


def test_an_auto_mesh_gets_the_kernels_where_its_axes_are_made_explicit(rng, cpu_module):
    (table,), (indices,) = CASES[2].draw(rng)
    lookup = jax.sharding.explicit_axes(CASES[2].op("native"), in_sharding=(WHOLE, DATA))
    with jax.set_mesh(make_mesh("auto")):
        program = Program.of(lookup, table, jax.device_put(indices, DATA))
    assert_close(program.result, CASES[2].oracle(table, indices))
    assert program.is_native() and program.all_reduces() == []


def test_forward_mode_and_second_derivatives(rng, cpu_module):
    (table, weights), (indices,) = CASES[1].draw(rng)
    direction = normal(rng, table.shape)

    def along(table, weights, indices, direction):
        def gradient(table):
            return value_and_gradients(CASES[1].op("native"), 2, table, weights, indices)[1:]

        return jax.jvp(gradient, [table], [direction])[1]

    arrays = table, weights, indices, direction
    expected, mesh = jax.jit(along)(*arrays), make_mesh("explicit", data=2, model=2)
    with jax.set_mesh(mesh):
        assert_all_close(jax.jit(along)(*map(_place(mesh, jax.P("model")), arrays)), expected, 64)


@pytest.mark.parametrize("kind", ["explicit", "auto"], indirect=True)
def test_debug_checks(kind):
    table, indices = jax.device_put((np.ones((8, 2)), np.array([0, 1, 8, 2])), DATA)
    with jaxops.debug_checks(), pytest.raises(Exception, match=r"indices\[2\] is 8"):
        jax.jit(jaxops.embedding)(table, indices).block_until_ready()


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [{"a", "b"}, {"a"}], ids=["manual", "partly manual"])
def test_debug_checks_in_shard_map_raise_on_every_device(axes, check_vma, monkeypatch):
    """Otherwise the others would wait in the sum."""
    refusals, refuse = [], value_checks._refuse

    def counting(op, name, array, is_bad, rule):
        refusals.append(is_bad.any())
        refuse(op, name, array, is_bad, rule)

    def total(ids):
        return jax.lax.psum(jaxops.embedding(np.float32([[1], [10]]), ids), "a")

    monkeypatch.setattr(value_checks, "_refuse", counting)
    with jax.set_mesh(make_mesh("explicit", a=2, b=2)), jaxops.debug_checks():
        options = {"axis_names": axes, "check_vma": check_vma}
        run = jax.jit(jax.shard_map(total, in_specs=jax.P("a"), out_specs=WHOLE, **options))
        assert_close(run(jax.device_put(np.int32([0, 1, 1, 1]), jax.P("a"))), [[11], [20]])
        with pytest.raises(Exception, match=r"indices\[1\] is 8"):
            run(jax.device_put(np.int32([0, 1, 1, 8]), jax.P("a"))).block_until_ready()
        deadline = time.monotonic() + 30  # The first error does not wait for the others.
        while sum(refusals) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert sum(refusals) == 4


def test_the_default_for_gpus_is_the_kernels_on_each_shard(cuda_module):
    mesh = make_mesh("explicit", data=2, model=2).abstract_mesh
    table, indices = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(axis)))
        for shape, dtype, axis in [((1000, 64), np.float32, "model"), ((32, 5), np.int32, "data")]
    )
    traced = jax.jit(jaxops.embedding_bag).trace(table, indices)
    (call,) = (
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "@jaxops_rows_map" in line
    )
    assert "500x" in call and "1x80xi32" in call


def test_coordinates_on_different_axes():
    with jax.set_mesh(make_mesh("explicit", a=2, b=2)):
        coordinates = jax.device_put((np.array([0, 1]), np.array([2, 0])), (jax.P("a"), jax.P("b")))
        assert_close(jaxops.index_select(np.arange(6).reshape(2, 3), coordinates), [2, 3])


def test_reduced_axes_are_refused():
    with jax.set_mesh(make_mesh("explicit")), pytest.raises(ValueError, match="Reshard it"):
        jaxops.embedding(jax.device_put(np.ones((4, 2)), jax.P(reduced={"data"})), [0])
