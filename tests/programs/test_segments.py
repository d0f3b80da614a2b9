"""Maxima, softmaxes and attention over segments under `accelerate`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.ops import segment_max, segment_min, segment_sum

import jaxops
from jaxops._src.programs.sums import segment_costs
from tests.programs.derivatives import forward_mode, reverse_mode
from tests.programs.generated_chains import DERIVATIVES
from tests.programs.generated_segments import (
    DIVISORS,
    NEAR_MISSES,
    Attention,
    Extremum,
    mapped_over,
)
from tests.programs.helpers import has_atomics, in_float64, lowered_for_cuda, sites
from tests.programs.sum_checks import everything, halves, pick
from tests.sharding.meshes import make_mesh
from tests.tolerance import assert_close, assert_equal, assert_rounded_once

pytestmark = pytest.mark.every_jax


def check(
    function, *arguments, derivative=reverse_mode, terms=64, may_be_finite=False, oracle=None
):
    """With `may_be_finite`, a derivative may be finite where JAX's has a dropped entry's NaN."""
    actual = jax.jit(derivative(everything(function)))(*arguments)
    expected = in_float64(derivative(oracle or function), *arguments)
    plain = jax.eval_shape(derivative(function), *arguments)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, plain)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (found, exact) in enumerate(pairs):
        if may_be_finite and index > 0:
            found = np.where(np.isfinite(exact), found, exact).astype(found.dtype)
        assert_close(found, exact, terms)


def derivative_for(seed):
    """Those of the second order take long to compile, so they come less often."""
    derivatives = [reverse_mode, forward_mode, *DERIVATIVES.values()]
    return derivatives[seed % len(derivatives)]


def is_attention(function, *arguments):
    rows = jaxops.explain(everything(function), *arguments).rows
    return any(row.form == "taken" and "as gather_attention" in row.reason for row in rows)


@pytest.mark.parametrize("seed", range(24))
def test_generated_extrema(seed):
    rng = np.random.default_rng(seed)
    program = Extremum.draw(rng)
    arguments = program.arguments(rng)
    oracle = dataclasses.replace(program, claims_sorted=False)
    check(program, *arguments, derivative=derivative_for(seed), oracle=oracle)
    text = lowered_for_cuda(reverse_mode(everything(program, platform="cuda")), *arguments)
    assert "jaxops_ties_extremum" in text and not has_atomics(text)
    # A table that the examples share is gathered first.
    assert ("jaxops_ties_sum" in text) == (program.read != "alone" and program.mapped != "ids")


@pytest.mark.parametrize("seed", range(42))
def test_generated_attention(seed):
    rng = np.random.default_rng(seed)
    program = Attention.draw(rng)
    if seed >= 24:
        program = dataclasses.replace(program, quotient=pick(rng, list(DIVISORS)), has_base=False)
    arguments = program.arguments(rng)
    options = {"terms": 1024, "may_be_finite": program.strays}
    check(program, *arguments, derivative=derivative_for(seed), **options)
    text = lowered_for_cuda(reverse_mode(everything(program, platform="cuda")), *arguments)
    assert "jaxops_attention_backward" in text and not has_atomics(text)
    assert "stablehlo.exponential" not in text
    if program.has_keys:
        assert not sites(reverse_mode(everything(program)), *arguments, op="gather")


@pytest.mark.parametrize("near_miss", NEAR_MISSES)
@pytest.mark.parametrize("divides_last", [False, True])
def test_near_misses_of_attention(near_miss, divides_last):
    rng = np.random.default_rng(NEAR_MISSES.index(near_miss))
    changes = {"near_miss": near_miss, "shift": "plain", "special": "none", "strays": False}
    if divides_last:
        changes |= {"quotient": "totals or floor", "has_base": False}
    program = dataclasses.replace(Attention.draw(rng), **changes)
    arguments = program.arguments(rng)
    check(program, *arguments, terms=4096)
    assert not is_attention(program, *arguments)
    text = lowered_for_cuda(reverse_mode(everything(program, platform="cuda")), *arguments)
    assert not has_atomics(text)


def softmax(logits, ids, rows):
    powers = jnp.exp(logits - segment_max(logits, ids, rows)[ids])
    return powers / segment_sum(powers, ids, rows)[ids]


def pool(x, sources, targets):
    return segment_max(x[sources], targets, len(x))


def attend(x, sources, targets, softmax=softmax):
    """`x` is [nodes, heads, width]."""
    weights = softmax((x[targets] * x[sources]).sum(-1) / 4, targets, len(x))
    return segment_sum(weights[..., None] * x[sources], targets, len(x))


def attend_and_divide(x, sources, targets, base=0, divisor=lambda totals: totals[..., None]):
    logits = (x[targets] * x[sources]).sum(-1) / 4
    powers = jnp.exp(logits - jnp.full_like(x[..., 0], -np.inf).at[targets].max(logits)[targets])
    sums = jnp.full_like(x, base).at[targets].add(powers[..., None] * x[sources])
    return sums / divisor(jnp.zeros_like(x[..., 0]).at[targets].add(powers))


def graph(nodes=6, edges=20, row=(2, 4), dtype=np.float32):
    rng = np.random.default_rng(0)
    return halves(rng, (nodes, *row), dtype), *rng.integers(0, nodes, (2, edges), np.int32)


def types(nodes, edges, *row):
    ids = jax.ShapeDtypeStruct((edges,), np.int32)
    return jax.ShapeDtypeStruct((nodes, *row), np.float32), ids, ids


def test_a_tie_is_shared_with_the_base():
    def loss(floats):
        base, values = floats
        return base.at[jnp.array([0, 0, 1, 1, 2])].max(values).sum()

    floats = jnp.array([1.0, 0, 5, np.nan]), jnp.array([1.0, 1, 2, 2, 3])
    of_base, of_values = jax.grad(everything(loss))(floats)
    assert_close(of_base, [1 / 3, 0, 1, 1])
    assert_close(of_values, [1 / 3, 1 / 3, 1 / 2, 1 / 2, 0])


def test_clipped_ids_share_a_tie():
    def loss(values):
        return segment_min(values, jnp.array([-3, 0, 1, 7]), 2, mode="clip").sum()

    assert_equal(jax.grad(everything(loss))(jnp.ones(4)), [0.5] * 4)


def test_a_cotangent_that_is_not_finite_reaches_the_losers():
    x, sources, targets = graph(row=(8,))
    cotangent = np.ones_like(x)
    cotangent[1, 2], cotangent[3, 5] = np.inf, np.nan

    def gradient(function, x):
        return jax.vjp(lambda x: function(x, sources, targets), x)[1](cotangent.astype(x.dtype))[0]

    expected = in_float64(functools.partial(gradient, pool), x)
    assert np.isnan(expected).sum() > 2
    assert_close(gradient(everything(pool), x), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [3, 136])
def test_long_segments_count_all_their_ties(dtype, width):
    """Row 0 has 4,096 entries, which read two rows in turn. Each element has 2,048 ties or all."""
    rng = np.random.default_rng(0)
    sources = np.append(np.arange(4096) % 2, rng.integers(2, 40, 100)).astype(np.int32)
    targets = np.append(np.zeros(4096), rng.permutation(100) + 1).astype(np.int32)
    order = rng.permutation(len(sources))
    arguments = halves(rng, (104, width), dtype), sources[order], targets[order]

    def program(*arguments):
        return jnp.maximum(pool(*arguments), -2)

    with jax.enable_x64(dtype == np.float64):
        for derivative in (reverse_mode, forward_mode):
            actual = jax.jit(derivative(everything(program)))(*arguments)
            jax.tree.map(assert_rounded_once, actual, in_float64(derivative(program), *arguments))


@pytest.mark.parametrize("function", [pool, attend, attend_and_divide])
@pytest.mark.parametrize("mapped", ["floats", "ids", "both"])
def test_vmap_around_accelerate(function, mapped):
    x, *ids = graph()
    x = x if mapped == "ids" else np.stack([x, -x])
    ids = ids if mapped == "floats" else [np.stack([one, np.sort(one)]) for one in ids]

    def program(wrap):
        return reverse_mode(mapped_over(lambda x, ids: wrap(function)(x, *ids), mapped))

    expected = in_float64(program(lambda function: function), x, ids)
    jax.tree.map(functools.partial(assert_close, terms=1024), program(everything)(x, ids), expected)


def log_softmax(logits, ids):
    shifted = logits - segment_max(logits, ids, 6)[ids]
    return shifted - jnp.log(segment_sum(jnp.exp(shifted), ids, 6))[ids]


def logsumexp(logits, ids, last=lambda largest: largest):
    largest = segment_max(logits, ids, 6)
    largest = jnp.where(jnp.isfinite(largest), largest, 0)
    return jnp.log(segment_sum(jnp.exp(logits - largest[ids]), ids, 6)) + last(largest)


def pooled(logits, ids):
    powers = jnp.exp(logits - segment_max(logits, ids, 6)[ids])
    rows = jnp.sin(logits)[..., None] * jnp.arange(3.0)
    return segment_sum(powers[..., None] * rows, ids, 6) / segment_sum(powers, ids, 6)[..., None]


def with_totals(totals):
    def normalized(logits, ids):
        powers = jnp.exp(logits - segment_max(logits, ids, 6)[ids])
        return powers / totals(segment_sum(powers, ids, 6), ids)

    return normalized


SHIFTED = {
    "softmax": (functools.partial(softmax, rows=6), True),
    "log-softmax": (log_softmax, True),
    "logsumexp": (logsumexp, True),
    "divided after the sum": (pooled, True),
    "a wrong sign": (functools.partial(logsumexp, last=jnp.negative), False),
    "an epsilon": (with_totals(lambda totals, ids: totals[ids] + 0.5), False),
    "other rows": (with_totals(lambda totals, ids: totals[ids[::-1]]), False),
    "other heads": (with_totals(lambda totals, ids: totals[ids][:, ::-1]), False),
    "a stopped sum": (with_totals(lambda totals, ids: lax.stop_gradient(totals)[ids]), False),
    "another mode": (with_totals(lambda totals, ids: totals.at[ids].get(mode="clip")), False),
}


@pytest.mark.parametrize("name", SHIFTED)
def test_a_maximum_that_cancels_counts_no_ties(name):
    function, cancels = SHIFTED[name]
    logits = halves(np.random.default_rng(0), (16, 2))
    ids = np.array([*range(6), *range(6), 0, 0, -1, 9], np.int32)
    check(function, logits, ids, derivative=DERIVATIVES["forward over reverse"], terms=4096)
    text = lowered_for_cuda(reverse_mode(everything(function, platform="cuda")), logits, ids)
    assert ("jaxops_ties_extremum" not in text) == cancels and not has_atomics(text)

    def count_sums(function):
        return str(jax.make_jaxpr(reverse_mode(function))(logits, ids)).count("scatter-add")

    assert (
        count_sums(jaxops.accelerate(function, platform="cpu")) < count_sums(function)
    ) == cancels


@pytest.mark.parametrize("is_infinite", [jnp.isinf, jnp.isneginf])
def test_the_maximum_may_be_guarded_by_a_test_for_infinity(is_infinite):
    def guarded(logits, ids, rows):
        largest = segment_max(logits, ids, rows)
        powers = jnp.exp(logits - jnp.where(is_infinite(largest), 0, largest)[ids])
        return powers / segment_sum(powers, ids, rows)[ids]

    function = functools.partial(attend, softmax=guarded)
    check(function, *graph(), terms=1024)
    assert is_attention(function, *graph())
    alone = reverse_mode(everything(functools.partial(guarded, rows=2), platform="cuda"))
    text = lowered_for_cuda(alone, np.zeros(4, np.float32), np.zeros(4, np.int32))
    assert "jaxops_ties_extremum" not in text


GUARDS = {
    "none": lambda largest: largest,
    "isneginf": lambda largest: jnp.where(jnp.isneginf(largest), 0, largest),
    "isinf": lambda largest: jnp.where(jnp.isinf(largest), 0, largest),
    "isfinite": lambda largest: jnp.where(jnp.isfinite(largest), largest, 0),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("transposes", [False, True])
def test_weights_beside_an_infinite_logit(guard, transposes):
    """They are 0 only if the guard covers +inf. The values' gradient shows them."""
    logits = jnp.array([1, np.inf, 0, -np.inf, 2, 1], np.float32)
    targets = jnp.array([0, 0, 0, 0, 1, 1], np.int32)

    def layer(value):
        scores = logits.astype(value.dtype)
        powers = jnp.exp(scores - GUARDS[guard](segment_max(scores, targets, 2))[targets])
        weights = powers / segment_sum(powers, targets, 2)[targets]
        return segment_sum(weights[:, None] * value[np.arange(6)[::-1]], targets, 2)

    def gradient(function, value):
        if transposes:
            return jax.linear_transpose(function, value)(value[:2])[0]
        return jax.vjp(function, value)[1](value[:2])[0]

    value = jnp.ones((6, 4))
    expected = in_float64(functools.partial(gradient, layer), value)
    assert np.isfinite(expected[-1]).all() == (guard in ("isinf", "isfinite"))
    assert_close(gradient(everything(layer), value), expected)
    assert is_attention(layer, value)


LAST_DIVISIONS = {
    "by its totals": ({}, True),
    "of a sum onto ones": ({"base": 1}, False),
    "by another axis": ({"divisor": lambda totals: totals[:, None]}, False),
    "by other heads": ({"divisor": lambda totals: totals[:, ::-1, None]}, False),
    "into more axes": ({"divisor": lambda totals: totals[..., None, None, None]}, False),
}


@pytest.mark.parametrize("name", LAST_DIVISIONS)
def test_a_division_after_the_sum(name):
    options, is_taken = LAST_DIVISIONS[name]
    function = functools.partial(attend_and_divide, **options)
    check(function, *graph(row=(4, 4)), terms=1024)
    assert is_attention(function, *graph(row=(4, 4))) == is_taken


@pytest.mark.parametrize("derivative", [reverse_mode, forward_mode])
def test_a_division_after_the_sum_makes_an_empty_target_nan(derivative):
    x, sources, targets = graph()
    targets = np.where(targets == 2, 0, targets)
    assert np.isnan(everything(attend_and_divide)(x, sources, targets)[2]).all()
    check(attend_and_divide, x, sources, targets, derivative=derivative, terms=1024)


def test_a_softmax_under_its_own_jit_is_part_of_attention():
    function = functools.partial(attend, softmax=jax.jit(softmax, static_argnums=2))
    check(function, *graph(), terms=1024)
    assert is_attention(function, *graph())


def test_ids_may_be_written_for_each_use():
    def gat(x, edges):
        logits = x[edges[0], 0] + x[edges[1], 1]
        powers = jnp.exp(logits - jnp.full(6, -np.inf).at[edges[1]].max(logits)[edges[1]])
        weights = powers / jnp.zeros(6).at[edges[1]].add(powers)[edges[1]]
        return jnp.zeros_like(x).at[edges[1]].add(x[edges[0]] * weights[:, None])

    x, *edges = graph(row=(8,))
    arguments = x, np.stack(edges) - 6 * (np.arange(20) % 3 == 0).astype(np.int32)
    check(gat, *arguments, terms=1024)
    assert is_attention(gat, *arguments)


def test_logits_that_are_needed_elsewhere_are_computed_once():
    def layer(x, sources, targets):
        logits = (x[targets] * x[sources]).sum(-1)
        return segment_sum(softmax(logits, targets, 6)[..., None] * x[sources], targets, 6), logits

    check(layer, *graph(), terms=1024)
    text = lowered_for_cuda(everything(layer, platform="cuda"), *graph())
    assert re.search(r"jaxops_attention_forward.*\(tensor<6x2x0xf32>", text)  # It has no query.


def test_half_precision_attention_is_rounded_once():
    x, *ids = graph(edges=600, dtype=jnp.bfloat16)
    assert is_attention(attend, x, *ids)
    assert_close(jaxops.accelerate(attend)(x, *ids), in_float64(attend, x, *ids), 600)


def test_a_narrowing_cast_of_the_weights_stays():
    def rounded(logits, ids, rows):
        return softmax(logits.astype(np.float32), ids, rows).astype(jnp.bfloat16)

    assert not is_attention(functools.partial(attend, softmax=rounded), *graph(dtype=jnp.bfloat16))


def test_attention_transposes_in_its_values():
    x, sources, targets = graph()

    def transposed(wrap, x):
        def layer(value):
            weights = softmax(x[sources, :, :1], targets, 6)
            return segment_sum(weights * value[sources], targets, 6)

        return jax.linear_transpose(wrap(layer), x)(x)[0]

    expected = in_float64(functools.partial(transposed, lambda function: function), x)
    assert_close(transposed(everything, jnp.asarray(x)), expected, 64)


@pytest.mark.parametrize("function", [pool, attend, attend_and_divide])
def test_checkify_sees_the_ids(function):
    x, sources, targets = graph()
    checked = jax.jit(checkify.checkify(everything(function), errors=checkify.index_checks))
    assert checked(x, sources - 6, targets)[0].get() is None
    assert "out-of-bounds" in checked(x, sources + 1, targets)[0].get()


@pytest.mark.parametrize("function", [pool, attend, attend_and_divide])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_batch_of_graphs_on_a_mesh(function, kind):
    arguments = [np.stack([one, one[::-1]] * 2) for one in graph()]
    expected = in_float64(reverse_mode(jax.vmap(function)), *arguments)
    with jax.set_mesh(make_mesh(kind)):
        divided = jax.device_put(arguments, jax.P("data"))
        actual = jax.jit(reverse_mode(everything(jax.vmap(function), platform="cpu")))(*divided)
    jax.tree.map(functools.partial(assert_close, terms=1024), actual, expected)


@pytest.mark.parametrize("function", [pool, attend, attend_and_divide])
def test_a_large_layer_builds_no_rows_for_its_edges(function):
    gradient = reverse_mode(jaxops.accelerate(function, platform="cuda"))
    text = lowered_for_cuda(gradient, *types(200_000, 3_000_000, 4, 32))
    assert not has_atomics(text) and not re.search(r"3000000x(\d+x)?(32|128)xf32", text)


@pytest.mark.parametrize("function", [pool, attend, attend_and_divide])
def test_layers_sort_each_array_of_ids_once(function):
    def two_layers(x, *ids):
        return function(jnp.tanh(function(x, *ids)), *ids)

    compiled = jax.jit(reverse_mode(everything(two_layers))).lower(*graph(row=(2, 32))).compile()
    assert compiled.as_text().count('custom_call_target="jaxops_rows_sort"') == 2


@pytest.mark.parametrize("seed", range(8))
def test_a_maximum_may_sort_only_for_its_gradient(seed, monkeypatch):
    monkeypatch.setattr(segment_costs, "_GRADIENT_IN_XLA", 1e6)
    rng = np.random.default_rng(100 + seed)
    program = dataclasses.replace(Extremum.draw(rng), claims_sorted=False)
    arguments = program.arguments(rng)
    accelerated = jaxops.accelerate(program, platform="cuda")
    assert_equal(jax.jit(accelerated)(*arguments), in_float64(program, *arguments))
    assert "jaxops_rows_sort" not in lowered_for_cuda(accelerated, *arguments)
    assert "jaxops_ties_extremum" in lowered_for_cuda(reverse_mode(accelerated), *arguments)


def test_a_small_maximum_in_half_precision_is_taken_for_its_gradient():
    accelerated = jaxops.accelerate(pool, platform="cuda")
    arguments = graph(dtype=jnp.bfloat16)
    assert "custom_call" not in lowered_for_cuda(accelerated, *arguments)
    assert "jaxops_ties_sum" in lowered_for_cuda(reverse_mode(accelerated), *arguments)


def test_values_that_xla_never_builds_are_left():
    def differences(x, sources, targets):
        return segment_max(x[sources] - x[targets], targets, len(x))

    accelerated = jaxops.accelerate(differences, platform="cuda")
    (site,) = sites(accelerated, *types(200_000, 3_000_000, 128), op="scatter-max")
    assert site.startswith("left: the kernel would need an array of 1,536 MB")
