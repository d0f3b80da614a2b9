"""On four CPU devices, or on the GPUs at hand."""

import jax
import numpy as np
from jax.sharding import AxisType

from tests.cases import normal, pull_back
from tests.tolerance import assert_all_close, assert_close
from tests.transforms.test_vmap import draw_batch

SIZE = 4


def make_mesh(axis_type):
    count = np.gcd(jax.device_count(), SIZE)
    return jax.make_mesh((count,), ("data",), (axis_type,), devices=jax.devices()[:count])


def check_replicated_floats(case, implementation, rng, mesh, distribute):
    """Each example has its own ids, so the floats' gradients are sums over devices."""
    op, floats = case.op(implementation), case.draw(rng)[0]
    integers = draw_batch(case, rng, SIZE)[len(floats) :]
    examples = list(zip(*integers, strict=True))
    expected = np.array([case.oracle(*floats, *own) for own in examples])
    cotangent = normal(rng, expected.shape)
    axes = [None] * len(floats) + [0] * len(integers)
    function = distribute(
        jax.vmap(op, axes), tuple(jax.P() if a is None else jax.P("data") for a in axes)
    )

    with jax.set_mesh(mesh):
        sharded = jax.device_put((integers, cotangent), jax.P("data"))
        out, gradients = jax.jit(pull_back, static_argnums=0)(function, floats, *sharded)
    assert_close(out, expected)
    parts = [case.oracle_gradient(floats, *pair) for pair in zip(examples, cotangent, strict=True)]
    assert_all_close(gradients, [sum(part) for part in zip(*parts, strict=True)])


def test_shard_map_sums_a_replicated_gradient(case, implementation, rng):
    def distribute(function, specs):
        return jax.shard_map(function, in_specs=specs, out_specs=jax.P("data"))

    check_replicated_floats(case, implementation, rng, make_mesh(AxisType.Explicit), distribute)


def test_auto_mesh(case, implementation, rng):
    check_replicated_floats(case, implementation, rng, make_mesh(AxisType.Auto), lambda f, _: f)


def test_explicit_mesh(case, implementation, rng):
    check_replicated_floats(case, implementation, rng, make_mesh(AxisType.Explicit), lambda f, _: f)
