import gc
import importlib.metadata
import os

# Compiling is most of the suite's time. These flags, and the options below, shorten it.
_FLAGS = "--xla_gpu_autotune_level=0 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack the older emitters.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
# Parallel workers share one GPU, and the sharding tests want several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import hypothesis
import jax
import numpy as np
import pytest

from jaxops._src.core import native
from jaxops._src.primitives.recurrence import Cell, Path, path_on_gpu
from tests.cases import CASES, Ops

pytest_plugins = ["tests.selection"]

# JAX's caches hold many objects, which every full collection walks.
gc.set_threshold(50_000)

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")

hypothesis.settings.register_profile(
    "jaxops",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jaxops")


@pytest.fixture
def gpu():
    """Skips without a GPU. With one, a missing CUDA module is a failure, not a skip."""
    if jax.default_backend() != "gpu":
        pytest.skip("this is about the CUDA kernels, which need a GPU")


@pytest.fixture
def cpu_module():
    if native.cpu.module is None:
        pytest.skip("the CPU module is not built: install with JAXOPS_CPU=ON")


@pytest.fixture
def kernels(request):
    """The native kernels of the default device."""
    if jax.default_backend() != "gpu":
        request.getfixturevalue("cpu_module")


@pytest.fixture
def cuda_module():
    if native.cuda.module is None:
        pytest.skip("lowering for CUDA needs the CUDA module: install with JAXOPS_CUDA=ON")


@pytest.fixture(params=["xla", "native"])
def implementation(request):
    if request.param == "native":
        request.getfixturevalue("kernels")
    return request.param


@pytest.fixture
def ops(implementation):
    return Ops(implementation)


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def paths(gpu):
    """Those of the recurrence that this GPU and this build have."""
    has_clusters = path_on_gpu(Cell.LSTM, np.float32, batch=1, hidden=8) is Path.CLUSTER
    return [Path.CLUSTER] * has_clusters + [Path.GRID, Path.STEP]
