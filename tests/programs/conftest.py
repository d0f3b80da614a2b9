import jax
import pytest

from jaxops._src.programs import rewriting
from jaxops._src.programs.loops import kernel_choice
from jaxops._src.programs.rules import loop_kernel, wide_scan


@pytest.fixture(autouse=True)
def as_users_write(kernels):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def without_loop_kernels(monkeypatch):
    """For the tests of what the other engines leave, since a loop kernel takes most small loops."""
    others = [rule for rule in rewriting.RULES if rule not in (loop_kernel.RULE, wide_scan.RULE)]
    monkeypatch.setattr(rewriting, "RULES", others)
    monkeypatch.setattr(kernel_choice, "takes_part", lambda *_: False)
    monkeypatch.setattr(kernel_choice, "is_wide", lambda *_: False)
