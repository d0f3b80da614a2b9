import jax
import pytest

from tests.loops import emulation


@pytest.fixture(autouse=True)
def as_users_write():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def plans(monkeypatch, kernels):
    """Those of the loop kernels that were lowered. Without a GPU, the kernels run on the host."""
    yield emulation.install(monkeypatch)
    jax.clear_caches()  # They may hold an emulated kernel.
