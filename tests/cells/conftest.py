import jax
import pytest

from jaxops._src.core import native
from jaxops._src.primitives.recurrence import Path, forced_path


@pytest.fixture(params=["xla", "native-cluster", "native-grid", "native-step"])
def on_each_path(request):
    """An implementation. For the native one, each path is forced in turn."""
    implementation, _, name = request.param.partition("-")
    path = Path[name.upper() or "AUTO"]
    if name and path not in request.getfixturevalue("paths"):
        pytest.skip("this GPU has no clusters")
    with forced_path(path):
        yield implementation


@pytest.fixture
def best():
    """The kernels if there is a GPU."""
    return "native" if jax.default_backend() == "gpu" else None


@pytest.fixture
def compiler(cuda_module):
    assert native.cuda.compiler.problem() is None
    return native.cuda.compiler
