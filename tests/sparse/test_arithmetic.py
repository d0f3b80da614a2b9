"""RowGradients added, scaled, stacked and exported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Bags, sparse
from tests.cases import distinct, normal
from tests.sparse import oracle
from tests.sparse.test_gradient import BAGS, IDS, OFFSETS, ROWS, WIDTH, assert_views, views
from tests.tolerance import assert_close
from tests.transforms.helpers import round_trip


def test_sums_and_multiples(implementation, rng):
    table, first, second = (
        distinct(rng, (ROWS, WIDTH)),
        normal(rng, (3, WIDTH)),
        normal(rng, (2, WIDTH)),
    )

    @jax.jit
    def gradients():
        return (
            sparse.embedding_bag_grad(first, table, BAGS, implementation=implementation),
            sparse.embedding_grad(second, table, [5, 4], implementation=implementation),
        )

    @jax.jit
    def run(a, b, count):
        total = sum([np.float32(3) * a * 0.5, b / count, -2 * (a + b)])
        return views(total, implementation), views(a / 4, implementation)

    (a, in_a), (b, in_b) = (
        oracle.bag_gradient(first, table, BAGS),
        oracle.embedding_gradient(second, table, [5, 4]),
    )
    total, quarter = run(*gradients(), np.int32(4))
    assert_views(total, -0.5 * a - 1.75 * b, in_a | in_b)
    assert_views(quarter, a / 4, in_a)


def _scan(function):
    return lambda *arrays: jax.lax.scan(lambda _, own: (None, function(*own)), None, arrays)[1]


@pytest.mark.parametrize(
    ("stack", "mode"),
    [(jax.vmap, "mean"), (jax.vmap, "max"), (_scan, "sum")],
    ids=["vmap", "vmap_max", "scan"],
)
def test_stacks(stack, mode, implementation, rng):
    table, cotangents = distinct(rng, (ROWS, WIDTH)), normal(rng, (2, 3, WIDTH))
    ids, offsets = np.stack([IDS, IDS[::-1]]), np.int32([OFFSETS, [0, 0, 2, 5]])

    def one(cotangent, ids, offsets, scale):
        options = {"mode": mode, "implementation": implementation}
        return scale * sparse.embedding_bag_grad(cotangent, table, Bags(ids, offsets), **options)

    @jax.jit
    def run(*arrays):
        gradients = stack(one)(*arrays) / 2
        assert gradients.shape == (2, ROWS, WIDTH)
        each = jax.vmap(lambda own: own.norm(implementation=implementation))(gradients)
        return views(gradients.sum(), implementation), each

    total, norms = run(cotangents, ids, offsets, np.float32([2, 6]))
    (a, in_a), (b, in_b) = (
        oracle.bag_gradient(cotangents[i], table, Bags(ids[i], offsets[i]), mode=mode)
        for i in range(2)
    )
    assert_views(total, a + 3 * b, in_a | in_b)
    assert_close(norms, [np.linalg.norm(a), 3 * np.linalg.norm(b)])


def test_nested_stack_with_shared_ids(implementation, rng):
    table, cotangents = normal(rng, (ROWS, WIDTH)), normal(rng, (2, 3, IDS.size, WIDTH))

    @jax.jit
    def run(cotangents):
        one = lambda own: sparse.embedding_grad(own, table, IDS, implementation=implementation)  # noqa: E731
        return jax.vmap(jax.vmap(one))(cotangents).sum().to_dense(implementation=implementation)

    expected, _ = oracle.embedding_gradient(cotangents.sum((0, 1), np.float64), table, IDS)
    assert_close(run(cotangents), expected)


def test_gradient_and_state_cross_exports_with_a_symbolic_batch(implementation, rng):
    optimizer, table = sparse.adam(0.1, implementation=implementation), normal(rng, (ROWS, WIDTH))
    state, cotangent, ids = (
        oracle.warm_state(rng, optimizer, table),
        oracle.quarters(rng, (5, WIDTH)),
        IDS.reshape(5, 2),
    )
    specs = jax.export.symbolic_args_specs([cotangent, table, ids], ["b, _", "...", "b, _"])

    def differentiate(*arguments):
        return sparse.embedding_bag_grad(*arguments, implementation=implementation)

    def apply(table, state, gradient):
        return optimizer.step(table, state, gradient + gradient), views(gradient, implementation)

    gradient = round_trip(differentiate, *specs)(cotangent, table, ids)
    spec = jax.eval_shape(differentiate, *specs)
    new, actual = round_trip(apply, table, state, spec)(table, state, gradient)
    expected, is_used = oracle.bag_gradient(cotangent, table, ids)
    assert_views(actual, expected, is_used)
    oracle.assert_step("adam", new, (table, state), 2 * expected, is_used, 0.1)


def test_a_step_exports_with_symbolic_rows_and_width(implementation, rng):
    optimizer = sparse.rowwise_adagrad(0.1, implementation=implementation)
    table, cotangent = normal(rng, (ROWS, WIDTH)), oracle.quarters(rng, (3, WIDTH))
    shapes = ["rows, width", "b, width", Bags("n", "b + 1", "n")]

    def first_step(table, cotangent, bags):
        gradient = sparse.embedding_bag_grad(cotangent, table, bags, implementation=implementation)
        return optimizer.step(table, optimizer.init(table), gradient)

    call = round_trip(first_step, *jax.export.symbolic_args_specs([table, cotangent, BAGS], shapes))
    old, expected = (table, optimizer.init(table)), oracle.bag_gradient(cotangent, table, BAGS)
    oracle.assert_step("rowwise_adagrad", call(table, cotangent, BAGS), old, *expected, 0.1)


@pytest.mark.parametrize("divisor", [jnp.bfloat16(3), np.float16(60000)], ids=str)
def test_a_half_precision_divisor_is_not_rounded_again(divisor):
    gradient = sparse.embedding_grad(np.float32([[1]]), np.ones((1, 1), np.float32), [0])
    expected = 1 / float(divisor)
    assert_close((gradient / divisor).to_dense(), [[expected]], sizes=expected)
