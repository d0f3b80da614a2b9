"""Sums inside custom rules, solves and checkpoints are taken in every pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg

import jaxops
from tests.programs.helpers import has_atomics, lowered_for_cuda, sites
from tests.tolerance import assert_close, assert_equal

pytestmark = pytest.mark.every_jax
COUNT = 4096  # In bfloat16, XLA's sum of so many ones stalls at 256.
ZEROS = np.zeros(COUNT, np.int32)


def total(x):
    return jax.ops.segment_sum(x, ZEROS, 1)


def spread(x):
    return x[ZEROS]


def with_vjp(function, transposed, **options):
    custom = jax.custom_vjp(function)
    if options:
        custom.defvjp(lambda x: (custom(x.value), None), lambda _, g: (transposed(g),), **options)
    else:
        custom.defvjp(lambda x: (function(x), None), lambda _, g: (transposed(g),))
    return custom


def with_optimized_remat(function, transposed):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda _, g: (transposed(g),), optimize_remat=True)
    return custom


def with_jvp(function, *, calls_itself):
    custom = jax.custom_jvp(function)
    linear = custom if calls_itself else function
    custom.defjvp(lambda primals, tangents: (linear(*primals), linear(*tangents)))
    return custom


WRAPPERS = {
    "vjp": with_vjp,
    "symbolic vjp": lambda *pair: with_vjp(*pair, symbolic_zeros=True),
    "jvp": lambda function, _: with_jvp(function, calls_itself=False),
    "recursive jvp": lambda function, _: with_jvp(function, calls_itself=True),
    "checkpoint": lambda function, _: jax.checkpoint(function),
    "vjp in a checkpoint": lambda *pair: jax.checkpoint(with_vjp(*pair)),
    "optimize_remat": lambda *pair: jax.checkpoint(with_optimized_remat(*pair)),
    "vjp in a jit": lambda *pair: jax.jit(with_vjp(*pair)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_half_precision_sum_is_exact_in_every_pass(name):
    summed, looked_up = WRAPPERS[name](total, spread), WRAPPERS[name](spread, total)
    forward = jaxops.accelerate(lambda x: summed(x)[0])
    backward = jaxops.accelerate(lambda x: looked_up(x).astype(np.float32).sum())
    ones = jnp.ones(COUNT, jnp.bfloat16)
    value, gradient = jax.jit(jax.value_and_grad(forward))(ones)
    assert forward(ones) == value == COUNT and (gradient == 1).all()
    assert jax.grad(backward)(ones[:1]).tolist() == [COUNT]
    assert jax.jit(jax.vmap(jax.grad(backward)))(ones[:2, None]).tolist() == [[COUNT]] * 2


def test_a_sum_that_only_the_backward_rule_has():
    identity = with_vjp(lambda x: x, lambda g: spread(total(g)))
    loss = jaxops.accelerate(lambda x: identity(x).sum())
    assert (jax.grad(loss)(jnp.ones(COUNT, jnp.bfloat16)) == COUNT).all()


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_rules_that_are_no_derivatives_hold_in_every_order(kind, rng):
    def plain(x, ids):
        return jnp.sin(jax.ops.segment_sum(x[ids], ids[::-1], 3)), ids + 1

    def halved(primals, tangents):
        (y, ids), (tangent, none) = jax.jvp(plain, primals, tangents)
        return (y, ids), (tangent / 2, none)

    def backward(residuals, cotangents):
        x, ids = residuals
        return jax.vjp(lambda x: plain(x, ids)[0], x)[1](cotangents[0] / 2)[0], None

    if kind == "jvp":
        (custom := jax.custom_jvp(plain)).defjvp(halved)
    else:
        (custom := jax.custom_vjp(plain)).defvjp(lambda *a: (custom(*a), a), backward)

    def loss(x, ids):
        y, later = custom(x, ids)
        return (y[later % 3] ** 2).sum()

    def derivatives(loss):
        return jax.grad(loss)(x, ids), jax.jacrev(jax.grad(loss))(x, ids)

    x, ids = rng.normal(size=3), np.int32([2, 0, 2, 1])
    with jax.enable_x64(True):
        actual = jax.jit(lambda: derivatives(jaxops.accelerate(loss, reproducible=True)))()
        jax.tree.map(assert_close, actual, jax.jit(lambda: derivatives(loss))())


@pytest.mark.skipif(
    jax.__version_info__ < (0, 11) and jax.config.jax_custom_vjp3,
    reason="there JAX lets no custom_vjp close over a tracer",
)
def test_rules_may_close_over_arguments_and_have_effects():
    seen = []

    def loss(x, ids):
        def backward(cotangent):
            jax.debug.callback(lambda: seen.append("backward"))
            return jax.ops.segment_sum(cotangent, ids, 1)

        return with_vjp(lambda x: x[ids], backward)(x).sum()

    gradient = jax.jit(jax.grad(jaxops.accelerate(loss)))(jnp.ones(1, jnp.bfloat16), ZEROS)
    jax.effects_barrier()
    assert gradient.tolist() == [COUNT] and seen == ["backward"]


def test_a_rule_is_traced_only_when_it_is_needed():
    def refuse(cotangent):
        raise NotImplementedError("no gradient")

    function = jaxops.accelerate(lambda x: with_vjp(total, refuse)(x)[0])
    ones = jnp.ones(COUNT, jnp.bfloat16)
    assert function(ones) == COUNT
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(function)(ones)


def test_a_rule_still_sees_which_cotangents_are_symbolic_zeros():
    @jax.custom_vjp
    def pair(x):
        return x, x

    def backward(_, cotangents):
        assert isinstance(cotangents[1], jax.custom_derivatives.SymbolicZero)
        return (3 * cotangents[0],)

    pair.defvjp(lambda x: (pair(x.value), None), backward, symbolic_zeros=True)
    assert jax.grad(jaxops.accelerate(lambda x: pair(x)[0]))(1.0) == 3


def test_a_loop_on_a_rules_tangents_can_be_transposed():
    def decayed(x):
        return lax.scan(lambda h, x: (h / 2 + x, None), x[0] * 0, x)[0]

    custom = jax.custom_jvp(decayed)
    custom.defjvp(lambda primals, tangents: jax.jvp(decayed, primals, tangents))
    assert_equal(jax.grad(jaxops.accelerate(custom))(jnp.ones(3)), np.float32([0.25, 0.5, 1]))


def by_cg(matrix, b):
    return cg(matrix, b, tol=0, maxiter=3)[0]


def by_root(matrix, b):
    def iterate(matrix, b):
        return lax.fori_loop(0, 30, lambda _, x: x - matrix(x) + b, b)

    def solve_linear(matrix, b):
        return lax.custom_linear_solve(matrix, b, iterate, symmetric=True)

    return lax.custom_root(lambda x: matrix(x) - b, b, lambda *_: iterate(matrix, b), solve_linear)


@pytest.mark.parametrize("solve", [by_cg, by_root])
def test_a_sum_inside_a_solve(solve, rng):
    sources, targets = np.int32([0, 1, 1, 2, 0, 2, 0, 1]), np.int32([1, 0, 2, 1, 2, 0, 1, 0])

    def loss(b, scale):
        def matrix(x):
            return x - scale * jax.ops.segment_sum(x[sources], targets, 3)

        return solve(matrix, b).sum()

    b, scale = rng.normal(size=3).astype(np.float32), np.float32(0.125)
    adjacency = np.zeros((3, 3))
    np.add.at(adjacency, (targets, sources), 1)
    inverse = np.linalg.inv(np.eye(3) - scale * adjacency)
    expected = (inverse @ b).sum(), (inverse.sum(0), (inverse @ adjacency @ inverse @ b).sum())

    accelerated = jaxops.accelerate(loss, reproducible=True, platform="cuda")
    step = jax.value_and_grad(accelerated, (0, 1))
    jax.tree.map(assert_close, jax.jit(step)(b, scale), expected)
    assert {site.split(":")[0] for site in sites(step, b, scale, op="scatter-add")} == {"taken"}
    assert not has_atomics(lowered_for_cuda(step, b, scale))
    assert has_atomics(lowered_for_cuda(loss, b, scale))
