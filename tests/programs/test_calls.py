"""What `accelerate` takes and returns, and what `explain` reports."""

import enum
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import checkify, compute_on

import jaxops
import jaxops.nnx
from jaxops._src.core import native
from jaxops._src.programs.rewriting import rewrite
from jaxops._src.programs.rule import Settings
from tests.cases import Ops
from tests.cells import cells
from tests.graphs import test_sorts
from tests.programs.helpers import lowered_for_cuda, sites
from tests.tolerance import assert_close

pytestmark = pytest.mark.every_jax
IDS, S = np.int32([2, 0, 2]), jax.ShapeDtypeStruct


def total(x, ids):
    return jax.ops.segment_sum(x, ids, 3)


@pytest.mark.quick
def test_static_arguments_and_results_pass_through():
    def function(x, mode, *, count, marker):
        """Its words."""
        return {
            "sum": total(x, IDS)[:count] if mode == "sum" else x,
            "marker": marker,
            "n": 3,
            "k": None,
        }

    accelerated, marker = jaxops.accelerate(function), object()
    out = accelerated(jnp.ones((3, 2), jnp.bfloat16), "sum", count=1, marker=marker)
    assert (out["sum"].tolist(), out["marker"], out["n"], out["k"]) == ([[1, 1]], marker, 3, None)
    assert (accelerated.__name__, accelerated.__doc__) == ("function", "Its words.")
    with pytest.raises(TypeError, match="accelerate: fn must be a function"):
        jaxops.accelerate(3)


@pytest.mark.parametrize("outer", [lambda function: function, jax.jit])
def test_arguments_are_as_under_jit(outer):
    def loss(scale, batch):
        batch["x"] = batch["x"][batch["ids"].argsort()] * scale
        return batch["x"][0]

    batch = {"x": (x := np.float32([1, 2, 3])), "ids": jnp.asarray(IDS)}
    assert outer(jax.grad(lambda scale: jaxops.accelerate(loss)(scale, batch)))(1.0) == 2
    assert batch["x"] is x


def test_a_platform_is_checked_and_one_without_kernels_gets_the_functions_own_program():
    with pytest.raises(ValueError, match=r"platform must be one of .*'cuda'.* got 'gpu'"):
        jaxops.accelerate(total, platform="gpu")
    arguments = S((3, 2), jnp.bfloat16), IDS
    accelerated = jaxops.accelerate(total, reproducible=True, platform="tpu")
    assert lowered_for_cuda(accelerated, *arguments) == lowered_for_cuda(total, *arguments)
    assert sites(accelerated, *arguments) == [
        "left: there are no native kernels for the tpu platform"
    ]


def test_deciding_for_cuda_needs_no_compiled_module(monkeypatch):
    for name in ("cpu", "cuda"):
        monkeypatch.setattr(native, name, native.Extension(problem="missing", is_left_out=True))
    function = jaxops.accelerate(total, reproducible=True, platform="cuda")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jnp.ones((3, 7))
        assert sites(function, x, IDS) == ["taken: as segment_sum: reproducible is set"]
        assert "jaxops_rows_map" in lowered_for_cuda(function, x, IDS)
        assert function(x, IDS)[:, 0].tolist() == [1, 0, 2]


def test_a_site_on_the_host_is_left():
    if jax.__version_info__ < (0, 11):
        placed = compute_on.compute_on("device_host")(jax.jit(total))
    else:
        options = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
        placed = compute_on.compute_on(total, **options)
    function = jaxops.accelerate(placed, reproducible=True, platform="cuda")
    (site,) = sites(function, S((3, 2), jnp.bfloat16), IDS)
    assert site.startswith("left") and "compute_on" in site


def test_a_loop_that_carries_a_token_is_left():
    def function(x):
        def step(carry, _):
            token, x = carry
            return (token, total(x, IDS)), None

        return jax.lax.scan(step, (jax.lax.create_token(), x), length=2)[0][1]

    accelerated, x = jaxops.accelerate(function), jnp.ones(3, jnp.bfloat16)
    assert jax.jit(accelerated)(x).tolist() == [0, 0, 3]
    assert "no array" in sites(accelerated, x, op="scan")[0]


def test_a_site_with_an_unknown_parameter_is_left():
    traced = jax.make_jaxpr(lambda x: x.at[IDS].add(x))(S((3,), jnp.bfloat16))
    *others, site = traced.eqns
    equations = [*others, site.replace(params=site.params | {"from_a_later_jax": True})]
    later = traced.jaxpr.replace(eqns=equations)
    assert rewrite(traced, Settings("cuda")) is not traced
    assert rewrite(later, Settings("cuda")) is later


@pytest.mark.skipif(
    jax.__version_info__[:2] == (0, 11) and jax.config.jax_custom_jvp3,
    reason="there checkify does not look inside a custom_jvp",
)
@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x.at[ids].add(x),
        lambda x, ids: total(x[ids], IDS),
        lambda x, ids: x[ids].sum(0),
    ],
)
def test_checkify_finds_the_same_ids_out_of_range(function, has_gradient):
    def error_of(function, ids):
        def loss(x):
            return function(x, jnp.int32(ids)).sum()

        program = jax.value_and_grad(loss) if has_gradient else loss
        checked = checkify.checkify(program, checkify.index_checks)
        return jax.jit(checked)(jnp.ones((3, 16), jnp.bfloat16))[0].get()

    accelerated = jaxops.accelerate(function)
    assert error_of(accelerated, [0, 7, 1]) == error_of(function, [0, 7, 1])
    assert error_of(accelerated, [0, 2, 2]) is None


def test_a_jit_inside_keeps_its_donation_and_is_compiled_once():
    step = jaxops.accelerate(jax.jit(lambda x: x.at[IDS].add(1), donate_argnums=0))
    new = step(old := jnp.zeros((3, 2), jnp.bfloat16))
    assert old.is_deleted()
    programs = [jax.make_jaxpr(lambda x: step(x))(new).eqns[0].params["jaxpr"] for _ in range(2)]
    assert programs[0] is programs[1]
    assert step(new)[:, 0].tolist() == [2, 0, 4]


def test_a_table_may_be_donated_between_its_lookup_and_its_sum():
    def function(x):
        rows, new = x[IDS], jax.jit(jnp.negative, donate_argnums=0)(x)
        return total(rows, IDS) + new

    assert jaxops.accelerate(function)(jnp.ones((3, 1), jnp.bfloat16)).tolist() == [[0], [-1], [1]]


def test_without_jit_it_calls_the_function():
    with jax.disable_jit():
        function = jaxops.accelerate(lambda x: total(x, IDS) if x[0] else x)
        assert function(jnp.ones(3, jnp.bfloat16)).tolist() == [1, 0, 2]


def test_dicts_keep_their_order_and_need_no_sortable_keys():
    def function(model, parts, **named):
        return dict(zip(named, parts.values(), strict=True))

    kinds = enum.Enum("Kind", "a b")
    arguments = nnx.Rngs(0), {kinds.b: jnp.int32(1), kinds.a: jnp.int32(2)}
    out = jaxops.accelerate(function)(*arguments, z=0, y=0)
    assert [*out.items()] == [("z", 1), ("y", 2)]
    assert jaxops.explain(function, *arguments, z=0, y=np.array(["text"])).rows == ()


def test_effects_keep_their_place():
    seen = []

    @jax.jit
    @jaxops.accelerate
    def function(x):
        jax.debug.callback(lambda y: seen.append(y.tolist()), total(x, IDS), ordered=True)
        jax.debug.callback(lambda: seen.append("after"), ordered=True)

    function(jnp.ones(3, jnp.bfloat16))
    jax.effects_barrier()
    assert seen == [[1, 0, 2], "after"]


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.rnn = nnx.Dropout(0.5, rngs=rngs), nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))

    def __call__(self, ids):
        return (self.rnn(self.dropout(self.norm(self.embed(ids[None])))) ** 2).sum()


@pytest.mark.parametrize("where", ["loss", "step", "module", "method", "partial"])
def test_what_it_changes_in_nnx_objects_is_kept(where):
    def trained(wrap):
        def loss(model):
            bound = functools.partial(Model.__call__, model)
            own = {"module": model, "method": model.__call__, "partial": bound}
            return (wrap(own[where]) if where in own else model)(IDS)

        def step(model, optimizer):
            optimizer.update(model, nnx.grad(wrap(loss) if where == "loss" else loss)(model))

        optimizer = nnx.Optimizer(model := Model(), optax.sgd(0.1), wrt=nnx.Param)
        nnx.jit(wrap(step) if where == "step" else step)(model, optimizer)
        return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))

    accelerated = functools.partial(jaxops.accelerate, reproducible=True)
    jax.tree.map(assert_close, trained(accelerated), trained(lambda f: f))


def with_rows(function):
    def loss(model):
        return model.embed(IDS).sum(), function(model)

    return lambda model: jaxops.nnx.grad(loss, has_aux=True)(model)[1]


@pytest.mark.parametrize("wrap", [jaxops.accelerate, with_rows])
def test_changes_to_the_structure_of_nnx_objects_are_kept(wrap):
    def change(model):
        model.eval()
        model.extra, model.norm.mean[...] = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.ones(4)
        del model.rnn
        return {"own": model.embed, "number": 3}

    model = Model()
    norm, out = model.norm, wrap(change)(model)
    assert model.dropout.deterministic and not hasattr(model, "rnn") and model.norm is norm
    assert model.extra.bias[...].tolist() == [0] and norm.mean[...].tolist() == [1] * 4
    assert out["own"] is model.embed and out["number"] == 3
    assert wrap(lambda model: model)(model) is model


def test_nnx_arguments_need_no_import_of_ours_and_jaxops_imports_no_flax():
    script = """
import sys, jaxops
assert "flax" not in sys.modules
from flax import nnx
stream = nnx.Rngs(0).default
jaxops.accelerate(lambda stream: stream())(stream)
assert stream.count[...] == 1
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_module_that_it_makes_can_be_changed_afterwards():
    norm = jaxops.accelerate(lambda: nnx.BatchNorm(1, momentum=0, rngs=nnx.Rngs(0)))()
    nnx.jit(lambda norm: norm(jnp.ones((2, 1))))(norm)
    assert norm.mean[...].tolist() == [1]


def test_explain_changes_no_module_and_reads_refs():
    model, table = Model(), jax.new_ref(jnp.ones(3))
    assert [row.op for row in jaxops.explain(model, IDS).rows].count("scan") == 1
    assert model.dropout.rngs.count[...] == 0
    assert jaxops.explain(lambda: total(table[...], IDS)).rows[0].op == "scatter-add"


def test_equal_layers_are_rewritten_once_and_unequal_ones_apart():
    def layer(slope, w, x):
        @jax.custom_jvp
        def step(x):
            return jnp.tanh(x)

        step.defjvps(lambda tangent, *_: slope * tangent)
        return jax.lax.scan(lambda h, x: ((h := step(x + h @ w)), h), jnp.zeros((1, 2)), x)[1]

    def network(w, x):
        return sum(layer(slope, w, x).sum() for slope in (0.5, 0.5, 2.0))

    arguments = np.eye(2, dtype=np.float32), np.ones((9, 1, 2), np.float32) / 8
    accelerated = jaxops.accelerate(network, platform="cuda")
    calls = [e for e in jax.make_jaxpr(accelerated)(*arguments).eqns if e.primitive.name == "jit"]
    first, second, third = (call.params["jaxpr"] for call in calls)
    assert first is second is not third
    assert_close(*(jax.grad(f)(*arguments) for f in (accelerated, network)))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("edges", "width", "dtype", "taken_on"),
    [
        (13_000, 64, np.float32, []),
        (13_000, 64, jnp.bfloat16, ["cpu", "cuda"]),
        (2_500_000, 128, np.float32, ["cpu", "cuda"]),
        (2_500_000, 1, np.float32, ["cuda"]),  # for what it gains where ids collide
    ],
)
def test_only_what_gains_is_taken(platform, edges, width, dtype, taken_on):
    arguments = S((edges // 15, width), dtype), S((edges,), np.int32), S((edges,), np.int32)
    jaxpr = jax.make_jaxpr(lambda x, s, t: jax.ops.segment_sum(x[s], t, len(x)))(*arguments)
    assert (rewrite(jaxpr, Settings(platform)) is not jaxpr) == (platform in taken_on)


@pytest.mark.quick
def test_a_report_names_lines_shapes_forms_and_reasons():
    def loss(table, ids, x, params):
        bags = jaxops.embedding_bag(table, ids, implementation="native")
        y, _ = jaxops.gru(x, params)
        return bags.sum() + y.sum() + total(table, ids[0]).sum()

    params = jaxops.init_rnn(jax.random.key(0), "gru", 2, 8)
    arguments = (
        S((3, 64), jnp.bfloat16),
        S((5, 3), np.int32),
        np.ones((1, 3, 2), np.float32),
        params,
    )
    first = loss.__code__.co_firstlineno
    report = jaxops.explain(jax.jit(loss), *arguments)
    site, bags, gru = report.rows
    assert bags == (
        f"test_calls.py:{first + 1}",
        "embedding_bag",
        "bfloat16[3,64] int32[5,3]",
        "kernel",
        "",
    )
    assert (gru.source, gru.form) == (
        f"test_calls.py:{first + 2}",
        "XLA form",
    ) and "steps" in gru.reason
    assert (site.source, site.form) == (
        f"test_calls.py:{total.__code__.co_firstlineno + 1}",
        "would take",
    )
    assert str(report).splitlines()[0].split() == ["source", "op", "shapes", "form", "reason"]
    assert sites(jax.jit(jaxops.accelerate(loss)), *arguments)[0].startswith(
        "taken: as segment_sum"
    )
    assert "embedding_bag gradient" in str(jaxops.explain(jax.grad(loss), *arguments))


def test_ops_that_bind_no_primitive_are_reported():
    def run(x, w):
        jaxops.scan_cell(functools.partial(cells.mixing, [w[0]]), x, w, (x[:, 0],))
        return jaxops.rnn(x[:, :1], [[jaxops.RNNWeights(w, w)]]), jaxops.add(x, x)

    rows = jaxops.explain(run, S((1, 9, 2), np.float32), S((2, 2), np.float32)).rows
    reasons = {row.op: row.reason for row in rows if row.form == "XLA form"}
    assert set(reasons) == {"scan_cell", "rnn", "add"} and "reduce_max" in reasons["scan_cell"]


@pytest.mark.parametrize("is_grouped", [False, True])
def test_it_counts_the_sorts_that_xla_leaves(is_grouped, rng):
    ids = rng.integers(0, test_sorts.NODES, (2, test_sorts.EDGES), np.int32)
    ends = [jaxops.group(own, test_sorts.NODES) if is_grouped else own for own in ids]
    function, x = test_sorts.network(Ops("native")), np.ones((test_sorts.NODES, 2, 8), np.float32)
    expected = test_sorts.count_sorts(function, x, *ends)
    assert jaxops.explain(function, x, *ends).sorts == expected == 2 * (not is_grouped)
