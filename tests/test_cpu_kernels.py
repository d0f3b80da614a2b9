"""What is particular to the CPU kernels: SIMD levels, threads, and their own thresholds."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.core import native
from tests.cases import Ops, normal
from tests.graphs.problems import check_edges, check_messages, draw_edges
from tests.ops.broadcasts import check_kernel
from tests.ops.reductions import FLOATS, check_bags, check_segments, draw_ids
from tests.programs.helpers import in_float64, with_gradients
from tests.programs.sum_checks import everything, halves
from tests.recurrent.problems import Problem
from tests.tolerance import assert_close, assert_equal

NATIVE = Ops("native")
pytestmark = [pytest.mark.quick, pytest.mark.sanitize]


@pytest.fixture(autouse=True)
def on_the_cpu(cpu_module):
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(params=range(len(native.SIMD_LEVELS)), ids=native.SIMD_LEVELS)
def level(request):
    if request.param > native.cpu.module.best_level:
        pytest.skip(f"this processor has no {native.SIMD_LEVELS[request.param]}")
    with native.forced_on_cpu(level=request.param):
        yield


@pytest.mark.usefixtures("level", "x64")
@pytest.mark.parametrize("dtype", [*FLOATS, "int64"])
def test_rows_at_each_level(dtype, rng):
    is_float = dtype in FLOATS
    check_bags(NATIVE, rng, dtype, 255, 700, 50, 9, "sum", weighted=is_float)
    check_segments(NATIVE, rng, dtype, 127, 700, 9, "min")


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("width", [7, 13, 24, 44, 60, 72, 90, 112, 130])
def test_every_number_of_vectors_and_a_last_one_that_overlaps(width, rng):
    check_bags(NATIVE, rng, "float32", width, 400, 50, 5, "sum")
    check_bags(NATIVE, rng, "float32", width, 400, 50, 5, "max")


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("width", [3, 7, 19, 32])
def test_short_rows_without_a_sort(width, rng):
    check_messages(NATIVE, rng, "plain", "float32", (width,), 700, 20, weight=())


@pytest.mark.usefixtures("level")
def test_messages_at_each_level(rng):
    check_messages(NATIVE, rng, "groups", "bfloat16", (37,), 700, 20, weight=(37,))
    check_edges(NATIVE, rng, "plain", "float16", 2, (37, 21), draw_edges(rng, 700, 20), 20)


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_ties_at_each_level(dtype, rng):
    def pool(x, sources, targets):
        return jax.ops.segment_min(x[sources], targets, 9)

    x, ids = halves(rng, (20, 37), dtype), rng.integers(-1, 8, (2, 700), np.int32)
    x[3, ::5] = np.nan
    actual = jax.jit(with_gradients(everything(pool, platform="cpu")))(x, *ids)
    jax.tree.map(assert_close, actual, in_float64(with_gradients(pool), x, *ids))


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_conversions_at_each_level(dtype):
    """Sums of two neighbours or near-neighbours reach every value, every tie and overflow."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    if dtype == jnp.bfloat16:  # XLA flushes subnormal floats
        values = values[~(abs(values.astype(np.float32)) < 1e-30)]
    for other in (np.zeros_like(values), np.roll(values, 1), np.roll(values, 1500)):
        with np.errstate(all="ignore"):
            expected = (values.astype(np.float32) + other.astype(np.float32)).astype(dtype)
            assert_equal(NATIVE.segment_sum(np.stack([values, other]), [0, 0], 1)[0], expected)


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize(
    "problem",
    [
        Problem("lstm", batch=13, hidden=136, directions=2, cell_clip=(-0.6, 0.7)),
        Problem("gru", batch=50, hidden=24, precision="bfloat16", time_major=True),
        Problem("tanh", batch=4, hidden=9, precision="float64", reverse=True),
    ],
    ids=str,
)
def test_recurrence_at_each_level(problem, rng):
    problem.check("native", rng)


@pytest.mark.usefixtures("level")
def test_broadcast_and_step_at_each_level(rng):
    check_kernel("divide", [(300, 1, 37), (1, 40, 37)], (jnp.float16, jnp.float32))
    table, cotangent = normal(rng, (3, 37)), normal(rng, (2, 37))
    optimizer = jaxops.sparse.adagrad(0.5, implementation="native")
    gradient = jaxops.sparse.embedding_grad(cotangent, table, [1, 1])
    total = np.outer([0, 1, 0], cotangent.astype(float).sum(0))
    expected = table - 0.5 * total / np.sqrt(0.1 + total**2 + 1e-7)
    assert_close(optimizer.step(table, optimizer.init(table), gradient)[0], expected)


@pytest.mark.parametrize(
    ("width", "count", "rows"),
    [
        *[(4, 300, 300), (4, 300, 301), (5, 300, 20), (1, 140_000, 99), (3, 140_000, 17_000)],
        *[(2049, 70, 3), (33, 270_000, 1), (8, 270_000, 1), (32, 9000, 9000), (9, 300, 301)],
    ],
)
def test_both_sides_of_the_narrow_sum_and_of_each_block(width, count, rows, rng):
    check_segments(NATIVE, rng, "float32", width, count, rows, "sum", skew="uniform")


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_threads_share_the_units_of_a_few_sequences(cell, rng):
    with native.forced_on_cpu(threads=6):
        Problem(cell, time=20, batch=2, hidden=200, directions=2).check("native", rng)


def test_a_donated_bfloat16_array_is_not_copied():
    x, values = (np.zeros((rows, 8), jnp.bfloat16) for rows in (100, 3))
    add = jax.jit(NATIVE.index_add, donate_argnums=0).lower(x, np.arange(3), values)
    assert " copy(" not in add.compile().as_text()


@pytest.fixture
def every_engine(rng):
    """Large enough for many tasks. It returns its results' bytes."""
    table, ids = normal(rng, (3000, 64)), draw_ids(rng, 140_000, 3000)
    params, optimizer = jaxops.init_rnn(jax.random.key(0), "lstm", 64, 32), jaxops.sparse.adam(0.1)

    wide = jaxops.init_rnn(jax.random.key(1), "gru", 64, 264)

    def loss(table, params):
        bags = NATIVE.embedding_bag(table, ids.reshape(7000, 20))
        y, _ = NATIVE.lstm(NATIVE.multiply(bags, table[0]).reshape(70, 100, 64), params)
        stream, _ = NATIVE.gru(table[:50], wide)
        x = table.reshape(3000, 2, 32)
        attended = NATIVE.gather_attention(x, x, x, ids[:20_000], ids[-20_000:])
        return jnp.vdot(y, y) + stream.sum() + jnp.vdot(attended, x)

    @jax.jit
    def run(table, params):
        gradient = jaxops.sparse.embedding_grad(table[ids], table, ids)
        scalars = NATIVE.segment_sum(table[ids, 0], ids, 3000)
        return (
            jax.grad(loss, (0, 1))(table, params),
            scalars,
            optimizer.step(table, optimizer.init(table), gradient),
        )

    arguments = jax.device_put((table, params), jax.devices("cpu")[0])
    return lambda: [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(run(*arguments))]


def test_results_do_not_depend_on_the_threads(every_engine):
    expected = every_engine()
    for threads in (1, 3, 16):
        with native.forced_on_cpu(threads=threads):
            assert every_engine() == expected


def test_eight_python_threads_agree(every_engine):
    expected = every_engine()
    with native.forced_on_cpu(threads=8), ThreadPoolExecutor(8) as pool:
        results = [pool.submit(every_engine) for _ in range(16)]
        assert all(result.result(timeout=300) == expected for result in results)


def test_the_default_is_native_except_in_an_export():
    table, ids = np.ones((3, 2), np.float32), np.zeros((1, 2), np.int32)
    lookup = jax.jit(jaxops.embedding_bag)
    assert "@jaxops_rows_map" in lookup.lower(table, ids).as_text()
    assert (
        "@jaxops_rows_map"
        not in jax.export.export(lookup, platforms=["cpu"])(table, ids).mlir_module()
    )


def _gradient(op):
    return jax.grad(lambda x, y: jnp.sin(op(x, y)).sum(), (0, 1))


def _by_ids(op, segments):
    return lambda x: op(x, np.zeros(len(x), np.int32), segments)


def _lstm(hidden):
    params = jax.eval_shape(lambda: jaxops.init_rnn(jax.random.key(0), "lstm", 2, hidden))
    return lambda x: jaxops.lstm(x, jax.tree.map(jnp.zeros_like, params))


@pytest.mark.parametrize(
    ("function", "shapes", "is_native"),
    [
        (_gradient(jaxops.multiply), [(256, 256), (256,)], True),
        (_gradient(jaxops.multiply), [(255, 256), (256,)], False),
        (_gradient(jaxops.add), [(256, 256), (256,)], False),
        (lambda x: jaxops.embedding(x, [1, 0]), [(2, 16)], False),
        (lambda x: jaxops.embedding(x, [1, 0]), [(2, 17)], True),
        (_by_ids(jaxops.segment_max, 3), [(3, 8)], False),
        (_by_ids(jaxops.segment_max, 3), [(3, 9)], True),
        (_by_ids(jaxops.segment_sum, 512), [(2**15, 8)], True),
        (_lstm(8), [(8, 2)], False),
        (_lstm(8), [(9, 2)], True),
        (_lstm(264), [(65, 2)], False),
        (_lstm(264), [(66, 2)], True),
    ],
)
def test_the_default_leaves_to_xla_what_it_does_sooner(function, shapes, is_native):
    text = jax.jit(function).lower(*(np.zeros(shape, np.float32) for shape in shapes)).as_text()
    assert any(f"@{target}" in text for target in native.TARGETS) == is_native
