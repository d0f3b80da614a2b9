"""`Embed` and `EmbeddingBag`, of NNX and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from jaxops import Bags
from tests import oracles
from tests.cases import normal
from tests.flax.models import IDS, random_init
from tests.sparse import oracle
from tests.tolerance import assert_close, assert_equal, wide

pytestmark = pytest.mark.quick

TABLE = np.asarray(random_init(None, (11, 3)))
BAGS = Bags(np.int32([4, 9, 4, 2, 0, 7]), np.int32([0, 3, 3, 4]), np.float32([1, 2, 3, 4, 5, 6]))


@pytest.fixture(params=["nnx", "linen"])
def build(request):
    """Gives a module's table, and its call as a function of the table."""

    def build(name, **options):
        options = {"embedding_init": random_init, **options}
        if request.param == "linen":
            module = getattr(jaxops.linen, name)(*TABLE.shape, **options)
            table = module.init(jax.random.key(0), method=lambda m: m.embedding)["params"][
                "embedding"
            ]
            return table, lambda t, *a, **k: module.apply({"params": {"embedding": t}}, *a, **k)
        graph, state = nnx.split(
            getattr(jaxops.nnx, name)(*TABLE.shape, rngs=nnx.Rngs(0), **options)
        )

        def call(table, *arguments, method="__call__", **keywords):
            module = nnx.merge(graph, {"embedding": nnx.Param(table)})
            return getattr(module, method)(*arguments, **keywords)

        return state["embedding"][...], call

    return build


def test_embed(build, implementation, rng):
    options = {"padding_idx": -2, "scale_grad_by_freq": True}
    table, call = build("Embed", implementation=implementation, **options)
    assert_equal(table, TABLE * (np.arange(11) != 9)[:, None])
    cotangent = normal(rng, (*IDS.shape, 3))

    @jax.jit
    def run(table):
        out, pull_back = jax.vjp(lambda table: call(table, IDS), table)
        return out, *pull_back(cotangent), call(table, cotangent, method="attend")

    out, gradient, scores = run(table)
    assert_equal(out, oracles.embedding(wide(table), IDS))
    assert_close(gradient, oracle.embedding_gradient(cotangent, table, IDS, **options)[0])
    assert_close(scores, wide(cotangent) @ wide(table).T)


def test_bag_options_of_the_module_and_of_a_call(build, implementation):
    options = {"mode": "sum", "include_last_offset": True, "padding_idx": 2}
    table, call = build("EmbeddingBag", implementation=implementation, **options)
    other = {"mode": "max", "include_last_offset": False}

    @jax.jit
    def run(table):
        return call(table, *BAGS[:2]), call(table, BAGS), call(table, IDS, **other)

    plain, weighted, largest = run(table)
    table = wide(table)
    assert_close(plain, oracles.embedding_bag(table, *BAGS[:2], **options))
    assert_close(
        weighted,
        oracles.embedding_bag(table, *BAGS[:2], per_sample_weights=BAGS.weights, **options),
    )
    assert_close(largest, oracles.embedding_bag(table, IDS, **options | other))


@pytest.mark.parametrize("name", ["Embed", "EmbeddingBag"])
def test_a_call_takes_the_implementation_as_the_function_does(name, build):
    table, call = build(name, implementation="native")
    expected = (oracles.embedding if name == "Embed" else oracles.embedding_bag)(TABLE, IDS)
    assert_close(call(table, IDS, implementation="xla"), expected)


@pytest.mark.parametrize(("dtype", "result"), [(None, jnp.bfloat16), (np.float32, np.float32)])
def test_dtypes(dtype, result, build):
    table, call = build("Embed", param_dtype=jnp.bfloat16, dtype=dtype)
    out = call(table, IDS)
    scores = jax.eval_shape(lambda: call(table, out, method="attend"))
    assert (table.dtype, out.dtype, scores.dtype) == (jnp.bfloat16, result, result)
    assert_equal(out, oracles.embedding(wide(table), IDS))


def test_tables_start_as_those_of_flax_do():
    ours, theirs = (module.Embed(11, 3, rngs=nnx.Rngs(0)) for module in (jaxops.nnx, nnx))
    assert_equal(ours.embedding[...], theirs.embedding[...])
    ours, theirs = (
        module.Embed(11, 3).init(jax.random.key(0), IDS) for module in (jaxops.linen, linen)
    )
    assert_equal(ours["params"]["embedding"], theirs["params"]["embedding"])


@pytest.mark.parametrize("name", ["Embed", "EmbeddingBag"])
def test_max_norm_stores_the_rows_that_are_looked_up(name, implementation):
    options = {"max_norm": 0.5, "norm_type": 1, "implementation": implementation}
    module = getattr(jaxops.nnx, name)(
        11, 3, embedding_init=random_init, rngs=nnx.Rngs(0), **options
    )
    used = BAGS.indices[:4]  # without the padding
    out = nnx.jit(lambda m, x: m(x))(
        module, used if name == "Embed" else BAGS._replace(weights=None)
    )
    stored = oracles.renorm_rows(TABLE, used, 0.5, 1)
    assert np.abs(TABLE[BAGS.indices]).sum(axis=1).min() > 0.5
    assert_close(module.embedding[...], stored)
    assert_equal(np.delete(module.embedding[...], used, 0), np.delete(TABLE, used, 0))
    bags = oracles.embedding_bag(stored, *BAGS[:2], include_last_offset=True)
    assert_close(out, stored[used] if name == "Embed" else bags)


def test_from_torch_and_from_flax():
    state_dict, flax = (
        {"words.weight": TABLE.copy()},
        nnx.Embed(11, 3, embedding_init=random_init, rngs=nnx.Rngs(0)),
    )
    first, second = (jaxops.nnx.Embed(11, 3, rngs=nnx.Rngs(0)) for _ in range(2))
    assert first.from_torch(state_dict, "words.") is first
    second.from_flax(flax)
    made = jaxops.nnx.Embed.from_torch(state_dict, "words.", padding_idx=4, sparse=True)
    variables = (module := jaxops.linen.Embed(11, 3)).from_torch(state_dict, "words.")
    state_dict["words.weight"][:] = 0
    for call in (first, second, made, jaxops.nnx.Embed.from_flax(flax), module.bind(variables)):
        assert_equal(call(IDS), TABLE[IDS])
    assert made.embedding.sparse


def test_against_torch():
    torch = pytest.importorskip("torch")
    options = {"mode": "mean", "max_norm": 0.5, "padding_idx": 2}
    theirs = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(TABLE), **options)
    ours = jaxops.nnx.EmbeddingBag.from_torch(theirs.state_dict(), **options)
    assert_close(ours(IDS), theirs(torch.tensor(IDS)).numpy())
    assert_close(ours.embedding[...], theirs.weight.numpy())


def _embed(*sizes, name="Embed", **options):
    return getattr(jaxops.nnx, name)(*sizes or (11, 3), rngs=nnx.Rngs(0), **options)


_BAD_CALLS = [
    (lambda: _embed(-1, 3), ValueError, "Embed: num_embeddings .*-1"),
    (lambda: _embed(padding_idx=11), ValueError, "Embed: padding_idx .*11"),
    (lambda: _embed(max_norm=-1), ValueError, "Embed: max_norm .*-1"),
    (lambda: _embed(name="EmbeddingBag", mode="all"), ValueError, "EmbeddingBag: mode .*'all'"),
    (lambda: _embed()([11]), ValueError, "Embed: indices.*11"),
    (lambda: _embed().from_torch({"a.weight": TABLE}), ValueError, r"'weight'.*\['a.'\]"),
    (lambda: _embed().from_torch({"weight": TABLE.T}), ValueError, r"\(11, 3\).*\(3, 11\)"),
    (lambda: _embed().from_torch({"weight": TABLE}, sparse=True), TypeError, "on the class"),
    (lambda: _embed().from_flax(TABLE), TypeError, "must be a flax.nnx.Embed, got ndarray"),
]


@pytest.mark.parametrize(("call", "error", "message"), _BAD_CALLS, ids=[c[2] for c in _BAD_CALLS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
