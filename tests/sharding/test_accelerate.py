"""`accelerate` takes on a mesh what it takes on one device, and gathers nothing for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.core import auto_axes, sharding
from jaxops._src.primitives.loop import forced_team
from jaxops._src.primitives.loop.reading import examples
from jaxops._src.programs.sums import outer_products
from tests.cases import normal
from tests.loops import emulation
from tests.programs.helpers import in_float64, with_gradients
from tests.programs.loop_checks import for_cuda
from tests.programs.sum_checks import halves
from tests.sharding import programs
from tests.sharding.meshes import DATA, WHOLE, Program, make_mesh
from tests.sharding.programs import LOOPS, SPECS, SUMS
from tests.tolerance import assert_close, assert_close_after_steps

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("cpu_module", "as_users_write")]


@pytest.fixture(params=["explicit", "auto"])
def kind(request):
    return request.param


def forms(function, *arguments):
    return [(row.op, row.form) for row in jaxops.explain(function, *arguments).rows]


def assert_same(actual, expected):
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 576), actual, expected)


def assert_sums(actual, expected):
    jax.tree.map(lambda *pair: assert_close(*pair, 1024), actual, expected)


def check_on_mesh(kind, ours, plain, arguments, specs=SPECS, check=assert_same):
    """Both passes. Returns the program, whose sites must be those of one device."""
    ours, plain = with_gradients(ours), with_gradients(plain)
    expected, on_one_device = in_float64(plain, *arguments), forms(ours, *arguments)
    assert "taken" in dict(on_one_device).values()
    with jax.set_mesh(make_mesh(kind)):
        placed = jax.device_put(arguments, specs)
        assert forms(ours, *placed) == on_one_device
        assert jax.eval_shape(ours, *placed) == jax.eval_shape(plain, *placed)
        program = Program.of(ours, *placed)
    check(program.result, expected)
    return program


@pytest.mark.parametrize("name", SUMS)
def test_sums(name, kind, rng):
    function, op = SUMS[name]
    arguments = halves(rng, (6, 32)), *rng.integers(0, 6, (2, 8, 5), np.int32)
    ours = jaxops.accelerate(function, reproducible=True, platform="cpu")
    assert (op, "kernel") in forms(ours, *arguments) or name == "lookup"
    program = check_on_mesh(kind, ours, function, arguments, (WHOLE, DATA, DATA), assert_sums)
    assert program.is_native() and " scatter(" not in program.text
    assert max(program.all_reduces()) == arguments[0].size


def _outer_sum(table, long, short, ids):
    options = {"out_sharding": WHOLE} if jax.typeof(ids).sharding.mesh.explicit_axes else {}
    return table.at[ids].add(long[:, :, None] * short[:, None, :], **options)


def _gathered_matrices(table, long, short, ids):
    options = {"out_sharding": DATA} if jax.typeof(ids).sharding.mesh.explicit_axes else {}
    matrices = table.at[ids].get(**options)
    return (matrices * long[:, :, None]).sum(1), (matrices * short[:, None, :]).sum(2)


@pytest.mark.parametrize("function", [_outer_sum, _gathered_matrices])
def test_outer_products(function, kind, rng, monkeypatch):
    monkeypatch.setattr(outer_products, "LEAST_BYTES", 0)
    arguments = [halves(rng, shape) for shape in ((6, 64, 4), (40, 64), (40, 4))]
    arguments.append(rng.integers(-6, 6, 40, np.int32))
    ours = jaxops.accelerate(function, reproducible=True, platform="cpu")
    assert "with no array of" in str(jaxops.explain(ours, *arguments))
    specs = WHOLE, DATA, DATA, DATA
    program = check_on_mesh(kind, ours, function, tuple(arguments), specs, assert_sums)
    assert program.is_native() and " scatter(" not in program.text
    assert max(program.all_reduces()) == arguments[0].size


def test_a_sum_is_costed_by_one_shard(kind):
    """On a CPU, a kernel sums rows of 256 from 2^20 elements on."""
    ours = with_gradients(jaxops.accelerate(programs.lookup, platform="cpu"))

    def form(count, mesh):
        with jax.set_mesh(mesh):
            ids = jax.device_put(jnp.zeros(count, np.int32), DATA if mesh else None)
            return dict(forms(ours, jnp.zeros((9, 256)), ids, ids))["gather"]

    mesh = make_mesh(kind)
    assert [form(2**12, None), form(2**12, mesh), form(2**14, mesh)] == ["taken", "left", "taken"]


def test_a_table_by_rows_stays_divided(kind, rng):
    arguments = halves(rng, (52, 32)), *rng.integers(0, 52, (2, 8, 2), np.int32)
    ours = jaxops.accelerate(programs.bags, reproducible=True, platform="cpu")
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        placed = jax.device_put(arguments, (jax.P("model"), DATA, DATA))
        shardings = (DATA, ({0: jax.P("model")},))
        program = Program.of(with_gradients(ours), *placed, out_shardings=shardings)
    assert_same(program.result, in_float64(with_gradients(programs.bags), *arguments))
    assert program.is_native() and not program.holds(52, 32)


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name, kind, rng):
    plain = LOOPS[name]
    program = check_on_mesh(kind, for_cuda(plain.function), plain.function, plain.draw(rng))
    assert program.all_reduces()


@pytest.mark.parametrize("name", ["custom_rules", "returns", "pendulum"])
def test_loops_of_one_example_under_vmap(name, kind, rng):
    def mapped(function):
        return jax.vmap(lambda w, x: function(w, x[None])[0], (None, 0))

    plain = LOOPS[name]
    ours = mapped(for_cuda(plain.function))
    assert check_on_mesh(kind, ours, mapped(plain.function), plain.draw(rng)).all_reduces()


@pytest.mark.parametrize("name", LOOPS)
def test_the_same_engines_where_only_the_arguments_name_the_mesh(name, kind, rng):
    arguments, mesh = LOOPS[name].draw(rng), make_mesh(kind)
    ours = with_gradients(for_cuda(LOOPS[name].function))
    placed = jax.device_put(arguments, tuple(jax.NamedSharding(mesh, spec) for spec in SPECS))
    assert forms(ours, *placed) == forms(ours, *arguments)


def test_a_state_that_starts_on_no_mesh(rng):
    def function(x):
        return programs.over_time(lambda total, x: (x + total / 2,) * 2, jnp.zeros((8, 4)), x)

    _, x = LOOPS["returns"].draw(rng)
    ours = with_gradients(for_cuda(function))
    placed = jax.device_put(x, jax.NamedSharding(make_mesh("auto"), DATA))
    assert forms(ours, placed) == forms(ours, x)
    assert_same(jax.jit(ours)(placed), in_float64(with_gradients(function), x))


def test_an_lstm_runs_on_the_cpu_kernels(kind, rng):
    ours = jaxops.accelerate(programs.lstm, platform="cpu")
    program = check_on_mesh(kind, ours, programs.lstm, LOOPS["lstm"].draw(rng))
    assert program.kernels() == {"jaxops_recurrence_forward", "jaxops_recurrence_backward"}
    assert sum(program.all_reduces()) == np.prod(LOOPS["lstm"].weights)


@pytest.fixture
def launches(monkeypatch):
    """Of emulated loop kernels. `shard_map` divides them, as XLA's callback can hold no other."""
    if jax.default_backend() == "gpu":
        pytest.skip("loop kernels are emulated only where there is no GPU")
    counts = []

    def in_shard_map(call, operands, fallback, devices):
        batch = next(names for layout in call.dimensions for names in layout if names)
        split = call.split(jax.sharding.get_abstract_mesh(), {batch[0]: ("data",)})
        counts.append(len(devices))
        return sharding.on_each_shard(call.on_shards(split), operands, split)

    emulation.install(monkeypatch)
    monkeypatch.setattr(auto_axes, "run", in_shard_map)
    yield counts
    jax.clear_caches()  # They hold an emulated kernel.


def test_a_loop_kernel_on_each_shard(launches, rng):
    function = programs.pendulum
    check_on_mesh("auto", for_cuda(function), function, LOOPS["pendulum"].draw(rng))
    assert launches == [4, 4]


def _is_lean_only_in_tiles(program, tiles, shares):
    return all(tile > 1 or not shares[dimension] for dimension, tile in tiles.items())


def test_no_tile_of_examples_straddles_two_shards(launches, monkeypatch, rng):
    """40 examples would go in tiles of 4, but each device has 10."""
    monkeypatch.setattr(examples, "_is_lean", _is_lean_only_in_tiles)
    arguments = normal(rng, 4) / 4, normal(rng, (40, 12, 4)) / 2

    def function(gains, pushes):
        step = lambda angle, push: (jnp.sin(angle * gains.sum()) + push,) * 2  # noqa: E731
        return programs.over_time(step, pushes[:, 0].sum(1), pushes.sum(2))

    with forced_team(1):
        program = check_on_mesh("auto", for_cuda(function), function, arguments)
    assert launches == [4, 4] and program.all_reduces()


def test_examples_that_wait_for_those_of_other_shards(launches, rng):
    function, arguments = programs.until_all_are_small, LOOPS["pendulum"].draw(rng)
    with jax.set_mesh(make_mesh("auto")):
        actual = jax.jit(for_cuda(function))(*jax.device_put(arguments, SPECS))
    assert_same(actual * 1e4, in_float64(function, *arguments) * 1e4)
    assert launches == [4]


def test_a_loop_is_costed_by_one_shard(kind):
    """On a CPU, the kernels take up to 32 sequences."""
    ours = jaxops.accelerate(programs.lstm, platform="cpu")

    def form(batch, mesh):
        with jax.set_mesh(mesh):
            x = jax.device_put(jnp.zeros((batch, 12, 4)), DATA if mesh else None)
            return dict(forms(with_gradients(ours), jnp.zeros((2, 4, 16)), x))["scan"]

    mesh = make_mesh(kind)
    assert [form(128, None), form(128, mesh), form(256, mesh)] == ["left", "taken", "left"]


def _placed(x, spec):
    is_explicit = jax.typeof(x).sharding.mesh.explicit_axes
    return jax.sharding.reshard(x, spec) if is_explicit else x


def _with_a_reshard(w, h, x):
    return _placed(jnp.tanh(h @ w + x), DATA)


def _with_a_branch(w, h, x):
    return jax.lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, h * w[1]) + x


def _with_a_lookup(w, h, x):
    order = jnp.argmax(x, 1, keepdims=True)
    return jnp.sin(h * w[0]) + jnp.take_along_axis(h, order, 1) / 2 + jax.nn.relu(x)


def _with_an_op_of_ours(w, h, x):
    return jnp.tanh(jaxops.multiply(h, w[0]) + x)


@pytest.mark.parametrize(
    "update",
    [
        _with_a_reshard,
        _with_a_branch,
        _with_a_lookup,
        _with_an_op_of_ours,
        jax.checkpoint(_with_a_reshard),
    ],
)
@pytest.mark.parametrize("is_current", [True, False], ids=["set_mesh", "arguments"])
def test_steps_on_explicit_axes(update, is_current, rng):
    """Beside a reference, and with other work on the sharded axis before and after."""

    def function(w, x):
        scale = jax.new_ref(jnp.float32(2))
        step = lambda h, x: (update(w, h, x),) * 2  # noqa: E731
        return programs.over_time(step, x[:, 0], x - x.mean(0)) * scale[...]

    mesh = make_mesh("explicit")
    if not is_current and update not in (_with_a_branch, _with_a_lookup, _with_an_op_of_ours):
        pytest.skip("a bare spec needs a current mesh")
    arguments = LOOPS["custom_rules"].draw(rng)
    ours = with_gradients(for_cuda(function))
    on_one_device = dict(forms(ours, *arguments))["scan"]
    placed = jax.device_put(arguments, tuple(jax.NamedSharding(mesh, spec) for spec in SPECS))
    with jax.set_mesh(mesh if is_current else None):
        assert dict(forms(ours, *placed))["scan"] == on_one_device
        actual = jax.jit(ours)(*placed)
    assert_same(actual, in_float64(with_gradients(function), *arguments))


def test_a_sum_in_a_loop(kind, rng):
    """Its ids are sorted before the loop."""

    def function(table, sources, targets):
        step = lambda _, table: programs.messages(table, sources, targets) / 4  # noqa: E731
        return jax.lax.fori_loop(0, 3, step, table)

    arguments = halves(rng, (6, 32)), *rng.integers(0, 6, (2, 8, 5), np.int32)
    ours = with_gradients(jaxops.accelerate(function, reproducible=True, platform="cuda"))
    with jax.set_mesh(make_mesh(kind)):
        program = Program.of(ours, *jax.device_put(arguments, (WHOLE, DATA, DATA)))
    assert_sums(program.result, in_float64(with_gradients(function), *arguments))
    assert program.is_native() and program.all_reduces()


def test_an_eager_gradient_in_an_array_on_no_mesh(kind):
    ours = jaxops.accelerate(lambda table: table[np.array([0, 1, 1])].sum(), reproducible=True)
    with jax.set_mesh(make_mesh(kind)):
        gradient = jax.grad(lambda table: ours(table) + ours(table))(np.ones((3, 1), np.float32))
    assert gradient.tolist() == [[2], [4], [0]]


@pytest.mark.parametrize("name", ["lstm", "pendulum"])
def test_an_export_holds_no_callback(name, kind, rng):
    function, arguments = LOOPS[name].function, LOOPS[name].draw(rng)
    ours = with_gradients(for_cuda(function))
    with jax.set_mesh(make_mesh(kind)):
        placed = jax.device_put(arguments, SPECS)
        actual = jax.export.export(jax.jit(ours), platforms=["cpu", "cuda"])(*placed).call(*placed)
    assert_same(actual, in_float64(with_gradients(function), *arguments))
