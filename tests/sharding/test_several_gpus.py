"""Programs for eight H100s, which XLA compiles without any. It needs JAX's CUDA plugin."""

import functools
import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType

import jaxops
from tests.programs.loop_checks import for_cuda
from tests.sharding.meshes import DATA, WHOLE, Program
from tests.sharding.programs import LOOPS, SUMS, until_all_are_small

pytestmark = pytest.mark.usefixtures("cuda_module", "as_users_write")

H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 10 }
    gpu_device_info {
      cuda_compute_capability { major: 9 }
      core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472 l2_cache_size: 52428800
      device_memory_size: 84978434048 memory_bandwidth: 3352320000000
    }
"""


@functools.cache
def eight_gpus():
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any("cuda" in plugin.name for plugin in plugins):
        pytest.skip("compiling for GPUs needs JAX's CUDA plugin")
    return topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x8").devices


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.sharding.Mesh(np.array(eight_gpus()), ("data",), axis_types=(request.param,))


def like(mesh, array, spec):
    """`array` is a shape and a dtype."""
    return jax.ShapeDtypeStruct(*array, sharding=jax.NamedSharding(mesh, spec))


def compiled(function, *arguments):
    with jax.set_mesh(arguments[0].sharding.mesh):
        return Program(None, jax.jit(function).lower(*arguments).compile().as_text())


def gradient_program(mesh, function, weights, *batch):
    def loss(*arguments):
        return (function(*arguments).astype(np.float32) ** 2).sum()

    shards = (like(mesh, array, DATA) for array in batch)
    return compiled(jax.grad(loss), like(mesh, weights, WHOLE), *shards)


@pytest.mark.parametrize("name", LOOPS)
def test_accelerated_loops(name, mesh):
    plain = LOOPS[name]
    arrays = (plain.weights, np.float32), ((256, 12, 4), np.float32)
    program = gradient_program(mesh, for_cuda(plain.function), *arrays)
    assert program.kernels() == plain.kernels and " while(" not in program.text
    # The pendulum's cost is a sum over the batch, and so is its cotangent.
    scalars = 2 * (name == "pendulum")
    assert sum(program.all_reduces()) <= np.prod(plain.weights) + scalars


@pytest.mark.parametrize("name", SUMS)
def test_accelerated_sums(name, mesh):
    table, ids = (256, 128), ((512, 4096), np.int32)
    dtype = jnp.bfloat16 if name == "lookup" else np.float32  # XLA's atomics win in float32.
    program = gradient_program(mesh, for_cuda(SUMS[name][0]), (table, dtype), ids, ids)
    assert program.is_native() and max(program.all_reduces()) == np.prod(table)


def test_a_loop_whose_examples_wait_for_each_other(mesh):
    shapes = like(mesh, ((4,), np.float32), WHOLE), like(mesh, ((256, 12, 4), np.float32), DATA)
    program = compiled(for_cuda(until_all_are_small), *shapes)
    assert program.kernels() == {"jaxops_loop_kernel"} and max(program.all_reduces()) <= 2


def _gru(w, x):
    return jaxops.gru(x, [[jaxops.RNNWeights(*w)]])[0]


def _attention(w, x, sources, targets):
    return jax.vmap(lambda x, *edges: jaxops.gather_attention(x * w, x, x, *edges))(
        x, sources, targets
    )


IDS = ((256, 500), np.int32)
OPS = {
    "bags": (jaxops.embedding_bag, "rows_map", (1000, 64), IDS),
    "gru": (_gru, "recurrence_backward", (2, 64, 192), ((256, 32, 64), jnp.float32)),
    "attention": (_attention, "attention_backward", (4, 16), ((256, 50, 4, 16), "f4"), IDS, IDS),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name, mesh):
    function, kernel, weights, *batch = OPS[name]
    program = gradient_program(mesh, function, (weights, np.float32), *batch)
    if name == "attention" and mesh.explicit_axes:  # There it is made of the row kernels.
        kernel = "rows_dot"
    assert f"jaxops_{kernel}" in program.kernels()
    assert sum(program.all_reduces()) == np.prod(weights)
