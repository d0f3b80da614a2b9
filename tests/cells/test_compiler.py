"""NVRTC and its cache. They need the CUDA module, but no GPU."""

import concurrent.futures
import functools
import itertools
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.codegen import nvrtc
from jaxops._src.core import native
from jaxops._src.primitives.cells import derivative
from jaxops._src.primitives.cells.choice import most_units_in_cluster, why_none_on
from jaxops._src.primitives.cells.source import FORMAT
from jaxops._src.primitives.recurrence import Cell, Path, choice
from tests.cells import cells
from tests.cells.problems import Problem
from tests.cells.sources import parsed, sources_of
from tests.recurrent.problems import PRECISIONS
from tests.recurrent.test_plans import GPUS

TINY = 'extern "C" __global__ void jaxops_main(int* out) { *out = 1; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def process(compiler):
    """Makes the compiler of another process."""
    return lambda: nvrtc.Compiler(compiler._headers, lambda: 0)


def plan(
    source,
    gates,
    has_sums,
    precision,
    hidden,
    gpu,
    *,
    is_aligned=True,
    batch=20,
    source_format=FORMAT,
    **options,
):
    dtype, products = PRECISIONS[precision]
    sweep = choice.sweep_to_plan(
        Cell.LSTM, dtype, batch, hidden, tf32=products == "default", **options
    )
    probes = native.cuda.module.probes
    return probes.user_plan(sweep, source, source_format, gates, has_sums, is_aligned, **GPUS[gpu])


@pytest.mark.parametrize(
    ("name", "precision", "path", "capability"),
    [
        ("slstm", "bfloat16", Path.CLUSTER, 90),
        ("layer norm lstm", "tf32", Path.CLUSTER, 100),
        ("layer norm gru", "bfloat16", Path.GRID, 90),
        ("5 gates", "tf32", Path.GRID, 80),
        ("peepholes", "float64", Path.STEP, 89),
        ("random 1", "float16", Path.STEP, 999),  # a GPU that NVRTC does not know
    ],
)
def test_both_passes_compile(name, precision, path, capability, compiler, rng):
    (function, gates, states, _), problem = cells.CELLS[name], Problem(name, precision=precision)
    closure, _, _, (like, *_) = problem.draw(rng)[0]
    with jax.enable_x64(precision == "float64"):
        dtype = PRECISIONS[precision][0]
        cell = parsed(functools.partial(function, closure), like, states, gates, dtype).cell
    gpu = "A100" if capability < 90 else "H100"
    for backward, source in enumerate(sources_of(cell)):
        options = {"backward": bool(backward), "path": path, "has_cuts": True}
        _, program = plan(source, gates, derivative.has_sums(cell), precision, 64, gpu, **options)
        image = compiler(program, capability)
        assert b".entry jaxops_main" in image if capability == 999 else image[:4] == b"\x7fELF"


@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float32"])
def test_the_grid_holds_every_cell_with_sums_that_it_is_given(precision, cuda_module):
    def normed(state, inputs, products):
        total = sum(inputs) + sum(products)
        return (total / jnp.abs(total).sum(-1, keepdims=True),)

    dtype = PRECISIONS[precision][0]
    for gates in range(1, 9):
        cell = parsed(normed, np.ones((2, 8), np.float32), 1, gates, dtype).cell
        hidden = max(n for n in range(8, 4096, 8) if not why_none_on("cuda", cell, n))
        assert hidden > most_units_in_cluster(cell)
        for backward in (False, True):
            found, _ = plan("", gates, True, precision, hidden, "H100", backward=backward)
            assert found.path == Path.GRID


def cells_in(module):
    """The attributes of each call in the text of a module: is_backward, source, gates, has_sums."""
    for line in module.splitlines():
        if target := re.search(r"@jaxops_cell_(forward|backward)", line):
            source = re.search(r'source = "(.*?)"', line)[1].replace("\\0A", "\n")
            gates = int(re.search(r"gates = (\d+)", line)[1])
            yield target[1] == "backward", source, gates, "has_sums = true" in line


@pytest.mark.parametrize("name", ["cell", "normed_cell", "accelerated"])
def test_the_cells_of_format_2_compile(name, compiler):
    path = pathlib.Path(__file__).parents[1] / f"stored/format2/{name}.cuda.export"
    calls = list(cells_in(jax.export.deserialize(bytearray(path.read_bytes())).mlir_module()))
    assert len(calls) == 2
    for backward, *cell in calls:
        _, program = plan(*cell, "tf32", 8, "H100", backward=backward, source_format=0)
        assert compiler(program, 90)[:4] == b"\x7fELF"


def test_streams_of_every_kind_compile(compiler):
    def loss(w, inputs):
        def step(h, now):
            gates, scale, is_reset = now
            message = (jnp.where(is_reset, 0, h) * scale).astype(w.dtype)
            z, n = jnp.split(jnp.tanh(gates + message @ w), 2, 1)
            h = z.astype(np.float32) * h + n.astype(np.float32)
            return h, (h, z)

        outputs = jax.lax.scan(step, jnp.zeros((4, 8)), (*inputs, inputs[1] > 0))[1]
        return sum(output.astype(np.float32).sum() for output in outputs)

    inputs = jnp.ones((9, 4, 16), np.float16), jnp.ones((9, 4, 1))
    gradient = jax.jit(jax.grad(jaxops.accelerate(loss, platform="cuda"), (0, 1)))
    traced = gradient.trace(jnp.ones((8, 16), np.float16), inputs)
    calls = list(cells_in(traced.lower(lowering_platforms=("cuda",)).as_text()))
    assert len(calls) == 2 and all("BySequence<float>" in call[1] for call in calls)
    for backward, *cell in calls:
        _, program = plan(*cell, "float16", 8, "H100", backward=backward)
        assert compiler(program, 90)[:4] == b"\x7fELF"


def test_every_function_compiles_for_the_gpu(compiler):
    def every(state, inputs, products):
        results = [f(inputs[0]) for f in cells.UNARY] + [
            f(*inputs, *products) for f in cells.BINARY
        ]
        return (sum(results),)

    like = jax.ShapeDtypeStruct((2, 8), np.float32)
    _, source = sources_of(parsed(every, like, 1, 1).cell)
    _, program = plan(source, 1, False, "tf32", 8, "H100", backward=True, is_aligned=False)
    assert compiler(program, 90)[:4] == b"\x7fELF"


@pytest.mark.quick
@pytest.mark.parametrize("gpu", GPUS)
def test_plans_fit_the_gpu(gpu, cuda_module):
    every = itertools.product(range(1, 9), PRECISIONS, [8, 256, 1000, 5000], [False, True])
    for gates, precision, hidden, backward in every:
        found, _ = plan("", gates, False, precision, hidden, gpu, backward=backward)
        assert found.shared_bytes <= GPUS[gpu]["shared_bytes"]
        assert found.units * found.blocks >= hidden


@pytest.mark.quick
def test_the_default_takes_only_weights_that_stay_on_chip(cuda_module):
    for precision, itemsize in [("bfloat16", 2), ("tf32", 4)]:
        for gates, hidden in enumerate(choice._MOST_ON_CHIP[itemsize], 1):
            for backward in (False, True):
                found, _ = plan("", gates, False, precision, hidden, "H100", backward=backward)
                assert Path(found.path) is Path.GRID, (precision, gates, backward)


def without_nvrtc(compiler):
    compiler._compile = lambda *_: pytest.fail("it was compiled again")
    return compiler


def test_the_cache_is_by_content(process, cache):
    image = process()(TINY, 90)
    assert without_nvrtc(process())(TINY, 90) == image
    assert len({image, process()(TINY.replace("1", "2"), 90), process()(TINY, 80)}) == 3
    assert len([*cache.iterdir()]) == 3


@pytest.mark.parametrize("kept", [0, 10, 32, -1])
def test_a_truncated_file_is_replaced(kept, process, cache):
    image = process()(TINY, 90)
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert process()(TINY, 90) == image
    assert without_nvrtc(process())(TINY, 90) == image


def test_writers_at_once_leave_one_whole_file(process, cache):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        (image,) = set(pool.map(lambda _: process()(TINY, 90), range(12)))
    assert len([*cache.iterdir()]) == 1
    assert without_nvrtc(process())(TINY, 90) == image


def test_a_home_that_cannot_be_written_leaves_the_process_its_own_cache(
    process, tmp_path, monkeypatch
):
    (tmp_path / "home").touch()  # Root could write to a folder whatever its mode.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("JAXOPS_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    image = (compiler := process())(TINY, 90)
    assert without_nvrtc(compiler)(TINY, 90) == image


def test_an_error_has_the_compilers_words(process):
    with pytest.raises(RuntimeError, match=r"NVRTC could not compile(.|\n)*unheard_of"):
        process()(TINY.replace("1", "unheard_of"), 90)


INTERRUPTED = """
import time, jax, jaxops, numpy as np
from jaxops._src.core import native

def interrupt(*_):
    raise KeyboardInterrupt

native.cuda.compiler._compile = interrupt
x, w, h = (np.ones(shape, np.float32) for shape in [(1, 9, 8), (8, 8), (1, 8)])
try:
    try:
        cell = lambda state, inputs, products: (inputs[0] + products[0],)
        jax.block_until_ready(jaxops.scan_cell(cell, x, w, (h,), implementation="native"))
    finally:
        time.sleep(0.1)  # Python handles a signal only between its own instructions.
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_while_compiling_reaches_python(gpu):
    """In a process of its own, where it cannot stop the tests."""
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED], text=True)
    assert output.split() == ["interrupted"]
