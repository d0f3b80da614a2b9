import jax
import pytest


@pytest.fixture(autouse=True)
def as_users_write(kernels):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
