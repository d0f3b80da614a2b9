"""NVRTC takes the generated source, for every type and kind of statement."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._src.core import native
from jaxops._src.primitives.loop import forced_team
from tests.loops import test_elementwise as table
from tests.loops import test_operations, test_random
from tests.loops.checks import looped
from tests.programs.loop_checks import for_cuda, lowered


def _of_dtype(dtype, unary, binary):
    return table.in_loop(unary, binary), [jnp.ones((8, 3), dtype)] * 2


OF_FLOATS = table.ALSO_COMPLEX | table.UNARY | table.SPECIAL, table.BINARY | table.ORDERED
PROGRAMS = {
    "float32": lambda: _of_dtype(np.float32, *OF_FLOATS),
    "float64": lambda: _of_dtype(np.float64, *OF_FLOATS),
    "bfloat16": lambda: _of_dtype(jnp.bfloat16, table.UNARY, table.BINARY),
    "complex64": lambda: _of_dtype(np.complex64, table.ALSO_COMPLEX, table.BINARY),
    "int8": lambda: _of_dtype(np.int8, table.OF_BITS, table.BINARY | table.BITWISE),
    "sums": lambda: (looped(test_operations.sums), test_operations.draw(np.random.default_rng(0))),
    "random": lambda: (test_random.drawn(test_random.exact), [jax.random.key(0)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_compiles(name, cuda_module, tmp_path, monkeypatch):
    if problem := native.cuda.compiler.problem():
        pytest.skip(problem)
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    with jax.enable_x64(name == "float64"), forced_team(64 if name in ("sums", "random") else 1):
        function, arguments = PROGRAMS[name]()
        (source,) = re.findall(r'source = "(.*?)"', lowered(for_cuda(function), *arguments))
    source = source.replace(r"\0A", "\n").replace(r"\22", '"')
    assert native.cuda.compiler(source, 80)[:4] == b"\x7fELF"
