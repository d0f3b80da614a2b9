"""The native step and norm, at sizes on both sides of their thresholds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import Bags, sparse
from tests.cases import normal
from tests.sparse.oracle import RULES, assert_step, quarters, warm_state
from tests.tolerance import assert_close, assert_equal, wide

pytestmark = [
    pytest.mark.sanitize,
    pytest.mark.sweep,
]
RATE = 0.125
PATTERNS = ["uniform", "skewed", "equal"]
LAYOUTS = ["embedding", "sum", "mean", "weighted", "two_lookups"]


def draw_ids(rng, pattern, count, rows):
    if pattern == "equal":
        return np.full(count, rows - 1, np.int32)
    ids = rng.integers(0, rows, count) if pattern == "uniform" else rng.zipf(1.3, count) * 7 % rows
    return ids.astype(np.int32)


@dataclasses.dataclass
class Problem:
    """With the default `draw`, the gradient's sums are exact: a mean divides by a power of two."""

    rng: np.random.Generator
    count: int
    width: int
    pattern: str = "skewed"
    layout: str = "weighted"
    dtype: type = np.float32
    rows: int = 1009
    draw: object = quarters

    def __post_init__(self):
        rng, count = self.rng, self.count
        self.table = normal(rng, (self.rows, self.width)).astype(self.dtype)
        self.mode = "sum" if self.layout in ("embedding", "sum") else "mean"
        ids, weights = draw_ids(rng, self.pattern, count, self.rows), None
        offsets = np.arange(count + 1)
        if self.layout != "embedding":  # ragged, with padding
            offsets = np.cumsum([0, *rng.choice([0, 1, 2, 4, 8], count)])
            offsets = offsets[offsets <= count - count // 16]
        if self.layout in ("weighted", "two_lookups"):
            weights = rng.choice(np.float32([-1, 0.5, 1, 2]), count)
            weights[offsets[-1] :] = np.nan
        self.bags = Bags(ids, offsets.astype(np.int32), weights)
        self.cotangent = self.draw(rng, (len(offsets) - 1, self.width)).astype(self.dtype)

    def gradient(self, implementation, table, cotangent, bags):
        if self.layout == "embedding":
            return sparse.embedding_grad(
                cotangent, table, bags.indices, implementation=implementation
            )
        one = sparse.embedding_bag_grad(
            cotangent, table, bags, mode=self.mode, implementation=implementation
        )
        return 2 * one + -1 * one if self.layout == "two_lookups" else one

    def expected(self, each=lambda term: term):
        sizes, end = np.diff(self.bags.offsets), self.bags.offsets[-1]
        bag, ids = np.repeat(np.arange(len(sizes)), sizes), self.bags.indices[:end]
        shares = np.ones(end) if self.bags.weights is None else wide(self.bags.weights[:end])
        shares = shares / sizes[bag] if self.mode == "mean" else shares
        columns = [
            np.bincount(ids, each(shares * c[bag]), self.rows) for c in wide(self.cotangent).T
        ]
        return np.stack(columns, axis=1), np.bincount(ids, minlength=self.rows) > 0

    def program(self, rule, implementation):
        """The step and the norm as a function of the table, and the state that it starts from."""
        optimizer = getattr(sparse, rule)(RATE, implementation=implementation)
        state = warm_state(self.rng, optimizer, self.table)

        @jax.jit
        def run(table, state, cotangent, bags):
            gradient = self.gradient(implementation, table, cotangent, bags)
            return optimizer.step(table, state, gradient), gradient.norm(
                implementation=implementation
            )

        return run, (self.table, state, self.cotangent, self.bags)

    def check(self, rule, results, arguments):
        (new, norm), (gradient, is_used) = results, self.expected()
        terms = max(16, self.width) if rule == "rowwise_adagrad" else 16
        assert_step(rule, new, arguments[:2], gradient, is_used, RATE, terms)
        assert_close(norm, np.linalg.norm(gradient), max(terms, is_used.sum() * self.width))

    def test(self, rule, implementation):
        run, arguments = self.program(rule, implementation)
        self.check(rule, run(*arguments), arguments)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("width", [1, 3, 8, 100, 128, 132, 520])
def test_native_widths(width, rule, implementation, rng):
    Problem(rng, 1500, width).test(rule, implementation)


_COUNTS = [1, *(size + side for size in (128, 4096, 8192, 131072) for side in (-1, 0, 1)), 600_000]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("count", _COUNTS)
def test_native_counts(count, pattern, implementation, rng):
    """The rules and layouts take turns."""
    turn = _COUNTS.index(count) * len(PATTERNS) + PATTERNS.index(pattern)
    layout = "embedding" if count == 1 else LAYOUTS[turn % 4]
    problem = Problem(rng, count, 36 if turn % 5 else 3, pattern, layout, rows=50_021)
    problem.test(RULES[turn // 4 % 4], implementation)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [100, 20_000])
def test_native_layouts(count, layout, implementation, rng):
    Problem(rng, count, 8, layout=layout).test("adam", implementation)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize(
    ("rule", "width"), [("sgd", 8), ("adagrad", 3), ("rowwise_adagrad", 132), ("adam", 100)]
)
def test_native_dtypes(rule, width, dtype, implementation, rng):
    with jax.enable_x64(dtype == np.float64):
        Problem(rng, 5000, width, dtype=dtype).test(rule, implementation)


@pytest.mark.parametrize("count", [3000, 200_000])
def test_native_inexact_sums_give_the_same_bits_on_every_run(count, implementation, rng):
    run, arguments = (problem := Problem(rng, count, 36, draw=normal)).program(
        "sgd", implementation
    )
    first, second = run(*arguments), run(*arguments)
    (table, _), _ = first
    change, sizes = (RATE * problem.expected(each)[0] for each in (np.positive, np.abs))
    assert_close(table, problem.table - change, terms=4, sizes=abs(problem.table) + sizes)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


@pytest.mark.parametrize("rule", ["rowwise_adagrad", "adam"])
def test_native_slices_of_larger_arrays(rule, implementation, rng):
    """XLA may pass such a slice without a copy: not aligned, and between other live values."""
    run, arguments = (problem := Problem(rng, 1500, 8)).program(rule, implementation)
    leaves, tree = jax.tree.flatten(arguments)
    padded = [np.pad(np.ravel(leaf), 1, constant_values=7) for leaf in leaves]

    @jax.jit
    def on_slices(padded):
        inner = [a[1:-1].reshape(np.shape(leaf)) for a, leaf in zip(padded, leaves, strict=True)]
        return run(*tree.unflatten(inner)), padded

    results, after = on_slices(padded)
    problem.check(rule, results, arguments)
    for one, other in zip(after, padded, strict=True):
        assert_equal(one, other)
