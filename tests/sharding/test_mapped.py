"""Every case under a `vmap` whose axis is sharded. Each example has its own ids."""

import jax
import numpy as np
import pytest

from tests.cases import normal, pull_back
from tests.sharding.meshes import DATA, WHOLE, Program
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.helpers import draw_batch

pytestmark = pytest.mark.every_jax


def test_shared_floats_get_one_all_reduce_each(case, kind, best, rng):
    floats = case.draw(rng)[0]
    integers = draw_batch(case, rng, 4)[len(floats) :]
    examples = list(zip(*integers, strict=True))
    expected = np.array([case.oracle(*floats, *own) for own in examples])
    cotangent = normal(rng, expected.shape)
    axes = [None] * len(floats) + [0] * len(integers)
    function = jax.vmap(case.op(best), axes)
    if kind == "shard_map":
        specs = tuple(WHOLE if axis is None else DATA for axis in axes)
        function = jax.shard_map(function, in_specs=specs, out_specs=DATA)

    sharded = jax.device_put((integers, cotangent), DATA)
    program = Program.of(lambda *arrays: pull_back(function, *arrays), floats, *sharded)
    out, gradients = program.result
    assert_close(out, expected)
    parts = [case.oracle_gradient(floats, *pair) for pair in zip(examples, cotangent, strict=True)]
    assert_all_close(gradients, [sum(part) for part in zip(*parts, strict=True)])
    assert program.is_native()
    sizes = program.all_reduces()
    # A float that reaches the result by several routes may be summed once on each.
    more = {"renorm": 1, "bag_by_frequency": 2, "index_grouped": 1, "attention": 2}
    assert 0 <= len(sizes) - len(floats) <= more.get(case.name, 0)
