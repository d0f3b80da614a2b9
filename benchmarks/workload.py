"""What a benchmark row is, and the random inputs that rows share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """The contenders for one row. All take `arguments` and give the same results.

    PyTorch's function is built from the arguments as tensors, so that it can prepare them.
    """

    arguments: Sequence[Any]
    ours: Function
    xla: Sequence[Function]  # the fastest counts; the first is also the reference
    torch: Callable[..., Callable[[], Any]] | None
    least_bytes: int = 0  # each distinct input row read once, and each output written once
    donates: bool = False  # its first argument, and returns the next one
    reference: Function | None = None  # where XLA's result is not defined, or not exact enough
    checked: Function | None = None  # what is compared with that, if not `ours` as it is timed
    tolerance: float | None = None  # of the relative error, if not that of a sum in the dtype
    path: str | None = None  # that a recurrent layer takes
    # Ours and XLA's forward pass alone, of which only the temporary memory is measured.
    without_gradient: tuple[Function, Function] | None = None
    on_cpu: Function | None = None  # XLA's, to time on the host's cores too
    # Where a peer's state has another form: its own arguments, and what to compare of a contender.
    xla_arguments: Sequence[Any] | None = None
    torch_arguments: Sequence[Any] | None = None
    observe: Callable[[Callable[[], Any]], Any] = lambda run: run()


@dataclasses.dataclass(frozen=True)
class Workload:
    """`target` says what `must` and `goal` measure.

    "ratio": the best peer's time over ours. "xla": XLA's time over ours. "deterministic": that of
    the peers' best deterministic mode over ours. "extra": our microseconds beyond XLA's. "flat":
    our time over that of the row's peer, which is a call of ours that should take as long.
    "plain": the same, and 50 us more than the peer always pass.
    """

    name: str
    description: str
    build: Callable[[], Call]
    must: float
    goal: float | None = None
    target: str = "ratio"
    section: str = "rows"  # names its markers in docs/performance/


def normal(shape: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


@functools.cache
def draw_ids(count: int, rows: int, distribution: str, seed: int = 0) -> np.ndarray:
    """Uniform, or "zipf": exponent 1.05 over shuffled rows."""
    rng = np.random.default_rng(seed)
    if distribution == "uniform":
        return rng.integers(0, rows, count, np.int32)
    mass = np.arange(1, rows + 1) ** -1.05
    ids = np.repeat(
        rng.permutation(rows).astype(np.int32), rng.multinomial(count, mass / mass.sum())
    )
    rng.shuffle(ids)
    return ids


def draw_lengths(count: int, mean: int, distribution: str) -> np.ndarray:
    """Uniform in 0 to twice the mean, or log-normal with sigma 2."""
    rng = np.random.default_rng(1)
    if distribution == "uniform":
        return rng.integers(0, 2 * mean + 1, count, np.int32)
    lengths = rng.lognormal(0, 2, count)
    return np.round(lengths * mean / lengths.mean()).astype(np.int32)


def count_distinct(ids: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(ids.ravel())))


def draw_bags(
    rows: int, distribution: str, count: int, mean: int, lengths: str = "uniform"
) -> tuple[np.ndarray, ...]:
    """Ids and offsets; and for XLA alone, each id's bag and each bag's size."""
    sizes = draw_lengths(count, mean, lengths)
    ids = draw_ids(int(sizes.sum()), rows, distribution)
    offsets = (np.cumsum(sizes) - sizes).astype(np.int32)
    return ids, offsets, np.repeat(np.arange(count, dtype=np.int32), sizes), sizes


def with_gradients(function: Function, floats: int = 1) -> Function:
    """Takes the cotangent last, and returns the result and the gradients of the first `floats`."""

    def both(*arguments: Array) -> Any:
        *inputs, cotangent = arguments
        out, vjp = jax.vjp(lambda *x: function(*x, *inputs[floats:]), *inputs[:floats])
        return out, *vjp(cotangent)

    return both


def torch_gradients(
    forward: Callable[[], Any], inputs: list[Any], cotangent: Any
) -> Callable[[], Any]:
    import torch

    for tensor in inputs:
        tensor.requires_grad_()
    return lambda: torch.autograd.grad(forward(), inputs, cotangent)


def torch_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    """Replays `run` as a CUDA graph, so that the host does not hold it up."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    # The graph reads the tensors that `run` holds.
    return lambda run=run: graph.replay()  # type: ignore[misc]


def xla_take(x: Array, ids: Array, is_sorted: bool = False) -> Array:
    """XLA at its best: no bounds checks, and a gradient that is scattered through float32."""
    wide = x.astype(np.float32).at[ids]
    return wide.get(
        mode="promise_in_bounds", indices_are_sorted=is_sorted, wrap_negative_indices=False
    )


def xla_segment_sum(data: Array, ids: Array, rows: int, is_sorted: bool) -> Array:
    zeros = jnp.zeros((rows, *data.shape[1:]), np.float32)
    return xla_add(zeros, ids, data, is_sorted)


def xla_add(x: Array, ids: Array, values: Array, is_sorted: bool = False) -> Array:
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    out = (
        x.astype(np.float32)
        .at[ids]
        .add(values.astype(np.float32), indices_are_sorted=is_sorted, **options)
    )
    return out.astype(x.dtype)
