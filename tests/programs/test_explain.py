"""`explain` as an audit: each row is true of the program as it is given."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import sparse

import jaxops
from jaxops._src.core.graph import from_jaxpr
from jaxops._src.programs import rewriting
from jaxops._src.programs.rule import Gain, LeftAloneError, Match
from tests.programs.helpers import lowered_for_cuda, sites
from tests.sharding.meshes import make_mesh

pytestmark = pytest.mark.every_jax
S = jax.ShapeDtypeStruct
X, HALF, IDS = S((4, 8), np.float32), S((4, 8), jnp.bfloat16), S((4,), np.int32)
for_gpu = functools.partial(jaxops.accelerate, platform="cuda")


def total(x, ids):
    return jax.ops.segment_sum(x, ids, 4)


def running_maximum(x, ids):
    return lax.associative_scan(jnp.maximum, x)


def hidden(x, ids):
    return jax.custom_batching.sequential_vmap(total)(x, ids)


@pytest.mark.parametrize("wrap", [lambda function: function, for_gpu])
@pytest.mark.parametrize(
    ("function", "op", "words"),
    [
        (lambda x, ids: x.at[:].add(1), "scatter-add", "a slice"),
        (lambda x, ids: jax.ops.segment_max(x, ids, 4), "scatter-max", "XLA"),
        (lambda x, ids: x.at[ids].min(x), "scatter-min", "XLA"),
        (lambda x, ids: x.at[ids].multiply(x), "scatter-mul", "no kernel multiplies"),
        (lambda x, ids: x.at[ids].set(x), "scatter", "jaxops.index_update"),
        (lambda x, ids: lax.fori_loop(0, ids[0], lambda _, x: jnp.fft.fft(x).real, x), "while", ""),
        (lambda x, ids: lax.fori_loop(0, 3, lambda _, x: jnp.sort(-x), x), "scan", ""),
        (running_maximum, "associative_scan", "jaxops.linear_scan"),
        (hidden, "scatter-add", "custom_vmap"),
        (
            lambda x, ids: sparse.BCOO((x[:, 0], jnp.stack([ids, ids], 1)), shape=(4, 4)) @ x,
            "bcoo_dot_general",
            "XLA",
        ),
    ],
)
def test_every_loop_and_scatter_has_one_true_row(function, op, words, wrap):
    (row,) = jaxops.explain(wrap(function), X, IDS).rows
    assert (row.op, row.form, row.sites) == (op, "left", 1) and words in row.reason
    assert re.fullmatch(r"test_explain.py:\d+", row.source)


def test_a_cross_entropy_has_nothing_to_add_up():
    def loss(logits, labels):
        return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).sum()

    arguments = S((32_768, 131_072), jnp.bfloat16), S((32_768,), np.int32)
    (site,) = sites(jax.grad(for_gpu(loss)), *arguments)
    assert site.startswith("left") and "nothing to add up" in site


@pytest.mark.parametrize("has_gradient", [False, True])
def test_taken_means_that_a_kernel_runs(has_gradient):
    embed = linen.Embed(4, 8, param_dtype=jnp.bfloat16)
    loss = for_gpu(lambda table, ids: embed.apply({"params": {"embedding": table}}, ids).max())
    program = jax.grad(loss) if has_gradient else loss
    report = jaxops.explain(program, HALF, IDS)
    (row,) = [row for row in report.rows if row.op == "gather"]
    assert report.platform == "cuda" and row.form == ("taken" if has_gradient else "left")
    assert ("@jaxops_rows_" in lowered_for_cuda(program, HALF, IDS)) == has_gradient
    assert row.source.startswith("test_explain.py:")
    assert row.library.startswith("flax/linen/linear.py:") and row.library in str(report)


def test_a_replacement_without_a_kernel_is_called_an_xla_form():
    partly_manual = jax.shard_map(total, in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"})
    with jax.set_mesh(make_mesh("auto", data=2, model=2)):
        (site,) = sites(for_gpu(partly_manual), HALF, IDS)
    assert site == "XLA form: XLA cannot divide this kernel over the mesh's Auto axes"


def test_equal_sites_are_counted_and_the_unwrapped_rest_is_audited():
    def layers(x, ids):
        for _ in range(3):
            x = total(x, ids)
        return x

    def program(x, ids):
        total(x[:, :1], ids)  # Nothing needs it.
        return total(jaxops.accelerate(layers)(x, ids), ids)

    report = jaxops.explain(program, HALF, IDS)
    counts = {row.form: row.sites for row in report.rows if row.op == "scatter-add"}
    assert counts == {"taken": 3, "would take": 1}
    assert all(len(row) == 5 for row in report.rows) and "Sorts" not in str(report)


class _Loops:
    """Runs a scan's one step through `rewrite`, and only once its JVP is asked for."""

    sites = frozenset({"scan"})

    def match(self, site, graph):
        body = site.params["jaxpr"]
        for equation in from_jaxpr(body).equations:
            if equation.name == "sort":
                raise LeftAloneError("it sorts", equation)
        return Match(body, site.operands)

    def cost(self, plan, settings):
        return Gain("it has one step")

    def emit(self, plan, operands, settings, rewrite):
        def step(*operands):
            return jax.extend.core.jaxpr_as_fun(rewrite(plan))(*operands)

        custom = jax.custom_jvp(step)
        custom.defjvp(lambda primals, tangents: jax.jvp(step, primals, tangents))
        return custom(*operands)


def test_a_rule_that_rewrites_late_or_refuses(monkeypatch):
    monkeypatch.setattr(rewriting, "RULES", [_Loops(), *rewriting.RULES])

    def looped(step):
        return for_gpu(lambda x, ids: lax.scan(lambda x, _: (step(x, ids), None), x, length=1)[0])

    gradient = jax.value_and_grad(lambda x, ids: looped(total)(x, ids).sum())
    rows = jaxops.explain(gradient, HALF, IDS).rows
    found = {row.op: (row.form, row.sites) for row in rows if row.op in ("scan", "scatter-add")}
    assert found == {"scan": ("left", 1), "scatter-add": ("taken", 1)}
    (site,) = sites(looped(lambda x, ids: lax.sort(x)), X, IDS)
    assert re.fullmatch(r"left: it sorts \(sort at test_explain.py:\d+\)(; and .*)?", site)


def test_a_sum_in_a_loop_has_one_row_although_its_ids_are_prepared_before_it():
    def loss(x, ids):
        return lax.scan(lambda x, _: (jnp.sin(total(x[ids], ids)), None), x, length=2)[0].sum()

    (site,) = sites(jax.value_and_grad(for_gpu(loss)), HALF, IDS, op="scatter-add")
    assert site.startswith("taken")
