"""What a release stores, written on the public names alone, and what each export must give.

Sizes are symbolic, so one small file holds the formula of a workspace for calls of every size.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops
import jaxops.linen
import jaxops.nnx
from jaxops import sparse
from tests import oracles
from tests.cases import Ops
from tests.cells import problems as cells
from tests.graphs.oracle import check_attention
from tests.programs import helpers
from tests.programs.helpers import in_float64
from tests.recurrent.problems import Problem, with_gradients
from tests.scan import problems as scans
from tests.sparse import oracle as sparse_oracle
from tests.sparse.oracle import RULES, quarters
from tests.tolerance import (
    assert_all_close,
    assert_close,
    assert_close_after_steps,
    assert_equal,
    wide,
)

NATIVE, ROWS, WIDTH, RATE = Ops("native"), 50, 8, 0.125


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    shapes: tuple  # for `symbolic_args_specs`
    draw: Callable  # (rng, n): the arguments
    check: Callable  # (results, *arguments)
    sizes: tuple = (3, 2100)  # With four ids each, on both sides of the radix sort.
    platforms: tuple = ("cpu", "cuda")

    def export(self, platform):
        specs = jax.export.symbolic_args_specs(self.draw(np.random.default_rng(0), 2), self.shapes)
        options = {"platforms": [platform], "disabled_checks": jaxops.export_checks()}
        return jax.export.export(jax.jit(self.function), **options)(*specs)


def _draw_bags(rng, n):
    ids = rng.integers(0, ROWS, (n, 4), np.int32)
    return quarters(rng, (ROWS, WIDTH)), ids, quarters(rng, (n, 4)), quarters(rng, (n, WIDTH))


def _bags(table, ids, weights, cotangent):
    def both(table, weights):
        weighted = NATIVE.embedding_bag(table, ids, per_sample_weights=weights)
        return weighted + NATIVE.embedding_bag(table, ids, mode="max")

    out, pull_back = jax.vjp(both, table, weights)
    return out, *pull_back(cotangent)


def _check_bags(results, table, ids, weights, cotangent):
    calls = [{"per_sample_weights": weights}, {"mode": "max"}]
    out = sum(oracles.embedding_bag(table, ids, **call) for call in calls)
    d_table = sum(sparse_oracle.bag_gradient(cotangent, table, ids, **call)[0] for call in calls)
    d_weights = np.einsum("nkw,nw->nk", wide(table)[ids], cotangent) / 4
    jax.tree.map(assert_equal, results, (out, d_table, d_weights))


def _draw_writes(rng, n):
    ids, counts = rng.integers(-ROWS, ROWS, 4 * n, np.int32), rng.integers(0, 3, 4 * n, np.int32)
    return quarters(rng, (ROWS, WIDTH)), ids, quarters(rng, (4 * n, WIDTH)), counts


def _writes(ops, x, ids, values, counts):
    repeated = ops.repeat_interleave(values, counts, 0, output_size=ids.shape[0])
    return ops.index_add(x, ids, values), ops.index_update(x, ids, values), repeated


def _draw_graph(rng, n):
    sources, targets = rng.integers(0, 5, (2, 4 * n), np.int32)
    return quarters(rng, (5, 2, 4)), quarters(rng, (4 * n, 2)), jaxops.group(sources, 5), targets


def _graph(x, bias, sources, targets):
    def attend(*arrays):
        return NATIVE.gather_attention(*arrays[:3], sources, targets, bias=arrays[3], scale=0.25)

    out, pull_back = jax.vjp(attend, x, x, x, bias)
    return out, *pull_back(x)


def _check_graph(results, x, bias, sources, targets):
    check_attention(results, x, x, x, bias, sources.ids, targets, x, 0.25)


def _pool(x, edges):
    return jax.ops.segment_max(x[edges[0]], edges[1], ROWS)


def _check_pool(results, *arguments):
    expected = in_float64(_with_all_gradients(_pool), *arguments)
    jax.tree.map(functools.partial(assert_close, terms=80), results, expected)


def _layer(problem):
    def sized(n):
        return dataclasses.replace(problem, time=n + 1, batch=n)

    steps, state = "t, b, _", "_, b, _"
    return Program(
        with_gradients(problem.op("native")),
        ((steps, None, state), "b", (steps, state)),
        lambda rng, n: sized(n).draw(rng),
        lambda results, *a: sized(len(a[1])).assert_close(results, problem.expected(*a)),
        sizes=(2, 19),
    )


def _cell(problem):
    def sized(n):
        return dataclasses.replace(problem, time=n + 1, batch=n)

    steps, state = "t, b, _", "b, _"
    return Program(
        with_gradients(problem.op("native")),
        ((None, steps, None, state), ("b", "t, b"), (steps, state)),
        lambda rng, n: sized(n).draw(rng),
        lambda results, *a: sized(len(a[1][0])).assert_close(results, problem.expected(*a)),
        sizes=(2, 19),
        platforms=("cuda",),
    )


def _draw_resets(rng, n):
    problem = dataclasses.replace(_RESET_GRU, time=n + 1, batch=n)
    inputs, _, cotangents = problem.draw(rng)
    return inputs, rng.random((n + 1, n)) < 0.3, cotangents


def _gru_with_resets(x, params, state, resets, implementation):
    options = {"time_major": True, "precision": "highest", "implementation": implementation}
    y, h = jaxops.gru(x, params, state[0], resets=resets, **options)
    return y, (h,)


def _check_resets(results, inputs, resets, cotangents):
    function = with_gradients(functools.partial(_gru_with_resets, implementation="xla"))
    _RESET_GRU.assert_close(results, in_float64(function, inputs, resets, cotangents))


def _draw_stock_lstm(rng, _):
    return quarters(rng, (8, 32)) / 4, quarters(rng, (12, 3, 32))


def _stock_lstm(w_hh, inputs):
    """Both states are outputs, and the cell sums over no units."""

    def step(state, now):
        i, f, g, o = jnp.split(now + jnp.dot(state[0], w_hh, precision="highest"), 4, 1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return ((jax.nn.sigmoid(o) * jnp.tanh(c), c),) * 2

    return jax.lax.scan(step, (jnp.zeros_like(inputs[0, :, :8]),) * 2, inputs)[1]


def _with_all_gradients(function):
    """As a list, since an export takes only dicts whose keys are strings."""
    return lambda *arguments: jax.tree.leaves(helpers.with_gradients(function)(*arguments))


def _check_stock_lstm(results, *arguments):
    expected = in_float64(_with_all_gradients(_stock_lstm), *arguments)
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 768), results, expected)


def _forward_algorithm(transitions, scores):
    def step(alpha, score):
        return jax.nn.logsumexp(alpha[:, :, None] + transitions[None], 1) + score, None

    return jax.lax.scan(step, scores[0], scores)[0]


def _check_forward_algorithm(results, *arguments):
    expected = in_float64(_with_all_gradients(_forward_algorithm), *arguments)
    jax.tree.map(lambda *pair: assert_close_after_steps(*pair, np.float32, 768), results, expected)


def _step(rule, dtype):
    def optimizer():
        return getattr(sparse, rule)(RATE, implementation="native")

    def draw(rng, n):
        table, ids, _, cotangent = _draw_bags(rng, n)
        table = table.astype(dtype)
        state = sparse_oracle.warm_state(rng, optimizer(), table)
        return (table, state), ids, cotangent.astype(dtype)

    def step(old, ids, cotangent):
        gradient = sparse.embedding_bag_grad(cotangent, old[0], ids, implementation="native")
        return optimizer().step(*old, gradient), gradient.norm(implementation="native")

    def check(results, old, ids, cotangent):
        gradient, is_used = sparse_oracle.bag_gradient(cotangent, old[0], ids)
        sparse_oracle.assert_step(rule, results[0], old, gradient, is_used, RATE)
        assert_close(results[1], np.linalg.norm(gradient))

    return Program(step, (None, "n, _", "n, _"), draw, check)


def _check_product(results, x, y, cotangent):
    assert_all_close(results, [wide(cotangent) * y, (wide(cotangent) * x).sum(axis=0)])


_RESET_GRU = Problem("gru", hidden=8, ragged=False)
_SCAN = scans.Problem((2, 5, 4), (4,), "complex64", reverse=True)

PROGRAMS = {
    "bags": Program(_bags, (None, *["n, _"] * 3), _draw_bags, _check_bags),
    "writes": Program(
        lambda *arguments: _writes(NATIVE, *arguments),
        (None, "n", "n, _", "n"),
        _draw_writes,
        lambda results, *a: jax.tree.map(assert_equal, results, _writes(oracles, *a)),
    ),
    "graph": Program(
        _graph,
        ("r, _, _", "n, _", jaxops.Groups("n", "r", "r + 1", "n"), "n"),
        _draw_graph,
        _check_graph,
        sizes=(3, 300),
    ),
    "lstm": _layer(Problem("lstm", hidden=8, directions=2, cell_clip=(-0.6, 0.7))),
    "gru": _layer(Problem("gru", hidden=8, precision="bfloat16", reverse=True, time_major=True)),
    "cell": _cell(cells.Problem("random 0", resets=True)),
    "normed_cell": _cell(cells.Problem("layer norm gru", reverse=True)),
    "resets": Program(
        with_gradients(functools.partial(_gru_with_resets, implementation="native")),
        (("t, b, _", None, "_, b, _"), "t, b", ("t, b, _", "_, b, _")),
        _draw_resets,
        _check_resets,
        sizes=(2, 40),
    ),
    "accelerated": Program(
        _with_all_gradients(jaxops.accelerate(_stock_lstm, platform="cuda")),
        (None, None),
        _draw_stock_lstm,
        _check_stock_lstm,
        sizes=(1,),
        platforms=("cuda",),
    ),
    "loop": Program(
        _with_all_gradients(jaxops.accelerate(_forward_algorithm, platform="cuda")),
        (None, None),
        lambda rng, n: (quarters(rng, (12, 12)), quarters(rng, (9, 3, 12))),
        _check_forward_algorithm,
        sizes=(1,),
        platforms=("cuda",),
    ),
    "histogram": Program(
        jaxops.accelerate(
            lambda ids, weights: jnp.bincount(ids, weights, length=8), platform="cuda"
        ),
        (None, None),
        lambda rng, n: (rng.integers(0, 8, 2**17, np.int32), quarters(rng, 2**17)),
        lambda result, ids, weights: assert_equal(result, np.bincount(ids, wide(weights))),
        sizes=(1,),
        platforms=("cuda",),
    ),
    "ties": Program(
        _with_all_gradients(jaxops.accelerate(_pool, reproducible=True, platform="cuda")),
        (None, None),
        lambda rng, n: (quarters(rng, (ROWS, WIDTH)), rng.integers(0, ROWS, (2, 4000), np.int32)),
        _check_pool,
        sizes=(1,),
        platforms=("cuda",),
    ),
    "scan": Program(
        _SCAN.with_gradients("native"),
        (None, "_, t, _", None, "_, t, _"),
        lambda rng, n: dataclasses.replace(_SCAN, shape=(2, n, 4)).draw(rng),
        _SCAN.assert_close,
        sizes=(1, 20_000),
    ),
    "adam": _step("adam", np.float32),
    "adagrad": _step("adagrad", jnp.bfloat16),
    "multiply": Program(
        lambda x, y, cotangent: jax.vjp(NATIVE.multiply, x, y)[1](cotangent),
        ("n, _", None, "n, _"),
        lambda rng, n: (quarters(rng, (n, 3)), quarters(rng, 3), quarters(rng, (n, 3))),
        _check_product,
    ),
}

IDS = np.int32([[[4, 9], [4, 2]], [[1, 7], [9, 3]]])
X = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)
LOOKUPS = {"Embed": (10, 4), "EmbeddingBag": (10, 4), "EmbeddingBagCollection": ([10, 12], 4)}
LAYERS = {
    "LSTM": {"num_layers": 2, "bidirectional": True, "projection_size": 2},
    "GRU": {"use_bias": False},
    "RNN": {},
}


def nnx_modules(seed):
    rngs = nnx.Rngs(seed)
    lookups = {
        name: getattr(jaxops.nnx, name)(*sizes, sparse=True, rngs=rngs)
        for name, sizes in LOOKUPS.items()
    }
    layers = {
        name: getattr(jaxops.nnx, name)(3, 4, **own, rngs=rngs) for name, own in LAYERS.items()
    }
    return nnx.Dict(lookups | layers)


def linen_modules():
    lookups = {name: getattr(jaxops.linen, name)(*sizes) for name, sizes in LOOKUPS.items()}
    return lookups | {name: getattr(jaxops.linen, name)(4, **own) for name, own in LAYERS.items()}


def outputs(call):
    """Of `call(name, input)`, for every module."""
    return {name: call(name, IDS) for name in LOOKUPS} | {name: call(name, X)[0] for name in LAYERS}


@jax.jit
def linen_variables(key):
    modules = linen_modules()
    return {name: modules[name].init(key, IDS if name in LOOKUPS else X) for name in modules}


@jax.jit
def linen_outputs(variables):
    return outputs(lambda name, x: linen_modules()[name].apply(variables[name], x))


@nnx.jit
def nnx_outputs(model):
    return outputs(lambda name, x: model[name](x))


_TX = optax.sgd(RATE, momentum=0.5)


def training(rule, model):
    assert rule in RULES
    optimizer = jaxops.nnx.Optimizer(model, _TX, sparse=getattr(sparse, rule)(RATE))
    return {"model": model, "optimizer": optimizer}


_gradients = nnx.jit(
    jaxops.nnx.grad(lambda model: sum(jnp.sin(y).sum() for y in nnx_outputs(model).values()))
)


def train(model, optimizer):
    nnx.jit(jaxops.nnx.Optimizer.update)(optimizer, model, _gradients(model))


_TABLES = {"table": True, "dense": False}
_COMBINED = sparse.combine(
    optax.apply_if_finite(optax.adam(RATE), 3), sparse.adam(RATE), _TABLES, max_grad_norm=2.0
)


def combined_start(seed):
    """A plain pytree with a table, and the state of `sparse.combine` for it."""
    rng = np.random.default_rng(seed)
    params = {"table": quarters(rng, (10, 4)), "dense": quarters(rng, (4, 3))}
    return {"params": params, "state": _COMBINED.init(params)}


@jax.jit
def combined_step(training):
    def loss(params):
        return jnp.sin(jaxops.embedding(params["table"], IDS) @ params["dense"]).sum()

    gradients = sparse.grad(loss, _TABLES)(training["params"])
    params, state = _COMBINED.step(training["params"], training["state"], gradients)
    return {"params": params, "state": state}


def by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
