import jax
import numpy as np
import pytest

import jaxops
from tests import oracles
from tests.cases import Ops, normal, pull_back
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.test_vmap import draw_batch


def round_trip(function, *arguments, vjp_order=0):
    exported = jax.export.export(jax.jit(function), disabled_checks=jaxops.export_checks())(
        *arguments
    )
    return jax.export.deserialize(exported.serialize(vjp_order=vjp_order)).call


def test_symbolic_batch_with_gradients(case, implementation, rng):
    floats = case.draw(rng)[0]
    integers = draw_batch(case, rng)[len(floats) :]
    op = jax.vmap(case.op(implementation), [None] * len(floats) + [0] * len(integers))
    specs = jax.export.symbolic_args_specs(
        [*floats, *integers], ["..."] * len(floats) + ["b, ..."] * len(integers)
    )
    examples = list(zip(*integers, strict=True))
    expected = np.array([case.oracle(*floats, *own) for own in examples])
    cotangent = normal(rng, expected.shape)

    def function(cotangent, *arguments):
        return pull_back(op, arguments[: len(floats)], arguments[len(floats) :], cotangent)

    spec = jax.ShapeDtypeStruct((specs[-1].shape[0], *expected.shape[1:]), np.float32)
    out, gradients = round_trip(function, spec, *specs)(cotangent, *floats, *integers)
    assert_close(out, expected)
    parts = [case.oracle_gradient(floats, *pair) for pair in zip(examples, cotangent, strict=True)]
    assert_all_close(gradients, [sum(part) for part in zip(*parts, strict=True)])


def test_bags_with_symbolic_sizes(implementation, rng):
    table, bags = normal(rng, (7, 3)), jaxops.pack_bags([[1, 2], [], [6]], [[1.0, 2], [], [3]])
    shapes = ["rows, 3", jaxops.Bags("n", "b + 1", "n")]
    specs = jax.export.symbolic_args_specs([table, bags], shapes)
    call = round_trip(Ops(implementation).embedding_bag, *specs)
    expected = oracles.embedding_bag(
        table, bags.indices, bags.offsets, per_sample_weights=bags.weights, include_last_offset=True
    )
    assert_close(call(table, bags), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda o, x, i: o.embedding(x, i),
        lambda o, x, i: o.embedding_bag(x, i[None], padding_idx=-1),
        lambda o, x, i: o.repeat_interleave(x, x.shape[0]),
        lambda o, x, i: o.index_select(x, i),
        lambda o, x, i: o.index_add(x, i, x),
        lambda o, x, i: o.index_update(x, i, x),
        lambda o, x, i: o.segment_mean(x, i, x.shape[0]),
        lambda o, x, i: o.segment_softmax(x, i, x.shape[0]),
        lambda o, x, i: o.gather_reduce(x, i, i, x.shape[0], mode="max"),
        lambda o, x, i: o.renorm_rows(x, i, 1.0),
        lambda o, x, i: o.repeat_interleave(x, i, 0, output_size=2 * x.shape[0]),
    ],
)
def test_symbolic_rows_and_width(call, implementation, rng):
    x, ids = normal(rng, (5, 3)), np.array([4, 0, 0, 2, 1], np.int32)
    specs = jax.export.symbolic_args_specs([x, ids], ["n, width", "n"])
    exported = round_trip(lambda *arguments: call(Ops(implementation), *arguments), *specs)
    assert_close(exported(x, ids), call(oracles, x, ids))


def test_an_export_can_be_differentiated(implementation):
    table, ids = np.ones((3, 2), np.float32), np.array([[0, 2, 2]], np.int32)
    call = round_trip(
        lambda t: Ops(implementation).embedding_bag(t, ids, mode="sum").sum(), table, vjp_order=1
    )
    assert_close(jax.grad(call)(table), [[1, 1], [0, 0], [2, 2]])


def test_debug_checks_cannot_be_exported():
    with jaxops.debug_checks(), pytest.raises(NotImplementedError, match="callback"):
        round_trip(jaxops.embedding, np.ones((3, 2), np.float32), np.zeros(2, np.int32))
