import jax
import pytest

from tests.sharding.meshes import make_mesh


@pytest.fixture(autouse=True)
def on_host_devices():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["shard_map", "explicit", "auto"])
def kind(request):
    with jax.set_mesh(make_mesh(request.param)):
        yield request.param


@pytest.fixture
def best(cpu_module):
    """The implementation. Only "native" keeps the kernels for calls as small as these."""
    return "native"


@pytest.fixture
def as_users_write():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
