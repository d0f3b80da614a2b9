import jax
import pytest


@pytest.fixture
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield
