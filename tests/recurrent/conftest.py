import jax
import pytest

from jaxops._src.primitives.recurrence import Path, forced_path


@pytest.fixture(params=["xla", "native-cpu", "native-cluster", "native-grid", "native-step"])
def on_each_path(request):
    """An implementation. For the native one, each path is forced in turn."""
    implementation, _, name = request.param.partition("-")
    if name == "cpu":
        request.getfixturevalue("cpu_module")
        with jax.default_device(jax.devices("cpu")[0]):
            yield implementation
        return
    path = Path[name.upper() or "AUTO"]
    if name and path not in request.getfixturevalue("paths"):
        pytest.skip("this GPU has no clusters")
    with forced_path(path):
        yield implementation
